"""Turns sources into token files: text is tokenized into the cache, and token files are opened in place."""

import functools
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pretrain.config import Config
from pretrain.config.data import HOW_TO_BRANCH
from pretrain.config.urls import is_url
from pretrain.console import log, progress_bar
from pretrain.data.cache import Busy, Cache, digest, stamp
from pretrain.data.chat.encoding import Chat
from pretrain.data.chat.migrations import ChatV1
from pretrain.data.migrations import former_tokens, missing_notes, warn_of_structure_read_as_text
from pretrain.data.prepare.id_records import IdReader
from pretrain.data.prepare.origins import OriginRecorder, origin_in
from pretrain.data.prepare.pieces import IdPiece, TextPiece, cut_into_pieces
from pretrain.data.prepare.records import Content, Contents, Records
from pretrain.data.prepare.shards import MASK, MASK_V1, CorpusShard, IdShard
from pretrain.data.readers import Note, ReadOptions, format_of, options_key
from pretrain.data.sources.find import SourceFiles, training_sources, validation_sources
from pretrain.data.sources.paths import DataFile
from pretrain.data.tokenizer.vocabulary import Tokenizer
from pretrain.data.tokens.files import READ_WHOLE, check_document_ends, open_token_file
from pretrain.data.tokens.mask_files import mask_path, open_mask
from pretrain.data.tokens.stream import TokenFile
from pretrain.errors import Failure, UserError, retried

MANY_FILES = 256
_SMALL_FILE = 2**16
_HUB_FILE = 2**28  # a guess, for the progress bar
_LOG_SECONDS = 60


@dataclass
class _Job:
    """One file, or a run of small ones that share a shard."""

    files: list[DataFile]
    size: int
    result: TokenFile | None = None

    @property
    def name(self) -> str:
        return self.files[0].name + (f" and the next {len(self.files) - 1}" if self.files[1:] else "")


@dataclass(frozen=True)
class _Recipe:
    """How one kind of content becomes a shard."""

    key: str  # all that decides the tokens, besides the files and how they are read
    shard: Callable[[Path], CorpusShard]
    pieces: Callable[[list[Records]], Iterator[TextPiece | IdPiece]]
    content: tuple[str, ...] = ()  # what a resumed run must find unchanged, besides the files


def _jobs(files: list[DataFile]) -> list[_Job]:
    """A shard for each of a million small files would cost more than their text.

    Names decide where runs end, so that a new or changed file disturbs only its own run.
    """
    jobs: list[_Job] = []
    may_join = False
    for file in files:
        size = stamp(file.path)[1] if file.path else _HUB_FILE
        small = len(files) > MANY_FILES and size < _SMALL_FILE and not file.holds_tokens
        if not (small and may_join):
            jobs.append(_Job([], 0))
        jobs[-1].files.append(file)
        jobs[-1].size += size
        may_join = small and not digest(file.name.rpartition("/")[2]).endswith("00")
    return jobs


