"""All that happens before a rank starts or torch is imported: the checks, the lock and the data."""

import logging
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pretrain.arch.method import model_at_step
from pretrain.checkpoint.manifest import MANIFEST, Manifest
from pretrain.checkpoint.source import fetch_weights, say_if_not_exportable
from pretrain.comm.environment import launched_rank
from pretrain.config import Config
from pretrain.config.changes import changes
from pretrain.config.defaults import say_if_rate_is_default, stuck_weights
from pretrain.config.unused import unused_keys
from pretrain.console import log
from pretrain.data import handover
from pretrain.data.cache import read_record, write_record
from pretrain.data.corpus import Corpus, open_corpus
from pretrain.data.first_release import read_differently
from pretrain.data.loader import Origin
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError, retried
from pretrain.evaluate.tasks import check_fewshot_fits, check_tasks
from pretrain.planner.auto import with_kept_keys
from pretrain.run import changes as rules
from pretrain.run import lock
from pretrain.run.directory import RunDirectory
from pretrain.run.epochs import warn_of_new_epochs
from pretrain.run.history import History, Progress, changed_files
from pretrain.run.inherit import Inherited, inherit
from pretrain.run.log_file import logging_to
from pretrain.run.resolve import with_absolute_paths, with_tokenizer
from pretrain.run.start import Start, check_checkpoints, decide_start, keep_source
from pretrain.run.stored_commands import mark_stored_commands
from pretrain.sharding.checks import check_layout

AskForHelp = Callable[[Config, Tokenizer], None]  # called when there are several files to tokenize


@dataclass(frozen=True)
class Review:
    config: Config  # resolved
    tokenizer: Tokenizer
    start: Start
    origin: Origin  # of the next step
    history: History | None = None  # the directory's, or that of the checkpoint to resume
    progress: Progress = field(default_factory=Progress)  # from which the next step goes on
    past: tuple[History, Progress] | None = None  # the checkpoint whose place in the data it takes
    warnings: tuple[str, ...] = ()

    @property
    def total_steps(self) -> int:
        return self.progress.total_steps(self.config)

    def warn(self) -> None:
        for warning in (*unused_keys(self.config, self.total_steps), *self.warnings):
            log.warning("%s", warning)
        if self.start.kind != "resume":
            say_if_rate_is_default(self.config)


@dataclass(frozen=True)
class Job:
    """What a rank needs to train."""

    config: Config
    tokenizer: Tokenizer
    corpus: Corpus
    start: Start
    claim: str | None = None  # on the run directory
    total_steps: int | None = None  # as preflight found it


@retried
def review(config: Config, world_size: int) -> Review:
    """Resolve a config, and refuse it if it cannot run in its run.dir. Writes nothing there."""
    rules.check_allowed_keys(config)
    rules.check_limits(config)
    config = with_absolute_paths(config)
    directory = RunDirectory(config.run.dir)
    _check_folder(directory)
    recorded = directory.history()
    check_checkpoints(directory, recorded)
    return _review_start(config, world_size, recorded)


@retried
def prepare(config: Config, world_size: int, ask: AskForHelp | None = None) -> Job:
    """Review, then tokenize and download whatever is lacking."""
    found = review(config, world_size)
    keep_source(found.start)
    corpus = open_corpus(found.config, found.tokenizer, ask_for_help=ask)
    start, history = found.start, found.history
    if start.kind == "resume" and history:
        last = history.segments[-1]
        causes = read_differently(last.config, last.files, corpus.training)
        rules.check_files(last.files, corpus.fingerprint, found.config, found.origin.step - 1, causes)
    elif start.kind == "init_from":
        fetch_weights(start.source)
    elif history and history.source and not _begins_alike(history, found.config, corpus):
        # This job sets the history aside, and with it the checkpoint that an earlier branch took.
        found = _review_start(with_absolute_paths(config), world_size, None)
        corpus = open_corpus(found.config, found.tokenizer)
    rules.check_stages(found.config, corpus)
    if found.config.eval.every and not found.config.data.has_old_rules:
        corpus.check_validation_counts(found.config.eval.tokens)
    origin = found.origin
    if found.past:
        earlier, progress = found.past
        cursors = earlier.place_after(progress, found.config, corpus).cursors
        warn_of_new_epochs(earlier.cursors_after(progress), cursors, found.config)
        origin = Origin(origin.step, cursors)
    log.info("%s", corpus.describe(found.config, found.total_steps, origin))
    say_if_not_exportable(model_at_step(found.config.model, found.total_steps))
    found.warn()
    return Job(found.config, found.tokenizer, corpus, found.start, total_steps=found.total_steps)


