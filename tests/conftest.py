import gc
import os
import sys

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests' tensors are minute; threads would only contend
# No test may reach a real store, or ask a cloud's metadata service for credentials.
os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:9", AWS_EC2_METADATA_DISABLED="true")
VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
gc.set_threshold(50_000)  # each full collection walks torch and transformers
if sys.platform == "linux":  # gloo's thread spins, so on waking it should not take the core from its rank
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(autouse=True)
def assumed_peak(request, monkeypatch):
    """Measuring MFU's denominator takes longer than a minute run. Runs in a new interpreter still do."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("pretrain.train.logging.metrics.peak_flops", lambda *arguments: 1e12)


def pytest_runtest_setup(item):
    """Only tests marked `gpu` see the GPUs: the others start more ranks than a machine has."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if item.get_closest_marker("gpu"):
        import torch

        os.environ["CUDA_VISIBLE_DEVICES"] = VISIBLE_GPUS
        if not torch.cuda.device_count():  # unlike is_available, this does not start CUDA here
            pytest.skip("needs a GPU")


@pytest.fixture
def place(tmp_path):
    from tests.support.runs import Workplace

    return Workplace(tmp_path)
