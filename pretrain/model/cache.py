"""What each layer keeps of the tokens so far, for generation: keys and values, or a recurrent state.

Rows of any lengths end at the same column, so one kernel call serves them all, and a mask hides the columns
before a row's start. A pass takes its tokens as one long row: each row's new tokens, and then the prompts of
the rows that are refilled. Only `attend`, `recur` and `recur_rows` take them apart.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain import kernels

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # attention, of q, k, v and `first`
Recurrence = Callable[[Tensor, Any], tuple[Tensor, Any]]  # (x [tokens, ...], state or None) -> (y, state)
State = Tensor | None  # [rows, ...] in `recur_rows`; None at the start


class Span(NamedTuple):
    """Consecutive positions of one sequence."""

    positions: range
    length: int  # of the sequence, on which LongRoPE's angles depend


class KeyValueCache:
    def __init__(self) -> None:
        self.length = 0  # the column at which the rows end
        self._layers: dict[object, list[Tensor]] = {}  # keys and values, each [rows, room, heads, size]
        self._states: dict[int, dict[object, Any]] = {}  # by row and layer, of recurrent layers
        self._sizes: dict[int, int] = {}  # each row's tokens
        self._prompts: dict[int, list[int]] = {}  # by row, those that the next pass takes in
        self._padding: Tensor | None = None  # [rows, 1]: how far each falls short of the longest
        self._new = 0  # tokens that this pass adds to each row

    def refill(self, row: int, prompt: list[int]) -> None:
        """The row starts anew. Its next tokens follow these."""
        self._sizes[row] = len(prompt)
        self._states.pop(row, None)
        if prompt:
            self._prompts[row] = prompt

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows, and number these from 0."""
        self._sizes = {new: self._sizes[old] for new, old in enumerate(rows)}
        self._prompts = {new: self._prompts[old] for new, old in enumerate(rows) if old in self._prompts}
        self._states = {new: self._states[old] for new, old in enumerate(rows) if old in self._states}
        for stored in self._layers.values():
            stored[:] = [tensor[rows] for tensor in stored]

    @contextmanager
    def adding(self, tokens: Tensor) -> Iterator[tuple[Tensor, list[Span]]]:
        """One pass, which adds [rows, n] tokens. Yields all that it takes in, as one row, and their spans."""
        rows, self._new = tokens.shape
        sizes = [self._sizes.setdefault(row, 0) for row in range(rows)]
        if not max(sizes) <= self.length <= 2 * max(sizes):
            self._end_at(max(sizes))
        padding = max(sizes) - np.array(sizes)[:, None]
        self._padding = kernels.to_device(padding, tokens.device, torch.int32) if padding.any() else None
        spans = [Span(range(size, size + self._new), size + self._new) for size in sizes]
        spans += [Span(range(sizes[row]), spans[row].length) for row in self._prompts]
        yield torch.cat([tokens.flatten(), *map(tokens.new_tensor, self._prompts.values())])[None], spans
        self.length += self._new
        self._sizes = {row: size + self._new for row, size in enumerate(sizes)}
        self._prompts = {}

    def attend(
        self, layer: object, q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, kernel: Kernel
    ) -> Tensor:
        """Attention for a pass's [1, tokens, heads, size]. `first` counts from each token's row's start."""
        rows = len(self._sizes)
        longest = max(self._sizes.values())
        cuts = [rows * self._new, *map(len, self._prompts.values())]
        (q, k, v), *prompts = zip(*(x.split(cuts, 1) for x in (q, k, v)), strict=True)
        first, *firsts = [None] * len(cuts) if first is None else first.split(cuts, 1)
        q, k, v = (x[0].unflatten(0, (rows, -1)) for x in (q, k, v))
        k, v = (tensor[:, self.length - longest :] for tensor in self.extend(layer, k, v))
        outputs = []
        for row, (queries, keys, values), own_first in zip(self._prompts, prompts, firsts, strict=True):
            columns = slice(longest - self._sizes[row], longest)
            k[row, columns] = keys[0]
            v[row, columns] = values[0]
            outputs.append(kernel(queries, keys, values, own_first))
        first = None if first is None else first.view(rows, -1)
        if self._padding is not None:
            first = self._padding.repeat(1, self._new) if first is None else first + self._padding
        return torch.cat([kernel(q, k, v, first).flatten(0, 1)[None], *outputs], 1)

    def recur(self, layer: object, x: Tensor, run: Recurrence) -> Tensor:
        """A recurrence over a pass's [tokens, ...]. Each row goes on from the state that it reached."""
        rows = len(self._sizes)
        new, *prompts = x.split([rows * self._new, *map(len, self._prompts.values())])

        def advance(row: int, tokens: Tensor) -> Tensor:
            states = self._states.setdefault(row, {})
            output, states[layer] = run(tokens, states.get(layer))
            return output

        of_prompts = [advance(row, prompt) for row, prompt in zip(self._prompts, prompts, strict=True)]
        of_new = [advance(row, tokens) for row, tokens in enumerate(new.chunk(rows))]
        return torch.cat([*of_new, *of_prompts])

    def recur_rows(self, layer: object, run: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor) -> Tensor:
        """As `recur`, with all rows in one call. The state is one tensor, and starts as zeros.

        `run(*inputs, state)` gets each input as [rows, positions, ...], and returns its output and new state.
        """
        states = [self._states.setdefault(row, {}) for row in range(len(self._sizes))]
        cuts = [len(states) * self._new, *map(len, self._prompts.values())]
        new, *prompts = zip(*(x.split(cuts) for x in inputs), strict=True)
        outputs = []
        for row, prompt in zip(self._prompts, prompts, strict=True):
            output, state = run(*(x[None] for x in prompt), None)
            states[row][layer] = state[0]
            outputs.append(output[0])
        before = None
        if known := [of_row[layer] for of_row in states if layer in of_row]:
            zeros = torch.zeros_like(known[0])
            before = torch.stack([of_row.get(layer, zeros) for of_row in states])
        output, after = run(*(x.unflatten(0, (len(states), -1)) for x in new), before)
        for of_row, state in zip(states, after, strict=True):
            of_row[layer] = state
        return torch.cat([output.flatten(0, 1), *outputs])

    def extend(self, layer: object, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new columns, and return all."""
        end = self.length + k.shape[1]
        stored = self._layers.get(layer)
        if stored is None or stored[0].shape[1] < end:
            # Zeros, since a hidden column is still multiplied, by 0.
            larger = [x.new_zeros(len(x), 2 * end, *x.shape[2:]) for x in (k, v)]
            for new, old in zip(larger, stored or (), strict=False):
                new[:, : self.length] = old[:, : self.length]
            stored = self._layers[layer] = larger
        keys, values = stored
        keys[:, self.length : end] = k
        values[:, self.length : end] = v
        return keys[:, :end], values[:, :end]

    def _end_at(self, column: int) -> None:
        """Shift the rows, to make room for a long prompt or to free what no row uses."""
        for stored in self._layers.values():
            stored[:] = [
                F.pad(tensor[:, : self.length], (0, 0, 0, 0, column - self.length, 0)) for tensor in stored
            ]
        self.length = column
