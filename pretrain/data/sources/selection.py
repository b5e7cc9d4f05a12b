"""The record of one source's files: which are left out and why, and what the user is told of it."""

import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

from pretrain.config.data import HOW_TO_BRANCH
from pretrain.console import log
from pretrain.data.cache import Cache
from pretrain.data.readers import ReadOptions, suffix_of
from pretrain.errors import UserError


@dataclass
class Selection:
    """`drop` is for rules that every release has had, and `reject` and `refuse` are for later ones.

    A run of an earlier release must go on with the files that it had. For it, later rules only warn.
    """

    key: str  # the config key, for messages
    cache: Cache
    options: ReadOptions
    validation_paths: Set[Path] = frozenset()  # resolved; a training folder leaves them out
    training_entries: Set[Path] = frozenset()  # resolved; a validation folder may be one of them
    searched: bool = False
    left_out: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))  # by reason
    _faults: list[str] = field(default_factory=list)  # that an old run keeps

    def drop(self, paths: list[Path], reason: str, applies: Callable[[Path], object]) -> list[Path]:
        """Returns the others."""
        kept: list[Path] = []
        for path in paths:
            (self.left_out[reason] if applies(path) else kept).append(path)
        return kept

    def reject(self, paths: list[Path], reason: str, applies: Callable[[Path], object]) -> list[Path]:
        """As `drop`, but if every file is of this kind, they are what the user means."""
        rejected = set(filter(applies, paths))
        if not rejected or rejected.issuperset(paths):
            return paths
        kept = [path for path in paths if path not in rejected]
        return kept if self.leaves_out([path for path in paths if path in rejected], reason) else paths

    def leaves_out(self, paths: list[Path], reason: str) -> bool:
        """Records that these files should not be read. False for a run that must read them all the same."""
        if self.options.has_old_rules:
            self._faults.append(f"{self.key} includes {some(paths)}, {reason}.")
            return False
        self.left_out[reason] += paths
        return True

    def refuse(self, problem: str, advice: str) -> None:
        if not self.options.has_old_rules:
            raise UserError(f"{self.key}: {problem}. {advice}")
        self._faults.append(f"{self.key}: {problem}.")

    def tell(self, read: Sequence[str]) -> None:
        if self.searched or self.left_out:
            kinds = Counter(map(self._kind, read))
            counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
            lines = [f"{self.key}: reading {some(read)} ({counts})"]
            lines += [f"  left out, {reason}: {some(paths)}" for reason, paths in self.left_out.items()]
            say_once(logging.INFO, "\n".join(lines))
        if self._faults:
            say_once(logging.WARNING, "\n".join([*self._faults, HOW_TO_BRANCH]))

    def _kind(self, name: str) -> str:
        encoding = self.options.of(name).encoding
        return (suffix_of(name) or "no suffix") + ("" if encoding == "utf-8" else f" as {encoding}")


def some(paths: Sequence[Path | str]) -> str:
    """The first in full, and the next few from its folder on."""
    first, *others = map(str, paths[:3])
    folder = first.rpartition("/")[0] + "/"
    names = ", ".join([first, *(name.removeprefix(folder) for name in others)])
    return names + (f" and {len(paths) - 3:,} more" if paths[3:] else "")


@functools.cache
def say_once(level: int, message: str) -> None:
    log.log(level, "%s", message)
