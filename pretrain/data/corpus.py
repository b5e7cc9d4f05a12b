"""A run's data: a stream of tokens for each training and validation source."""

import bisect
import functools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.config import Config
from pretrain.config.data import HOW_TO_BRANCH
from pretrain.console import log, table
from pretrain.data.batch import Batch
from pretrain.data.cache import Cache, digest
from pretrain.data.length import global_batch
from pretrain.data.order import Origin, stage_weights
from pretrain.data.prepare.preparer import Preparer
from pretrain.data.sample_order import SampleOrder
from pretrain.data.sources.find import SourceFiles, training_sources, validation_sources
from pretrain.data.sources.paths import DataFile, absolute
from pretrain.data.tokenizer.loading import Tokenizer, open_tokenizer
from pretrain.data.tokens.full_hashes import with_full_hashes
from pretrain.data.tokens.holdout import held_out_ranges, without_held_out
from pretrain.data.tokens.stream import Stream, scored_targets
from pretrain.data.tokens.validation_rows import ValidationRows, choose_rows
from pretrain.errors import UserError, retried

DOWNLOADS_AT_ONCE = 8  # as in the hub's own `snapshot_download`
HEAVY_REPETITION = 4  # epochs; beyond this, repeats are worth clearly less (Muennighoff et al., 2023)


def absolute_paths(config: Config) -> Config:
    """So that a saved config works from any folder."""

    def fixed(paths: Any) -> Any:
        if isinstance(paths, dict):
            return {name: fixed(value) for name, value in paths.items()}
        return [absolute(entry) for entry in paths] if isinstance(paths, list) else paths and absolute(paths)

    data = config.data
    changes = {"data.train": fixed(data.train), "data.validation": fixed(data.validation)}
    if data.mix:
        mix = data.mix.items()
        changes["data.mix"] = {
            name: source.model_dump() | {"path": fixed(source.path)} for name, source in mix
        }
    if data.cache:
        changes["data.cache"] = str(Cache(data.cache).root)
    folder = Path(os.path.expanduser(data.tokenizer or ""))  # noqa: PTH111
    if data.tokenizer not in (None, "bytes") and folder.exists():
        changes["data.tokenizer"] = str(folder.absolute())
    return config.derive(changes)


def fetch_from_hub(config: Config) -> None:
    """Downloads what the run will need, for nodes with no network. Missing local files are found too."""
    data = config.data
    cache = Cache(config.data.cache)
    sources = training_sources(data, cache) + validation_sources(data, cache)
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(DataFile.local, {file for source in sources for file in source.files if not file.path}))
    if data.tokenizer and not data.tokenizer.startswith("bpe:"):
        open_tokenizer(config)


