"""A run directory: its config, history, status and records. No torch, so any command may look inside."""

import itertools
import math
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import yaml

from pretrain.checkpoint.catalog import list_checkpoints, remove_drafts
from pretrain.config import Config
from pretrain.config.private import may_hold_credential, shareable_history
from pretrain.config.unchosen import read_unchosen, write_unchosen
from pretrain.console import log
from pretrain.errors import DirectoryLost, Failure, UserError, is_transient, retried
from pretrain.files import DamagedFile, read_versioned, sync, write_atomically, write_versioned
from pretrain.run import lock, records
from pretrain.run.history import History

if TYPE_CHECKING:
    from pretrain.data.loader import Origin

VERSION = 1
LARGEST_CONFIG = 2**24
State = Literal["queued", "running", "preempted", "stopped", "failed", "done"]
Fault = Literal["user", "run", "machine", "memory"]


@dataclass(frozen=True)
class Status:
    state: State = "queued"
    step: int = 0
    total_steps: int | None = None
    loss: float | None = None
    seconds_left: float | None = None
    starts: int = 0
    bad_host: str | None = None  # the one to blame, if the last start failed
    error: str | None = None  # the last one; it stays when the run resumes
    fault: Fault | None = None  # why it failed; "machine" is worth a retry, and "memory" another layout
    began: float | None = None  # the Unix time at which the latest job took the directory

    @property
    def restarts(self) -> int:
        return max(0, self.starts - 1)


