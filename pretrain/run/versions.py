"""The code that a start of a run uses: the versions of packages, and the state of git checkouts."""

import platform
import subprocess
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pretrain.config import Config
from pretrain.config.plugins import unlisted
from pretrain.plugins.loading import loaded

_PACKAGE_PARENT = Path(__file__).parents[2]


def versions(config: Config, torch_version: str) -> dict[str, Any]:
    """`git` has the checkouts that hold the package, the plugins and the working directory."""
    roots = [loaded[name].source.root for name in config.plugins]
    folders = [_PACKAGE_PARENT] if (_PACKAGE_PARENT / ".git").exists() else []
    folders += [root if root.is_dir() else root.parent for root in roots]
    # A repository's settings can name programs, and someone's run or checkpoint may come with one.
    folders += [] if any(Path(mark).exists() for mark in ("status.json", "manifest.json")) else [Path()]
    return {
        "pretrain": version("pretrain"),
        "torch": torch_version,
        "python": platform.python_version(),
        "git": _checkouts(folders),
        "plugins": dict(config.hashed_plugins),
        "unlisted": unlisted(config),
    }


def _checkouts(folders: Iterable[Path]) -> list[dict[str, Any]]:
    checkouts: dict[str, dict[str, Any]] = {}
    for folder in folders:
        path, _, commit = (_git(folder, "rev-parse", "--show-toplevel", "HEAD") or "").rpartition("\n")
        if path and path not in checkouts:
            edits = _git(folder, "status", "--porcelain", "--untracked-files=no")
            checkouts[path] = {
                "path": path,
                "commit": commit,
                "dirty": None if edits is None else bool(edits),
            }
    return list(checkouts.values())


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=10, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
