"""Which kernels a GPU runs outside the plain training step."""

import torch

from pretrain.model.cache import KeyValueCache
from pretrain.preflight.synthetic import random_batch
from tests.null_gpu import counters
from tests.null_gpu.job import started

SMALL = ["+experiment=tiny", "data.mask_documents=false"]


def test_only_training_builds_cudnn_plans():
    with started(*SMALL, "data.seq_len=136") as job:  # no other test has planned this length
        assert job.step().counts["cudnn plans"]
        with counters.counting() as counts:
            for length in 40, 72:
                config = job.config.replace({"data.seq_len": length})
                job.engine.score(random_batch(config, 1, range(config.train.global_batch)))
                job.engine.logits(torch.zeros(1, length, dtype=torch.long), KeyValueCache())
    assert counts["kernel: jit _forward"] and not counts["cudnn plans"]


def test_a_sampled_token_allocates_no_copy_of_the_kv_cache():
    rows, prompt_length = 8, 2048
    with started(*SMALL) as job:
        cache = KeyValueCache()
        job.engine.logits(torch.zeros(rows, prompt_length, dtype=torch.long), cache)
        job.engine.logits(torch.zeros(rows, 1, dtype=torch.long), cache)  # checks the kernels
        torch.cuda.reset_peak_memory_stats()
        job.engine.logits(torch.zeros(rows, 1, dtype=torch.long), cache)
        temporaries = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        model = job.config.model
    one_layers_keys = 2 * rows * prompt_length * model.key_heads * (model.dim // model.heads)
    assert temporaries < one_layers_keys / 4


def test_a_compressed_gather_is_decoded_by_one_launch():
    def launches(compress):
        layout = ["parallel.shard=parameters", f"parallel.compress_gathers={compress}", "train.graph=false"]
        with started(*SMALL, *layout, ranks=2) as job:
            job.step()
            batch = random_batch(job.config, 1, job.engine.rows(job.config.train.global_batch))
            job.engine.score(batch)  # encodes the new weights
            with counters.counting() as counts:
                job.engine.score(batch)
        return counts

    plain = launches(False)
    coded = launches(True)
    assert coded["kernel: jit _decode"] > 0
    assert coded["launches"] - plain["launches"] <= coded["kernel: jit _decode"]
