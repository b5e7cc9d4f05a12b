"""Packs conversations into samples without cutting them, so that each answer sees its question."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Packing:
    starts: array = field(default_factory=lambda: array("q"))  # each sample's position
    targets: array = field(default_factory=lambda: array("i"))  # its tokens, less the first
    documents: int = 0
    cut: int = 0  # documents that are longer than a sample
    longest: int = 0  # tokens in a document

    def add(self, start: int, end: int) -> None:
        if end - start > 1:
            self.starts.append(start)
            self.targets.append(end - start - 1)


def pack_whole(ends: Iterable[int], seq_len: int) -> Packing:
    """Next fit, in the order of the documents. A sample has seq_len + 1 tokens at most."""
    packing = Packing()
    sample_start = 0
    document_start = 0
    for end in ends:
        packing.documents += 1
        packing.longest = max(packing.longest, end - document_start)
        if end - sample_start > seq_len + 1:
            packing.add(sample_start, document_start)
            sample_start = document_start
        packing.cut += end - sample_start > seq_len + 1
        while end - sample_start > seq_len + 1:  # each piece begins with the last token of the one before
            packing.add(sample_start, sample_start + seq_len + 1)
            sample_start += seq_len
        document_start = end
    packing.add(sample_start, document_start)
    return packing
