"""Every kernel of a device against float64. Needs nothing but torch, Triton and numpy."""

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pretrain import kernels
from pretrain.kernels.check import compare
from pretrain.kernels.choice import BACKENDS
from pretrain.kernels.registry import Kernel, Kernels
from pretrain.kernels.samples import ALIGNED, Samples

Faults = Iterable[str | None]
SKIPPED = "too little GPU memory"
# (rows, width). The widths give attention heads of 48, 128, 64, 8, 256 and 32.
SIZES = (37, 83), ALIGNED, (1040, 128), (1, 1), (130, 512), (0, 64)
# The arguments that have a row for each token or sequence.
BY_ROW = {
    "swiglu_backward": (0, 1),
    "add_rms_norm_forward": (0, 1, 5),
    "norm_rope_forward_": (0, 1),
    "attention_forward": (0, 1, 2),
    "attention_backward": (0, 1, 2, 3, 4, 5),
    "logit_gradient_": (0, 1, 2, 3, 4),
}
IN_FP8 = "quantize", "scaled_matmul_", "scaled_grouped_matmul_", "scaled_grouped_weight_gradient_"
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2}  # of a whole layer, relative to each tensor's norm


def sample_faults(name: str, kernel: Kernel, device: torch.device, dtype: torch.dtype) -> Faults:
    samples = [Samples(device, dtype, *size) for size in (SIZES if device.type == "cuda" else SIZES[:1])]
    calls = [call for sample in samples for call in sample.calls(name) + sample.calls_with_options(name)]
    return [compare(name, kernel, call) for call in calls]


