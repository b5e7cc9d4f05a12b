"""A capture that fails halfway costs the run its graphs, and nothing else."""

import gc
import importlib
import os
from unittest import mock

import pytest
import torch

from pretrain.engine import graphs
from pretrain.engine.cuda_recorder import CudaRecorder
from pretrain.kernels.registry import PLAIN
from tests.null_gpu import counters
from tests.null_gpu.counters import GIB
from tests.null_gpu.job import started

SMALL = ("model=llama3_1b", "model.layers=2", "data.seq_len=4096", "train.micro_batch=4")


def run_out_of_memory(monkeypatch):
    """While it captures, the card is a little too small for a step."""
    capture = CudaRecorder.capture

    def tight_capture(recorder, work):
        with mock.patch.dict(os.environ, NULL_GIB=str(torch.cuda.max_memory_allocated() / GIB - 1)):
            return capture(recorder, work)

    monkeypatch.setattr(CudaRecorder, "capture", tight_capture)


def make_an_illegal_call(monkeypatch, op):
    """CUDA refuses this query in a capture, and torch does not count it as a sync."""
    module = importlib.import_module(PLAIN[op].__module__)
    sound = getattr(module, op)

    def querying(*arguments):
        if torch.cuda.is_current_stream_capturing():
            try:
                torch.cuda.current_stream().query()
            except RuntimeError as error:
                raise RuntimeError("the first error") from error
        return sound(*arguments)

    monkeypatch.setattr(module, op, querying)


def warnings_of(log):
    return [call.args[0] % call.args[1:] for call in log.warning.call_args_list]


def assert_the_device_is_sound():
    assert not torch.cuda.is_current_stream_capturing()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.rand(2, device="cuda")  # a generator that is left capturing refuses this
    gc.collect()  # a pool that was freed twice crashes in its graph's destructor
    torch.cuda.empty_cache()


@pytest.mark.illegal
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("cause", ["OutOfMemoryError", "the first error"])
def test_the_run_goes_on_eagerly_and_names_the_cause(monkeypatch, cause, ranks):
    with (
        mock.patch.object(graphs, "log") as log,
        started(*SMALL, f"train.global_batch={4 * ranks}", ranks=ranks) as job,
    ):
        first = job.step()
        allocated = torch.cuda.memory_allocated()
        if cause == "OutOfMemoryError":
            run_out_of_memory(monkeypatch)
        else:
            make_an_illegal_call(monkeypatch, "swiglu_backward")
        gc.disable()  # as in training
        try:
            job.step()
            assert torch.cuda.memory_allocated() < allocated + GIB / 4  # the capture's activations are gone
            later = job.step()
        finally:
            gc.enable()

        [warning] = warnings_of(log)
        assert warning.startswith("Forward and backward will run eagerly: its capture failed")
        assert cause in warning
        assert later.counts["replays"] == later.counts["captures"] == later.counts["illegal"] == 0
        assert later.peak_used < 1.1 * first.peak_used  # and so is its pool
        assert_the_device_is_sound()
        assert counters.used_bytes() < torch.cuda.memory_allocated() + GIB


@pytest.mark.illegal
def test_an_update_that_fails_in_the_shared_pool_leaves_forward_and_backward_their_graph(monkeypatch):
    with mock.patch.object(graphs, "log") as log, started(*SMALL, "train.global_batch=4") as job:
        job.step()
        make_an_illegal_call(monkeypatch, "adamw_")
        job.step()
        job.step()
        later = job.step()

        [warning] = warnings_of(log)
        assert warning == "The update will run eagerly: its capture failed (RuntimeError: the first error)."
        assert (later.counts["replays"], later.counts["captures"]) == (1, 0)
        job.engine.graphs.release()
        assert_the_device_is_sound()
        assert counters.used_bytes() < torch.cuda.memory_allocated() + GIB
