"""These tests run only in a process that launch.py has put on the null GPU: `make test-null-gpu`."""

import os

import pytest

if not os.environ.get("NULL_GPU"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def null_gpu(request, monkeypatch):
    """Any test fails on an illegal call, or on memory unmapped under a running graph."""
    from tests.null_gpu import counters, fast_triton

    fast_triton.install()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("NULL_FAST", "" if request.node.get_closest_marker("compiles") else "1")
    with counters.counting() as counts:
        yield
    if not request.node.get_closest_marker("illegal"):
        assert not counters.faults(counts)
