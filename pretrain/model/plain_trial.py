"""One plain module alone, on random values. That shows what it reports, and what it keeps for backward."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pretrain.arch.layer import LayerSpec, Statistic, under
from pretrain.arch.specs import TensorSpec
from pretrain.errors import UserError
from pretrain.model.discovery import Recipe, own_prefix, parts_alone
from pretrain.model.inputs import Extras
from pretrain.model.own_parameters import build
from pretrain.model.plain_hooks import STATISTICS
from pretrain.model.randomness import initial_values
from pretrain.model.whole import plain_inputs
from pretrain.sharding.boxes import Box

SHORT = 256  # positions: a trial is not sharded, so it must stay small
CPU = torch.device("cpu")


class Setting(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    length: int


class Sample(NamedTuple):
    x: Tensor  # [rows, positions, dim]
    tokens: Tensor  # [rows, positions]
    row_keys: Tensor  # [rows]
    document_starts: Tensor | None = None

    def row(self, index: int) -> "Sample":
        rows = slice(index, index + 1)
        return Sample(self.x[rows], self.tokens[rows], self.row_keys[rows])


class Trial:
    def __init__(self, spec: LayerSpec, setting: Setting) -> None:
        self.spec = spec
        self.setting = setting
        self._generator = torch.Generator().manual_seed(0)
        specs = under(own_prefix(spec), spec.all_tensors())
        self.weights = {tensor.name: trial_weight(tensor, setting.device, setting.dtype) for tensor in specs}
        # A module may have no weight at all, and constants go where the weights are.
        placed = self.weights or {"": nn.Parameter(torch.zeros(1).to(setting.device, setting.dtype))}
        parts = parts_alone(spec, specs, placed)
        data = parts.config.data.model_copy(update={"seq_len": setting.length})
        self.layer = build(replace(parts, config=parts.config.model_copy(update={"data": data})))

    @staticmethod
    def first_that_runs(spec: LayerSpec, settings: Sequence[Setting]) -> "Trial":
        """A module may need a GPU, bf16, or the run's own length. The last setting's error is the user's."""
        *preferred, last = dict.fromkeys(settings)
        for setting in preferred:
            try:
                trial = Trial(spec, setting)
                with torch.no_grad():
                    trial.run(trial.sample(1), training=False)
            except UserError:
                raise
            except Exception:
                continue
            return Trial(spec, setting)  # one that has not run yet
        return Trial(spec, last)

    def sample(self, rows: int, length: int | None = None) -> Sample:
        device, dtype, full_length = self.setting
        model = self.spec.model
        shape = (rows, length or full_length)
        x = torch.randn(*shape, model.dim, generator=self._generator)
        tokens = torch.randint(model.vocabulary, shape, generator=self._generator)
        row_keys = torch.randint(2**62, (rows,), generator=self._generator)
        return Sample(x.to(device, dtype), tokens.to(device), row_keys.to(device))

    def run(self, sample: Sample, training: bool) -> tuple[Tensor, Extras]:
        inputs = plain_inputs(self.spec.model, sample.tokens, self.setting.dtype)._replace(
            row_keys=sample.row_keys if training else None, document_starts=sample.document_starts
        )
        with torch.set_grad_enabled(training):
            x = sample.x.flatten(0, 1).detach().requires_grad_(training)
            return self.layer(x, inputs).view(sample.x.shape), inputs.extras

    def saved_bytes(self, rows: int, length: int) -> int:
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.run(self.sample(rows, length), training=True)
        return sum(storage.nbytes() for storage in storages.values())


def trial_weight(spec: TensorSpec, device: torch.device, dtype: torch.dtype) -> nn.Parameter:
    """Near its initial value, where the module is sure to work, but never 0, which would hide its faults."""
    values = torch.from_numpy(initial_values(spec, Box.whole(spec.shape), seed=0, std=1.0))
    noise = 0.1 * torch.randn(spec.shape, generator=torch.Generator().manual_seed(spec.size))
    values = torch.where(values == 0, noise, values * noise.exp())
    return nn.Parameter(values.to(device, dtype), not spec.frozen)


def statistics(spec: LayerSpec, seq_len: int) -> dict[str, Statistic]:
    return dict(_statistics(Recipe.of(spec), seq_len))


def saved_elements(spec: LayerSpec, seq_len: int) -> float:
    """For each token, in elements of the compute dtype."""
    return _saved_elements(Recipe.of(spec), seq_len)


@functools.lru_cache(maxsize=1024)
def _statistics(recipe: Recipe, seq_len: int) -> dict[str, Statistic]:
    trial = _on_any_device(recipe.spec, seq_len)
    _, extras = trial.run(trial.sample(1), training=True)
    by_size = {statistic.size: statistic for statistic in STATISTICS.values()}
    return {name: by_size[len(values)] for name, values in extras.statistics.items()}


@functools.lru_cache(maxsize=1024)
def _saved_elements(recipe: Recipe, seq_len: int) -> float:
    trial = _on_any_device(recipe.spec, seq_len)
    _, dtype, length = trial.setting

    def per_token(length: int) -> float:
        """What a second row adds, so that the weights do not count."""
        return (trial.saved_bytes(2, length) - trial.saved_bytes(1, length)) / length / dtype.itemsize

    measured = per_token(length)
    if length == seq_len:
        return measured
    growth = (per_token(2 * length) - measured) / length  # as of attention's scores, if it keeps them
    return measured + max(growth, 0) * (seq_len - length)


def _on_any_device(spec: LayerSpec, seq_len: int) -> Trial:
    places = [(CPU, torch.float32)]
    if torch.cuda.device_count():
        places.append((torch.device("cuda"), torch.bfloat16))
    lengths = (SHORT, seq_len) if seq_len > 2 * SHORT else (seq_len,)
    return Trial.first_that_runs(spec, [Setting(*place, length) for length in lengths for place in places])
