"""`resolve(config) -> Job`: a composed config becomes what a rank needs, once, with no torch.

The stages, in order:

1. Paths become absolute, so that the saved config works from any folder.
2. `run/start.py` decides whether the run is fresh, imports weights, branches or resumes.
3. `inherit.py` fills in what the source model, the teacher (`teacher.py`) or the run so far decides.
4. `tokenizer.py` opens the tokenizer.
5. `changes.py` compares the config with the checkpoint's, and refuses what may not differ.
6. The corpus is tokenized, and its files are compared with those that the run has read.

`review` stops before the last, which may take hours.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pretrain.arch.globs import check_globs
from pretrain.arch.method import model_at_step
from pretrain.checkpoint.manifest import MANIFEST, Manifest
from pretrain.config import Config
from pretrain.config.changes import changes
from pretrain.config.defaults import say_if_rate_is_default, stuck_weights
from pretrain.config.unused import unused_keys
from pretrain.console import log
from pretrain.convert.init_from import fetch_weights, say_if_not_exportable
from pretrain.convert.teacher import secure_teacher
from pretrain.data.corpus import Corpus, absolute_paths, open_corpus
from pretrain.data.loader import Origin
from pretrain.data.migrations import read_differently
from pretrain.data.tokenizer.loading import Tokenizer
from pretrain.data.transforms import Transforms, built_transforms
from pretrain.errors import UserError, retried
from pretrain.evaluate.tasks import check_fewshot_fits, check_tasks, is_task_file
from pretrain.planner.auto import with_kept_keys
from pretrain.preflight import changes as rules
from pretrain.preflight.inherit import inherit, inherit_without_run
from pretrain.preflight.teacher import with_teachers_ids
from pretrain.preflight.tokenizer import with_tokenizer
from pretrain.run.directory import RunDirectory
from pretrain.run.epochs import warn_of_new_epochs
from pretrain.run.history import Continuation, History, Progress, changed_files
from pretrain.run.start import Start, check_checkpoints, decide_start, keep_source
from pretrain.sharding.checks import check_layout

AskForHelp = Callable[[Config, Tokenizer], None]  # called when there are several files to tokenize


@dataclass(frozen=True)
class Review:
    """A resolved config, before any data is read."""

    config: Config
    tokenizer: Tokenizer
    start: Start
    history: History | None = None  # the directory's, or that of the checkpoint to resume
    continuation: Continuation | None = None  # of a resume or a branch
    warnings: tuple[str, ...] = ()

    @property
    def progress(self) -> Progress:
        return self.continuation.progress if self.continuation else Progress()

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
def resolve(config: Config, world_size: int, ask: AskForHelp | None = None) -> Job:
    reviewed = review(config, world_size)
    keep_source(reviewed.start)
    secure_teacher(reviewed.config)
    reviewed, corpus = _open_data(config, world_size, reviewed, ask)
    config = reviewed.config
    steps = reviewed.total_steps
    log.info("%s", corpus.describe(config, steps, _data_origin(reviewed, corpus)))
    say_if_not_exportable(model_at_step(config.model, steps))
    reviewed.warn()
    return Job(config, reviewed.tokenizer, corpus, reviewed.start, total_steps=steps)


@retried
def review(config: Config, world_size: int) -> Review:
    """Stages 1 to 5. It writes nothing into run.dir."""
    rules.check_allowed_keys(config)
    rules.check_limits(config)
    config = with_absolute_paths(config)
    directory = RunDirectory(config.run.dir)
    check_folder(directory)
    recorded = directory.history()
    check_checkpoints(directory, recorded)
    return _review_start(config, world_size, recorded)


def resolve_without_run(config: Config) -> tuple[Config, Tokenizer]:
    """For commands that ignore `run.dir`."""
    inherited = inherit_without_run(config)
    config, tokenizer = with_tokenizer(with_absolute_paths(inherited.config), inherited.tokenizer_dir)
    check_globs(config)
    return config, tokenizer


def with_absolute_paths(config: Config) -> Config:
    """So that the saved config works from any folder. A name that is no path here is left as it is."""

    def absolute(name: str | None) -> str | None:
        return str(Path(name).expanduser().absolute()) if name and Path(name).expanduser().exists() else name

    return (
        absolute_paths(config)
        .with_origins(config.origins)
        .derive(
            {
                "run.dir": str(Path(config.run.dir).expanduser().absolute()),
                "model.init_from": absolute(config.model.init_from),
                "checkpoint.load": absolute(config.checkpoint.load),
                "eval.tasks": [absolute(task) if is_task_file(task) else task for task in config.eval.tasks],
            }
        )
    )


@retried
def check_folder(directory: RunDirectory) -> None:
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
    check_layout(inherited.config, world_size)  # ahead of the tokenizer, which may take a while to train
    config, tokenizer = with_tokenizer(inherited.config, inherited.tokenizer_dir)
    config = with_teachers_ids(config, tokenizer)
    check_globs(config)

    manifest = inherited.manifest
    reviewed = Review(config, tokenizer, start, recorded)
    if manifest and start.kind == "resume":
        reviewed = _resuming(reviewed, manifest)
    elif manifest:
        reviewed = _branching(reviewed, manifest, inherited.has_same_ids)

    check_layout(config, world_size)
    built_transforms(config, tokenizer)  # so that they refuse a tokenizer before any text is tokenized
    check_tasks(config.eval.tasks, world_size, config.eval.num_fewshot)
    if start.kind != "resume":  # a run under way is not stopped; its metrics count the prompts that are cut
        check_fewshot_fits(config, tokenizer)
    rules.check_profile(config, world_size)
    return reviewed


def _resuming(reviewed: Review, manifest: Manifest) -> Review:
    config = reviewed.config
    continuation = Continuation.of_resume(manifest, reviewed.history)
    progress = continuation.progress
    saved = continuation.history.segments[-1].settings
    rules.check_changes(saved, config, progress.step, progress.tokens, progress.flops)
    warnings = (*rules.resume_warnings(manifest.config, config, progress), *stuck_weights(config))
    return replace(reviewed, history=continuation.history, continuation=continuation, warnings=warnings)


def _branching(reviewed: Review, manifest: Manifest, has_same_ids: bool) -> Review:
    config = reviewed.config
    rules.check_branch(manifest, config)
    continuation = Continuation.of_branch(manifest, config.checkpoint.reset)
    parent = manifest.config
    if has_same_ids:  # a copy of its tokenizer gives the same validation tokens
        parent = parent.derive({"data.tokenizer": config.data.tokenizer})
    warnings = tuple(rules.resume_warnings(parent, config, continuation.progress))
    return replace(reviewed, continuation=continuation, warnings=warnings)


def _open_data(
    composed: Config, world_size: int, reviewed: Review, ask: AskForHelp | None
) -> tuple[Review, Corpus]:
    corpus = open_corpus(reviewed.config, reviewed.tokenizer, ask_for_help=ask)
    history = reviewed.history
    if reviewed.start.kind == "resume" and history:
        last = history.segments[-1]
        causes = read_differently(last.config, last.files, corpus.training)
        rules.check_files(last.files, corpus.fingerprint, reviewed.config, reviewed.progress.step, causes)
    elif reviewed.start.kind == "init_from":
        fetch_weights(reviewed.start.source)
    elif history and history.source and not begins_alike(history, reviewed.config, corpus):
        # This job sets the history aside, and with it the checkpoint that an earlier branch took.
        reviewed = _review_start(with_absolute_paths(composed), world_size, None)
        corpus = open_corpus(reviewed.config, reviewed.tokenizer)

    config = reviewed.config
    rules.check_stages(config, corpus)
    Transforms(config, corpus).try_out()
    if config.eval.every and not config.data.has_old_rules:
        corpus.check_validation_counts(config.eval.tokens)
    return reviewed, corpus


def _data_origin(reviewed: Review, corpus: Corpus) -> Origin:
    """Where the next step reads."""
    step = reviewed.progress.step + 1
    continuation = reviewed.continuation
    place = continuation.place(reviewed.config, corpus) if continuation else None
    if not continuation or place is None:
        return Origin(step, {})
    warn_of_new_epochs(continuation.history.cursors_after(continuation.saved), place.cursors, reviewed.config)
    return Origin(step, place.cursors)


def begins_alike(history: History, config: Config, corpus: Corpus) -> bool:
    segment = history.segments[-1]
    now = config.checkpoint
    before = segment.settings
    same_source = (before.checkpoint.load, before.checkpoint.reset) == (now.load, now.reset)
    return (
        same_source and not changes(before, config) and not changed_files(segment.files, corpus.fingerprint)
    )
