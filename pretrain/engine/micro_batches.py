"""Turns a rank's rows of a batch into the model's inputs, on the device."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pretrain import kernels
from pretrain.arch.method import BatchField, methods_of
from pretrain.arch.model import plain_layers
from pretrain.arch.rope import rotation
from pretrain.arch.teacher import teacher_config
from pretrain.comm.group import Group
from pretrain.config.model import ModelConfig
from pretrain.data.batch import Batch
from pretrain.model.inputs import Extras, Inputs
from pretrain.model.randomness import dropout_keys
from pretrain.parallel.tensor import TensorParallel
from pretrain.sharding.plan import Plan
from pretrain.sharding.sequence import micro_batch_rows, padded_length, zigzag


class MicroBatch(NamedTuple):
    inputs: Inputs
    rows: Tensor  # [rows], in the global batch; a padding row is 0, and has no targets
    sources: Tensor  # [rows]
    teacher_inputs: Inputs | None = None  # in distillation


class DeviceBatch(NamedTuple):
    """A rank's rows at its positions, with one padding row after them. `Inputs` explains the fields."""

    tokens: Tensor
    targets: Tensor
    padding_mask: Tensor
    document_starts: Tensor | None
    dropout_keys: Tensor | None
    padding: int
    row_keys: Tensor | None
    fields: Tensor | None  # [fields, rows, positions], so that one copy brings them all
    field_names: tuple[str, ...]
    flags: dict[str, int]
    rows: Tensor
    sources: Tensor
    positions: Tensor
    rope_tables: dict[str, Tensor]  # by their names in `Inputs`
    teacher_rope_tables: dict[str, Tensor] | None  # None: no teacher runs
    counts: Tensor  # of the global batch: scored tokens, and rows
    count_is_local: bool  # whether the first count is only this rank's term
    global_rows: int


