"""Turns a rank's rows of a batch into the model's inputs, on the device."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pretrain import kernels
from pretrain.arch.methods import methods_of
from pretrain.comm.group import Group
from pretrain.data.batch import Batch
from pretrain.model.inputs import Extras, Inputs
from pretrain.model.randomness import dropout_keys
from pretrain.model.rope import rotation
from pretrain.parallel.tensor import TensorParallel
from pretrain.sharding.plan import Plan
from pretrain.sharding.sequence import micro_batch_rows, padded_length, zigzag


class MicroBatch(NamedTuple):
    inputs: Inputs
    rows: Tensor  # [rows], in the global batch; a filler row is 0, and has no targets
    sources: Tensor  # [rows]


class DeviceBatch(NamedTuple):
    """A rank's rows at its positions, with one filler row after them. `Inputs` explains the fields."""

    tokens: Tensor
    targets: Tensor
    real: Tensor
    document_starts: Tensor | None
    dropout_keys: Tensor | None
    rows: Tensor
    sources: Tensor
    positions: Tensor
    cos: Tensor
    sin: Tensor
    counts: Tensor  # of the global batch: scored tokens, and rows
    sums_counts: bool  # whether the first count is only this rank's term
    global_rows: int
    step: int | None
    ahead: Tensor | None
    dense: bool
    local_cos: Tensor | None = None
    local_sin: Tensor | None = None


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
        self._config, self._mesh, self._place = plan.config, plan.mesh, plan.mesh.place(rank)
        self._tp, self._everyone, self._device, self._sum_dtype = tp, everyone, device, sum_dtype
        self._steps_vary = any(method.varies for method in methods_of(plan.config.model))
        self.dense = not plan.config.model.sparse_attention.is_on_at(0)  # evaluation follows the last step
        self._rotary = functools.lru_cache(maxsize=2)(self._make_rotary)

    def _put(self, values: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        return kernels.to_device(values, self._device, dtype)

    def _make_rotary(self, length: int, seq_len: int) -> tuple[np.ndarray, Tensor, list[Tensor]]:
        chunks = zigzag(length, self._mesh.cp, self._place.cp)
        own = np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in chunks])
        tables = rotation(self._config.model, own, seq_len)
        return own, self._put(own, torch.int32), [self._put(each, self._sum_dtype) for each in tables]

    def upload(self, batch: Batch, training: bool) -> DeviceBatch:
        """All that the host contributes to a step."""
        config, count, seq_len = self._config, len(batch.tokens), batch.tokens.shape[1] - 1
        length = padded_length(seq_len, config, self._mesh)
        own, positions, (cos, sin, *local) = self._rotary(length, seq_len)

        def spread(values: np.ndarray, filler: int) -> np.ndarray:
            """[rows, seq_len] -> this rank's positions, with one filler row after the others."""
            padding = ((0, 1), (0, length - seq_len))
            return np.pad(values, padding, constant_values=filler)[:, own]

        targets = (
            batch.tokens[:, 1:] if batch.scored is None else np.where(batch.scored, batch.tokens[:, 1:], -1)
        )
        row_numbers = np.append(np.arange(count) + batch.first_row, 0)
        starts = keys = ahead = None
        if batch.document_starts is not None:  # each filler position is a document of its own
            starts = self._put(np.minimum(spread(batch.document_starts, length), own), torch.int32)
        if training and config.model.dropout and batch.step >= config.model.dropout_start:
            keys = self._put(dropout_keys(config.train.seed, batch.step, row_numbers, own))
        if training and config.model.mtp:
            later = targets[:, 1:]
            if batch.document_starts is not None:
                later = np.where(np.diff(batch.document_starts) == 0, later, -1)
            later = np.pad(later, ((0, 0), (0, 1)), constant_values=-1)
            ahead = self._put(np.stack([spread(batch.tokens[:, 1:], 0), spread(later, -1)], -1))
        dense = not config.model.sparse_attention.is_on_at(batch.step) if training else self.dense
        scored = batch.scored.sum() if training and batch.scored is not None else None
        return DeviceBatch(
            self._put(spread(batch.tokens[:, :-1], 0)),
            self._put(spread(targets, -1)),
            self._put(spread(np.ones_like(targets, bool), False)),
            starts,
            keys,
            self._put(row_numbers),
            self._put(np.append(batch.sources, 0)),
            positions,
            cos,
            sin,
            self._put(
                np.array([batch.global_rows * seq_len if scored is None else scored, batch.global_rows])
            ),
            scored is not None,
            batch.global_rows,
            batch.step if training and self._steps_vary else None,
            ahead,
            dense,
            *local,
        )

    def split(self, batch: DeviceBatch) -> list[MicroBatch]:
        most = self._config.train.micro_batch_size
        starts, keys, weights = batch.document_starts, batch.dropout_keys, self._weights(batch)
        micro_batches = []
        for part in micro_batch_rows(batch.global_rows, most, self._mesh.dp, self._place.dp):
            at = slice(part.start, part.stop) if part else slice(-1, None)
            inputs = Inputs(
                batch.tokens[at],
                batch.targets[at],
                batch.real[at],
                batch.positions,
                batch.cos,
                batch.sin,
                None if starts is None else starts[at],
                None if keys is None else self._tp.own_tokens(keys[at].flatten()),
                *weights,
                Extras(),
                batch.step,
                local_cos=batch.local_cos,
                local_sin=batch.local_sin,
                ahead=None if batch.ahead is None else batch.ahead[at],
                dense=batch.dense,
            )
            micro_batches.append(MicroBatch(inputs, batch.rows[at], batch.sources[at]))
        return micro_batches

    def _weights(self, batch: DeviceBatch) -> tuple[Tensor, Tensor]:
        """Every rank divides by the global counts, so gradients are plain sums, never means of means."""
        counts = batch.counts
        if batch.sums_counts:
            counts = counts.clone()
            self._everyone.all_reduce(counts[:1]).wait()
            counts[:1].floor_divide_(self._mesh.size // self._mesh.dp)  # so many ranks have the same rows
        token_weight, sequence_weight = 1 / counts.clamp(min=1).to(self._sum_dtype)
        return token_weight, sequence_weight
