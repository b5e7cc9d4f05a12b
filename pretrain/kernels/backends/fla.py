"""The recurrences of flash-linear-attention (the package `fla-core`), where it is installed.

Only its public functions are called, so backward runs their forward once more, and keeps nothing between.
They get no `cu_seqlens`, which the host would have to read: a document begins with a decay that leaves
nothing of the state. So shapes are static, and a CUDA graph can hold the calls.
"""

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from pretrain.arch.fla import fla_lacks, suits_fla
from pretrain.kernels.ops.recurrence import RULES
from pretrain.kernels.registry import Backend, current

log = logging.getLogger("pretrain")

FLA = Backend()
FORGET = -30.0  # leaves 1e-13. A lower one would cost the decays' running sum more of its digits


def load(device: torch.device) -> Backend:
    """It takes seconds to import, so that waits for the first call."""
    return Backend() if fla_lacks() else FLA


@functools.cache
def say_if_missing() -> None:
    if lacking := fla_lacks():
        log.info("The recurrent layers run in plain torch. Their faster kernels need %s.", lacking)


def _takes(q: Tensor, v: Tensor) -> bool:
    """Its kernels are autotuned, so two runs may differ, and they would round fp32 to TF32.

    They are also compiled and tuned for each number of rows. In generation, that falls whenever a row ends.
    """
    is_generating = q.shape[1] == 1
    fits = suits_fla(q.shape[3], v.shape[3]) and v.numel() > 0 and not is_generating
    return fits and q.dtype == torch.bfloat16 and not current().deterministic


def _arguments(
    rule: str, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, resets: Tensor | None
) -> dict[str, Tensor]:
    if resets is not None:
        log_decay = log_decay.masked_fill(resets[..., None, None], FORGET)
    g = log_decay if rule == "kda" else log_decay[..., 0]
    if rule != "mamba2":
        return {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    q, k = (x.unsqueeze(3).expand(-1, -1, -1, v.shape[2] // x.shape[2], -1).flatten(2, 3) for x in (q, k))
    return {"q": q, "k": k, "v": (v * beta[..., None]).to(v.dtype), "g": g}


def _run(rule: str, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    if rule == "mamba2":
        from fla.ops.simple_gla import chunk_simple_gla

        return chunk_simple_gla(**arguments, scale=1.0, output_final_state=True)
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    chunked = chunk_kda if rule == "kda" else chunk_gated_delta_rule
    return chunked(**arguments, output_final_state=True, use_qk_l2norm_in_kernel=True)


def _declare(rule: str) -> None:
    def forward(q: Tensor, k: Tensor, v: Tensor, *gates_and_state: Any) -> Any:
        if not _takes(q, v):
            return NotImplemented
        *gates, state = gates_and_state
        return _run(rule, _arguments(rule, q, k, v, *gates) | {"initial_state": state})

    def backward(grad: Tensor, grad_state: Tensor, *inputs: Any) -> Any:
        q, k, v, log_decay, beta, resets, state = inputs
        if not _takes(q, v):
            return NotImplemented
        arguments = _arguments(rule, q, k, v, log_decay, beta, resets)
        arguments["initial_state"] = torch.zeros_like(grad_state) if state is None else state
        leaves = {name: x.detach().requires_grad_() for name, x in arguments.items()}
        with torch.enable_grad():
            found = torch.autograd.grad(_run(rule, leaves), list(leaves.values()), (grad, grad_state))
        grads = dict(zip(leaves, found, strict=True))
        grads["g"] = grads["g"].view(log_decay.shape)
        if resets is not None:
            grads["g"] = grads["g"].masked_fill(resets[..., None, None], 0)
        if rule == "mamba2":  # back through `_arguments`
            for name in "q", "k":
                grads[name] = grads[name].unflatten(2, (q.shape[2], -1)).sum(3)
            grads["beta"] = (grads["v"] * v).sum(3, dtype=beta.dtype)
            grads["v"] = (grads["v"] * beta[..., None]).to(v.dtype)
        return tuple(grads[name].contiguous() for name in ("q", "k", "v", "g", "beta", "initial_state"))

    FLA[f"{rule}_forward"] = forward
    FLA[f"{rule}_backward"] = backward


for _rule in RULES:
    _declare(_rule)