def read_rows(
    rows: list[tuple[Stream, int, int]], seq_len: int, mask_documents: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Tokens and document starts of rows given as (stream, position, targets). Short rows end in zeros."""
    tokens = np.zeros((len(rows), seq_len + 1), np.int64)
    starts = np.zeros((len(rows), seq_len), np.int32) if mask_documents else None
    for row, (stream, position, targets) in enumerate(rows):
        stream.read(position, tokens[row, : targets + 1])
        if starts is not None:
            for bound in stream.bounds(position, position + targets):
                starts[row, bound - position] = bound - position
    return tokens, None if starts is None else np.maximum.accumulate(starts, axis=1)


@dataclass(frozen=True)
class Corpus:
    config: Config
    training: dict[str, Stream]
    validation: dict[str, Stream]
    fingerprint: dict[str, str]  # training file -> hash of its content
    tokenizer: Tokenizer | None = None

    @property
    def validation_names(self) -> list[str]:
        return list(self.validation)

    @property
    def validation_hash(self) -> str:
        """Not in `fingerprint`, since a resumed run may take another `data.validation`."""
        return digest([[file.content_hash for file in stream.files] for stream in self.validation.values()])

    def validation_rows(self, most_tokens: int | None, from_start: bool = False) -> list[ValidationRows]:
        return choose_rows(list(self.validation.values()), self.config.data.seq_len, most_tokens, from_start)

    def check_validation_counts(self, most_tokens: int | None) -> None:
        """Refuses a set whose loss mask leaves no token in the rows that would be scored."""
        seq_len = self.config.data.seq_len
        for (name, stream), part in zip(
            self.validation.items(), self.validation_rows(most_tokens), strict=True
        ):
            masks = (scored_targets([(stream, *row)], seq_len) for row in part.rows)
            if stream.is_masked and not any(mask.any() for mask in masks):
                raise UserError(
                    f"The validation set {name} would have no loss: none of the tokens that are read from it "
                    "counts in the loss. Give eval.tokens=null, or more validation data."
                )

    def validation_batches(
        self,
        most_tokens: int | None,
        global_rows: int,
        rows_of: Callable[[int], range],
        from_start: bool = False,
    ) -> Iterator[Batch]:
        seq_len = self.config.data.seq_len
        streams = list(self.validation.values())
        chosen = self.validation_rows(most_tokens, from_start)
        every_row = [(source, *row) for source, part in enumerate(chosen) for row in part.rows]
        for first in range(0, len(every_row), global_rows):
            count = min(global_rows, len(every_row) - first)
            mine = rows_of(count)
            selected = every_row[first + mine.start : first + mine.stop]
            rows = [(streams[source], position, targets) for source, position, targets in selected]
            sources = np.array([source for source, _, _ in selected], np.int64)
            tokens, starts = read_rows(rows, seq_len, self.config.data.mask_documents)
            yield Batch(0, count, mine.start, tokens, sources, starts, scored_targets(rows, seq_len))

    def describe(self, config: Config, steps: int, origin: Origin | None = None) -> str:
        """What a run of this many steps takes from each source."""
        data = config.data
        order = SampleOrder(config, origin or Origin(1, {}), self.training)
        _warn_of_new_shuffles(order, steps)
        final = order.epochs(steps)
        most = max(final, key=final.__getitem__)
        if (limit := data.max_epochs) and final[most] > limit:
            fits = bisect.bisect_right(
                range(1, steps), limit, key=lambda step: max(order.epochs(step).values())
            )
            raise UserError(
                f"{steps:,} steps read {most} {final[most]:.4g} times, more than data.max_epochs={limit:g}. "
                f"Use {f'train.steps={fits}, ' if fits else ''}more data, a lower weight for it, or "
                f"data.max_epochs={math.ceil(final[most])}."
            )
        ahead = {
            name: (final[name] - done) * self.training[name].samples(data.seq_len)
            for name, done in order.epochs(0).items()
        }
        rows = [("source", "tokens", "share", "epochs", "held out")]
        for name, stream in self.training.items():
            held = self.validation[name].size if not data.validation and name in self.validation else 0
            share = ahead[name] / (sum(ahead.values()) or 1)
            rows.append((name, f"{stream.size:,}", f"{share:.1%}", f"{final[name]:.2f}", f"{held:,}"))
            if final[name] > HEAVY_REPETITION and not limit:
                log.warning(
                    "%s is repeated %.1f times; beyond about 4, repeats teach less.", name, final[name]
                )
            if stream.keeps_documents_whole:
                _describe_packing(name, stream, data.seq_len)
        return table(rows, numbers=True)


def _describe_packing(name: str, stream: Stream, seq_len: int) -> None:
    packing = stream.packing(seq_len)
    filled = sum(packing.targets) / max(len(packing.targets) * seq_len, 1)
    log.info("The conversations of %s are packed whole, and fill %.0f%% of their rows.", name, 100 * filled)
    if packing.cut:
        log.warning(
            "%s of the %s conversations of %s are longer than data.seq_len=%d, and continue in further rows, "
            "without their start. data.seq_len=%d would hold all.",
            f"{packing.cut:,}",
            f"{packing.documents:,}",
            name,
            seq_len,
            packing.longest - 1,
        )


def _warn_of_new_shuffles(order: SampleOrder, steps: int) -> None:
    data = order.config.data
    if data.has_old_rules:
        for start in data.length_stages:
            if max(2, order.origin.step) <= start <= steps:
                log.warning(
                    "The new seq_len at step %d shuffles the text anew, so some may be read again. %s",
                    start,
                    HOW_TO_BRANCH,
                )
        return
    for start, name in order.restarts:
        if start <= steps:
            log.warning(
                "The seq_len at step %d was not in data.stages when this epoch of %s began, so a new epoch "
                "starts there, and text may be read again.",
                start,
                name,
            )


@retried
def open_corpus(
    config: Config,
    tokenizer: Tokenizer,
    training: bool = True,
    checked: bool = False,
    ask_for_help: Callable[[Config, Tokenizer], None] | None = None,
) -> Corpus:
    """Prepares what the cache lacks. Any number of processes may call it at once; it uses no collective."""
    data = config.data
    preparer = Preparer(config, tokenizer, checked=checked)
    preparer.ask_for_help = ask_for_help and functools.partial(ask_for_help, config, tokenizer)
    corpus = Corpus(config, {}, {}, {}, tokenizer)
    holdout = None if data.validation else data.holdout
    if training or holdout:
        for source in training_sources(data, preparer.cache):
            stream = _open_stream(source, preparer)
            corpus.fingerprint.update((file.name, file.content_hash) for file in stream.files)
            if len(stream.files) > 1:
                order = digest([file.content_hash for file in stream.files])
                corpus.fingerprint[f"the order of the files of {source.key}"] = order
            corpus.training[source.name] = stream
            if not holdout:
                continue
            ranges = held_out_ranges(stream, holdout, source.key, data.has_old_rules)
            held_out = Stream(stream.files, stream.vocab_size, ranges)
            if held_out.size > 1:
                corpus.validation[source.name] = held_out
                where = ranges[0][0] if data.has_old_rules else ranges
                corpus.fingerprint[f"the part of {source.key} that is held out"] = digest(where)
    for name, stream in corpus.training.items():
        if not data.has_old_rules:
            stream = without_held_out(stream, corpus.validation.values())
        elif name in corpus.validation:
            stream = stream.head(stream.size - corpus.validation[name].size)
        if data.unique_tokens and data.unique_tokens < stream.size - 1:
            stream = stream.head(data.unique_tokens)
        corpus.training[name] = stream
    for source in validation_sources(data, preparer.cache):
        corpus.validation[source.name] = _open_stream(source, preparer)
    if training:
        _check_size(corpus)
    return corpus


def _open_stream(source: SourceFiles, preparer: Preparer) -> Stream:
    files = preparer.open(source)
    if not preparer.data.has_old_rules:
        files = with_full_hashes(files, preparer.cache)
    stream = Stream(files, preparer.vocab_size)
    source.check_size(stream.size)
    unbounded = [file.name for file in stream.files if file.bounds is None]
    if unbounded and preparer.data.mask_documents:
        raise UserError(
            f"data.mask_documents needs to know where documents end, and {unbounded[0]} has no index. "
            "Set data.separator to the id that ends them, or data.tokenizer."
        )
    return stream


def _check_size(corpus: Corpus) -> None:
    config = corpus.config
    seq_len = corpus.config.data.seq_len
    weights = zip(*stage_weights(config).values(), strict=True)
    used = {
        name: stream
        for (name, stream), source in zip(corpus.training.items(), weights, strict=True)
        if any(source)
    }
    limit = config.data.unique_tokens
    is_limited = limit in [stream.size for stream in used.values()]
    more = f"Raise data.unique_tokens={limit}" if is_limited else "Give more data"
    longest = max(config.data.seq_lens)
    for name, stream in used.items():
        if stream.samples(seq_len) and not stream.samples(longest):
            raise UserError(
                f"data.stages has a seq_len of {longest}, and the source {name} has {stream.size} tokens. "
                f"{more}, or give that stage a seq_len of {stream.size - 1} or less."
            )
        if not stream.samples(seq_len):
            raise UserError(
                f"{f'data.mix.{name}' if config.data.mix else 'data.train'} is too small for one batch: "
                f"it has {stream.size} tokens, and data.seq_len={seq_len} takes {seq_len + 1}. "
                f"{more}, or use data.seq_len={max(1, stream.size - 1)} train.global_batch=1."
            )
    samples = sum(stream.samples(seq_len) for stream in used.values())
    batch = global_batch(config, 1)
    if samples < batch:
        tokens = sum(stream.size for stream in used.values())
        raise UserError(
            f"The training data is too small for one batch: its {tokens:,} tokens "
            f"make {samples} sequences of data.seq_len={seq_len}, and train.global_batch is {batch}. "
            f"{more}, or use train.global_batch={samples} or a shorter data.seq_len."
        )