def far_fault(name: str, kernel: Kernel, device: torch.device) -> Faults:
    """Puts a sample behind 2**31 other elements, where a 32-bit offset would wrap round."""

    def at_far_end(*call: Any) -> tuple[Tensor, ...]:
        rows = len(call[0])
        near = {index: call[index] for index in BY_ROW[name]}
        far = {
            index: x.new_empty(2**31 // call[0][0].numel() + rows, *x.shape[1:]) for index, x in near.items()
        }
        for index, x in near.items():
            far[index][-rows:] = x
        results = kernel(*(far.get(index, x) for index, x in enumerate(call)))
        for index, x in near.items():
            x.copy_(far[index][-rows:])
        return tuple(x[-rows:] for x in (results if type(results) is tuple else [results]) if x is not None)

    calls = Samples(device, torch.bfloat16, 8, 256).calls(name)
    call = calls[1 if name in ("add_rms_norm_forward", "norm_rope_forward_") else 0]
    return [compare(name, at_far_end, call)]


def layer(device: torch.device, dtype: torch.dtype, masked: bool) -> Callable[[], dict[str, Tensor]]:
    """A function that runs every op forward and backward, and returns the loss and the gradients."""
    batch = 2
    length = 21
    heads = 4
    size = 16
    vocabulary = 301
    tokens = batch * length
    dim = heads * size
    samples = Samples(device, torch.bfloat16)
    shapes: dict[str, tuple[int, ...]]
    shapes = {"embedding": (vocabulary, dim), "q": (dim, dim), "kv": (dim, dim), "head": (vocabulary, dim)}
    shapes |= {"gate": (3, 24, dim), "up": (3, 24, dim), "down": (3, dim, 24), "gates": (tokens, 2)}
    shapes |= {"norm": (dim,), "query_norm": (size,), "key_norm": (size,)}
    weights = {name: samples.values(*shape) / 8 + (len(shape) == 1) for name, shape in shapes.items()}
    wide = torch.promote_types(dtype, torch.float32)
    weights = {name: x.to(wide if name == "gates" else dtype).requires_grad_() for name, x in weights.items()}
    ids, targets = samples.integers(0, vocabulary, 2, tokens)
    dropout = kernels.Dropout(0.1, samples.integers(0, 2**62, tokens))
    angles = samples.sums(length, size // 2).to(wide)
    first = (
        kernels.document_mask((torch.arange(length) // 9 * 9).repeat(batch, 1).numpy(), device)
        if masked
        else None
    )
    slots = torch.randperm(2 * tokens, generator=samples.generator).view(tokens, 2).to(device)
    counts = torch.tensor([tokens - 5, 0, tokens + 5], device=device)
    scale = torch.tensor(1 / tokens, device=device)
    alone: Any = SimpleNamespace(size=1)
    shard = kernels.VocabularyShard(alone, vocabulary)

    def run() -> dict[str, Tensor]:
        w = SimpleNamespace(**weights)
        rope = (angles.cos(), angles.sin())
        x = kernels.embedding(ids, w.embedding)
        x, normed = kernels.fork_rms_norm(x, w.norm, 1e-5)
        attended: Any = 0
        for norms in (None, None), (w.query_norm, w.key_norm):
            qkv = kernels.joined_linear(normed, [w.q, w.kv])
            q, k, v = kernels.split_heads(qkv, (batch, length, heads, size), 2, norms, 1e-5, *rope)
            attended = attended + kernels.attention(q, k, v, first).view(tokens, dim)
        x, normed = kernels.add_rms_norm(x, attended, w.norm, 1e-5, dropout)
        rows = kernels.permute(normed, slots, 2 * tokens)
        hidden = kernels.joined_swiglu(kernels.joined_grouped_linear(rows, [w.gate, w.up], counts))
        mixed = kernels.combine(kernels.grouped_linear(hidden, w.down, counts), slots, w.gates)
        x = kernels.rms_norm(kernels.dropout_add(x, mixed, dropout), w.norm, 1e-5)
        loss = kernels.head_loss(x, w.head, targets, scale, kernels.CrossEntropy(1e-3), shard).objective
        gradients = torch.autograd.grad(loss, list(weights.values()))
        return {"loss": loss.detach(), **dict(zip(weights, gradients, strict=True))}

    return run


def layer_faults(outputs: dict[str, Tensor], dtype: torch.dtype, masked: bool) -> Faults:
    with Kernels().in_use():
        wanted = layer(torch.device("cpu"), torch.float64, masked)()
    for name, exact in wanted.items():
        error = (outputs[name].cpu() - exact).norm() / exact.norm()
        yield None if error < TOLERANCES[dtype] else f"{name} is off by {error:.1e}"


def training_faults(device: torch.device, dtype: torch.dtype, masked: bool, deterministic: bool) -> Faults:
    """With the kernels that training chooses. torch raises an error if the host waits for the GPU."""
    with kernels.choose("auto", device, dtype, deterministic).in_use():
        run = layer(device, dtype, masked)
        outputs = run()
        watch = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
        watch("error")
        try:
            again = run()
        finally:
            watch("default")
    unequal = [
        f"{name} differs between runs" for name in outputs if not torch.equal(outputs[name], again[name])
    ]
    return [*layer_faults(outputs, dtype, masked), *(unequal if deterministic else [])]


def checks(device: torch.device, kind: str | None = None) -> Iterator[tuple[str, Callable[[], Faults]]]:
    """Each check's title, and a function that returns its faults. `kind` takes another device's backends."""
    offered = {
        backend: importlib.import_module(f"pretrain.kernels.backends.{backend}").load(device)
        for backend in BACKENDS[kind or device.type]
    }
    has_fp8 = device.type == "cpu" or (not torch.version.hip and torch.cuda.get_device_capability() >= (8, 9))
    for dtype in TOLERANCES:
        for backend, named in offered.items():
            for name, kernel in named.items():
                if name in IN_FP8 and not (dtype == torch.bfloat16 and has_fp8):
                    continue
                yield (
                    f"{backend} {name}, {dtype}",
                    functools.partial(sample_faults, name, kernel, device, dtype),
                )
        for masked, deterministic in (False, False), (False, True), (True, False), (True, True):
            title = f"a whole layer, {dtype}, {masked=}, {deterministic=}"
            yield title, functools.partial(training_faults, device, dtype, masked, deterministic)
    if "triton" in offered:
        for name in BY_ROW:
            yield (
                f"{name} past 2**31 elements",
                functools.partial(far_fault, name, offered["triton"][name], device),
            )


def outcome(check: Callable[[], Faults]) -> str | None:
    """Its first fault, or SKIPPED."""
    try:
        return next(filter(None, check()), None)
    except torch.OutOfMemoryError:
        return SKIPPED
    except Exception as error:  # a compiler or driver may raise anything
        return f"{type(error).__name__}: {error}"