@contextmanager
def preflight(config: Config, world_size: int, ask: AskForHelp | None = None) -> Iterator[Job]:
    """Hold the run directory for one job, with the accepted config and tokenizer in it."""
    directory, began = RunDirectory(config.run.dir), time.time()
    _check_folder(directory)
    with ExitStack() as stack:
        try:
            is_new = not retried(directory.path.exists)()
            retried(directory.path.mkdir)(parents=True, exist_ok=True)
            retried(lambda: stack.enter_context(directory.hold()))()
            retried(directory.stop_file.unlink)(missing_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot use run.dir={directory.path}: {error.strerror}. Choose another."
            ) from None
        stack.enter_context(logging_to(directory.log_file))
        try:
            job = prepare(config, world_size, ask)
        except BaseException:
            if is_new and not directory.is_lost():  # a refused command leaves nothing behind
                with suppress(OSError):
                    directory.log_file.unlink(missing_ok=True)
                    directory.lock_file.unlink()
                    directory.path.rmdir()
            raise
        with directory.writing():
            _move_in(directory, job, world_size, began)
        yield replace(job, claim=directory.claim)


@retried
def after_preflight(directory: RunDirectory, stop_at: int | None) -> Job:
    """For a rank whose launcher or leader holds the directory. A restart may find newer checkpoints."""
    config = directory.config().replace({"train.stop_at": stop_at})
    claim, recorded = lock.claim_in(directory.lock_file), directory.history()
    logging.disable(logging.WARNING)  # the launcher has said all there is to say about the data
    try:
        if not launched_rank():
            check_checkpoints(directory, recorded)
        config, tokenizer = with_tokenizer(config, directory.tokenizer_dir)
        corpus = _leaders_corpus(directory, claim, config, tokenizer)
        return Job(config, tokenizer, corpus, decide_start(config, recorded), claim)
    finally:
        logging.disable(logging.NOTSET)


def _leaders_corpus(
    directory: RunDirectory, claim: str | None, config: Config, tokenizer: Tokenizer
) -> Corpus:
    outline = read_record(directory.corpus_file) or {}
    if not claim or outline.get("claim") != claim:
        return open_corpus(config, tokenizer, checked=True)
    corpus = handover.from_outline(outline, config, tokenizer) or open_corpus(config, tokenizer, checked=True)
    found = changed_files(outline["fingerprint"], corpus.fingerprint)
    if found or corpus.validation_hash != outline["validation_hash"]:
        raise UserError(
            "The data is not what rank 0 found as this job began:\n  "
            + "\n  ".join(found or ["data.validation: its content changed"])
            + "\nRestore it on every node, and resume."
        )
    return corpus


@retried
def _check_folder(directory: RunDirectory) -> None:
    path = directory.path
    try:
        is_file = path.exists() and not path.is_dir()
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot use run.dir={path}: {getattr(error, 'strerror', error)}. Choose another."
        ) from None
    if is_file:
        raise UserError(f"run.dir={path} is a file. Choose a folder.")
    if (path / MANIFEST).exists():
        raise UserError(f"run.dir={path} is a checkpoint. Resume from it with: --resume {path} run.dir=NEW")
    if foreign := directory.foreign_files():
        raise UserError(
            f"run.dir={path} is no run of pretrain, and its {foreign[0].name} would be lost. Choose another."
        )


