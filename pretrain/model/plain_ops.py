"""How torch's functions behave inside a plain module, so that code from an fp32 laptop is right in any run.

- Dropout follows the seed, the step and the row, and not torch's generator.
- A matmul, convolution or norm whose operands differ in dtype takes the compute dtype, much as under
  autocast. Autocast itself does nothing for fp64, and runs cuDNN's RNN in fp16.
- What has no bf16 kernel, such as an FFT, runs in fp32.
- In fp64, nothing is rounded to fp32.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from pretrain import kernels
from pretrain.console import log
from pretrain.model import inner_dropout
from pretrain.model.randomness import hashed_key
from pretrain.plugins.blame import mistake_at_call

RNNS = {torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu}
NEED_ONE_DTYPE = {
    *RNNS,
    *(torch.gru_cell, torch.lstm_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
    *(F.linear, F.bilinear, F.conv1d, F.conv2d, F.conv_transpose1d, F.prelu),
    *(F.layer_norm, F.rms_norm, F.group_norm, F.scaled_dot_product_attention, F.multi_head_attention_forward),
    *(torch.einsum, torch.tensordot, torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm),
    *(Tensor.__matmul__, Tensor.matmul, Tensor.mm, Tensor.bmm, torch.lerp, Tensor.lerp),
    *(torch.linalg.matmul, torch.mv, Tensor.mv, torch.dot, Tensor.dot),
}
LACK_BF16 = {
    *(torch.fft.fft, torch.fft.ifft, torch.fft.rfft, torch.fft.irfft),
    *(torch.view_as_complex, torch.complex, torch.polar),
    *(torch.linalg.inv, torch.linalg.solve, torch.linalg.solve_triangular),
}
FOLLOW_THE_FIRST = {  # the other operands take the first one's dtype
    *(Tensor.__setitem__, Tensor.index_put_, Tensor.index_add_, Tensor.index_add, Tensor.index_copy_),
    *(Tensor.scatter_, Tensor.scatter, Tensor.scatter_add_, Tensor.scatter_add),
    *(F.cross_entropy, F.nll_loss),
}
KEY_STRIDE = 0x1E3779B97F4A7C15  # odd, and sets the keys of a row's tokens far apart

# cuDNN copies an RNN's weights on each call, since they lie in a bucket. That costs little beside the RNN.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


class PlainOps(TorchFunctionMode):
    """For one call of a module. `row_keys` is [rows] in training, and `site` sets its layer apart."""

    def __init__(self, dtype: torch.dtype, row_keys: Tensor | None, site: str) -> None:
        super().__init__()
        self._dtype = dtype
        self._row_keys = row_keys
        self._site = site
        self._dropouts = 0

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return self._dropout(*args, **kwargs)
        if func in NEED_ONE_DTYPE:
            args, kwargs = _in_one_dtype((args, kwargs), self._dtype)
        elif func in LACK_BF16 and self._dtype == torch.bfloat16:
            args = _cast(args, torch.float32)
        elif func in FOLLOW_THE_FIRST and _is_real(args[0]):
            args, kwargs = _in_one_dtype((args, kwargs), args[0].dtype)
        if func in RNNS:
            args = _with_a_backward(args)
            if args[0].is_cuda and not _cudnn_runs_rnns(args[0].device, args[0].dtype):
                func = functools.partial(_without_cudnn, func)
            if isinstance(args[3], bool) and args[5] and args[6]:  # not packed, with `dropout` and `train`
                func = functools.partial(inner_dropout.layer_by_layer, func, self._dropout)
        elif func is F.scaled_dot_product_attention and (args[4] if args[4:] else kwargs.get("dropout_p")):
            func = functools.partial(inner_dropout.attention, self._dropout)
        elif func is F.multi_head_attention_forward and args[10] and kwargs["training"]:  # `dropout_p`
            with self:
                return inner_dropout.multi_head_attention(*args, **kwargs)
        if self._dtype != torch.float64:
            return func(*args, **kwargs)

        func = Tensor.double if func is Tensor.float else func
        args = tuple(map(_widened, args))
        result = func(*args, **{key: _widened(value) for key, value in kwargs.items()})
        return result.double() if isinstance(result, Tensor) and result.dtype == torch.float32 else result

    def _dropout(self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not training or p == 0:
            return x
        keys = self._row_keys
        if keys is None:
            raise mistake_at_call(
                "this dropout also runs in evaluation. Pass training=self.training, or a rate of 0 there."
            )
        if not torch.is_grad_enabled():
            raise mistake_at_call(
                "dropout under no_grad or torch.utils.checkpoint cannot follow the seed. Use train.recompute."
            )
        if x.dim() < 2 or len(x) % len(keys) or not 0 < p < 1:
            raise mistake_at_call(
                f"dropout of {p} on a tensor of shape {list(x.shape)} cannot follow the seed. It needs a "
                "rate below 1, and the rows as the first of two or more axes."
            )
        self._dropouts += 1
        vectors = x.reshape(-1, x.shape[-1])
        places = torch.arange(len(vectors) // len(keys), device=x.device) * KEY_STRIDE
        keys = (keys ^ hashed_key(self._site, self._dropouts, bits=64))[:, None] + places
        dropout = kernels.Dropout(p, keys.flatten())
        dropped = kernels.dropout_add(torch.zeros_like(vectors), vectors, dropout).view(x.shape)
        return x.copy_(dropped) if inplace else dropped


@contextlib.contextmanager
def plain_torch(x: Tensor, row_keys: Tensor | None = None, site: str = "") -> Iterator[None]:
    """Around a plugin's code that computes on `x`. New tensors are made on its device."""
    default_device = contextlib.nullcontext() if x.is_cpu else x.device
    with default_device, PlainOps(x.dtype, row_keys, site):
        yield


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _cast(operands: Any, dtype: torch.dtype) -> Any:
    return tree_map(lambda leaf: leaf.to(dtype) if _is_real(leaf) else leaf, operands)


def _in_one_dtype(operands: Any, dtype: torch.dtype) -> Any:
    are_mixed = len({leaf.dtype for leaf in tree_leaves(operands) if _is_real(leaf)}) > 1
    return _cast(operands, dtype) if are_mixed else operands


def _widened(value: Any) -> Any:
    return torch.float64 if value is torch.float32 else value


def _with_a_backward(args: tuple) -> tuple:
    """cuDNN has none in evaluation mode. Training mode with no dropout computes the same."""
    if isinstance(args[3], bool) and not args[6] and torch.is_grad_enabled():  # `has_biases`, and `train`
        return (*args[:5], 0.0, True, *args[7:])
    return args


def _without_cudnn(rnn: Callable, *args: Any) -> Any:
    """torch then loops over the positions, with a fused kernel for each."""
    with torch.backends.cudnn.flags(enabled=False):
        return rnn(*args)


@functools.cache
def _cudnn_runs_rnns(device: torch.device, dtype: torch.dtype) -> bool:
    """A small GRU against torch's own loop. The first call is in an eager step."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 5, 16), (1, 2, 16), (48, 16), (48, 16), (48,), (48,)]
    x, state, *weights = (
        (0.3 * torch.randn(shape, generator=generator, device="cpu")).to(device, dtype) for shape in shapes
    )
    call = (x, state, weights, True, 1, 0.0, False, False, True)  # one layer with biases, rows first
    try:
        error = (torch.gru(*call)[0] - _without_cudnn(torch.gru, *call)[0]).abs().max().item()
    except RuntimeError:
        error = float("inf")
    if error < 0.05:
        return True
    log.warning("cuDNN's RNN fails its check in %s, so torch's slower loop runs instead.", dtype)
    return False
