"""Users' code that observes a run, and may stop it. It runs on rank 0 only."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrain.checkpoint.catalog import checkpoint_dir
from pretrain.config import Config
from pretrain.config.plugins import in_force
from pretrain.errors import UserError
from pretrain.plugins.blame import mistake_in
from pretrain.registry import CALLBACKS, takes

if TYPE_CHECKING:
    from pretrain.comm.group import Group

HOOKS = {"on_start": "step", "on_step": "metrics", "on_save": "checkpoint", "on_end": "state"}


class Callback:
    """Override any of the hooks. Each start of a run makes a new instance, with no arguments."""

    config: Config  # set before `on_start`
    _stop_reason: str | None = None

    def stop(self, reason: str = "") -> None:
        """From any hook: all ranks save and stop before the next step. The run can be resumed."""
        self._stop_reason = str(reason)

    def on_start(self, step: int) -> None:
        """Before the first step of this start. `step` steps are trained already."""

    def on_step(self, metrics: dict[str, Any]) -> None:
        """With a step's line of metrics.jsonl, before it is written. New entries are kept."""

    def on_save(self, checkpoint: Path) -> None:
        """Once a checkpoint is whole on the disk, which may be some steps after its own."""

    def on_end(self, state: str) -> None:
        """After the last save, with `done`, `stopped` or `preempted`. Not after a failure."""


class Callbacks:
    """All the callbacks in force, as one."""

    def __init__(self, config: Config, is_leader: bool) -> None:
        self._run_dir = config.run.dir
        self._saving = list[int]()
        self._latest: int | None = None
        self._may_stop = True  # until the ranks have heard that the leader has no callback
        self._all = {name: _made(name) for name in in_force(config, CALLBACKS)} if is_leader else {}
        for callback in self._all.values():
            callback.config = config

    def start(self, step: int) -> None:
        for callback in self._all.values():
            callback.on_start(step)

    def step(self, line: dict[str, Any]) -> None:
        self._tell_saves()
        for name, callback in self._all.items():
            callback.on_step(copied := dict(line))
            line |= {str(key): _plain(name, key, value) for key, value in copied.items() if key not in line}

    def agreed_stop(self, hosts: "Group") -> str | None:
        """Why a callback stops the run, on every rank. A run without callbacks asks only once."""
        if not self._may_stop:
            return None
        reasons = [
            f"The callback {name} stops the run. {callback._stop_reason}".strip()
            for name, callback in self._all.items()
            if callback._stop_reason is not None
        ]
        self._may_stop, reasons = hosts.broadcast_json([bool(self._all), reasons])
        return " ".join(reasons) or None

    def saving(self, step: int) -> None:
        """A save has begun in the background."""
        self._latest = step
        if self._all:
            self._saving += [step]
        self._tell_saves()

    def last_saved(self, step: int) -> None:
        """The loop may have begun this save itself."""
        if step != self._latest:
            self.saving(step)
        self._tell_saves()

    def _tell_saves(self) -> None:
        for step in list(self._saving):
            if (path := checkpoint_dir(self._run_dir, step)).exists():
                self._saving.remove(step)
                for callback in self._all.values():
                    callback.on_save(path)

    def end(self, state: str) -> None:
        for callback in self._all.values():
            callback.on_end(state)


def _made(name: str) -> Callback:
    kind = CALLBACKS[name]
    if not (isinstance(kind, type) and issubclass(kind, Callback)):
        raise UserError(f"The callback {name} must be a subclass of pretrain.Callback.")
    if not takes(kind):
        cause = f"the callback {name} must take no arguments. Its hooks have self.config."
        raise mistake_in(kind, "__init__", cause)
    callback = kind()
    for hook, argument in HOOKS.items():
        if not takes(getattr(callback, hook), argument):
            raise mistake_in(kind, hook, f"it gets one argument. Write `def {hook}(self, {argument})`.")
    return callback


def _plain(name: str, key: str, value: Any) -> Any:
    try:
        return value if value is None or isinstance(value, str | int) else float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"The callback {name} set the metric {key} to a {type(value).__name__}. Give a number or text."
        ) from None