class RunDirectory:
    def __init__(self, path: Path | str, claim: str | None = None) -> None:
        """With the `claim` of a job, `writing` refuses once the directory is no longer that job's."""
        self.path = Path(path).expanduser()
        self.claim = claim
        self.config_file = self.path / "config.yaml"
        self.history_file = self.path / "history.json"
        self.status_file = self.path / "status.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.replaced_file = self.path / "replaced.jsonl"  # the metrics of steps that were taken again
        self.events_file = self.path / "events.jsonl"
        self.mirror_file = self.path / "mirror.json"
        self.log_file = self.path / "train.log"
        self.tokenizer_dir = self.path / "tokenizer"
        self.lock_file = self.path / "lock"
        self.untrusted_file = self.path / "untrusted"  # see stored_commands.py
        self.stop_file = self.path / "stop"
        self.ranks_dir = self.path / "ranks"  # of the present start only
        self.corpus_file = self.ranks_dir / "corpus.json"

    def config(self) -> Config:
        """The saved config, with `run.dir` set to where the directory lies now."""
        return self.config_as_saved().replace({"run.dir": str(self.path.absolute())})

    @retried
    def config_as_saved(self) -> Config:
        if not self.config_file.is_file():
            raise UserError(
                f"{self.path} is not a run directory: it has no config.yaml. Give a run's run.dir."
            )
        try:
            if self.config_file.stat().st_size > LARGEST_CONFIG:
                raise UserError(f"it is larger than {LARGEST_CONFIG} bytes.")
            values = yaml.load(self.config_file.read_bytes(), _ConfigLoader)
            if not isinstance(values, dict):
                raise UserError("it holds no keys.")
            config = Config.from_dict(values)
        except (OSError, yaml.YAMLError, RecursionError, UserError) as error:
            raise UserError(f"{self.config_file} is not a run's config: {error}") from None
        return config.with_origins(replace(config.origins, unchosen=read_unchosen(self.path)))

    def has_own_config(self) -> bool:
        """Whether config.yaml spells out every section, as ours do. A user's own is never overwritten."""
        try:
            return self.config().model_fields_set <= set(yaml.safe_load(self.config_file.read_bytes()))
        except UserError as error:
            if is_transient(error):
                raise
            return False

    def foreign_files(self) -> list[Path]:
        """What a new run would overwrite here. Another trainer's folder has many of our names."""
        names = [self.config_file, self.metrics_file, self.tokenizer_dir, self.status_file, self.history_file]
        if not self.lock_file.exists():  # or a job was killed as it moved in
            names += [self.events_file, self.ranks_dir, self.stop_file]
        present = [path for path in names if path.exists()]
        return present if present and not self._holds_a_run() else []

    def _holds_a_run(self) -> bool:
        for file, key in ((self.status_file, "starts"), (self.history_file, "turns")):
            with suppress(DamagedFile):
                if key in (read_versioned(file, VERSION) or {}):
                    return True
        return bool(list_checkpoints(self.path)) or self.has_own_config()

    def write_config(self, config: Config) -> None:
        text = yaml.dump(remembered(config).to_dict(), Dumper=_ConfigDumper, sort_keys=False)
        write_atomically(self.config_file, text, private=may_hold_credential(config))
        write_unchosen(config, self.path)

    def history(self) -> History | None:
        try:
            values = read_versioned(self.history_file, VERSION)
            return None if values is None else History.from_dict(shareable_history(values))
        except (DamagedFile, AttributeError, KeyError, TypeError, ValueError):
            raise DamagedFile(
                f"{self.history_file} is damaged. "
                "Delete it: the run then takes the copy in its newest checkpoint."
            ) from None

    def write_history(self, history: History) -> None:
        write_versioned(self.history_file, VERSION, shareable_history(history.to_dict()))

    def segment_at(self, step: int) -> "tuple[Config, Origin]":
        """The config, and the place in the data, that give this step's batch."""
        from pretrain.data.loader import Origin

        history = self.history()
        if history is None:
            return self.config(), Origin(1, {})
        segment = history.segment_at(step)
        if step < segment.step:
            raise UserError(f"{self.path} starts at step {segment.step}. Use --step {segment.step} or later.")
        return segment.settings.replace({"data.cache": self.config().data.cache}), Origin(
            segment.step, segment.cursors
        )

    def status(self) -> Status:
        """The recorded status, brought up to date from the metrics and the lock."""
        live = self.is_live()
        status = self.recorded_status()
        if status.state == "running" and not live:
            error = "The job ended without a word: it was killed, or its machine went down."
            status = replace(status, state="failed", fault="machine", error=error)
        if line := records.last(self.metrics_file):
            seconds_left = line.get("seconds_left")
            status = replace(status, step=line["step"], loss=line.get("loss"), seconds_left=seconds_left)
        return status

    def recorded_status(self) -> Status:
        try:
            values = read_versioned(self.status_file, VERSION) or {}
        except DamagedFile:  # it only reports, and the next start writes it anew
            values = {}
        return Status(**{field.name: values[field.name] for field in fields(Status) if field.name in values})

    def set_status(self, **changes: Any) -> None:
        write_versioned(self.status_file, VERSION, asdict(replace(self.recorded_status(), **changes)))

    def mirror_status(self) -> dict[str, Any] | None:
        with suppress(DamagedFile):
            return read_versioned(self.mirror_file, VERSION)
        return None

    def set_mirror_status(self, **status: Any) -> None:
        write_versioned(self.mirror_file, VERSION, status)

    def metrics(self) -> Iterator[records.Record]:
        return records.read(self.metrics_file)

    def last_step_time(self) -> float | None:
        """Events keep this before lines are cut: it is all that tells how long a killed job has lived."""
        return (records.last(self.metrics_file) or {}).get("time")

    def events(self) -> Iterator[records.Record]:
        return records.read(self.events_file)

    def add_event(self, kind: str, step: int, message: str, **details: Any) -> None:
        event = {"time": round(time.time(), 3), "kind": kind, "step": step, "message": message}
        records.append(self.events_file, event | details)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Take the directory for this job. A second job gets a UserError."""
        with lock.hold(self.lock_file) as self.claim:
            yield

    def is_lost(self) -> bool:
        return self.claim is not None and lock.is_lost(self.lock_file, self.claim)

    def check_claim(self) -> None:
        if self.is_lost():
            raise DirectoryLost(
                f"{self.path} was moved, removed or taken by another job, or its lock file was, so this job "
                "ends and writes nothing more there. To resume from its last checkpoint, give --resume the "
                "directory's present path."
            )

    def remove_partial_files(self) -> None:
        """Clear away what a killed job has left half written. No rank may be running."""
        if self.events_file.exists():
            records.cut_after(self.events_file, math.inf)
        for file in (self.config_file, self.history_file, self.status_file):
            for draft in self.path.glob(f".{file.name}.*.partial"):
                draft.unlink(missing_ok=True)
        for scratch in self.path.glob(".tokenizer-*"):
            shutil.rmtree(scratch, ignore_errors=True)
        remove_drafts(self.path)

    def set_records_aside(self) -> None:
        """Another config takes the directory of a run with no checkpoint. That run moves to `earlier/N/`."""
        folders = (self.path / "earlier" / str(number) for number in itertools.count(1))
        # The history moves last, so a move that was interrupted goes on into the same folder.
        earlier = RunDirectory(next(path for path in folders if not RunDirectory(path).history_file.exists()))
        earlier.path.mkdir(parents=True, exist_ok=True)
        if history := self.history():  # config.yaml may be the new run's already, as after `submit`
            earlier.write_config(history.segments[-1].settings)
        record_files = (self.metrics_file, self.replaced_file, self.events_file, self.status_file)
        for path in (*record_files, self.path / "profiles", self.history_file):
            if path.exists():
                path.rename(earlier.path / path.name)
        sync(earlier.path)
        log.info("%s held another run, with no checkpoint. Its records are in %s.", self.path, earlier.path)

    def is_live(self) -> bool:
        return lock.is_held(self.lock_file)

    @retried
    def request_stop(self) -> None:
        """The job saves and stops after its step. The request stays until the next job starts."""
        self.stop_file.touch()

    @retried
    def stop_requested(self) -> bool:
        return self.stop_file.exists()

    @contextmanager
    def writing(self) -> Iterator[None]:
        self.check_claim()
        try:
            yield
        except OSError as error:
            raise Failure(
                f"Cannot write to {self.path}: {error.strerror or error}. Its checkpoints are intact."
            ) from None


class _ConfigLoader(yaml.SafeLoader):
    """Reads 1e-3 as a number, as Hydra does; YAML 1.1 asks for 1.0e-3. Aliases could blow up a small file."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise UserError("it has a YAML alias. Spell the value out.")
        return super().compose_node(parent, index)


class _ConfigDumper(yaml.SafeDumper):
    pass


for _yaml in (_ConfigLoader, _ConfigDumper):
    _yaml.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), None)


def remembered(config: Config) -> Config:
    """Without the keys that hold for one start only."""
    return config.replace({"train.stop_at": None, "run.allow_change": []})


def sweep_folders(jobs: Sequence[Sequence[str]]) -> list[str]:
    """A folder name for each job of a sweep, from the overrides that tell it from the others."""
    names: list[str] = []
    for index, job in enumerate(jobs):
        swept = [override for override in job if any(override not in other for other in jobs)]
        name = "_".join(re.sub(r"[^\w.-]+", "-", override).strip("-.") for override in swept)
        names.append(name if name and name not in names and len(name.encode()) <= 120 else str(index))
    return names
