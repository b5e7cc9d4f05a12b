"""Writes docs/presets.md from the comments that lead the files in conf/: `make docs`."""

import itertools
from pathlib import Path

from pretrain.arch.model import parameter_count
from pretrain.compose.arguments import PRESETS, compose_config
from pretrain.console import short

INTRODUCTION = """# Presets

<!-- `make docs` writes this page from conf/. Edit the comments there. -->

An experiment is a whole run, and a model is only a shape. Any key overrides them, and `--cfg job` prints the
result:

```sh
pretrain train +experiment=tiny model=small optim=adamw schedule=cosine --cfg job
```

The optimizers are `muon` and `adamw`, and the schedules `wsd`, `cosine` and `constant`. [Config](config.md)
shows how to write your own presets. The experiments for GPUs have not been trained to their end, and their
learning rates are untuned. [Methods](methods.md) describes those that come from papers.
"""


def _comment(path: Path) -> str:
    lines = itertools.takewhile(lambda line: line.startswith("#"), path.read_text("utf-8").splitlines())
    return " ".join(line.removeprefix("# ") for line in lines if "@package" not in line)


def _parameters(name: str) -> str:
    model = compose_config([f"model={name}"]).model
    if model.vocab_size is None:
        return ""  # the tokenizer decides
    return short(parameter_count(model)).replace("G", "B")


def preset_list() -> str:
    lines = [INTRODUCTION, "## Experiments\n", "| `+experiment=` | What it is |", "|---|---|"]
    for path in sorted(PRESETS.glob("experiment/*.yaml")):
        lines.append(f"| `{path.stem}` | {_comment(path)} |")
    lines += ["\n## Models\n", "| `model=` | Parameters | What it is |", "|---|---|---|"]
    for path in sorted(PRESETS.glob("model/*.yaml")):
        lines.append(f"| `{path.stem}` | {_parameters(path.stem)} | {_comment(path)} |")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    print(preset_list(), end="")
