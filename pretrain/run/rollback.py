"""Taking a run back to an earlier checkpoint, on request or after a spike."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from pretrain.checkpoint.catalog import checkpoint_dir, list_checkpoints, set_aside
from pretrain.checkpoint.manifest import read_complete, tokenizer_dir
from pretrain.console import log
from pretrain.data.corpus import open_corpus
from pretrain.data.loader import Loader, Origin
from pretrain.data.tokenizer.loading import open_tokenizer
from pretrain.errors import Failure, UserError
from pretrain.run import records
from pretrain.run.directory import RunDirectory
from pretrain.run.history import History, Progress
from pretrain.run.start import recorded_source


def rewind(directory: RunDirectory, history: History, step: int, message: str) -> None:
    """Whole or not at all: whatever needs room on the disk is undone by calls that need none.

    Later checkpoints go before the history: killed at any point, the directory still describes one run.
    """
    with directory.writing(), ExitStack() as undo:
        directory.metrics_file.open("a").close()
        for file in (directory.events_file, directory.replaced_file):
            if file.exists():
                undo.callback(os.truncate, file, file.stat().st_size)
            else:
                undo.callback(file.unlink, missing_ok=True)
        records.copy_after(directory.metrics_file, step, directory.replaced_file)
        directory.add_event("rollback", step, message, last_step_time=directory.last_step_time())
        for later, path in reversed(list_checkpoints(directory.path)):
            if later > step:
                undo.callback(set_aside(path, "rollback").rename, path)
        directory.write_history(history)
        undo.pop_all()
        records.cut_after(directory.metrics_file, step)


def roll_back(directory: RunDirectory, step: int, skip: int) -> str:
    """`pretrain rollback`. Returns a sentence on what was done."""
    config = directory.config()
    with ExitStack() as stack:
        with _or_nothing(directory):
            stack.enter_context(directory.hold())
            directory.remove_partial_files()
        history, progress = _state_after(directory, step)
        message = f"Rolled back to step {step}."
        if skip:
            segment = history.segment_at(step + 1)
            settings = segment.settings.replace({"data.cache": config.data.cache})
            saved = directory.tokenizer_dir
            saved = saved if saved.exists() else tokenizer_dir(checkpoint_dir(directory.path, step))
            corpus = open_corpus(settings, open_tokenizer(settings, saved))
            loader = Loader(
                settings, corpus, Origin(step + 1, history.cursors_after(progress)), rows_of=range
            )
            cursors = loader.cursors(step + 1, skip)
            loader.close()
            # The present config goes with it, since the segments after this one no longer apply.
            latest = history.segments[-1]
            history.add(
                replace(
                    latest,
                    step=step + 1,
                    cause="rollback",
                    cursors=cursors,
                    skipped_batches=skip,
                    shuffles=segment.shuffles,
                )
            )
            total = sum(segment.skipped_batches for segment in history.segments if segment.step == step + 1)
            message = f"Rolled back to step {step}; {total} batches are skipped before step {step + 1}."
        with _or_nothing(directory):
            rewind(directory, history, step, message)
        try:
            directory.set_status(state="stopped", step=step, loss=None, seconds_left=None, fault=None)
        except OSError as error:
            log.warning("%s is out of date until the run resumes: %s.", directory.status_file, error.strerror)
    return message


@contextmanager
def _or_nothing(directory: RunDirectory) -> Iterator[None]:
    try:
        with directory.writing():
            yield
    except UserError:
        raise
    except Failure as failure:
        raise Failure(f"{failure} Nothing was rolled back.") from None


def _can_start_over(history: History) -> bool:
    try:
        return not history.source or bool(recorded_source(history))
    except UserError:
        return False


def _state_after(directory: RunDirectory, step: int) -> tuple[History, Progress]:
    history = directory.history()
    checkpoints = dict(list_checkpoints(directory.path))
    if step in checkpoints:
        manifest = read_complete(checkpoints[step])
        return History.of(manifest, history), Progress.of(manifest)
    # The beginning needs no checkpoint: its weights come from the seed, or from where they came from then.
    beginning = [history.beginning] if history and _can_start_over(history) else []
    if history and step in beginning:
        return history, Progress(step)
    steps = sorted({*beginning, *checkpoints})
    if not steps:
        raise UserError(f"{directory.path} has not begun to train, so there is nothing to roll back.")
    nearest = max((other for other in steps if other < step), default=steps[0])
    raise UserError(
        f"{directory.path} has no checkpoint at step {step}. It can go back to "
        f"{', '.join(map(str, steps[-20:]))}: use --to {nearest}."
    )
