"""Which rows of the validation data are scored within `eval.tokens`."""

from dataclasses import dataclass

from pretrain.data.tokens.stream import Stream


@dataclass(frozen=True)
class ValidationRows:
    """Rows of one source, as (position, targets)."""

    rows: list[tuple[int, int]]
    weight: float  # the source's targets for each one in these rows


def choose_rows(
    streams: list[Stream], seq_len: int, most_tokens: int | None, from_start: bool = False
) -> list[ValidationRows]:
    """The sources share `most_tokens` equally, as far as they reach. Each share is spread over its source.

    Under `data.version` 0 and 1, a run scores each source `from_start`, and gives all rows one weight.
    """
    sizes = [_count_targets(stream, seq_len) for stream in streams]
    shares = list(sizes)
    if most_tokens is not None:
        for done, source in enumerate(sorted(range(len(streams)), key=sizes.__getitem__)):
            shares[source] = min(sizes[source], most_tokens // (len(streams) - done))
            most_tokens -= shares[source]

    chosen = []
    for stream, size, share in zip(streams, sizes, shares, strict=True):
        total = stream.samples(seq_len)
        if stream.keeps_documents_whole:  # its rows are not full
            count = -(-share * total // max(size, 1))
        else:
            count = -(-share // seq_len)
            total = max(total, count)  # the short row at the end is taken only with all the others
        rows = []
        left = share
        for place in range(count):
            # The middle of each of `count` equal stretches
            index = place if from_start else (2 * place + 1) * total // (2 * count)
            position, targets = stream.sample(index, seq_len)
            if left:
                rows.append((position, min(targets, left)))
                left -= rows[-1][1]
        chosen.append(ValidationRows(rows, 1.0 if from_start else size / max(share - left, 1)))
    return chosen


def _count_targets(stream: Stream, seq_len: int) -> int:
    return sum(stream.packing(seq_len).targets) if stream.keeps_documents_whole else stream.size - 1
