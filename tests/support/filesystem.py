"""A shared file system's ways, played by a local one. Each stays for good, so call it in a forked process."""

import builtins
import errno
import fcntl
import io
import os
import socket
import sys
from pathlib import Path

_CHANGES = ("os.rename", "os.link", "os.mkdir", "os.remove", "os.rmdir")
_AUDITED = ("open", "os.listdir", "os.scandir", "os.truncate", "os.utime", "fcntl.flock", "fcntl.lockf")


def _path_of(file):
    return os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else os.path.abspath(file)  # noqa: PTH100, PTH115


def _files_of(kind, root):
    """Python's files under `root` are built on this subclass of FileIO."""
    real = io.open

    def open_file(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, **options):
        if options or not _path_of(file).startswith(str(root)):
            return real(file, mode, buffering, encoding, errors, newline, **options)
        raw = kind(file, mode.replace("b", "").replace("t", ""))
        if buffering == 0:
            return raw
        buffered = io.BufferedWriter(raw) if raw.writable() else io.BufferedReader(raw)
        return buffered if "b" in mode else io.TextIOWrapper(buffered, encoding, errors, newline)

    io.open = builtins.open = open_file


def on_node(name, locks, folder):
    """`locks` is "nothing" (all succeed), "missing" (all fail), or "node" (they hold within this node)."""
    socket.gethostname = lambda: name

    shadows = {}

    def weakened(real):
        def lock(file, mode):
            if locks == "missing":
                raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
            if locks == "node":
                descriptor = file if isinstance(file, int) else file.fileno()
                if not os.fstat(descriptor).st_nlink:  # a nameless file, on which filelock tries locking
                    return None
                if mode & fcntl.LOCK_UN:
                    return os.close(shadows.pop(descriptor)) if descriptor in shadows else None
                shadow = os.open(
                    Path(folder, f"{name}-{os.fstat(descriptor).st_ino}"), os.O_RDWR | os.O_CREAT
                )
                try:
                    real(shadow, mode)
                except OSError:
                    os.close(shadow)
                    raise
                if mode & fcntl.LOCK_SH:  # only a look; other locks last until they are released
                    os.close(shadow)
                else:
                    shadows[descriptor] = shadow

        return lock

    fcntl.flock, fcntl.lockf = weakened(fcntl.flock), weakened(fcntl.lockf)


def delay_writes(root):
    """As on NFS: others see a write only after an fsync or a close, but a truncation at once."""
    unsent, real_fsync = {}, os.fsync

    def send(descriptor):
        for position, data in unsent.pop(descriptor, []):
            os.pwrite(descriptor, data, position)

    class Delayed(io.FileIO):
        def write(self, data):
            data = bytes(data)
            unsent.setdefault(self.fileno(), []).append((self.tell(), data))
            self.seek(len(data), os.SEEK_CUR)
            return len(data)

        def close(self):
            if not self.closed:
                send(self.fileno())
            super().close()

    _files_of(Delayed, root)
    os.fsync = lambda descriptor: (send(descriptor), real_fsync(descriptor))[1]


def cache_absences(root):
    """As on NFS, but for ever: a name that was absent stays so, until this process changes its folder."""
    absent, real_stat = set(), os.stat

    def look_up(file):
        path = Path(_path_of(file))
        for each in (*reversed(path.parents), path) if path.is_relative_to(root) else ():
            if each in absent or not os.access(each, os.F_OK):
                absent.add(each)
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))

    def audit(event, arguments):
        if event in _CHANGES or (event == "open" and arguments[2] & os.O_CREAT):
            names = [each for each in arguments[:2] if isinstance(each, str | Path)]
            folders = {Path(_path_of(name)).parent for name in names}
            absent.difference_update([path for path in list(absent) if path.parent in folders])
        elif event == "open" and not isinstance(arguments[0], int) and Path(arguments[0]).is_absolute():
            look_up(arguments[0])

    def stat(file, **options):
        if not isinstance(file, int) and options.get("dir_fd") is None:
            look_up(file)
        return real_stat(file, **options)

    os.stat = stat
    sys.addaudithook(audit)


def before_each_operation(root, act):
    """Calls `act(operation, path)`, which may raise, before whatever Python does to a file under `root`."""

    def see(operation, file):
        if isinstance(file, int | str | Path) and (path := _path_of(file)).startswith(str(root)):
            act(operation, path)

    def seen(name, real):
        return lambda file, *rest, **options: (see(name, file), real(file, *rest, **options))[1]

    def method(name):
        real = getattr(io.FileIO, name)
        return lambda file, *rest: (see(name, file.fileno()), real(file, *rest))[1]

    for name in ("stat", "lstat", "fstat", "fsync", "pread", "preadv", "pwrite", "write"):
        setattr(os, name, seen(name, getattr(os, name)))
    methods = {name: method(name) for name in ("read", "readall", "readinto", "write", "truncate")}
    _files_of(type("Seen", (io.FileIO,), methods), root)
    sys.addaudithook(lambda event, arguments: event in _CHANGES + _AUDITED and see(event, arguments[0]))
