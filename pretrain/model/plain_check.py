"""Refuses a plain module that cannot train rightly: one with state or randomness, or that sees too much."""

import functools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pretrain.arch.layer import LayerSpec
from pretrain.arch.method import methods_in
from pretrain.config import Config
from pretrain.model.discovery import Recipe, initial_build
from pretrain.model.plain_trial import SHORT, Sample, Setting, Trial
from pretrain.plugins.blame import mistake_at_call, mistake_in
from pretrain.plugins.loading import plugin_error

RANDOM = "draws random numbers, which would differ from layout to layout and after a resume."
USE_DROPOUT = "Only dropout follows the seed: nn.Dropout, F.dropout, and that of attention and RNNs."


def check_plain_layer(config: Config, spec: LayerSpec, device: torch.device, dtype: torch.dtype) -> None:
    holder = next(filter(None, (method.holds_zero_matrices() for method in methods_in(config))), None)
    _check(Recipe.of(spec), Setting(device, dtype, config.data.seq_len), config.data.mask_documents, holder)


@functools.lru_cache(maxsize=1024)
def _check(recipe: Recipe, run: Setting, masks_documents: bool, holder_of_zeros: str | None) -> None:
    """In fp64 if the module allows it, where even a faint leak stands out from rounding."""
    device, dtype, seq_len = run
    short = min(seq_len, SHORT)
    settings = [(torch.float64, short), (dtype, short), (torch.float64, seq_len), (dtype, seq_len)]
    check = _Check(Trial.first_that_runs(recipe.spec, [Setting(device, *setting) for setting in settings]))
    check.has_no_batch_norm()
    check.has_no_loose_weight()
    for training in (False, True):
        check.is_a_function(training)
        check.keeps_rows_apart(training)
        check.is_causal(training)
        if masks_documents:
            check.keeps_documents_apart(training)
    check.has_a_backward()
    check.ignores_the_length()
    check.reports_means()
    check.is_built_from_the_seed()
    if holder_of_zeros:
        check.has_no_zero_matrix(holder_of_zeros)


