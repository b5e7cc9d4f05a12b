"""The loss mask that lies beside a token file, as datatrove and OLMo write it."""

import math
import re
from pathlib import Path

import numpy as np

from pretrain.data.cache import reading
from pretrain.data.prepare.id_records import IGNORE_INDEX
from pretrain.data.tokens.columns import Column
from pretrain.errors import UserError

_TOKENS_WORD = re.compile(r"(?i)token_ids|input_ids|tokens|ids")
_MASK_WORDS = ("labels_mask", "label_mask", "loss_mask", "mask", "masks", "attention_mask")
_IGNORE_IT = "To count every token, set data.chat_loss=all."


def mask_path(path: Path) -> Path | None:
    if path.suffix.lower() == ".ds":
        loss = path.with_name(f"{path.name}.loss")
        return loss if loss.exists() else None
    return _named_beside(path, _MASK_WORDS)


def _named_beside(path: Path, words: tuple[str, ...]) -> Path | None:
    """token_ids_0.npy has labels_mask_0.npy, and train.bin has train_mask.bin."""
    for word in words:
        for stem in (
            _TOKENS_WORD.sub(word, path.stem, count=1),
            f"{path.stem}_{word}",
            f"{path.stem}.{word}",
        ):
            if stem != path.stem and path.with_stem(stem).is_file():
                return path.with_stem(stem)
    return None


def open_mask(tokens: Column, whole: bool) -> Column | None:
    """Not 0 for each token that counts in the loss."""
    if (path := mask_path(tokens.path)) is None:
        _refuse_labels(tokens, whole)
        return None
    mask = _array(path, tokens.size)
    if mask is None:
        raise UserError(
            f"{path} is the loss mask of {tokens.path.name}, but does not hold one number for each of its "
            f"{tokens.size:,} tokens. Write the two anew. {_IGNORE_IT}"
        )

    def check(values: np.ndarray, position: int) -> None:
        if not ((values == 0) | (values == 1)).all():
            raise UserError(f"{path} is a loss mask, but has values other than 0 and 1. {_IGNORE_IT}")

    return mask.watch(whole, check)


def _refuse_labels(tokens: Column, whole: bool) -> None:
    path = _named_beside(tokens.path, ("labels",))
    labels = _array(path, tokens.size) if path else None
    if labels and any((values == IGNORE_INDEX).any() for _, values in labels.scan(whole)):
        assert path
        raise UserError(
            f"{path} masks tokens with {IGNORE_INDEX}, which is read only in records. Save "
            f"`labels != {IGNORE_INDEX}` as {path.name.replace('labels', 'loss_mask')}. {_IGNORE_IT}"
        )


def _array(path: Path, size: int) -> Column | None:
    """None unless the file holds this many numbers. Many a .npy has no header."""
    with reading(path), path.open("rb") as file:
        length = path.stat().st_size
        if file.read(6) != b"\x93NUMPY":
            width = length // max(size, 1)
            is_whole = width in (1, 2, 4, 8) and width * size == length
            return Column(path, np.dtype(f"<i{width}"), size) if is_whole else None
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except ValueError:
        return None
    if math.prod(array.shape) != size or array.dtype.kind not in "biuf" or not array.flags.c_contiguous:
        return None
    return Column(path, array.dtype, size, array.offset)
