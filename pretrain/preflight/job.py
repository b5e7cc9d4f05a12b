"""Holds the run directory for one job, and hands the resolved job to its ranks."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pretrain.comm.environment import launched_rank
from pretrain.config import Config
from pretrain.console import only_errors_logged
from pretrain.data import handover
from pretrain.data.cache import read_record, write_record
from pretrain.data.corpus import Corpus, open_corpus
from pretrain.data.tokenizer.loading import Tokenizer
from pretrain.errors import UserError, retried
from pretrain.preflight.resolve import AskForHelp, Job, begins_alike, check_folder, resolve
from pretrain.preflight.stored_commands import mark_stored_commands
from pretrain.preflight.tokenizer import with_tokenizer
from pretrain.run import lock
from pretrain.run.directory import RunDirectory
from pretrain.run.history import changed_files
from pretrain.run.log_file import logging_to
from pretrain.run.mirror import restoring
from pretrain.run.start import check_checkpoints, decide_start


@contextmanager
def preflight(config: Config, world_size: int, ask: AskForHelp | None = None) -> Iterator[Job]:
    """Hold the run directory for one job, with the accepted config and tokenizer in it."""
    directory = RunDirectory(config.run.dir)
    began = time.time()
    check_folder(directory)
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
            with restoring(config, directory):
                job = resolve(config, world_size, ask)
        except BaseException:
            if is_new and not directory.is_lost():  # a refused command leaves nothing behind
                with suppress(OSError):
                    directory.log_file.unlink(missing_ok=True)
                    directory.lock_file.unlink()
                    directory.path.rmdir()
            raise
        with directory.writing():
            _init_run_dir(directory, job, world_size, began)
        yield replace(job, claim=directory.claim)


@retried
def after_preflight(directory: RunDirectory, stop_at: int | None) -> Job:
    """For a rank whose launcher or leader holds the directory. A restart may find newer checkpoints."""
    config = directory.config().replace({"train.stop_at": stop_at})
    claim = lock.claim_in(directory.lock_file)
    recorded = directory.history()
    with only_errors_logged():  # the launcher has said all there is to say about the data
        if not launched_rank():
            check_checkpoints(directory, recorded)
        config, tokenizer = with_tokenizer(config, directory.tokenizer_dir)
        corpus = _leaders_corpus(directory, claim, config, tokenizer)
        return Job(config, tokenizer, corpus, decide_start(config, recorded), claim)


def _leaders_corpus(
    directory: RunDirectory, claim: str | None, config: Config, tokenizer: Tokenizer
) -> Corpus:
    outline = read_record(directory.corpus_file) or {}
    if not claim or outline.get("claim") != claim:
        return open_corpus(config, tokenizer, checked=True)
    corpus = handover.from_outline(outline, config, tokenizer) or open_corpus(config, tokenizer, checked=True)
    changed = changed_files(outline["fingerprint"], corpus.fingerprint)
    if changed or corpus.validation_hash != outline["validation_hash"]:
        raise UserError(
            "The data is not what rank 0 found as this job began:\n  "
            + "\n  ".join(changed or ["data.validation: its content changed"])
            + "\nRestore it on every node, and resume."
        )
    return corpus


@retried
def _init_run_dir(directory: RunDirectory, job: Job, world_size: int, began: float) -> None:
    directory.remove_partial_files()
    shutil.rmtree(directory.ranks_dir, ignore_errors=True)
    directory.ranks_dir.mkdir(exist_ok=True)
    if world_size > 1:
        write_record(directory.corpus_file, handover.outline(job.corpus) | {"claim": directory.claim})
    history = None if job.start.kind == "resume" else directory.history()
    if history and not begins_alike(history, job.config, job.corpus):
        directory.set_records_aside()  # with no checkpoint there is nothing to resume
    directory.set_status(state="running", fault=None, bad_host=None, total_steps=job.total_steps, began=began)
    mark_stored_commands(job.config)
    directory.write_config(job.config)
    with tempfile.TemporaryDirectory(prefix=".tokenizer-", dir=directory.path) as scratch:
        job.tokenizer.save(Path(scratch, "new"))
        if directory.tokenizer_dir.exists():
            directory.tokenizer_dir.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(directory.tokenizer_dir)
