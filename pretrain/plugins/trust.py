"""What the user has consented to in this command or call. Only that lets a stored plugin's code run."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from pretrain.errors import UserError
from pretrain.plugins import loading
from pretrain.plugins.locate import MissingPlugin, Source, entry_point, locate, short_name


class Consent(NamedTuple):
    trusted: bool = False  # --trust-plugins
    named: tuple[Source, ...] = ()  # the user's own `plugins`
    replacing: bool = False  # run.allow_change=[plugins]: those serve in place of any stored ones
    accepts_edits: bool = False  # run.allow_change=[plugins], also where the user names none
    opened_runs: tuple[str, ...] = ()  # those whose config.yaml the user has given as a file


_NONE = Consent()
consent = ContextVar("consent", default=_NONE)
# For `fit`, which gets only a config: the task files that `read_run` has met, each with its run,
_stored_task_files: dict[str, str] = {}
_accepted_task_files: set[str] = set()  # and those that the user has named or trusted in this process


@contextmanager
def trusting(trusted: bool) -> Iterator[None]:
    token = consent.set(Consent(trusted))
    try:
        yield
    finally:
        consent.reset(token)


def load_named(names: Sequence[str], replacing: bool = False) -> list[Source]:
    """Import plugins that the user has named."""
    sources = loading.load(names)
    consent.set(consent.get()._replace(named=tuple(sources), replacing=replacing))
    return sources


def note_opened_runs(folders: Iterable[str]) -> None:
    consent.set(consent.get()._replace(opened_runs=tuple(folders)))


def accept_edits() -> None:
    consent.set(consent.get()._replace(accepts_edits=True))


def loaded_for(name: str, hash: str) -> Source | None:
    """The loaded plugin that a stored name means: it may have moved, or been edited."""
    named = consent.get().named
    others = [plugin.source for plugin in loading.loaded.values()]
    matches = [
        *(source for source in named if source.name == name),
        *(source for source in named if source.hash == hash),
        *(source for source in named if short_name(source.name) == short_name(name)),
        *(source for source in others if source.hash == hash),
        *(source for source in others if source.name == name),
    ]
    return matches[0] if matches else None


def load_stored(name: str, hash: str, where: object, all_names: Sequence[str]) -> Source:
    """The plugin that a checkpoint or a run names, imported only if the user has consented."""
    if source := loaded_for(name, hash):
        return source
    try:
        source = locate(name)
    except MissingPlugin:
        moved = ",".join(f"PATH/{short_name(name)}.py" if listed == name else listed for listed in all_names)
        raise MissingPlugin(
            f"{where} needs the plugin {name}, which is missing. Put it back or install it, or say where "
            f"it is now: {shlex.quote(f'plugins=[{moved}]')}."
        ) from None
    if not (consent.get().trusted or entry_point(name)):
        raise UserError(
            f"{where} needs the plugin {name}, and importing it would run its code. If you trust that "
            "code, add --trust-plugins (in Python, trust_plugins=True)."
        )
    return loading.load([source.name])[0]


def check_stored_task_file(name: str, opened: Sequence[str]) -> None:
    """For one that only a config saved in the `opened` runs or checkpoints names.

    The harness imports whatever a task file names with `!function`, so such a file is a plugin. So is any
    that came with the checkpoint, since its templates are code too.
    """
    file = Path(name)
    folders = [Path(folder).expanduser().resolve() for folder in opened]
    homes = [folder.parent.parent if folder.parent.name == "checkpoints" else folder for folder in folders]
    # A relative path, or one through /proc, could lead into the archive that the checkpoint came in.
    is_fixed = file.is_absolute() and not any(part.resolve().is_relative_to("/proc") for part in file.parents)
    is_elsewhere = is_fixed and not any(map(file.resolve().is_relative_to, homes))
    names_others = file.is_file() and re.search(rb"!function|\b(include|group)\W*:", file.read_bytes())
    if not consent.get().trusted and (names_others or not is_elsewhere):
        raise UserError(
            f"The saved config names the task file {name}, which can run code. If you trust it, add "
            "--trust-plugins (in Python, trust_plugins=True). Or choose the tasks yourself: "
            "'eval.tasks=[]' scores none."
        )


def note_stored_task_files(names: Iterable[str], run: Path) -> None:
    _stored_task_files.update(dict.fromkeys(names, str(run)))


def accept_task_files(names: Iterable[str]) -> None:
    _accepted_task_files.update(os.path.realpath(name) for name in names)


def check_task_files(names: Sequence[str]) -> None:
    """Of a config that Python code hands over, and that may have come from `read_run`."""
    for name in names:
        if name in _stored_task_files and os.path.realpath(name) not in _accepted_task_files:
            check_stored_task_file(name, [_stored_task_files[name]])
    accept_task_files(names)
