"""Where the harness keeps its own tasks. Finding out reads some 14,000 files, so only the leader does."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrain.errors import UserError, suggest

if TYPE_CHECKING:
    from pretrain.comm.group import Group

_places: dict[str, list[Any]] = {}  # a task, group or tag -> its kind, its file, and its tags or members


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)


def _find(names: Sequence[str]) -> None:
    """These, and all that they hold."""
    from lm_eval.tasks import TaskManager

    if not (wanted := [name for name in names if name not in _places]):
        return
    index = TaskManager().task_index
    if unknown := [name for name in wanted if name not in index]:
        hint = suggest(unknown[0], index)
        hint = hint if hint.startswith("Did") else "`lm-eval ls tasks` lists them."
        raise UserError(f"eval.tasks: {unknown[0]} is not a task. {hint}")
    while wanted:
        if (name := wanted.pop()) in index and name not in _places:
            entry = index[name]
            _places[name] = [entry.kind.name, entry.yaml_path and str(entry.yaml_path), sorted(entry.tags)]
            wanted += _texts(entry.cfg.get("task")) if entry.cfg else entry.tags


def receive_from_leader(host: "Group") -> None:
    _places.update(host.broadcast_json(_places))


def manager_of(names: Sequence[str]) -> Any:
    """A TaskManager that knows these of the harness's tasks, groups and tags."""
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._index import Entry, Kind
    from lm_eval.tasks._yaml_loader import load_yaml

    _find(names)
    manager = TaskManager(include_defaults=False)
    for name, (kind, file, tags) in _places.items():
        path = file and Path(file)
        config = path and load_yaml(path, resolve_func=False, recursive=True)
        manager.task_index[name] = Entry(name, Kind[kind], path, config, set(tags))
    return manager
