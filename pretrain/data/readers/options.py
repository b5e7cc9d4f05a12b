"""The keys that say how text files are read, for a source and for each of its files."""

import dataclasses
import glob
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from pretrain.config.data import HOW_TO_BRANCH, FileRule


def names_file(rule: FileRule, name: str) -> bool:
    """Whether the rule's pattern fits the end of the file's path, or of one of its folders'."""
    path = PurePath(name)
    return any(ancestor.match(rule.match) for ancestor in (path, *path.parents))


class Note(NamedTuple):
    """A warning about how a file was read. It is cached with the tokens, so it holds no path."""

    text: str
    keys: dict[str, Any] | None = None  # that would read the file otherwise

    def about(self, name: str, options: "ReadOptions") -> str:
        text = f"{name} {self.text}"
        if self.keys:
            return f"{text} {options.override_for(name, **self.keys)}."
        return f"{text} {HOW_TO_BRANCH}" if options.has_old_rules else text


@dataclass(frozen=True)
class ReadOptions:
    field: str = "text"
    encoding: str = "utf-8"
    skip_bad_lines: bool = False
    quoting: bool | None = None
    split_on: str | Literal[False] | None = None
    rules: tuple[FileRule, ...] = ()
    has_old_rules: bool = False  # for a run of an earlier release
    split: str = "train"  # or "validation": which part to take of an archive that holds several
    # File name -> keys that the user has left open, and the file or its data set's card settles
    detected: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict, hash=False)

    def of(self, name: str) -> "ReadOptions":
        """With the rules that name this file applied, in order."""
        options = replace(self, **self.detected[name]) if name in self.detected else self
        for rule in self.rules:
            if names_file(rule, name):
                given = rule.model_dump(exclude_none=True, exclude={"match"})
                options = replace(options, field=given.pop("text_field", options.field), **given)
        return options

    def override_for(self, name: str, **keys: str | bool) -> str:
        """A shell word that sets these keys for this file alone, and keeps the rules that there are."""
        rules = [rule.model_dump(exclude_none=True) for rule in self.rules]
        rendered = (
            ",".join(f"{key}:{json.dumps(value, ensure_ascii=False)}" for key, value in rule.items())
            for rule in [*rules, {"match": glob.escape(name), **keys}]
        )
        return shlex.quote("data.files=[" + ",".join(f"{{{rule}}}" for rule in rendered) + "]")
