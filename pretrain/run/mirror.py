"""`checkpoint.mirror`: copies each checkpoint to an object store, and brings a run back from there.

The store has the run directory's layout. A checkpoint's manifest goes up last, so one that is there is whole.
Nothing in the store is ever deleted, except the manifest of a step that the run has rolled back.
"""

import functools
import json
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pretrain.checkpoint.catalog import checkpoint_dir, draft_of, list_checkpoints
from pretrain.checkpoint.damage import DamagedCheckpoint
from pretrain.checkpoint.describe import describe
from pretrain.checkpoint.manifest import MANIFEST, read_complete
from pretrain.checkpoint.remote import complete_steps, step_folder
from pretrain.config import Config
from pretrain.console import log
from pretrain.data.cache import stamp
from pretrain.data.stores import Folder
from pretrain.errors import Failure, MachineFault, UserError
from pretrain.files import publish, read_json
from pretrain.run.directory import RunDirectory

RECORDS = ("metrics.jsonl", "events.jsonl")
POLL_S = 1.0
PAUSES_S = (1.0, 4.0, 15.0, 60.0)  # after failures in a row; the last repeats
LAST_ATTEMPTS = 4  # once training has ended


def _checksum(checkpoint: Path) -> str | None:
    with suppress(OSError, ValueError, UserError):
        return _checksum_in(*stamp(checkpoint / MANIFEST)[:3])
    return None


@functools.lru_cache(maxsize=4096)
def _checksum_in(manifest: str, size: int, written: int) -> str | None:
    """A large job's manifest has tens of megabytes, and is asked for every second."""
    return read_json(Path(manifest)).get("checksum")


def _rolled_back(directory: RunDirectory) -> set[str | None]:
    return set(map(_checksum, directory.path.glob("checkpoints/rollback-step-*")))


def _stored_manifest(store: Folder, step: int) -> dict:
    try:
        return dict(json.loads(store.read(step_folder(step) + MANIFEST)))
    except (ValueError, TypeError):
        return {}


@contextmanager
def restoring(config: Config, directory: RunDirectory) -> Iterator[None]:
    """A run with no checkpoint of its own takes the mirror's newest. A refusal undoes that."""
    url = config.checkpoint.mirror
    restored = _restore(Folder(url), directory) if url and not list_checkpoints(directory.path) else []
    try:
        yield
    except UserError as error:
        if not restored:
            raise
        for path in restored:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        with suppress(OSError):
            (directory.path / "checkpoints").rmdir()
        raise UserError(
            f"{error}\nThe run came from {url}. A new one needs another checkpoint.mirror too."
        ) from None


def _restore(store: Folder, directory: RunDirectory) -> list[Path]:
    objects = store.objects()
    rolled_back = _rolled_back(directory)
    is_damaged = False
    for step in complete_steps(objects):
        if rolled_back and _stored_manifest(store, step).get("checksum") in rolled_back:
            continue
        log.info("Fetching the checkpoint of step %d from %s.", step, store.url)
        target = checkpoint_dir(directory.path, step)
        prefix = step_folder(step)
        for name in objects:
            if name.startswith(prefix):
                store.download(name, draft_of(target) / name.removeprefix(prefix))
        try:
            describe(draft_of(target), quick=False)  # it reads every byte
        except DamagedCheckpoint:
            log.warning(
                "The checkpoint of step %d in %s is damaged. Trying the one before it.", step, store.url
            )
            shutil.rmtree(draft_of(target))
            is_damaged = True
            continue
        records = [directory.path / name for name in RECORDS if name in objects]
        records = [path for path in records if not path.exists()]
        for path in records:  # first, since a run that has a checkpoint fetches nothing
            store.download(path.name, draft_of(path))
            publish(draft_of(path), path)
        publish(draft_of(target), target)
        return [target, *records]
    if is_damaged:
        raise UserError(
            f"All checkpoints in {store.url} are damaged. A new run needs another checkpoint.mirror."
        )
    return []


