"""The recurrence of `ops/recurrence.py` as matmuls over chunks of positions, in plain torch.

Within a chunk (arXiv 2406.06484, 2412.06464), with G the running sum of the log-decay and S the state
that enters:

    P(X)_ij = Σ_c X_ic K_jc exp(G_ic - G_jc)     for j ≤ i in one document, and otherwise 0
    R = exp(G)                                   or 0, once a new document has begun
    N = (I + β · strictly_lower(P(K)))⁻¹ β (V - (K R) S)     what each token writes; β V with no delta rule
    O = (Q R) S + P(Q) N
    S ← R_last S + K̃ᵀ N                          where K̃_j = K_j exp(G_last - G_j)

Only N and S go from chunk to chunk. The rest is batched over a block of chunks. Backward computes each block
anew, so its temporaries do not grow with the sequence.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.precision import upcast

CHUNK = 64
FEATURE_CHUNK = 16  # a decay for each feature takes chunk × chunk × key_dim exponentials
CHUNKS_IN_BLOCK = 16
L2_EPS = 1e-6


class Tokens(NamedTuple):
    """The recurrence's inputs, each [rows, positions, ...]."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor
    resets: Tensor | None

    @property
    def chunk(self) -> int:
        return CHUNK if self.log_decay.shape[3] == 1 else FEATURE_CHUNK

    def blocks(self) -> list[slice]:
        size = self.chunk * CHUNKS_IN_BLOCK
        return [slice(start, start + size) for start in range(0, self.q.shape[1], size)]

    def at(self, positions: slice) -> "Tokens":
        return Tokens(*(x if x is None else x[:, positions] for x in self))  # type: ignore[arg-type]


