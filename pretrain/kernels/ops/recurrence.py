"""The recurrence of Gated DeltaNet, KDA and Mamba-2. A head has a state S of key_dim × value_dim:

    S ← exp(log_decay) S              one decay for the head, or in KDA one for each row of S
    S ← S + β k (v - Sᵀk)ᵀ            the delta rule. Mamba-2 has β k vᵀ
    out = Sᵀq

Under the delta rule, k is first scaled to length 1, and q to length 1 / √key_dim.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pretrain.kernels import chunked
from pretrain.kernels.chunked import Tokens
from pretrain.kernels.gradients import Function
from pretrain.kernels.registry import Call, Kernel, op, primitive
from pretrain.kernels.samples import Samples, samples

RULES = ("gdn", "kda", "mamba2")

# The reference, differentiated by autograd


def plain_recurrence(
    rule: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    resets: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return chunked.forward(Tokens(q, k, v, log_decay, beta, resets), state, rule != "mamba2")


# The primitives. Each rule has its own, so that a run checks only the kernels that it uses.


def _new_state(q: Tensor, v: Tensor, log_decay: Tensor) -> Tensor:
    return log_decay.new_empty(len(q), v.shape[2], q.shape[3], v.shape[3])


def new_results(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), _new_state(q, v, log_decay)


def new_gradients(grad: Tensor, grad_state: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    q, _, v, log_decay = inputs[:4]
    return *(x.new_empty(x.shape) for x in inputs[:5]), _new_state(q, v, log_decay)


def _primitives(rule: str) -> tuple[Kernel, Kernel]:
    """`RULE_forward` and `RULE_backward`. The second needs nothing that the first computed."""
    delta = rule != "mamba2"

    def forward(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        resets: Tensor | None,
        state: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        return chunked.forward(Tokens(q, k, v, log_decay, beta, resets), state, delta)

    def backward(
        grad: Tensor,
        grad_state: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        resets: Tensor | None,
        state: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The gradients of q, k, v, the log-decay, β and the first state."""
        tokens = Tokens(q, k, v, log_decay, beta, resets)
        return chunked.backward(grad, grad_state, tokens, state, delta)  # type: ignore[return-value]

    forward.__name__ = f"{rule}_forward"
    backward.__name__ = f"{rule}_backward"
    # A GPU kernel rounds the states to bf16 for its matmuls, and the decay's gradient is a sum that cancels.
    return primitive(fake=new_results, slack=4)(forward), primitive(fake=new_gradients, slack=8)(backward)


_PRIMITIVES = {rule: _primitives(rule) for rule in RULES}


# The ops


class _Recurrence(Function):
    @staticmethod
    def forward(ctx: Any, rule: str, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*inputs)
        ctx.rule = rule
        return _PRIMITIVES[rule][0](*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_state: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        *grads, grad_first = _PRIMITIVES[ctx.rule][1](grad, grad_state, *inputs)
        return None, *grads, None, None if inputs[-1] is None else grad_first


@op(plain_recurrence)
def recurrence(
    rule: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    resets: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs, shaped as v, and the last state.

    q, k        [rows, positions, key heads, key_dim]; neighbouring heads share a key head
    v           [rows, positions, heads, value_dim]
    log_decay   [rows, positions, heads, 1], or key_dim in place of 1 in KDA; fp32
    beta        [rows, positions, heads], fp32
    resets      [rows, positions], true where a document begins, and so the state is zero
    state       [rows, heads, key_dim, value_dim], fp32; None is zero
    """
    return _Recurrence.apply(rule, q, k, v, log_decay, beta, resets, state)


# Sample calls, on which a backend's kernels are checked


@samples(*(f"{rule}_{direction}" for rule in RULES for direction in ("forward", "backward")))
def _recurrence_samples(make: Samples) -> Iterator[Call]:
    rows = 2
    heads = 4
    key_dim = max(make.width // 4, 1)
    value_dim = max(make.width // 2, 1)
    v = make.strided(rows, make.rows, heads, value_dim)
    grad = make.values(*v.shape)
    beta = 2 * make.sums(rows, make.rows, heads).sigmoid()
    state, grad_state = make.sums(2, rows, heads, key_dim, value_dim)
    for rule in RULES:
        q, k = (make.strided(rows, make.rows, heads if rule == "kda" else 2, key_dim) for _ in range(2))
        log_decay = -0.1 * make.sums(rows, make.rows, heads, key_dim if rule == "kda" else 1).exp()
        for resets in None, make.integers(0, 24, rows, make.rows) == 0:
            for first in None, state:
                yield f"{rule}_forward", q, k, v, log_decay, beta, resets, first
                yield f"{rule}_backward", grad, grad_state, q, k, v, log_decay, beta, resets, first