class Splitter:
    def __init__(
        self,
        plan: Plan,
        rank: int,
        tp: TensorParallel,
        everyone: Group,
        device: torch.device,
        sum_dtype: torch.dtype,
    ) -> None:
        self._config = plan.config
        self._mesh = plan.mesh
        self._place = plan.mesh.place(rank)
        self._tp = tp
        self._everyone = everyone
        self._device = device
        self._sum_dtype = sum_dtype
        self._methods = methods_of(plan.config.model)
        self._teacher = teacher_config(plan.config)
        self._teacher_flags = _trained_flags(self._teacher.model) if self._teacher else {}
        self._rotary = functools.lru_cache(maxsize=3)(self._make_rotary)
        self._has_plain_layers = bool(plain_layers(plan.config.model))
        self.last_trained_step = 0  # evaluation takes the model as it was then

    def _put(self, values: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        return kernels.to_device(values, self._device, dtype)

    def _make_rotary(
        self, length: int, seq_len: int, of_teacher: bool = False
    ) -> tuple[np.ndarray, Tensor, dict[str, Tensor]]:
        """This rank's positions, on the host and on the device, and RoPE's tables at them."""
        chunks = zigzag(length, self._mesh.cp, self._place.cp)
        positions = np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in chunks])
        config = self._teacher if self._teacher and of_teacher else self._config
        tables = rotation(config.model, positions, seq_len)
        on_device = {name: self._put(table, self._sum_dtype) for name, table in tables.items()}
        return positions, self._put(positions, torch.int32), on_device

    def flags(self, step: int, training: bool) -> dict[str, int]:
        step = step if training else self.last_trained_step
        return {
            name: flag for method in self._methods for name, flag in method.step_flags(step, training).items()
        }

    def upload(self, batch: Batch, training: bool) -> DeviceBatch:
        """All that the host contributes to a step."""
        config = self._config
        seq_len = batch.tokens.shape[1] - 1
        length = padded_length(seq_len, config, self._mesh)
        positions, device_positions, rope_tables = self._rotary(length, seq_len)
        teacher_rope_tables = self._rotary(length, seq_len, True)[2] if self._teacher and training else None

        def local(values: np.ndarray, padding: int) -> np.ndarray:
            """[rows, seq_len] -> this rank's positions, with one padding row after the others."""
            return np.pad(values, ((0, 1), (0, length - seq_len)), constant_values=padding)[:, positions]

        targets = batch.tokens[:, 1:]
        if batch.scored is not None:
            targets = np.where(batch.scored, targets, -1)
        row_numbers = np.append(np.arange(len(batch.tokens)) + batch.first_row, 0)

        starts = None
        if batch.document_starts is not None:  # each padding position is a document of its own
            starts = self._put(np.minimum(local(batch.document_starts, length), positions), torch.int32)
        keys = None
        if training and config.model.dropout and batch.step >= config.model.dropout_start:
            keys = self._put(dropout_keys(config.train.seed, batch.step, row_numbers, positions))
        row_keys = None
        if training and self._has_plain_layers:
            row_keys = self._put(dropout_keys(config.train.seed, batch.step, row_numbers, np.zeros(1))[:, 0])
        fields: dict[str, BatchField] = {}
        if training:
            for method in self._methods:
                fields |= method.batch_fields(batch.tokens, targets, batch.document_starts)
        stacked = [local(field.values, field.padding) for field in fields.values()]

        count_is_local = training and batch.scored is not None
        scored_tokens = (targets >= 0).sum() if count_is_local else batch.global_rows * seq_len
        return DeviceBatch(
            tokens=self._put(local(batch.tokens[:, :-1], 0)),
            targets=self._put(local(targets, -1)),
            padding_mask=self._put(local(np.ones_like(targets, bool), False)),
            document_starts=starts,
            dropout_keys=keys,
            padding=length - seq_len,
            row_keys=row_keys,
            fields=self._put(np.stack(stacked)) if fields else None,
            field_names=tuple(fields),
            flags=self.flags(batch.step, training),
            rows=self._put(row_numbers),
            sources=self._put(np.append(batch.sources, 0)),
            positions=device_positions,
            rope_tables=rope_tables,
            teacher_rope_tables=teacher_rope_tables,
            counts=self._put(np.array([scored_tokens, batch.global_rows])),
            count_is_local=count_is_local,
            global_rows=batch.global_rows,
        )

    def split(self, batch: DeviceBatch) -> list[MicroBatch]:
        size = self._config.train.micro_batch_size
        token_weight, sequence_weight = self._loss_weights(batch)
        fields = {} if batch.fields is None else dict(zip(batch.field_names, batch.fields, strict=True))
        micro_batches = []
        for part in micro_batch_rows(batch.global_rows, size, self._mesh.dp, self._place.dp):
            rows = slice(part.start, part.stop) if part else slice(-1, None)  # or else the padding row
            starts = batch.document_starts
            keys = batch.dropout_keys
            inputs = Inputs(
                tokens=batch.tokens[rows],
                targets=batch.targets[rows],
                padding_mask=batch.padding_mask[rows],
                positions=batch.positions,
                document_starts=None if starts is None else starts[rows],
                dropout_keys=None if keys is None else self._tp.own_tokens(keys[rows].flatten()),
                padding=batch.padding,
                row_keys=None if batch.row_keys is None else batch.row_keys[rows],
                token_weight=token_weight,
                sequence_weight=sequence_weight,
                extras=Extras(),
                fields={name: values[rows] for name, values in fields.items()},
                flags=batch.flags,
                **batch.rope_tables,  # type: ignore[arg-type]
            )
            teacher_inputs = self._teacher_inputs(inputs, batch.teacher_rope_tables)
            micro_batches.append(MicroBatch(inputs, batch.rows[rows], batch.sources[rows], teacher_inputs))
        return micro_batches

    def _teacher_inputs(self, inputs: Inputs, rope_tables: dict[str, Tensor] | None) -> Inputs | None:
        """The same tokens and masks, as in an evaluation of the teacher."""
        if rope_tables is None:
            return None
        inputs = inputs._replace(dropout_keys=None, row_keys=None, fields={}, flags=self._teacher_flags)
        return inputs._replace(**{"local_cos": None, "local_sin": None} | rope_tables)  # type: ignore[arg-type]

    def _loss_weights(self, batch: DeviceBatch) -> tuple[Tensor, Tensor]:
        """Every rank divides by the global counts, so gradients are plain sums, never means of means."""
        counts = batch.counts
        if batch.count_is_local:
            counts = counts.clone()
            self._everyone.all_reduce(counts[:1]).wait()
            counts[:1].floor_divide_(self._mesh.size // self._mesh.dp)  # so many ranks have the same rows
        token_weight, sequence_weight = 1 / counts.clamp(min=1).to(self._sum_dtype)
        return token_weight, sequence_weight


def _trained_flags(model: ModelConfig) -> dict[str, int]:
    """Those of a stored model, which follows no schedule."""
    return {name: flag for method in methods_of(model) for name, flag in method.step_flags(0, False).items()}
