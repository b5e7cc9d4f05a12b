"""A plugin's module makes parameters as any `nn.Module` does. The run's tensors then take their places."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pretrain.plugins.blame import mistake_in
from pretrain.registry import resolve

if TYPE_CHECKING:
    from pretrain.model.parts import Parts

# What is not saved must not follow `train.seed`, or a model's weights would need the seed that trained them.
CONSTANTS_SEED = 0
MOST_AXES = 4  # that a checkpoint holds


class Slot(NamedTuple):
    """Where a module keeps a parameter or a buffer."""

    holder: nn.Module
    store: str  # _parameters or _buffers
    key: str


class Own(NamedTuple):
    tensor: Tensor
    slots: list[Slot]  # several, if it is tied

    @property
    def is_parameter(self) -> bool:
        return self.slots[0].store == "_parameters"

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """A scalar gets one axis, and the last axes of a tensor with too many are merged."""
        shape = tuple(self.tensor.shape)
        if len(shape) > MOST_AXES:
            return (*shape[: MOST_AXES - 1], math.prod(shape[MOST_AXES - 1 :]))
        return shape or (1,)


def construct(parts: "Parts", seed: int) -> nn.Module:
    """The module as its own code makes it."""
    with seeded(seed):
        return resolve(parts.spec.module)(parts)


def build(parts: "Parts") -> nn.Module:
    """The module, computing with the weights in `parts`."""
    module = construct(parts, CONSTANTS_SEED)
    for name, own in own_tensors(module, parts).items():
        weight = parts.get(name)
        if weight is not None and parts.specs[parts.prefix + name].module is not None:
            if weight.shape != own.stored_shape:
                raise _follows_the_run(parts, name)
            for slot in own.slots:
                _put(weight, slot, own.tensor.shape)
        elif own.is_parameter and own.tensor.requires_grad:
            raise _follows_the_run(parts, name)
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters = _stay_in_the_bucket  # type: ignore[method-assign]
    like = next(iter(parts.weights.values()))
    move_constants(module, like.device, like.dtype)
    wrapper = parts.spec.wrapper
    return module if wrapper is None else resolve(wrapper)(module, parts)


def own_tensors(module: nn.Module, parts: "Parts") -> dict[str, Own]:
    """The parameters and buffers that did not come from `parts`, by their first names in `state_dict`."""
    given = {id(weight) for weight in (*parts.weights.values(), *parts.joined.values())}
    names: dict[int, str] = {}
    found: dict[str, Own] = {}
    for path, holder in module.named_modules():
        for store in ("_parameters", "_buffers"):
            for key, tensor in getattr(holder, store).items():
                if tensor is not None and id(tensor) not in given:
                    name = names.setdefault(id(tensor), f"{path}.{key}".lstrip("."))
                    found.setdefault(name, Own(tensor, [])).slots.append(Slot(holder, store, key))
    return found


def move_constants(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Buffers, and tensors that are plain attributes. None is rounded to bf16, which would ruin RoPE's."""
    for holder in module.modules():
        for store in (holder._buffers, holder._parameters, vars(holder)):
            for key, value in store.items():
                is_weight = isinstance(value, nn.Parameter) and value.is_floating_point() and value.numel()
                if isinstance(value, Tensor) and not is_weight and not value.requires_grad:
                    widens = dtype == torch.float64 and value.is_floating_point()
                    store[key] = value.to(device, dtype if widens else value.dtype)  # type: ignore[assignment]


def _put(weight: nn.Parameter, slot: Slot, shape: torch.Size) -> None:
    holder, store, key = slot
    if store == "_parameters":
        setattr(holder, key, weight)  # an RNN updates its list of weights here
    else:
        holder._buffers[key] = weight
    if weight.shape != shape:  # viewed in the module's own shape each time that it is read
        view = property(lambda layer: getattr(layer, store)[key].view(shape))
        holder.__class__ = type(type(holder).__name__, (type(holder),), {key: view})


def _stay_in_the_bucket() -> None:
    """Replaces `flatten_parameters`, which would move an RNN's weights to memory that no update reaches."""


def _follows_the_run(parts: "Parts", name: str) -> Exception:
    return mistake_in(
        parts.spec.plugin_code,
        "__init__",
        f"the parameter {name} depends on the layout, or on a key outside `model`, so a checkpoint could "
        "not hold it. Make it from the model's config alone. If parallel.tp should split it, list it in the "
        "description's `tensors`.",
    )


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """On one thread, since the last bits of an orthogonal initialization depend on their number."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    threads = torch.get_num_threads()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            random.setstate(python_state)
            np.random.set_state(numpy_state)
