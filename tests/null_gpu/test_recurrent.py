"""Which kernels run a recurrence on a GPU."""

import logging

import pytest
import torch

from pretrain.arch.fla import fla_lacks
from pretrain.kernels.backends import fla
from pretrain.model.cache import KeyValueCache
from tests.null_gpu.job import started

HYBRID = ["+experiment=hybrid", "model.attention=[gdn,kda,mamba2,conv]", "data.mask_documents=true"]


@pytest.mark.skipif(bool(fla_lacks()), reason=f"needs {fla_lacks()}")
@pytest.mark.parametrize("deterministic", [False, True])
def test_fla_takes_the_recurrences_unless_the_run_must_repeat(deterministic):
    with started(*HYBRID, f"train.deterministic={deterministic}") as job:
        steps = job.warm_up()
        cache = KeyValueCache()
        cache.refill(0, [1, 2, 3])
        job.engine.logits(torch.zeros(2, 1, dtype=torch.long), cache)
    assert steps[-1].replayed
    assert steps[1].in_plain_torch & fla.FLA.keys() == (fla.FLA.keys() if deterministic else set())


def test_a_run_without_fla_is_told_of_it_once(monkeypatch, caplog):
    monkeypatch.setattr(fla, "fla_lacks", lambda: "a package")
    monkeypatch.setattr(fla.log, "handlers", [caplog.handler])
    monkeypatch.setattr(fla.log, "propagate", False)
    caplog.set_level(logging.INFO, "pretrain")
    fla.say_if_missing.cache_clear()
    with started(*HYBRID):
        assert sum("need a package" in message for message in caplog.messages) == 1
    assert not fla.load(torch.device("cuda"))
