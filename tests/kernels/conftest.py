import pytest

from pretrain.kernels import registry


@pytest.fixture(autouse=True)
def _restore_kernels():
    yield
    registry._thread.kernels = None