class Preparer:
    """With `shard` = (I, N), it takes only every Nth file, counted over all the sources that it is given.

    If another process has just `checked` the cache, only a few blocks of each entry are read at the start.
    """

    def __init__(
        self, config: Config, tokenizer: Tokenizer, shard: tuple[int, int] = (0, 1), checked: bool = False
    ) -> None:
        self.data = config.data
        self.tokenizer = tokenizer
        self.cache = Cache(config.data.cache)
        self.vocab_size = config.model.vocab_size or tokenizer.vocab_size
        self.objective = config.train.objective.name
        self.shard = shard
        self._dealt = 0
        self.checked = checked
        self.skipped_lines = 0  # in all that was opened, cached or not
        self.tokenized_files = 0  # by this process
        self.ask_for_help: Callable[[], None] | None = None  # called once, if there is tokenizing to share
        self._is_one_file = len(config.data.sources) == 1

    def open(self, source: SourceFiles) -> list[TokenFile]:
        jobs = _jobs(source.files)
        (index, count) = self.shard
        whole = sum(job.size for job in jobs if job.files[0].holds_tokens) <= READ_WHOLE
        small = not self.checked and sum(job.size for job in jobs) <= READ_WHOLE
        jobs, self._dealt = jobs[(index - self._dealt) % count :: count], self._dealt + len(jobs)
        total = sum(job.size for job in jobs)
        self._is_one_file &= len(jobs) == 1
        contents = Contents(source.options, self.cache)
        recipes = {}
        with progress_bar(f"Preparing {source.name}", total) as advance_bar:
            advance = _also_logged(advance_bar, source.name, total)
            for wait in (False, True):  # first what no other process is working on
                for job in (job for job in jobs if job.result is None):
                    if job.files[0].holds_tokens:
                        path = job.files[0].local()
                        dtype = self.data.token_dtype
                        job.result = open_token_file(
                            path, dtype, self.tokenizer, self.vocab_size, self.cache, whole
                        )
                        job.result = self._with_mask(job.result, source.name, whole)
                        if is_url(job.name):
                            job.result = replace(job.result, url=job.name)
                        advance(job.size)
                    else:
                        if (content := contents.of(job.files[0])) not in recipes:
                            recipes[content] = self._recipe(content, source.name, job.name)
                        job.result = self._open_shard(
                            job, source.options, recipes[content], wait, small, advance
                        )
        if self.data.has_old_rules and jobs:
            warn_of_structure_read_as_text(jobs[0].files[0], source.options, self.cache)
        if self.data.mask_documents:
            in_place = [job.result for job in jobs if job.result and job.files[0].holds_tokens]
            check_document_ends(in_place, source.key, source.options.has_old_rules)
        files = [job.result for job in jobs if job.result]
        self._check_objective(files, source.name)
        return files

    def _uses_masks(self, source: str) -> bool:
        mix = self.data.mix or {}
        return ((source in mix and mix[source].chat_loss) or self.data.chat_loss) == "assistant"

    def _with_mask(self, file: TokenFile, source: str, whole: bool) -> TokenFile:
        if not self._uses_masks(source):
            return file
        if self.data.has_old_rules:
            if path := mask_path(file.tokens.path):
                log.warning("%s is not used, so every token counts in the loss. %s", path, HOW_TO_BRANCH)
            return file
        mask = open_mask(file.tokens, whole)
        if mask is None:
            return file
        # datatrove's documents are running text, and the other layouts hold conversations.
        is_chat = file.tokens.path.suffix.lower() != ".ds" and file.ends_by in ("index", "table")
        content_hash = digest(file.content_hash, mask.content_hash)
        return replace(file, scored=mask, keeps_documents_whole=is_chat, content_hash=content_hash)

    def _check_objective(self, files: list[TokenFile], source: str) -> None:
        masked = [file.name for file in files if file.scored is not None]
        if masked and self.objective != "next_token":
            mix = self.data.mix or {}
            key = f"data.mix.{source}" if source in mix and mix[source].chat_loss else "data"
            advice = (
                f"Use {key}.chat_loss=all" if self._uses_masks(source) else "Drop the answers of weight 0"
            )
            raise UserError(
                f"train.objective.name={self.objective} chooses its own targets, so it cannot keep the loss "
                f"on the assistant's tokens of {masked[0]}. {advice}."
            )

    def _recipe(self, content: Content, source: str, name: str) -> _Recipe:
        data = self.data
        tokenizer = self.tokenizer
        vocab_size = self.vocab_size
        uses_masks = self._uses_masks(source)
        if content == "ids":
            uses_masks = uses_masks and not data.has_old_rules
            ids = IdReader(vocab_size, data.token_dtype, tokenizer.eos_id, uses_masks, data.has_old_rules)
            rules = [] if data.has_old_rules else [data.version, uses_masks]
            return _Recipe(
                digest(content, vocab_size, data.token_dtype, tokenizer.eos_id, *rules),
                lambda stem: IdShard(stem, tokenizer, vocab_size, MASK if uses_masks else None),
                lambda readers: (
                    piece
                    for reader in readers
                    for row in reader.values(ids.read)
                    for piece in ids.documents_in(row)
                ),
            )
        if not tokenizer.has_text:
            raise UserError(f"{name} is text, so data.tokenizer must name the token files' tokenizer.")
        if tokenizer.eos_id is None:
            raise UserError(
                "The tokenizer has no end token. Set data.separator to the id that ends a document."
            )
        if content == "text":
            return _Recipe(
                tokenizer.fingerprint,
                lambda stem: CorpusShard(stem, tokenizer),
                lambda readers: cut_into_pieces((part for reader in readers for part in reader), tokenizer),
            )
        chat = (ChatV1 if data.has_old_rules else Chat)(tokenizer, uses_masks)
        mask: str | None = MASK
        if data.has_old_rules:
            mask = MASK_V1 if uses_masks else None
            log.warning(
                "The conversations of %s are cut at any token, and their masks may miss a stop token or "
                "ignore a weight of 0. %s",
                name,
                HOW_TO_BRANCH,
            )
        return _Recipe(
            digest(content, tokenizer.fingerprint, chat.fingerprint, vocab_size > 2**16),
            lambda stem: IdShard(stem, tokenizer, vocab_size, mask),
            lambda readers: (piece for reader in readers for piece in reader.values(chat.encode)),
            (chat.fingerprint,),
        )

    def _open_shard(
        self,
        job: _Job,
        options: ReadOptions,
        recipe: _Recipe,
        wait: bool,
        whole: bool,
        advance: Callable[[int], None],
    ) -> TokenFile | None:
        stamps = [stamp(file.path) for file in job.files if file.path]
        hashes = [file.content_hash(self.cache) for file in job.files]
        formats = [kind.name if (kind := format_of(file.name)) else None for file in job.files]
        key = digest(hashes, formats, options_key(options, [file.name for file in job.files]), recipe.key)
        shard = recipe.shard(self.cache.root / "tokens" / key)
        shown = 0
        if not shard.record.complete or shard.damage(whole):
            if self.ask_for_help and not self._is_one_file:
                self.ask_for_help()
                self.ask_for_help = None
            try:
                with self.cache.writing(shard.path, wait):
                    shard.reload()
                    written = 0  # the first writing may resume after a part that is damaged
                    while not shard.record.complete or (damaged := shard.damage(whole)):
                        if shard.record.complete:
                            if written > 1:
                                raise Failure(
                                    f"{damaged} is damaged as soon as it is written. Check its disk."
                                )
                            log.warning("%s is damaged, so it is made again from %s", damaged, job.name)
                            shard.restart()
                        shown = self._tokenize(job, options, recipe, shard, advance)
                        if stamps != [stamp(file.path) for file in job.files if file.path]:
                            shard.discard()
                            raise UserError(
                                f"{job.name} changed while it was read. Try again when it is whole."
                            )
                        shard.commit()
                        written += 1
            except Busy:
                return None
        advance(job.size - shown)
        if not shard.record.documents:
            log.warning("%s holds no text", job.name)
        opened = shard.open(job.name, digest(hashes, *recipe.content))
        notes = shard.record.notes
        if opened.tokens.checksums is None and not notes and not self.checked:
            notes = missing_notes(job.files, options, key, self.cache)
        if shard.record.unscored:  # a resume must notice if the data's masks come or go
            opened = replace(opened, content_hash=digest(opened.content_hash, MASK))
        for index, *note in notes:
            log.warning("%s", Note(*note).about(job.files[index].name, options))
        if skipped := shard.record.skipped:
            self.skipped_lines += skipped
            log.warning(
                "skipped %d bad lines of %s. The first: %s", skipped, job.name, shard.record.first_skipped
            )
        return replace(
            opened,
            former_tokens=former_tokens(job.files, hashes, options, recipe.key, self.cache),
            origin=functools.partial(self._origin, job, options, recipe, key),
        )

    def _origin(
        self, job: _Job, options: ReadOptions, recipe: _Recipe, key: str, document: int
    ) -> tuple[str, int]:
        def read_again(path: Path) -> None:
            """For a shard that an earlier release wrote."""
            readers = [Records(file.local(), file.name, options) for file in job.files]
            recorder = OriginRecorder(readers)
            deque(recorder.watch(recipe.pieces(readers)), maxlen=0)
            recorder.save(path)

        file, record = origin_in(self.cache.once(f"origins/{key}", read_again), document)
        return job.files[file].name, record

    def _tokenize(
        self,
        job: _Job,
        options: ReadOptions,
        recipe: _Recipe,
        shard: CorpusShard,
        advance: Callable[[int], None],
    ) -> int:
        """Returns how far it has advanced the bar."""
        if not self.tokenized_files:
            log.info("Tokenizing into %s", self.cache.root)
        if shard.record.pieces:
            log.info("Resuming %s after %s tokens", job.name, f"{shard.record.tokens:,}")
        readers = [Records(file.local(), file.name, options) for file in job.files]
        shown = 0

        def show() -> None:
            nonlocal shown
            before = shown
            shown = min(job.size, sum(reader.bytes_read for reader in readers))
            advance(shown - before)

        recorder = OriginRecorder(readers)
        shard.write(recorder.watch(recipe.pieces(readers)), show)
        self.cache.once(f"origins/{shard.path.stem}", recorder.save)
        shard.record.skipped = sum(reader.skipped for reader in readers)
        shard.record.first_skipped = next(filter(None, (reader.first_skipped for reader in readers)), None)
        shard.record.notes = [[at, *reader.note] for at, reader in enumerate(readers) if reader.note][:3]
        shard.record.complete = True
        self.tokenized_files += len(job.files)
        return shown


