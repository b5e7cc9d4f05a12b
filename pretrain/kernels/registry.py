"""Which kernel runs a primitive: the first of the current choice that takes the call, or else plain torch."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

Kernel = Callable[..., Any]
Call = tuple[Any, ...]
K = TypeVar("K", bound=Kernel)


class Kernels:
    """One choice of kernels. An engine owns one, and makes it `current` for its thread while it computes.

    `offered` has each primitive's kernels, the best first. `is_valid` judges one when it is first needed for
    a kind of call, so that a run checks and compiles only what it uses.
    """

    def __init__(
        self,
        tuned: bool = False,
        device: torch.device | None = None,
        deterministic: bool = False,
        offered: Mapping[str, Sequence[Kernel]] | None = None,
        is_valid: Callable[[str, Kernel, Call], bool] = lambda name, kernel, call: True,
    ) -> None:
        self.tuned = tuned
        self.deterministic = deterministic
        self.offered = offered or {}
        self._device = device
        self._on_gpu = device is not None and device.type == "cuda"
        self._is_valid = is_valid
        self._by_kind: dict[tuple, dict[Kernel, bool | None]] = {}  # None: not judged yet

    @functools.cached_property
    def for_varying_shapes(self) -> "Kernels":
        """For evaluation and sampling: the same choice, without kernels that are slow on each new shape."""
        offered = {
            name: [kernel for kernel in kernels if kernel not in _planning_kernels]
            for name, kernels in self.offered.items()
        }
        return Kernels(self.tuned, self._device, self.deterministic, offered, self._is_valid)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Backward stays on this thread too: a GPU's own autograd thread would not see the choice."""
        before = _thread.kernels
        _thread.kernels = self
        try:
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            _thread.kernels = before

    def run(self, name: str, call: Call) -> Any:
        first = call[0][0] if type(call[0]) is list else call[0]
        kind = name, first.dtype, first.is_cuda, *map(type, call)
        if name in _options_at:
            kind += tuple(map(type, call[_options_at[name]]))
        if (kernels := self._by_kind.get(kind)) is None:
            serves = first.is_cuda == self._on_gpu and first.dtype != torch.float64
            kernels = self._by_kind[kind] = dict.fromkeys(self.offered.get(name, ()) if serves else ())
        for kernel, valid in kernels.items():
            if valid is None:
                valid = kernels[kernel] = self._is_valid(name, kernel, call)
            if valid and (result := kernel(*call)) is not NotImplemented:
                return result
        return PLAIN[name](*call)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.kernels: Kernels | None = None


class Backend(dict[str, Kernel]):
    """A backend's kernels, by the names of the primitives that they replace."""

    def kernel(self, function: K) -> K:
        """Declare a kernel. It has its primitive's name and arguments."""
        self[function.__name__] = function
        return function


_thread = _Thread()
_outside_engines = Kernels()  # plain torch
PLAIN: dict[str, Kernel] = {}
TOLERANCES: dict[str, tuple[float, bool]] = {}  # `slack` and `exact_in_fp32`
_options_at: dict[str, int] = {}  # of the primitives that take a named tuple of options, its place
_planning_kernels: set[Kernel] = set()
_REAL = Tensor, nn.Parameter
_is_compiling = torch.compiler.is_dynamo_compiling
_has_grad = torch.is_grad_enabled
_modes = torch._C._len_torch_dispatch_stack
_is_profiled = torch.autograd._profiler_enabled
_library = torch.library.Library("pretrain", "DEF")


def current() -> Kernels:
    return _thread.kernels or _outside_engines


def plans_each_shape(kernel: K) -> K:
    """Declare that a kernel's first call with each shape is slow, so that it pays only in training."""
    _planning_kernels.add(kernel)
    return kernel


def op(plain: Kernel) -> Callable[[K], K]:
    """Declare an op's tuned form. `train.kernels=reference` runs `plain` in its place."""

    def declare(tuned: K) -> K:
        @functools.wraps(tuned)
        def either(*arguments: Any, **named: Any) -> Any:
            return (tuned if current().tuned else plain)(*arguments, **named)

        return cast(K, either)

    return declare


def no_result(*arguments: object) -> None:
    """The fake of a primitive that only writes to its arguments."""


def flat_arguments(call: Call) -> Call:
    """With any named tuple of options unpacked, since torch's ops take none."""
    flat: list[Any] = []
    for value in call:
        flat.extend(value if isinstance(value, tuple) else [value])
    return tuple(flat)


def _flat_prototype(plain: Kernel) -> tuple[Kernel, Callable[[Call], Call]]:
    """A function with the signature of `flat_arguments`, and the inverse of that."""
    signature = inspect.signature(plain)
    parameters = list(signature.parameters.values())
    at = next(
        (at for at, parameter in enumerate(parameters) if hasattr(parameter.annotation, "_fields")), None
    )
    if at is None:
        return plain, lambda call: call
    _options_at[plain.__name__] = at
    options = parameters[at].annotation
    fields = inspect.signature(options).parameters.values()
    end = at + len(fields)

    def prototype() -> None: ...

    flat = [*parameters[:at], *fields, *parameters[at + 1 :]]
    prototype.__signature__ = signature.replace(parameters=flat)  # type: ignore[attr-defined]
    return prototype, lambda call: (*call[:at], options(*call[at:end]), *call[end:])


def primitive(
    *mutated: str, fake: Kernel | None = None, slack: float = 1.0, exact_in_fp32: bool = False
) -> Callable[[K], K]:
    """Declare a primitive by its plain version. `mutated` names the arguments that it writes to.

    `fake` gives the results' shapes where the plain version reads values or holds large temporaries.
    `slack` multiplies the tolerance of a kernel's check. With `exact_in_fp32`, its fp32 results get fp32's
    tolerance even if some arguments are bf16.

    A backend replaces a primitive by name. It takes the same positional arguments, with any strides and size,
    0 included; computes in fp32; and returns new contiguous tensors, or NotImplemented to decline a call.
    `grad_weight` is a contiguous fp32 sum that is added to. Options come last and default to None, so that a
    model without them neither compiles nor checks them.
    """

    def declare(plain: K) -> K:
        name = plain.__name__
        prototype, packed = _flat_prototype(plain)

        def dispatched(*call: Any) -> Any:
            with torch.no_grad():
                return current().run(name, packed(call))

        def faked(*call: Any) -> Any:
            return (fake or plain)(*packed(call))

        PLAIN[name] = plain
        TOLERANCES[name] = slack, exact_in_fp32
        _library.define(name + torch.library.infer_schema(prototype, mutates_args=mutated))
        _library.impl(name, dispatched, "CompositeExplicitAutograd")
        torch.library.register_fake(f"pretrain::{name}", faked, lib=_library)
        library_op = getattr(torch.ops.pretrain, name).default

        @functools.wraps(plain)
        def run(*call: Any, **named: Any) -> Any:
            # The dispatcher costs host time, but tracers, profilers and fake tensors see nothing else.
            if named or _is_compiling():
                return library_op(*flat_arguments(call), **named)
            first = call[0][0] if type(call[0]) is list else call[0]
            if type(first) not in _REAL or first.is_meta or _has_grad() or _modes() or _is_profiled():
                return library_op(*flat_arguments(call))
            return (_thread.kernels or _outside_engines).run(name, call)

        return cast(K, run)

    return declare
