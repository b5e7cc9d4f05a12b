"""Records of token ids, with the masks that their writer stored beside them."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from pretrain.data.prepare.embedded import parsed, structure_in
from pretrain.data.prepare.pieces import IdPiece
from pretrain.data.readers.fields import LOSS_MASKS, MASKS, is_unknown_mask, side_field, side_names
from pretrain.data.readers.opening import BadRecord

IGNORE_INDEX = -100  # in `labels`, as in transformers
_IGNORE_MASKS = "or set data.chat_loss=all to count every token"


@dataclass(frozen=True)
class IdReader:
    vocab_size: int
    dtype: str | None  # of ids that are bare bytes
    eos_id: int | None
    uses_loss_masks: bool
    has_old_rules: bool

    def read(self, value: Any, record: dict[str, Any]) -> IdPiece:
        """The ids as they are, but for padding."""
        ids = _integers(self._decoded(value), "the field")
        if self.has_old_rules:
            masks = {"attention_mask": record.get("attention_mask")}
        else:
            masks = {name: record[name] for name in side_names(record, MASKS)}
        scored = self._loss_mask(ids, masks) if self.uses_loss_masks else None

        kept: Any = slice(None)
        if (attention_mask := self._mask(masks, "attention_mask", len(ids))) is not None:
            kept = attention_mask != 0
        elif self.eos_id is not None:  # of a run of EOS at either end, all but one are padding
            others = np.flatnonzero(ids != self.eos_id)
            kept = slice(max(others[0] - 1, 0), others[-1] + 2) if len(others) else slice(0)
        ids = ids[kept]
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.vocab_size:
            raise BadRecord(
                f"it has id {ids.min() if ids.min() < 0 else ids.max()}, but the vocabulary has "
                f"{self.vocab_size}; set data.tokenizer to the one that wrote the file, "
                "or model.vocab_size to its size"
            )
        return IdPiece(ids, None if scored is None else scored[kept])

    def documents_in(self, piece: IdPiece) -> Iterator[IdPiece]:
        """A record ends a document, and so does each EOS within it, unless it ends a turn."""
        ids, scored = piece
        has_prompt = scored is not None and not (scored[1:] | scored[:-1]).all()  # two masked tokens in a row
        edges = [0, len(ids)]
        if self.eos_id is not None and not has_prompt:
            edges[1:1] = (np.flatnonzero(ids[1:-1] == self.eos_id) + 2).tolist()
        for low, high in itertools.pairwise(edges):
            if low < high:
                yield IdPiece(ids[low:high], None if scored is None else scored[low:high])

    def _decoded(self, value: Any) -> Any:
        if isinstance(value, bytes) and (self.has_old_rules or not structure_in(value.decode("latin-1"), "")):
            if self.dtype is None or len(value) % np.dtype(self.dtype).itemsize:
                raise BadRecord("the ids are bare bytes; give their type, such as data.token_dtype=int64")
            return np.frombuffer(value, self.dtype)
        if self.has_old_rules or not isinstance(value, str | bytes):
            return value
        value = parsed(value, "the list of ids")
        return [value] if isinstance(value, int) else value

    def _mask(self, masks: dict[str, Any], name: str, length: int) -> np.ndarray | None:
        value = side_field(masks, name)
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        mask = _integers(self._decoded(value), name, or_whole_floats=not self.has_old_rules)
        if len(mask) != length:
            raise BadRecord(f"there are {length:,} ids, but {name} has {len(mask):,} entries")
        return mask

    def _loss_mask(self, ids: np.ndarray, masks: dict[str, Any]) -> np.ndarray | None:
        """A token counts if all the record's masks let it."""
        flags = []
        for name in LOSS_MASKS:
            if (mask := self._mask(masks, name, len(ids))) is not None:
                if not ((mask == 0) | (mask == 1)).all():
                    raise BadRecord(f"{name} has values other than 0 and 1; round them, {_IGNORE_MASKS}")
                flags.append(mask != 0)

        for name in filter(is_unknown_mask, masks):
            values = masks[name]
            if (
                isinstance(values, list | np.ndarray)
                and len(values) == len(ids)
                and len(np.unique(values)) > 1
            ):
                raise BadRecord(
                    f"{name} may be a loss mask; if 1 marks the tokens that count, rename it to loss_mask, "
                    + _IGNORE_MASKS
                )

        labels = side_field(masks, "labels")
        labels = side_field(masks, "label") if labels is None else labels
        if isinstance(labels, str) and structure_in(labels, "ids"):
            labels = parsed(labels, "labels")
        if isinstance(labels, bytes) and self.dtype:
            labels = self._decoded(labels)
        # Anything else under this name is a document's class.
        if isinstance(labels, list | np.ndarray) and (len(labels) == len(ids) or IGNORE_INDEX in labels):
            labels = self._mask({"labels": labels}, "labels", len(ids))
            assert labels is not None
            counts = labels != IGNORE_INDEX
            flags.append(counts)
            if not (labels == ids)[counts].all():
                if not (labels[:-1] == ids[1:])[counts[:-1]].all():
                    raise BadRecord(
                        f"labels are neither the ids nor the next ids, where they are not {IGNORE_INDEX}; "
                        f"drop that field, {_IGNORE_MASKS}"
                    )
                # As in Megatron-LM, entry i is about token i + 1.
                flags = [np.append(flag.all(), flag[:-1]) for flag in flags]
        return np.logical_and.reduce(flags) if flags else None


def _integers(value: Any, name: str, or_whole_floats: bool = False) -> np.ndarray:
    with suppress(ValueError):
        array = np.asarray(value)
        if array.ndim == 1 and array.dtype.kind in "iub":
            return array
        if array.ndim == 1 and or_whole_floats and array.dtype.kind == "f" and (array == array.round()).all():
            return array
    raise BadRecord(f"{name} is not a flat list of integers")