def _inverse_length(x: Tensor) -> Tensor:
    return (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()


class Block:
    """Tensors here are [chunks, rows, key heads, heads for each key head or 1, chunk, features]."""

    def __init__(self, tokens: Tokens, delta: bool) -> None:
        self.delta = delta
        self.length = tokens.q.shape[1]
        self.key_heads = tokens.q.shape[2]
        self.chunk = min(tokens.chunk, self.length)
        self.q, self.k, self.v, log_decay = map(self.chunked, tokens[:4])
        self.beta = self.chunked(tokens.beta[..., None])
        if delta:
            self.q_scale = _inverse_length(self.q)
            self.k_scale = _inverse_length(self.k)
            self.q = self.q * (self.q_scale * self.q.shape[-1] ** -0.5)
            self.k = self.k * self.k_scale
        self._make_decays(log_decay, tokens.resets)
        self.k_left = self.k * self.left  # K̃
        if delta:
            self.k_scores = self._scores(self.k).tril(-1)
            identity = torch.eye(self.chunk, dtype=self.k.dtype, device=self.k.device)
            self.inverse = torch.linalg.solve_triangular(
                self.beta * self.k_scores, identity, upper=False, unitriangular=True
            )
            solve = self.inverse * self.beta.mT
            self.u = solve @ self.v
            self.w = solve @ (self.k * self.kept)
        else:
            self.u = self.beta * self.v

    def chunked(self, x: Tensor) -> Tensor:
        """From [rows, positions, heads, features]. The zeros that fill the last chunk change no state."""
        x = F.pad(upcast(x), (0, 0, 0, 0, 0, -self.length % self.chunk))
        x = x.unflatten(2, (self.key_heads, -1)).unflatten(1, (-1, self.chunk))
        return x.permute(1, 0, 3, 4, 2, 5).contiguous()

    def unchunked(self, x: Tensor) -> Tensor:
        return x.permute(1, 0, 4, 2, 3, 5).flatten(3, 4).flatten(1, 2)[:, : self.length]

    def _make_decays(self, log_decay: Tensor, resets: Tensor | None) -> None:
        visible = log_decay.new_ones(self.chunk, self.chunk, dtype=torch.bool).tril()
        if resets is not None:
            resets = F.pad(resets, (0, -self.length % self.chunk)).unflatten(1, (-1, self.chunk))
            document = resets.cumsum(2).transpose(0, 1)[:, :, None, None, :, None]
            visible = visible & (document == document.mT)
        self.summing = visible.to(log_decay.dtype)
        total = self.summing @ log_decay  # G, from the start of the chunk or of the document
        # Masked before exp, since a hidden pair's exponent may overflow.
        exponents = total.unsqueeze(-2) - total.unsqueeze(-3)
        self.between = exponents.masked_fill_(~visible[..., None], -torch.inf).exp_()  # [..., i, j, features]
        self.left = self.between[..., -1, :, :]  # of a token's write, at the chunk's end
        self.kept = total.exp()  # R: of the state that entered, at each token
        if resets is not None:
            self.kept = self.kept.masked_fill(document > 0, 0)
        self.kept_at_end = self.kept[..., -1, :, None]

    def _scores(self, x: Tensor) -> Tensor:
        """P(x)"""
        if self.between.shape[-1] == 1:
            return (x @ self.k.mT) * self.between[..., 0]
        return ((self.between * self.k.unsqueeze(-3)) @ x.unsqueeze(-1))[..., 0]

    def _scores_backward(self, grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of x and of the keys in P(x), for each head."""
        if self.between.shape[-1] == 1:
            grad = grad * self.between[..., 0]
            return grad @ self.k, grad.mT @ x
        grad = grad[..., None] * self.between
        return (grad * self.k.unsqueeze(-3)).sum(-2), (grad * x.unsqueeze(-2)).sum(-3)

    def scan(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The state that enters each chunk, N, and the state after the last."""
        states = []
        writes = []
        for chunk, written in enumerate(self.u):
            if self.delta:
                written = written - self.w[chunk] @ state
            states.append(state)
            writes.append(written)
            state = torch.addcmul(self.k_left[chunk].mT @ written, self.kept_at_end[chunk], state)
        return torch.stack(states), torch.stack(writes), state

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        states, writes, state = self.scan(state)
        return self.unchunked((self.q * self.kept) @ states + self._scores(self.q) @ writes), state

    def _scan_back(self, grad: Tensor, grad_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the state that leaves each chunk, of N, and of the state before the first."""
        grad_writes = self._scores(self.q).mT @ grad
        grad_states = (self.q * self.kept).mT @ grad  # the outputs' part, until its chunk has used it
        for chunk in reversed(range(len(grad))):
            grad_writes[chunk] += self.k_left[chunk] @ grad_state
            entering = torch.addcmul(grad_states[chunk], self.kept_at_end[chunk], grad_state)
            if self.delta:
                entering -= self.w[chunk].mT @ grad_writes[chunk]
            grad_states[chunk] = grad_state
            grad_state = entering
        return grad_states, grad_writes, grad_state

    def backward(self, grad: Tensor, grad_state: Tensor, state: Tensor) -> tuple[list[Tensor], Tensor]:
        """The gradients of q, k, v, the log-decay and β; and that of the state which entered."""
        grad = self.chunked(grad)
        states, writes, _ = self.scan(state)
        grad_states, grad_writes, grad_state = self._scan_back(grad, grad_state)

        # A key is read (times exp G) and written (times exp -G), which G's gradient must tell apart.
        grad_q, grad_k_written = self._scores_backward(grad @ writes.mT, self.q)
        grad_q += (grad @ states.mT) * self.kept
        grad_k_left = (writes @ grad_states.mT) * self.left
        grad_k_written += grad_k_left
        grad_k_read = torch.zeros_like(grad_q)
        if self.delta:
            grad_writes = self.inverse.mT @ grad_writes
        grad_beta = (grad_writes * self.v).sum(-1, keepdim=True)
        if self.delta:
            grad_k_read -= (grad_writes @ states.mT) * self.kept
            grad_scores = -(grad_writes @ writes.mT).tril(-1)
            read, written = self._scores_backward(grad_scores, self.beta * self.k)
            grad_k_read += read
            grad_k_written += written
            grad_beta += (grad_k_read * self.k).sum(-1, keepdim=True)
            grad_k_read *= self.beta

        grad_total = self.q * grad_q + self.k * (grad_k_read - grad_k_written)
        grad_total[..., -1, :] += (self.k * grad_k_left).sum(-2)
        grad_total[..., -1, :] += self.kept_at_end[..., 0] * (states * grad_states).sum(-1)
        grad_log_decay = self.summing.mT @ grad_total.sum_to_size(self.kept.shape)

        grad_q = grad_q.sum_to_size(self.q.shape)
        grad_k = (grad_k_read + grad_k_written).sum_to_size(self.k.shape)
        if self.delta:
            root = self.q.shape[-1] ** 0.5
            grad_q = _through_length(grad_q / root, self.q * root, self.q_scale)
            grad_k = _through_length(grad_k, self.k, self.k_scale)
        grads = grad_q, grad_k, self.beta * grad_writes, grad_log_decay
        return [*map(self.unchunked, grads), self.unchunked(grad_beta)[..., 0]], grad_state


def _through_length(grad: Tensor, unit: Tensor, scale: Tensor) -> Tensor:
    return scale * (grad - unit * (grad * unit).sum(-1, keepdim=True))


def _grouped(state: Tensor | None, tokens: Tokens) -> Tensor:
    """[rows, key heads, heads for each, key_dim, value_dim]. None is a state of zeros."""
    rows, _, key_heads, key_dim = tokens.q.shape
    if state is None:
        state = tokens.log_decay.new_zeros(rows, tokens.v.shape[2], key_dim, tokens.v.shape[3])
    return state.unflatten(1, (key_heads, -1))


def forward(tokens: Tokens, state: Tensor | None, delta: bool) -> tuple[Tensor, Tensor]:
    out = tokens.v.new_empty(tokens.v.shape)
    state = _grouped(state, tokens)
    for positions in tokens.blocks():
        out[:, positions], state = Block(tokens.at(positions), delta).forward(state)
    return out, state.flatten(1, 2).clone(memory_format=torch.contiguous_format)


def backward(
    grad: Tensor, grad_state: Tensor, tokens: Tokens, state: Tensor | None, delta: bool
) -> tuple[Tensor, ...]:
    blocks = tokens.blocks()
    states = [_grouped(state, tokens)]
    for positions in blocks[:-1]:
        states.append(Block(tokens.at(positions), delta).scan(states[-1])[2])
    grads = [x.new_empty(x.shape) for x in tokens[:5]]
    grad_state = _grouped(grad_state, tokens)
    for positions in reversed(blocks):
        block = Block(tokens.at(positions), delta)
        parts, grad_state = block.backward(grad[:, positions], grad_state, states.pop())
        for whole, part in zip(grads, parts, strict=True):
            whole[:, positions] = part
        del block, parts  # or two blocks' temporaries would be alive at once
    return *grads, grad_state.flatten(1, 2).clone(memory_format=torch.contiguous_format)