class _Check:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self._module = trial.layer.get_submodule("module")
        self.sample = trial.sample(2)
        self.length = trial.setting.length
        self.tolerance = 0.02 if trial.setting.dtype == torch.bfloat16 else 1e-4
        if trial.setting.dtype == torch.float64:
            self.tolerance = 1e-7

    def has_no_batch_norm(self) -> None:
        for name, layer in self._module.named_modules():
            if isinstance(layer, nn.modules.batchnorm._NormBase):
                self._refuse(
                    f"{name} is a {type(layer).__name__}, whose statistics take in later tokens or other "
                    "rows. Use nn.LayerNorm or nn.RMSNorm.",
                    "__init__",
                )

    def has_no_loose_weight(self) -> None:
        for path, layer in self._module.named_modules():
            for key, value in vars(layer).items():
                if type(value) is Tensor and value.requires_grad and value.is_leaf:
                    self._refuse(
                        f"{f'{path}.{key}'.lstrip('.')} takes a gradient, and would be neither trained nor "
                        "saved. Wrap it in nn.Parameter.",
                        "__init__",
                    )

    def is_a_function(self, training: bool) -> None:
        """Of its weights and its input alone."""
        before = {name: tensor.clone() for name, tensor in self._state()}
        buffers = dict(self._module.named_buffers())
        drawn_before = host_randomness()
        with RefusingRandomness(self.trial.setting.device, USE_DROPOUT):
            output, extras = self.trial.run(self.sample, training)
        if host_randomness() != drawn_before:
            self._refuse(f"it {RANDOM} {USE_DROPOUT}")
        for name, tensor in self._state():
            if name in before and has_changed(before[name], tensor):
                what = "buffer" if name in buffers else "parameter"
                self._refuse(
                    f"the {what} {name} changes in forward, so each rank would have its own. Keep it "
                    "constant, or make it an nn.Parameter that only its gradient moves."
                )
        numbers = self._numbers()  # a cache may be filled by the first call, and must then stay
        again = self._run(self.sample, training)
        for name, _ in sorted(self._numbers() - numbers):
            self._refuse(
                f"{name} changes with each call, and is neither saved nor the same on every layout. Compute "
                "the output from x and the parameters alone."
            )
        if self._differs(output, again):
            self._refuse(
                "it gives another output each time that it runs, so it holds state that is neither saved nor "
                "shared between ranks. Compute the output from x and the parameters alone."
            )
        weights = {id(weight) for weight in self.trial.weights.values()}
        for node in autograd_nodes(output, extras.loss):
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, nn.Parameter) and id(leaf) not in weights:
                self._refuse(
                    f"it uses a parameter of shape {list(leaf.shape)} that `parameters()` does not list, and "
                    "that would be neither trained nor saved. Keep it in an attribute, an nn.ModuleList or "
                    "an nn.ParameterList, from __init__ on."
                )

    def keeps_rows_apart(self, training: bool) -> None:
        output = self._run(self.sample, training)
        for row in (0, 1):
            if self._differs(output[row], self._run(self._redrawn(1 - row, slice(None)), training)[row]):
                self._refuse(
                    "one row's output depends on the others in its micro-batch. x is [rows, positions, dim]: "
                    "keep the rows apart, and give RNNs and attention batch_first=True."
                )
        if self._mostly_differs(output[1], self._run(self.sample.row(1), training)[0]):
            self._refuse(
                "a row's output depends on its place in the micro-batch. Treat all rows alike, and give "
                "dropout a tensor whose first axis is the rows."
            )

    def is_causal(self, training: bool) -> None:
        output = self._run(self.sample, training)
        for cut in {1, self._middle, self.length - 1} - {0}:
            changed = self._run(self._redrawn(0, slice(cut, None)), training)
            if self._differs(output[0, :cut], changed[0, :cut]):
                self._refuse(
                    "a token's output depends on later tokens, so the model would see its targets. Make it "
                    "causal: pad a convolution on the left only, mask attention, and run RNNs one way."
                )

    def keeps_documents_apart(self, training: bool) -> None:
        cut = self._middle
        starts = torch.zeros_like(self.sample.tokens, dtype=torch.int32)
        starts[:, cut:] = cut
        outputs = [
            self._run(sample._replace(document_starts=starts), training)[0, cut:]
            for sample in (self.sample, self._redrawn(0, slice(cut)))
        ]
        if self._differs(*outputs):
            self._refuse(
                "it sees across documents, which data.mask_documents forbids. Write `def forward(self, x, "
                "document_ids)` and start anew where they change, or use data.mask_documents=false."
            )

    def has_a_backward(self) -> None:
        """In training, autograd's error would pass through none of the plugin's lines."""
        output, extras = self.trial.run(self.sample, training=True)
        total = output.sum() if extras.loss is None else output.sum() + extras.loss
        if not total.requires_grad:
            return
        try:
            total.backward()
        except RuntimeError as error:
            if plugin_error(error) or isinstance(error, torch.OutOfMemoryError):
                raise
            reason = str(error).partition("Hint:")[0].strip()
            self._refuse(
                f"its backward fails: {reason:.400}\nMake new tensors in place of writing to old ones, as "
                "torch.stack does, and use train.recompute in place of torch.utils.checkpoint."
            )

    def ignores_the_length(self) -> None:
        """Generation gives it only the tokens so far."""
        cut = self._middle
        start = self.sample._replace(x=self.sample.x[:, :cut], tokens=self.sample.tokens[:, :cut])
        if self._mostly_differs(self._run(self.sample, False)[:, :cut], self._run(start, False)):
            self._refuse(
                "a token's output depends on how many tokens follow it, so generation would differ from "
                "training. Use a fixed number, or the token's own position, in place of x.shape[1]."
            )

    def reports_means(self) -> None:
        """Micro-batches are reduced by their means and maxima, so what a module reports must be one."""
        both, first, second = (
            self.trial.run(sample, training=True)[1].statistics
            for sample in (self.sample, self.sample.row(0), self.sample.row(1))
        )
        tolerance = max(self.tolerance, 1e-5)
        for name, values in both.items():
            reduced = first[name].maximum(second[name]) if len(values) == 1 else first[name] + second[name]
            if not math.isclose(
                values[0].item(), reduced[0].item(), rel_tol=tolerance, abs_tol=tolerance / 100
            ):
                self._refuse(
                    f"{name.partition('.')[2]} combines a micro-batch's rows, so it would depend on "
                    "train.micro_batch. Report a value for each token or each row, or the mean of those."
                )

    def is_built_from_the_seed(self) -> None:
        initial_build.cache_clear()
        twin = Trial(self.trial.spec, self.trial.setting)
        twin.run(self.trial.sample(1), training=True)
        if self._differs(self._run(self.sample, False), twin.run(self.sample, False)[0]):
            self._refuse(
                "two builds from one seed differ. Draw from the global generator of torch, numpy or random, "
                "and keep nothing of an input.",
                "__init__",
            )

    def has_no_zero_matrix(self, key: str) -> None:
        for spec in self.trial.spec.all_tensors():
            if spec.kind != "matrix" or spec.frozen or not callable(spec.initial):
                continue
            if not spec.initial(np.random.default_rng(0), spec.shape).any():
                self._refuse(f"{spec.name} starts at 0, where {key} holds it. Draw it at random.", "__init__")

    @property
    def _middle(self) -> int:
        """Odd, so that it lies inside a chunk of a layer that works in chunks."""
        return self.length // 2 | 1

    def _state(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._module.named_parameters()
        yield from self._module.named_buffers()

    def _numbers(self) -> set[tuple[str, str]]:
        """Each attribute that is an integer, as a count of steps is, with its value."""
        return {
            (f"{path}.{key}".lstrip("."), repr(value))
            for path, layer in self._module.named_modules()
            for key, value in vars(layer).items()
            if type(value) is int
        }

    def _run(self, sample: Sample, training: bool) -> Tensor:
        return self.trial.run(sample, training)[0].detach()

    def _redrawn(self, row: int, positions: slice) -> Sample:
        other = self.trial.sample(2)
        x = self.sample.x.clone()
        tokens = self.sample.tokens.clone()
        x[row, positions] = other.x[row, positions]
        tokens[row, positions] = other.tokens[row, positions]
        return self.sample._replace(x=x, tokens=tokens)

    def _differs(self, one: Tensor, other: Tensor) -> bool:
        return share_differing(one, other, self.tolerance) > 0

    def _mostly_differs(self, one: Tensor, other: Tensor) -> bool:
        """For inputs of unlike shapes, where other rounding may tip a few tokens' hard choices."""
        return share_differing(one, other, max(self.tolerance, 1e-5)) > 0.25

    def _refuse(self, cause: str, method: str = "forward") -> None:
        raise mistake_in(self.trial.spec.plugin_code, method, cause)


class RefusingRandomness(TorchFunctionMode):
    """Raises at the very call that advances one of torch's generators."""

    def __init__(self, device: torch.device, advice: str) -> None:
        super().__init__()
        self._advice = advice
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        self._states = [generator.get_state() for generator in self._generators]

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        before = self._states
        self._states = [generator.get_state() for generator in self._generators]
        if not all(map(torch.equal, before, self._states)):
            raise mistake_at_call(f"{func.__name__} {RANDOM} {self._advice}")
        return result


def host_randomness() -> object:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), bytes(key), position  # type: ignore[arg-type]


def has_changed(before: Tensor, after: Tensor) -> bool:
    return before.shape != after.shape or (before != after).sum().item() > 0


def share_differing(one: Tensor, other: Tensor, tolerance: float) -> float:
    """Of the tokens."""
    one, other = (values.detach().double() for values in (one, other))
    norms = one.norm(dim=-1)
    is_off = (one - other).norm(dim=-1) > tolerance * norms.maximum(1e-3 * norms.mean())
    return is_off.double().mean().item()


def autograd_nodes(*outputs: Tensor | None) -> Iterator[Any]:
    seen = set()
    waiting = [output.grad_fn for output in outputs if output is not None]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]