def _also_logged(advance: Callable[[float], None], name: str, total: int) -> Callable[[int], None]:
    """A batch job's log has no bar, so it gets a line now and then."""
    done = 0
    logged = time.monotonic()

    def both(amount: int) -> None:
        nonlocal done, logged
        advance(amount)
        done += amount
        if time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            log.info("Preparing %s: %d%%", name, 100 * done // max(total, 1))

    return both


@retried
def prepare_all(config: Config, tokenizer: Tokenizer, shard: tuple[int, int] = (0, 1)) -> dict[str, Any]:
    """Counts are of the shard's files, before any holdout. Documents are None where nothing tells them."""
    preparer = Preparer(config, tokenizer, shard)
    training = {
        source.name: preparer.open(source) for source in training_sources(config.data, preparer.cache)
    }
    others = {
        source.name: preparer.open(source) for source in validation_sources(config.data, preparer.cache)
    }
    sources = {name: _counts(files) for name, files in training.items()}
    documents = [counts["documents"] for counts in sources.values()]
    return {
        "documents": None if None in documents else sum(documents),
        "tokens": sum(counts["tokens"] for counts in sources.values()),
        "sources": sources,
        "validation": {name: _counts(files) for name, files in others.items()},
        "skipped_lines": preparer.skipped_lines,
        "tokenized_files": preparer.tokenized_files,
    }


def _counts(files: list[TokenFile]) -> dict[str, Any]:
    documents: list[Any] = [file.count_documents() for file in files]
    tokens = sum(file.tokens.size for file in files)
    return {"documents": None if None in documents else sum(documents), "tokens": tokens}
