"""What a leader hands the other ranks: a share of the tokenizing, and then the corpus as it found it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.config import Config
from pretrain.data.cache import Cache, digest, read_record, stamp, write_record
from pretrain.data.corpus import Corpus
from pretrain.data.prepare.preparer import prepare_all
from pretrain.data.prepare.shards import discarding, token_file
from pretrain.data.tokenizer.vocabulary import Tokenizer
from pretrain.data.tokens.columns import Column, checksums_of
from pretrain.data.tokens.files import unwatched_token_file
from pretrain.data.tokens.stream import Bounds, Stream, TokenFile
from pretrain.errors import UserError, retried
from pretrain.files import refresh


def offer_work(config: Config, tokenizer: Tokenizer) -> Path:
    """A folder in the cache with all that `share_work` needs."""

    def write(folder: Path) -> None:
        tokenizer.save(folder)
        write_record(folder / "work.json", {"config": config.to_dict()})

    return Cache(config.data.cache).once(f"drafts/{digest(config.to_dict(), tokenizer.fingerprint)}", write)


def share_work(folder: Path, rank: int, size: int) -> None:
    """Files are dealt by rank, so no lock is needed. A node with a cache of its own finds no folder."""
    refresh(folder.parent)
    if (work := read_record(folder / "work.json")) and (tokenizer := Tokenizer.saved_in(folder)):
        prepare_all(Config.from_dict(work["config"]), tokenizer, (rank, size))


def outline(corpus: Corpus) -> dict[str, Any]:
    """Only the hashes if the first release wrote some of the cache's files, which each rank must watch."""
    hashes = {"fingerprint": corpus.fingerprint, "validation_hash": corpus.validation_hash}
    streams = [*corpus.training.values(), *corpus.validation.values()]
    files = [file for stream in streams for file in stream.files]
    if not files or any(file.columns and not file.tokens.checksums for file in files):
        return hashes

    def of_file(file: TokenFile) -> list[Any]:
        tokens = file.tokens
        if file.columns:
            arrays = {suffix: (column.dtype.str, column.size) for suffix, column in file.columns.items()}
            return ["cached", file.name, file.content_hash, str(tokens.path), arrays]
        column = tokens.dtype.str, tokens.size, tokens.offset, tokens.watched()
        index = None if file.index is None else file.index.watched()
        mask = None
        if (scored := file.scored) is not None:
            mask = str(scored.path), scored.dtype.str, scored.offset, scored.watched()
        details = index, file.ends_by, mask, file.keeps_documents_whole
        return ["in place", file.name, file.content_hash, *column, *details]

    def of_streams(named: dict[str, Stream]) -> dict[str, Any]:
        return {
            name: [list(map(of_file, stream.files)), stream.vocab_size, stream.ranges]
            for name, stream in named.items()
        }

    samples = [
        file for stream in streams for file in {bool(file.columns): file for file in stream.files}.values()
    ]
    return hashes | {
        "stamps": [stamp(file.tokens.path) for file in samples],
        "training": of_streams(corpus.training),
        "validation": of_streams(corpus.validation),
    }


def from_outline(outline: dict[str, Any], config: Config, tokenizer: Tokenizer) -> Corpus | None:
    """Looks at a source's last cached file and its last in place. None if this node sees other ones."""
    if "stamps" not in outline:
        return None
    cache = Cache(config.data.cache)
    refresh(cache.root / "tokens")
    try:
        if any(list(stamp(Path(sample[0]))) != sample for sample in outline["stamps"]):
            return None
    except UserError:
        return None

    def streams_of(named: dict[str, Any]) -> dict[str, Stream]:
        streams = {}
        for name, (files, vocab_size, ranges) in named.items():
            reopen = functools.partial(
                unwatched_token_file,
                dtype=config.data.token_dtype,
                tokenizer=tokenizer,
                vocab_size=vocab_size,
                cache=cache,
                whole=False,
            )
            opened = [
                _cached(*file) if kind == "cached" else _in_place(reopen, *file) for kind, *file in files
            ]
            streams[name] = Stream(opened, vocab_size, [(low, high) for low, high in ranges])
        return streams

    training = streams_of(outline["training"])
    return Corpus(config, training, streams_of(outline["validation"]), outline["fingerprint"], tokenizer)


def _cached(name: str, content_hash: str, tokens: str, arrays: dict[str, Any]) -> TokenFile:
    discard = discarding(Path(tokens).with_suffix(".json"))
    columns = {
        suffix: Column(path, np.dtype(dtype), size, 0, checksums_of(path), discard)
        for suffix, (dtype, size) in arrays.items()
        for path in [Path(tokens).with_suffix(suffix)]
    }
    return token_file(name, content_hash, columns)


def _in_place(
    reopen: Callable[[Path], TokenFile],
    name: str,
    content_hash: str,
    dtype: str,
    size: int,
    offset: int,
    watched: list,
    index: list | None,
    ends_by: str | None,
    mask: list | None,
    keeps_documents_whole: bool,
) -> TokenFile:
    """Its header and side files are read only if this rank comes to ask where its documents end."""
    tokens = Column(Path(name), np.dtype(dtype), size, offset).watch_as(watched)

    @functools.cache
    @retried
    def opened() -> Bounds:
        file = reopen(tokens.path)
        if file.bounds is None or file.ends_by != ends_by:
            raise UserError(f"The index of {name} has come or gone while in use. Restore it, and resume.")
        file.tokens.watch_as(watched)
        if file.index is not None and index is not None:
            file.index.watch_as(index)
        return file.bounds

    bounds = (lambda low, high: opened()(low, high)) if ends_by else None
    scored = None
    if mask:
        mask_path, mask_dtype, mask_offset, mask_watched = mask
        scored = Column(Path(mask_path), np.dtype(mask_dtype), size, mask_offset).watch_as(mask_watched)
    return TokenFile(
        name, tokens, bounds, lambda: None, content_hash, scored, keeps_documents_whole=keeps_documents_whole
    )
