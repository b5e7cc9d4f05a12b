"""Writes docs/config.md from the schema: `make docs`."""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pretrain.config.changes import leaves_result_alone
from pretrain.config.schema import Config, named_section_in, section_in
from pretrain.config.section import Section

INTRODUCTION = """\
# Config reference

<!-- `make docs` writes this page from pretrain/config/. Edit the docstrings there. -->

A config is made of presets, YAML files and `key=value` arguments, in [Hydra](https://hydra.cc)'s syntax.
`pretrain train … --cfg job` prints what would be trained. A misspelled key, a wrong type or an impossible
combination exits with status 2 before any rank starts.

| Argument | Chooses |
|---|---|
| `my.yaml` | A file of keys, such as a run's `config.yaml`. Its `defaults` name presets or other files |
| `+experiment=NAME` | A whole run: one of the [experiments](presets.md#experiments), such as `tiny` |
| `model=NAME` | One of the [model shapes](presets.md#models). It overrides the experiment's |
| `optim=muon`, `optim=adamw` | The optimizer, or one that a [plugin](python.md) adds |
| `schedule=wsd`, `cosine` or `constant` | The learning-rate schedule, likewise |
| `--config-dir DIR` | Your own presets, such as `DIR/experiment/mine.yaml` |
| `--multirun` | A run for each combination of `key=a,b`, in a folder of its own under `run.dir` |

An experiment of your own:

```yaml
# @package _global_
defaults:
  - tiny
  - override /model: small
data:
  train: my-corpus/
train:
  steps: 5000
```

YAML files are UTF-8, or UTF-16 with a byte-order mark, and take dotted keys. A key that takes text keeps
it as typed, and integers are decimal, so `0100` is 100. An environment variable is `${oc.env:NAME}`. YAML
aliases may expand to at most 10,000 values.

Keys marked ◦ leave the result alone, and may change when a run resumes ([runs.md](runs.md)). A command-line
value may nest 20 deep, and a sweep may have 10,000 jobs.

## Precedence

Each key takes its value from the last of these that sets it:

1. The defaults below.
2. Our presets.
3. The source model: `model.init_from`, or the checkpoint that `checkpoint.load` names.
4. A saved config: that of `--resume`, a run's `config.yaml`, or the one in `eval`'s checkpoint.
5. Your own experiments, presets and YAML files.
6. The command line.

Keys that exclude each other follow the same order, so `data.train` on the command line replaces a file's
`data.mix`. The same holds for `data.holdout` and `data.validation`, and for the four keys of a run's length.

A saved config spells out every key, but not every key was your choice. When you give it other weights, the
defaults in it, and the values that came from our presets or from its own source, give way to those weights.
If a value that you did choose differs from the weights', the command is refused and names both.
"""


def _rows(section: type[Section], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        key = prefix + name
        inner = section_in(field.annotation)
        if field.description:
            default = "required" if field.is_required() else json.dumps(field.default, default=lambda _: "")
            options = [field.annotation, *get_args(field.annotation)]
            choices = [
                f"`{c}`"
                for option in options
                if get_origin(option) is Literal
                for c in get_args(option)
                if c is not False
            ]
            text = " ".join(field.description.split()).replace("|", "\\|")
            text += f" One of {', '.join(choices)}." if any(choice not in text for choice in choices) else ""
            shown = f"`{default.replace(chr(34), '')}`" if default != '""' else ""
            yield f"| `{key}`{' ◦' if leaves_result_alone(key) else ''} | {shown} | {text} |"
        if inner:
            holder: dict[object, str] = {list: "[]", dict: ".NAME"}
            origins = map(get_origin, [field.annotation, *get_args(field.annotation)])
            yield from _rows(inner, key + "".join(holder.get(origin, "") for origin in origins) + ".")
    if named := named_section_in(section):
        yield from _rows(named, f"{prefix}NAME.")


def reference() -> str:
    lines = [INTRODUCTION]
    table = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in Config.model_fields.items():
        if section := section_in(field.annotation):
            lines += [f"## {name}\n", *table, *_rows(section, f"{name}."), ""]
    loose = [row for row in _rows(Config, "") if "." not in row.split("`")[1]]
    lines += ["## Plugins\n", *table, *loose, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