class Mirror:
    """A thread of the leader's. Training never waits for it, and it tells its state through mirror.json."""

    def __init__(self, url: str, directory: RunDirectory, run_id: str) -> None:
        self._store = Folder(url)
        self._directory = directory
        self._run_id = run_id
        self._staging = directory.path / "checkpoints" / ".mirror"
        self._stored: dict[int, str | None] | None = (
            None  # checksums by step; None until the store has answered
        )
        self._error: str | None = None
        self._attempts_left = LAST_ATTEMPTS
        self._is_ending = threading.Event()
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._thread.start()

    def end_on_failure(self, error: object, *_: object) -> None:
        """For an `ExitStack`: the thread of a failed job makes one more attempt, for which nobody waits."""
        if error:
            self._attempts_left = 1
            self._is_ending.set()

    def finish(self) -> None:
        """Waits for the last checkpoint to arrive."""
        self._is_ending.set()
        self._thread.join(2 * POLL_S)
        if self._thread.is_alive():
            log.info("Waiting for the upload to %s.", self._store.url)
        self._thread.join()
        if self._error:
            raise MachineFault(
                f"The run is saved, but not mirrored. {self._error}\nRepeat the command to try again."
            )

    def _work(self) -> None:
        failures = 0
        while self._attempts_left > 0:
            is_ending = self._is_ending.is_set()
            try:
                self._catch_up()
            except (Failure, OSError) as error:
                if not failures:
                    log.warning("The mirror is behind, and will be tried again. %s", error)
                self._error = str(error)
                self._tell()
                failures += 1
                self._pause(failures, is_ending)
                continue
            failures = 0
            if self._error:
                self._error = None
                self._tell()
            if is_ending:
                return
            self._is_ending.wait(POLL_S)

    def _pause(self, failures: int, is_ending: bool) -> None:
        if not is_ending:
            self._is_ending.wait(PAUSES_S[min(failures, len(PAUSES_S)) - 1])
            return
        self._attempts_left -= 1
        if self._attempts_left > 0:
            time.sleep(PAUSES_S[LAST_ATTEMPTS - self._attempts_left - 1])

    def _catch_up(self) -> None:
        """The newest first, since that is the one that a resume wants."""
        if self._stored is None:
            self._stored = self._survey()
            self._tell()
        stored = self._stored
        while True:
            rolled_back = _rolled_back(self._directory)
            for step in [step for step, checksum in stored.items() if checksum in rolled_back]:
                self._retire(step)
            local = reversed(list_checkpoints(self._directory.path))
            if not (due := next(((step, path) for step, path in local if self._is_due(step, path)), None)):
                return
            self._upload(*due)

    def _is_due(self, step: int, path: Path) -> bool:
        assert self._stored is not None
        checksum = _checksum(path)
        return checksum is not None and self._stored.get(step) != checksum

    def _survey(self) -> dict[int, str | None]:
        stored = {}
        for step in complete_steps(self._store.objects()):
            manifest = _stored_manifest(self._store, step)
            if manifest.get("progress", {}).get("history", {}).get("id", self._run_id) != self._run_id:
                raise UserError(f"{self._store.url} holds another run. Give checkpoint.mirror another URL.")
            stored[step] = manifest.get("checksum")
        return stored

    def _retire(self, step: int) -> None:
        assert self._stored is not None
        self._store.rename(step_folder(step) + MANIFEST, step_folder(step) + f"rollback-{MANIFEST}")
        del self._stored[step]
        self._tell()

    def _upload(self, step: int, path: Path) -> None:
        assert self._stored is not None
        self._directory.check_claim()
        self._tell(uploading=step)
        shutil.rmtree(self._staging, ignore_errors=True)
        try:
            # Links keep the files, should the run delete this checkpoint before a slow upload ends.
            shutil.copytree(path, self._staging, copy_function=_link_or_copy)
            manifest = read_complete(self._staging)
            files = {step_folder(step) + file.name: self._staging / file.name for file in manifest.all_files}
            for name in RECORDS:  # copies, since they grow
                with suppress(FileNotFoundError):
                    files[name] = Path(shutil.copy(self._directory.path / name, self._staging))
            if step in self._stored:  # the step was taken again, and its old manifest must not meet new files
                self._retire(step)
            self._store.upload(files | {step_folder(step) + MANIFEST: self._staging / MANIFEST})
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)
        self._stored[step] = manifest.checksum
        self._error = None
        self._tell()

    def _tell(self, uploading: int | None = None) -> None:
        with suppress(Failure, OSError):
            self._directory.check_claim()
            step = max(self._stored or (), default=None)
            self._directory.set_mirror_status(
                url=self._store.url, step=step, uploading=uploading, error=self._error
            )


def _link_or_copy(source: str, target: str) -> None:
    try:
        Path(target).hardlink_to(source)
    except OSError:
        shutil.copy(source, target)
