"""Plain modules on a GPU: cuDNN's RNN, tensors that are made without a device, and CUDA graphs."""

from pathlib import Path

import pytest
import torch

from pretrain.model import plain_ops
from tests.null_gpu.job import started
from tests.support.plugins import EXAMPLES, forget_plugins

PLUGINS = f"plugins=[{Path(__file__).parents[1] / 'plugins' / 'researchers.py'},{EXAMPLES / 'recurrent.py'}]"
SMALL = ("+experiment=tiny", PLUGINS, "model.layers=3", "train.global_batch=4", "train.micro_batch=2")


@pytest.fixture(autouse=True)
def without_plugins_afterwards():
    yield
    forget_plugins()


@pytest.mark.parametrize(
    ("keys", "ranks"),
    [
        ("model.attention=[gru,recurrent,gqa]", 1),
        ("model.attention=dropping_inside model.activation=learned_swish train.loss=weighted", 1),
        ("model.attention=[everything,adapted] parallel.tp=2 parallel.cp=2 parallel.shard=parameters", 4),
    ],
)
def test_its_steps_are_replayed(keys, ranks):
    with started(*SMALL, *keys.split(), ranks=ranks) as job:
        first = job.warm_up()[0]
        assert job.engine.dtype == torch.bfloat16 and first.counts["kernel: cudnn rnn"]
        assert job.step().replayed


def test_an_rnns_weights_stay_in_their_bucket():
    """In fp32, `flatten_parameters` would move them to memory that no update reaches."""
    with started(*SMALL, "model.attention=everything", "train.precision=fp32", "train.graph=false") as job:
        job.step()
        weights = job.engine.units[1].parameters()
        assert len({weight.untyped_storage().data_ptr() for weight in weights if weight.requires_grad}) == 1


def test_torchs_own_loop_stands_in_for_a_cudnn_that_fails(monkeypatch):
    def failing(*call):
        raise RuntimeError("CUDNN_STATUS_NOT_SUPPORTED")

    plain_ops._cudnn_runs_rnns.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "gru", failing)
        for dtype in (torch.bfloat16, torch.float64):
            assert not plain_ops._cudnn_runs_rnns(torch.device("cuda", 0), dtype)
    with started(*SMALL, "model.attention=[gru,gqa,gqa]", "data.seq_len=16") as job:
        assert not job.warm_up()[0].counts["kernel: cudnn rnn"]
        assert job.step().replayed
    plain_ops._cudnn_runs_rnns.cache_clear()
