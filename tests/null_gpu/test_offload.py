"""`parallel.offload=optimizer` on the GPU path."""

import gc
from unittest import mock

import torch

from pretrain.comm.host_link import host_zeros
from pretrain.engine import bucket
from pretrain.planner.estimate import Estimate
from tests.null_gpu.counters import counting
from tests.null_gpu.job import started
from tests.null_gpu.test_training import corpus  # noqa: F401
from tests.support.runs import call

OFFLOAD = "parallel.offload=optimizer"


def test_what_is_pinned_and_what_travels_is_the_state_that_plan_counts():
    """With no rounding up to powers of two."""
    shape = "model=llama3_1b", "model.layers=2", "train.global_batch=1", "train.graph=false"
    with counting() as counts, started(*shape, OFFLOAD) as job:
        state = Estimate(job.config, 1, "cuda").offloaded()
        job.step()
        step = job.step()
    for size in counts["pinned bytes"], step.counts["bytes from host"], step.counts["bytes to host"]:
        assert state <= size < 1.01 * state


def test_memory_is_unpinned_with_its_last_tensor():
    tensors = host_zeros([(3,), (5, 7)], torch.float32, torch.device("cuda", 0))
    address = tensors[0].data_ptr()
    assert all(tensor.is_pinned() for tensor in tensors)
    del tensors
    gc.collect()
    runtime = torch.cuda.cudart()
    assert runtime.cudaHostRegister(address, 1, 0) == runtime.cudaError.success  # it would refuse a second
    runtime.cudaHostUnregister(address)


def test_a_run_with_every_hook_replays_saves_and_resumes(corpus):  # noqa: F811
    """A hook that touched offloaded state where it lies would mix two devices."""
    keys = "train.steps=6", "run.dir=runs/a", "model.tie_embeddings=false", "log.rms_every=2", OFFLOAD
    hooks = "optim.normuon=true", "optim.cautious=true", "optim.cowclip=1", "model.hold_zeros=true"
    first = call("train", "+experiment=tiny", *corpus, *keys, *hooks, "train.stop_at=3").stderr
    others = "optim.cautious=false", "optim.hyperball=true", "optim.qk_clip=1", "run.allow_change=[optim]"
    second = call("train", "--resume", "runs/a", *others).stderr
    for log in first, second:
        assert "Steps are replayed as CUDA graphs." in log and "eagerly" not in log


def test_a_stored_model_stays_offloaded_but_for_pruning(corpus):  # noqa: F811
    call("train", "+experiment=tiny", *corpus, "train.steps=2", "run.dir=runs/a", OFFLOAD)
    commands = {
        "eval": [],
        "generate": ["--prompt", "a", "--max-new-tokens", 1],
        "prune": ["--method", "magnitude", "--sparsity", 0.5, "--out", "pruned"],
    }
    for command, options in commands.items():
        with mock.patch.object(bucket, "host_zeros", wraps=host_zeros) as offloaded:
            assert "no effect" not in call(command, "runs/a", *options).stderr
        assert offloaded.called == (command != "prune")