def _review_start(config: Config, world_size: int, recorded: History | None) -> Review:
    start = decide_start(config, recorded)
    inherited = inherit(with_kept_keys(config), start, recorded)
    check_layout(inherited.config, world_size)  # a tokenizer may take a while to train
    config, tokenizer = with_tokenizer(inherited.config, inherited.tokenizer_dir)
    if not inherited.manifest:
        found = Review(config, tokenizer, start, Origin(1, {}), recorded)
    elif start.kind == "resume":
        found = _resuming(start, config, tokenizer, inherited.manifest, recorded)
    else:
        found = _branching(start, config, tokenizer, inherited, recorded)
    check_layout(found.config, world_size)
    check_tasks(config.eval.tasks, world_size, config.eval.num_fewshot)
    if start.kind != "resume":  # a run under way is not stopped; its metrics count the prompts that are cut
        check_fewshot_fits(found.config, found.tokenizer)
    rules.check_profile(found.config, world_size)
    return found


def _resuming(
    start: Start, config: Config, tokenizer: Tokenizer, manifest: Manifest, recorded: History | None
) -> Review:
    history, progress = History.of(manifest, recorded), Progress.of(manifest)
    rules.check_changes(history.segments[-1].settings, config, progress.step, progress.tokens, progress.flops)
    origin = Origin(progress.step + 1, history.cursors_after(progress))
    warnings = (*rules.surprises(manifest.config, config, progress), *stuck_weights(config))
    return Review(config, tokenizer, start, origin, history, progress, (history, progress), warnings)


def _branching(
    start: Start, config: Config, tokenizer: Tokenizer, inherited: Inherited, recorded: History | None
) -> Review:
    manifest = inherited.manifest
    assert manifest
    rules.check_branch(manifest, config)
    progress = Progress.of(manifest).reset(config.checkpoint.reset)
    origin = Origin(progress.step + 1, progress.cursors)
    past = None if "data" in config.checkpoint.reset else (History.of(manifest), Progress.of(manifest))
    parent = manifest.config
    if inherited.has_same_ids:  # a copy of its tokenizer gives the same validation tokens
        parent = parent.derive({"data.tokenizer": config.data.tokenizer})
    warnings = tuple(rules.surprises(parent, config, progress))
    return Review(config, tokenizer, start, origin, recorded, progress, past, warnings)


@retried
def _move_in(directory: RunDirectory, job: Job, world_size: int, began: float) -> None:
    directory.mend()
    shutil.rmtree(directory.ranks_dir, ignore_errors=True)
    directory.ranks_dir.mkdir(exist_ok=True)
    if world_size > 1:
        write_record(directory.corpus_file, handover.outline(job.corpus) | {"claim": directory.claim})
    history = None if job.start.kind == "resume" else directory.history()
    if history and not _begins_alike(history, job.config, job.corpus):
        directory.set_records_aside()  # with no checkpoint there is nothing to resume
    directory.set_status(state="running", fault=None, bad_host=None, total_steps=job.total_steps, began=began)
    mark_stored_commands(job.config)
    directory.write_config(job.config)
    with tempfile.TemporaryDirectory(prefix=".tokenizer-", dir=directory.path) as scratch:
        job.tokenizer.save(Path(scratch, "new"))
        if directory.tokenizer_dir.exists():
            directory.tokenizer_dir.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(directory.tokenizer_dir)


def _begins_alike(history: History, config: Config, corpus: Corpus) -> bool:
    segment, now = history.segments[-1], config.checkpoint
    before = segment.settings
    same_source = (before.checkpoint.load, before.checkpoint.reset) == (now.load, now.reset)
    return (
        same_source and not changes(before, config) and not changed_files(segment.files, corpus.fingerprint)
    )
