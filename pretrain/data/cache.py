"""The cache folder: entries are named by content, and usually made once however many processes want them.

Locks only save work. Many shared file systems keep them within a node, or have none.
"""

import errno
import json
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import xxhash

from pretrain.console import log
from pretrain.errors import Failure, MachineFault, UserError, is_transient
from pretrain.files import DamagedFile, read_versioned, refresh, sync, write_versioned

VERSION = 1
QUICK_TO_HASH = 2**20
LOCK_WAIT_S = 600.0  # its holder may be frozen, and to go on without the lock only repeats work
_REMEDY = "Delete it, and it will be made again."
_ABANDONED = 24 * 3600  # seconds, for a draft


class Busy(Exception):
    """Another process is making the entry."""


def digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Blames the system's errors on the user's file, unless they may pass."""
    try:
        yield
    except OSError as error:
        kind = MachineFault if is_transient(error) else UserError
        raise kind(f"Cannot read {path}: {error.strerror or error}.") from None


def hash_file(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with reading(path), path.open("rb") as file:
        while block := file.read(2**20):
            hasher.update(block)
    return hasher.hexdigest()


def stamp(path: Path) -> tuple[str, int, int, int]:
    """Changes whenever the file is written, even if its time is then set back."""
    with reading(path):
        status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Cache:
    def __init__(self, folder: str | None) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self.root = (Path(folder) if folder else home / "pretrain").expanduser().absolute()
        self._is_default = not folder

    def _make_folder(self, folder: Path) -> None:
        """Tokens decode to their text, so only their owner may enter, or a group that shares the cache."""
        self.root.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        status = self.root.stat()
        if self._is_default and status.st_uid == os.getuid() and status.st_mode & stat.S_IRWXO:
            with suppress(OSError):  # some file systems have no modes
                self.root.chmod(stat.S_IRWXU)  # earlier releases left it open
            status = self.root.stat()
        is_shared = status.st_mode & stat.S_IWGRP and not status.st_mode & stat.S_ISVTX  # /tmp is sticky
        folder.mkdir(stat.S_IRWXU | (stat.S_IRWXG if is_shared else 0), parents=True, exist_ok=True)

    @contextmanager
    def writing(self, entry: Path, wait: bool = True) -> Iterator[None]:
        """Holds the entry's lock, which dies with its process. Raises Busy rather than wait."""
        try:
            self._make_folder(entry.parent)
            self._make_folder(self.root / "locks")
            with _locked(self.root / "locks" / f"{entry.parent.name}-{entry.stem}.lock", wait):
                refresh(entry.parent)
                yield
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise UserError(
                f"Cannot write to data.cache={self.root}: {error.strerror}. Give a folder that you can write."
            ) from None
        except OSError as error:
            raise Failure(
                f"Cannot write to data.cache={self.root}: {error.strerror or error}. Finished work is kept."
            ) from None

    def once(self, name: str, make: Callable[[Path], None]) -> Path:
        """The entry's path. If it is missing, `make` creates a draft, and the first to be finished stays."""
        entry = self.root / name
        if not entry.exists():
            with self.writing(entry):
                if not entry.exists():
                    with tempfile.TemporaryDirectory(dir=self._drafts()) as folder:
                        make(draft := Path(folder) / entry.name)
                        _publish_unless_there(draft, entry)
        return entry

    def _drafts(self) -> Path:
        drafts = self.root / "drafts"
        self._make_folder(drafts)
        for draft in drafts.iterdir():
            with suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED:
                    shutil.rmtree(draft)
        return drafts

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        for _ in range(2):
            entry = self.once(name, lambda path: write_record(path, {"value": compute()}))
            with suppress(DamagedFile):
                if "value" in (record := read_versioned(entry, VERSION) or {}):
                    return record["value"]
            log.warning("%s is damaged, so it is made again", entry)
            with self.writing(entry):
                entry.unlink(missing_ok=True)
        raise Failure(f"{entry} is damaged as soon as it is written. Give data.cache another folder.")

    def content_hash(self, path: Path) -> str:
        """A large file is read again only when its stamp has changed."""
        current = stamp(path)
        if current[1] <= QUICK_TO_HASH:
            return hash_file(path)
        return self.remember(f"hashes/{digest(current)}.json", lambda: hash_file(path))


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator[None]:
    lock = filelock.FileLock(path, poll_interval=0.1, is_singleton=True)  # reentrant within a thread
    try:
        lock.acquire(timeout=LOCK_WAIT_S if wait else 0)
    except filelock.Timeout:
        if not wait:
            raise Busy from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # a file system without locks
            raise
    try:
        yield
    finally:
        lock.release()


def _publish_unless_there(draft: Path, entry: Path) -> None:
    """Others may already be using the entry, and two makings of it need not agree."""
    try:
        entry.hardlink_to(draft)
    except OSError:  # it is there, it is a folder, or the file system has no hard links
        refresh(entry.parent)
        try:
            if not entry.exists():
                draft.rename(entry)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            refresh(entry.parent)
    sync(entry.parent)


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_versioned(path, VERSION, record)


def read_record(path: Path) -> dict[str, Any] | None:
    try:
        return read_versioned(path, VERSION)
    except DamagedFile as error:
        raise DamagedFile(f"{error} {_REMEDY}") from None
