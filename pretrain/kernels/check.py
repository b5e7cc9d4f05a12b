"""Compares a backend's kernel with the plain primitive in float64, on small awkward inputs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from pretrain.comm.coding import encode_
from pretrain.kernels import fp8
from pretrain.kernels.blocks import chosen_blocks
from pretrain.kernels.ops.updates import rates
from pretrain.kernels.reference import ACTIVATIONS, GATED
from pretrain.kernels.registry import PLAIN, Call, Kernel
from pretrain.sharding.code_layout import code_sizes

ALIGNED = 272, 256  # rows and width that span several tiles of each GPU kernel
_FAMILIES = {  # a method of Samples, and the primitives whose calls it makes
    "_products": ("matmul", "matmul_into_"),
    "_stacks": ("symmetric_matmul", "orthogonalize_"),
    "_grouped": ("grouped_matmul", "grouped_weight_gradient_"),
    "_norms": ("dropout_add", "rms_norm_forward", "add_rms_norm_forward", "rms_norm_backward"),
    "_dots": ("row_dots",),
    "_swiglu": tuple(
        f"swiglu_{way}{also}" for way in ("forward", "backward") for also in ("", "_with_maxima")
    ),
    "_layer_norm": ("layer_norm_forward", "add_layer_norm_forward", "layer_norm_backward"),
    "_gate": ("gate_forward", "gate_backward"),
    "_blend": ("blend_forward", "blend_backward"),
    "_gated_rows": ("gated_rows_forward", "gated_rows_backward"),
    "_activations": ("activation_forward", "activation_backward"),
    "_rope": ("norm_rope_forward_", "norm_rope_backward_"),
    "_attention": ("attention_forward",),
    "_attention_gradients": ("attention_backward",),
    "_head": ("logit_statistics", "logit_gradient_", "loss_and_gradient_"),
    "_rows": ("embedding_backward_", "permute", "combine", "combine_backward"),
    "_fp8": ("quantize", "scaled_matmul_", "add_into_"),
    "_updates": ("muon_momentum_", "apply_update_", "adamw_", "sum_of_squares"),
    "_codes": ("decode_weights_",),
}


class Samples:
    """Calls of each primitive, with every flag. By default the sizes are odd, and some inputs strided.

    Where 16 divides the width, everything is contiguous and aligned instead, as it is in a real model.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, rows: int = 37, width: int = 83) -> None:
        self.device, self.dtype, self.rows, self.width = device, dtype, rows, width
        self.aligned = width % 16 == 0
        self.generator = torch.Generator().manual_seed(0)

    def values(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def sums(self, *shape: int) -> Tensor:
        return self.values(*shape, dtype=torch.float32)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)

    def strided(self, *shape: int) -> Tensor:
        return self.values(*shape) if self.aligned else self.values(*shape[:-1], shape[-1] + 3)[..., 1:-2]

    def calls(self, name: str) -> list[Call]:
        for family, names in _FAMILIES.items():
            if name in names:
                return [call[1:] for call in getattr(self, family)() if call[0] == name]
        raise KeyError(f"{name} is not a primitive")

    def calls_with_options(self, name: str) -> list[Call]:
        """With what only some models give: attention's options, a cap, split norms, and so on."""
        if name.startswith("attention_"):
            plain = self.calls("attention_forward")
            calls: list[Call] = [(*call, 0.2, cap) for call in plain[:2] for cap in (None, 1.5)]
            calls.append(self._in_blocks(*plain[1], None, None))
            causal: Call = *(x[:1] for x in plain[0][:3]), None, 0, None, None, None
            for q, k, v, *rest in causal, self._in_blocks(*plain[2], 0.2, 1.5):
                size = max(v.shape[3] // 16 * 8, 3)
                calls.append((q, k, v[..., :size], *rest, size, self.values(q.shape[2])))
            return calls if name == "attention_forward" else [self.backward_of(*call) for call in calls]
        if name == "grouped_matmul":
            forwards = [call for call in self.calls(name) if not call[3]]
            return [(*call, self.values(3, len(call[1]) // 3 * call[1].shape[1])) for call in forwards]
        if name in ("rms_norm_forward", "rms_norm_backward"):
            return [(*self.calls(name)[0], *self.sums(1 + name.endswith("backward"), self.rows))]
        if name in _FAMILIES["_head"]:
            return [(*call, 1.5) for call in self.calls(name)]
        if name in _FAMILIES["_rope"] and (half := self.width // 8):
            at = 4 if name == "norm_rope_forward_" else 5  # where cos and sin are
            return [
                (
                    *call[:at],
                    *(x[:, :half].contiguous() for x in call[at : at + 2]),
                    *call[at + 2 :],
                    2 * half,
                )
                for call in self.calls(name)
                if call[at] is not None
            ]
        return []

    def _products(self) -> Iterator[Call]:
        rows, width, outputs = self.rows, self.width, self.width // 2 + (16 if self.aligned else 4)
        x, weight, grad = self.strided(rows, width), self.values(outputs, width), self.values(rows, outputs)
        yield "matmul", x, weight.T, self.values(outputs), 1.0, 1.0
        yield "matmul", grad, weight, None, 1.0, 0.0
        yield "matmul", grad, weight, x, 0.5, -2.0
        yield "matmul_into_", self.sums(outputs, width), grad.T, x, True
        yield "matmul_into_", self.strided(rows, outputs), x, weight.T, False

    def _stacks(self) -> Iterator[Call]:
        rows, width = self.rows, self.width
        square, stack = self.values(2, rows, rows), self.values(2, rows, width)
        yield "symmetric_matmul", stack, stack.mT, None, 1.0, 0.0
        yield "symmetric_matmul", stack.mT, stack, None, 1.0, 0.0
        yield "symmetric_matmul", stack, stack.mT, square + square.mT, 0.5, -2.0
        short = 48 if self.aligned else 5
        matrices = [*self.sums(2, rows, width), self.values(width, short), self.sums(short, short)]
        yield "orthogonalize_", matrices, [3.4445, -4.775, 2.0315, *4 * [1.875, -1.25, 0.375]], self.dtype

    def _grouped(self) -> Iterator[Call]:
        rows, width, x = self.rows, self.width, self.strided(self.rows, self.width)
        counts = torch.tensor([rows // 3, 0, rows - rows // 3], device=self.device)
        # The copy engine takes joined weights only in whole tiles.
        for parts, outputs in enumerate(
            (width // 2 + 16, width) if self.aligned else 2 * [width // 2 + 4], 1
        ):
            experts, grad = self.values(3 * parts, outputs, width), self.values(rows, parts * outputs)
            yield "grouped_matmul", x, experts, counts, False
            yield "grouped_matmul", grad, experts, counts, True
            yield "grouped_weight_gradient_", self.sums(*experts.shape), grad, x, counts

    def _norms(self) -> Iterator[Call]:
        rows, width = self.rows, self.width
        x, other, grad = self.strided(rows, width), self.values(rows, width), self.values(width, rows).T
        weight, keys = self.values(width), self.integers(-(2**63), 2**63 - 1, rows)
        yield "dropout_add", x, other, 0.3, keys
        yield "dropout_add", grad, None, 0.3, keys
        yield "rms_norm_forward", x, weight, 0.1
        yield "add_rms_norm_forward", x, other, weight, 0.1, 0.0, None
        yield "add_rms_norm_forward", other, x, weight, 0.1, 0.3, keys
        yield "rms_norm_backward", grad, None, x, weight, 0.1, self.sums(width)
        yield "rms_norm_backward", grad, other, x, weight, 0.1, self.sums(width)

    def _dots(self) -> Iterator[Call]:
        a, b = self.strided(2, self.rows, self.width), self.values(2, self.rows, self.width)
        yield "row_dots", a, b
        yield "row_dots", b, a, self.values(self.width)

    def _swiglu(self) -> Iterator[Call]:
        joined = 4 * self.values(self.rows, 2 * self.width)
        for also in "", "_with_maxima":
            yield f"swiglu_forward{also}", joined
            yield f"swiglu_backward{also}", self.strided(self.rows, self.width), joined

    def _activations(self) -> Iterator[Call]:
        for kind in ACTIVATIONS:
            x = 4 * self.values(self.rows, (1 + (kind in GATED)) * self.width)
            yield "activation_forward", x, kind, 3.0
            yield "activation_backward", self.strided(self.rows, self.width), x, kind, 3.0

    def _layer_norm(self) -> Iterator[Call]:
        rows, width = self.rows, self.width
        x, grad, weight = self.strided(rows, width).add_(2), self.values(width, rows).T, self.values(width)
        other, bias, keys = self.values(rows, width), self.values(width), self.integers(0, 2**63 - 1, rows)
        yield "layer_norm_forward", x, weight, bias, 0.1
        yield "add_layer_norm_forward", x, other, weight, bias, 0.1, 0.0, None
        yield "add_layer_norm_forward", other, x, weight, bias, 0.1, 0.3, keys
        for past in None, other:
            yield "layer_norm_backward", grad, past, x, weight, 0.1, self.sums(width), self.sums(width)

    def _gate(self) -> Iterator[Call]:
        x, gate = self.values(self.rows, self.width), self.strided(self.rows, self.width).mul_(4)
        yield "gate_forward", x, gate
        yield "gate_backward", self.strided(self.rows, self.width), x, gate

    def _blend(self) -> Iterator[Call]:
        rows, width = self.rows, self.width
        inputs = self.strided(rows, 2 * width), self.values(1), self.values(1)
        grads = self.values(rows, 2 * width).tensor_split(2, 1)  # as a concatenation hands them back
        yield "blend_forward", *inputs
        yield "blend_backward", *grads, *inputs, self.sums(1), self.sums(1)

    def _gated_rows(self) -> Iterator[Call]:
        rows, size = self.rows, -(-self.width // 4)
        rest = self.strided(2, rows, 3), self.integers(-2, 13, 2, rows), self.strided(11, 3 * size), 1.5
        yield "gated_rows_forward", self.values(2, rows, 5, size)[:, :, 2:], *rest
        yield "gated_rows_backward", self.strided(2, rows, 3, size), *rest

    def _fp8(self) -> Iterator[Call]:
        """The values span so many powers of two that some underflow."""
        rows, width = self.rows, self.width
        x = self.strided(rows, width) * 2.0 ** self.integers(-40, 3, rows, width).to(self.dtype)
        maxima = torch.nn.functional.pad(x.abs().float().flatten(), (0, fp8.MAXIMA)).topk(fp8.MAXIMA).values
        counts = torch.ones(2, dtype=torch.float64, device=self.device)
        for gradient in False, True:
            yield "quantize", x, None, gradient, counts.clone()
            yield "quantize", x, maxima.flip(0), gradient, counts.clone()
            a, _, a_scale = PLAIN["quantize"](self.values(rows, width), None, gradient, counts.clone())
            b, _, b_scale = PLAIN["quantize"](self.values(48, width), None, False, counts.clone())
            yield "scaled_matmul_", self.values(len(a), 48), a, b, a_scale, b_scale, not gradient
        yield "add_into_", self.sums(rows, width), x

    def _rope(self) -> Iterator[Call]:
        rows, half = self.rows, self.width // 4 + (not self.aligned)
        x, grad = self.strided(2, rows, 3, 2 * half), self.values(2, 3, rows, 2 * half).transpose(1, 2)
        weight, angles = self.values(2 * half), self.sums(rows, half)
        rope = angles.cos(), angles.sin()

        def some_heads() -> Tensor:
            return self.values(2, rows, 5, 2 * half)[:, :, 1:4]

        in_place = some_heads()
        yield "norm_rope_forward_", in_place, in_place, None, 0.1, *rope
        yield "norm_rope_forward_", self.values(*x.shape), x, None, 0.1, *rope
        yield "norm_rope_backward_", some_heads(), grad, None, None, 0.1, *rope, self.sums(0)
        for turn in rope, (None, None):
            yield "norm_rope_forward_", self.values(*x.shape), some_heads(), weight, 0.1, *turn
            yield (
                "norm_rope_backward_",
                some_heads(),
                grad,
                some_heads(),
                weight,
                0.1,
                *turn,
                self.sums(2 * half),
            )

    def _attention(self) -> Iterator[Call]:
        queries, size = self.rows, (self.width + 15) // 16 * 8
        q = self.values(2, queries, 4, size)
        documents = (self.integers(0, 12, 2, queries) == 0) * torch.arange(queries, device=self.device)
        first = documents.cummax(1).values.int() if queries else None
        window = (torch.arange(queries, device=self.device) - 3).int().expand(2, -1)
        # Causal; documents; a cache of earlier keys; a ring's earlier block, seen whole or by some only.
        masks = (
            (queries, None, 0),
            (queries, first, 0),
            (queries + 9, None, 9),
            (queries // 2 + 1, None, queries),
            (queries // 2 + 1, window, 99),
        )
        for keys, first, offset in masks:
            k, v = self.values(2, keys, 2, size), self.strided(2, keys, 2, size)
            yield "attention_forward", q, k, v, first, offset
        q, k, v = self.values(2, queries, 8, size).split_with_sizes([4, 2, 2], 2)  # one joined projection
        for _, first, offset in masks[:2]:
            yield "attention_forward", q, k, v, first, offset
        k, v = self.values(2, 2, queries + 9, 2, size)[:, :, 1 : queries + 3]  # a cache, with room to spare
        for first in None, window:
            yield "attention_forward", q, k, v, first, 2

    def _in_blocks(self, q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, *rest: Any) -> Call:
        """Of one sequence. Blocks are shorter where they must fit in its documents."""
        block = k.shape[1] // 4 + 1 if first is None else 5
        chosen = chosen_blocks(q, k, first, block, 2) if q.shape[1] else q.new_empty(2, 4, 1, 0).int()
        return q[1:], k[1:], v[1:], chosen[1:].clone(), *rest, block

    def backward_of(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Call:
        out, lse = PLAIN["attention_forward"](q.double(), k.double(), v.double(), *rest)
        return self.strided(*out.shape), q, k, v, out.to(q.dtype), lse.float(), *rest[:6]  # not the sinks

    def _attention_gradients(self) -> Iterator[Call]:
        for _, *call in self._attention():
            yield "attention_backward", *self.backward_of(*call)

    def _head(self) -> Iterator[Call]:
        rows, width = self.rows, self.width
        vocabulary = 33 * width if self.aligned else width
        logits, targets = self.strided(rows, vocabulary), self.integers(-9, vocabulary + 9, rows)
        yield "logit_statistics", logits, targets
        yield "logit_gradient_", logits, targets, logits.float().logsumexp(1), *self.sums(2, rows)
        padded = torch.nn.functional.pad(self.values(rows, vocabulary - 1), (0, 1))
        yield "loss_and_gradient_", padded, vocabulary - (width > 1), targets, self.sums(rows), 0.1

    def _rows(self) -> Iterator[Call]:
        rows, width, x = self.rows, self.width, self.strided(self.rows, self.width)
        yield "embedding_backward_", self.sums(11, width), x, self.integers(-2, 13, rows)
        dropped = rows // 4
        slots = (torch.randperm(2 * rows, generator=self.generator) - dropped).clamp_min(-1).view(rows, 2)
        slots, y, gates = slots.to(self.device), self.strided(2 * rows - dropped, width), self.sums(rows, 2)
        yield "permute", x, slots, len(y)
        yield "combine", y, slots, gates
        yield "combine", y, slots, None
        yield "combine_backward", x, y, slots, gates

    def _updates(self) -> Iterator[Call]:
        def flat() -> Tensor:
            skipped = int(not self.aligned)
            return self.sums(self.rows * self.width + skipped)[skipped:]

        now = rates(self.device, 0.5, 0.3, 3, (0.8, 0.9), 0.9)
        for nesterov in True, False:
            yield "muon_momentum_", flat(), flat(), now, nesterov
        for copy in False, True:
            update = flat().to(self.dtype) if copy else flat()
            yield "apply_update_", flat(), update, now, 0.5, 2.0, 0.7, flat().bfloat16() if copy else None
            state, constants = (flat(), flat(), flat(), flat().square()), (0.5, 0.8, 0.9, 0.01, 0.2)
            yield "adamw_", *state, now, *constants, flat().bfloat16() if copy else None
        yield "sum_of_squares", flat()

    def _codes(self) -> Iterator[Call]:
        """Three shards, whose blocks differ in their scale, and so in their windows."""
        runs = -(-self.rows * self.width // 64)
        scales = 2.0 ** (torch.arange(runs) // 8 % 40 - 20)
        shards = (torch.randn(3, runs, 64, generator=self.generator) * scales[:, None]).bfloat16().flatten(1)
        codes = torch.empty(3, sum(code_sizes(64 * runs)), dtype=torch.uint8)
        for code, shard in zip(codes, shards, strict=True):
            encode_(code, shard)
        bits = torch.zeros(shards.shape, dtype=torch.int16, device=self.device)
        yield "decode_weights_", bits, codes.to(self.device)


def _in_float64(value: Any) -> Any:
    """A tensor is always copied, so that the reference and the kernel never write to the same one."""
    if isinstance(value, torch.dtype):
        return torch.float64
    if not isinstance(value, Tensor):
        return value
    return value.to(torch.float64 if value.is_floating_point() else value.dtype, copy=True)


def _outcome(kernel: Kernel, call: Call) -> list[Tensor] | None:
    """The results, then the arguments, which a kernel may have written to."""
    result = kernel(*call)
    if result is NotImplemented:
        return None
    return [value for value in tree_leaves((result, call)) if isinstance(value, Tensor)]


def compare(name: str, kernel: Kernel, call: Call) -> str | None:
    """What is wrong with the kernel's answer to this call, if anything."""
    # By identity, so that one tensor given twice stays one.
    doubled = {id(value): _in_float64(value) for value in tree_leaves(call)}
    wanted = _outcome(PLAIN[name], tree_map(lambda value: doubled[id(value)], call))
    found = _outcome(kernel, call)
    if wanted is None or found is None:
        return None
    coarse_inputs = any(x.dtype.itemsize == 2 for x in found) and not name.endswith(("update_", "adamw_"))
    for got, exact in zip(found, wanted, strict=True):
        if got.shape != exact.shape:
            return f"shape {tuple(got.shape)} instead of {tuple(exact.shape)}"
        if not got.is_floating_point():
            if not torch.equal(got, exact):
                return f"{int((got != exact).sum())} wrong integers among {got.numel()}"
            continue
        tolerance = 2e-2 if coarse_inputs or got.dtype.itemsize == 2 else 2e-5
        if name == "quantize":  # a cast has one right answer
            tolerance = 0
        if name == "attention_backward":  # tensor cores take rounded probabilities, and early rows are large
            tolerance *= 4
        got, exact = got.double(), exact.double()
        size = exact.nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num().item()
        if not torch.allclose(got, exact, rtol=tolerance, atol=tolerance * max(size, 0.1)):
            error = (got - exact)[got != exact].abs().max()
            return f"an error of {error:.2g} among values of about {size:.2g}"
    return None


def flags_of(call: Call) -> str:
    """Which arguments are given. A kernel is compiled for each such pattern."""
    return "".join("0" if value is None else "1" for value in call).rstrip("0")  # options may be left out


def disagreement(
    name: str, kernel: Kernel, device: torch.device, dtype: torch.dtype, odd: bool = True, flags: str = ""
) -> str | None:
    """Tries the samples with these `flags`, or all if none has them."""
    samples = [Samples(device, dtype)] if odd else []
    if device.type == "cuda":  # Triton compiles other code for aligned sizes
        samples.append(Samples(device, dtype, *ALIGNED))
    calls = [call for each in samples for call in each.calls(name)]
    if all(flags_of(call) != flags for call in calls):
        calls += [call for each in samples for call in each.calls_with_options(name)]
    alike = [call for call in calls if flags_of(call) == flags]
    faults = (compare(name, kernel, call) for call in alike or calls)
    return next(filter(None, faults), None)
