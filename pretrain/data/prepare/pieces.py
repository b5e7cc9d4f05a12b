"""Cuts long documents into pieces that, tokenized apart, give the ids of the whole.

A tokenizer takes about a hundred bytes of memory for each character that it is given, and one core for each
text. Pieces keep the first flat and the second busy.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pretrain.data.tokenizer.vocabulary import Tokenizer

PIECE = 2**15  # characters
_CONTEXT = 48
_SEARCH = 2**12
_CUTS = [re.compile(pattern) for pattern in (r"(?<=\w)(?= \w)", r"(?<=\w)(?=[^\w\s])", r"(?<=\S)(?=\s)", "")]


class TextPiece(NamedTuple):
    text: str
    context: int  # leading ids that belong to the piece before
    opens: bool  # its document
    closes: bool
    repeated: int = 0  # leading characters that belong to the piece before


class IdPiece(NamedTuple):
    """A whole document that needs no more tokenizing."""

    ids: np.ndarray
    scored: np.ndarray | None = None


def cut_into_pieces(parts: Iterable[tuple[str, bool]], tokenizer: Tokenizer) -> Iterator[TextPiece]:
    """A later piece repeats a little of the one before, since tokenizers treat the start of a text apart."""
    rest = ""
    context = 0
    opens = True
    repeated = 0
    for part, closes in parts:
        text = rest + part
        start = 0
        while len(text) - start > PIECE + 2 * _SEARCH:
            cut, overlap, overlap_ids = _find_cut(text, start + PIECE, tokenizer)
            yield TextPiece(text[start:cut], context, opens, False, repeated)
            start = cut - overlap
            context = overlap_ids
            opens = False
            repeated = overlap
        rest = text[start:]
        if closes:
            yield TextPiece(rest, context, opens, True, repeated)
            rest = ""
            context = 0
            opens = True
            repeated = 0


def _find_cut(text: str, near: int, tokenizer: Tokenizer) -> tuple[int, int, int]:
    """A place that no token spans, the characters to repeat before it, and the ids that they make."""
    for pattern in _CUTS:
        for match in itertools.islice(pattern.finditer(text, near, near + _SEARCH), 32):
            cut = match.start()
            before = tokenizer.encode(text[cut - _CONTEXT : cut])
            if tokenizer.encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
                return cut, _CONTEXT, len(before)
    return near, 0, 0
