"""The built-in choice of `train.loss`. A plugin's is a function of (logits, targets)."""

from pretrain.registry import LOSSES


@LOSSES.register("cross_entropy")
class CrossEntropySpec:
    """It runs in fused kernels: see `CrossEntropy` in `kernels/ops/head.py`."""
