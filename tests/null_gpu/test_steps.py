"""Every preset at its real size, fp8 and each parallel axis: what a step must and must not do on a GPU."""

import re

import pytest
import torch

from pretrain.arch.model import why_shapes_vary
from pretrain.planner.estimate import Estimate
from tests.null_gpu.cases import CASES
from tests.null_gpu.job import started
from tests.null_gpu.launch import CHECKOUT

# A minute model's peak is made of small things that the planner has no formula for.
SMALL_BYTES = 16 * 2**20


def documented_in_plain_torch():
    page = (CHECKOUT / "docs" / "gpu.md").read_text()
    (sentence,) = re.findall(r"The primitives that run in plain torch are ([^.]*)\.", page)
    return set(re.findall(r"`(\w+)`", sentence))


def expected_syncs(config, micro_batches):
    """The read of the metrics, and the reads that docs/gpu.md lists."""
    model = config.model
    sparse_layers = sum(model.is_sparse(layer) for layer in range(model.layers))
    forward_passes = micro_batches * (1 if config.train.recompute == "none" else 2)
    reads_of_a_sparse_layer = config.parallel.ep > 1 and config.parallel.expert_buffer == 0
    return 1 + config.parallel.compress_gathers + sparse_layers * forward_passes * reads_of_a_sparse_layer


def cublas_work_space():
    """Its bytes, which `plan` leaves in the headroom: 32 MiB for each stream that has multiplied."""
    before = torch.cuda.memory_allocated()
    torch._C._cuda_clearCublasWorkspaces()
    return before - torch.cuda.memory_allocated()


@pytest.mark.parametrize("name", CASES)
def test_a_step(name, caplog):
    """conftest.py adds that no call is illegal, and that nothing is unmapped under a running graph."""
    case = CASES[name]
    with started(*case.overrides.split(), rank=case.rank, ranks=case.ranks) as job:
        config = job.config
        estimate = Estimate(config, case.ranks, "cuda")
        planned = estimate.memory(job.engine.place.pp)
        steps = job.warm_up()
        work_space = cublas_work_space()

    ours = [record for record in caplog.records if not record.name.startswith("fla.")]  # it advises on Triton
    assert not [record.getMessage() for record in ours if record.levelname == "WARNING"]
    assert steps[-1].replayed == case.replays
    assert bool(why_shapes_vary(config)) != case.replays
    syncs = steps[-1].counts["syncs"] + steps[-1].counts["event syncs"]
    assert syncs == expected_syncs(config, estimate.micro_batches)
    assert steps[1].in_plain_torch <= documented_in_plain_torch()

    # The first step also holds the kernel checks, and NCCL's buffers lie outside torch's allocator.
    peak = max(step.peak_allocated for step in steps[1:]) - work_space
    planned_tensors = sum(planned.values()) - planned["communicators"]
    assert planned_tensors == pytest.approx(peak, rel=0.03, abs=SMALL_BYTES)


def test_a_primitive_that_no_kernel_takes_is_noticed():
    with started("+experiment=tiny", "model.head_dim=512", "data.mask_documents=true") as job:
        step = job.step()
    assert step.in_plain_torch - documented_in_plain_torch() >= {"attention_forward", "attention_backward"}


def test_every_preset_has_a_case():
    overrides = {override for case in CASES.values() for override in case.overrides.split()}
    experiments = list((CHECKOUT / "conf" / "experiment").glob("*.yaml"))
    assert {f"+experiment={path.stem}" for path in experiments} <= overrides

    chosen = re.findall(r"/model: (\w+)", "".join(path.read_text() for path in experiments))
    models = {path.stem for path in (CHECKOUT / "conf" / "model").glob("*.yaml")}
    assert {f"model={name}" for name in models - set(chosen)} <= overrides
