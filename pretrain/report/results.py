"""What each run has come to, their ranking, and how they differ."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pretrain.arch.model import parameter_count
from pretrain.config import Config
from pretrain.config.changes import changes, covers, describe, leaves_result_alone, validation_changes
from pretrain.config.origins import flatten
from pretrain.config.private import shareable
from pretrain.config.training import LENGTH_KEYS
from pretrain.data.length import flops_per_token
from pretrain.errors import UserError
from pretrain.run import records
from pretrain.run.directory import RunDirectory
from pretrain.run.history import changed_files

# No value of these is the best: a seed is luck, and a longer run is better.
_NOT_TUNED = ("train.seed", *(f"train.{key}" for key in LENGTH_KEYS))


def is_setting(key: str) -> bool:
    """Whether runs that differ in this key are different experiments."""
    return not leaves_result_alone(key) and key != "plugin_hashes"


@dataclass(frozen=True)
class Result:
    path: Path
    state: str
    config: Config
    step: int  # of the figures below
    loss: float | None
    val_loss: float | None
    parameters: int | None
    tokens: int | None
    flops: float | None
    val_bits_per_byte: float | None = None
    set_losses: dict[str, float] = field(default_factory=dict)  # where there are several validation sets

    @cached_property
    def values(self) -> dict[str, Any]:
        values = flatten(self.config.to_dict())
        shown = {
            key: value for key, value in values if not covers(["run.dir", "train.distill.resolved"], key)
        }
        if resolved := self.config.train.distill.resolved:  # one name may have meant two checkpoints
            shown["train.distill.teacher"] = resolved.source
        return shown

    @cached_property
    def tokenizer_id(self) -> object:
        """By content if the run has its copy, since `bpe:N` depends on the data."""
        with suppress(OSError):
            return hash((RunDirectory(self.path).tokenizer_dir / "tokenizer.json").read_bytes())
        return self.config.data.tokenizer

    @property
    def is_finished(self) -> bool:
        return self.state == "done" and self.val_loss is not None


def _number(value: Any) -> Any:
    return value if type(value) in (int, float) and 0 <= value < 1e100 else None


def size_of(directory: RunDirectory, line: dict[str, Any] | None = None) -> dict[str, Any]:
    """`parameters`, `tokens` and `flops` at a line of the metrics, by default the last.

    The first release recorded only the tokens.
    """
    line = line or records.last(directory.metrics_file) or {"tokens": 0, "flops": 0.0}
    size = {key: _number(line.get(key)) for key in ("parameters", "tokens", "flops")}
    with suppress(UserError):  # a damaged config, or the layers of a plugin, which is not imported
        if None in size.values() and (config := directory.config()).model.vocab_size:
            size["parameters"] = parameter_count(config.model)
            if size["flops"] is None and size["tokens"]:
                size["flops"] = float(size["tokens"] * flops_per_token(config)(config.data.seq_len))
    return size


def read_result(directory: RunDirectory, state: str) -> Result:
    """All figures are of one step: the latest that was evaluated, or else the last."""
    line = records.last(directory.metrics_file, "val_loss") or records.last(directory.metrics_file) or {}
    return Result(
        path=directory.path,
        state=state,
        config=shareable(directory.config()),
        step=line.get("step", 0),
        loss=_number(line.get("loss")),
        val_loss=_number(line.get("val_loss")),
        **size_of(directory, line),
        val_bits_per_byte=_number(line.get("val_bits_per_byte")),
        set_losses={
            key.removeprefix("val_loss/"): loss
            for key, loss in line.items()
            if key.startswith("val_loss/") and _number(loss)
        },
    )


def ranking_metric(results: Sequence[Result]) -> str:
    """A loss is in nats a token, so between tokenizers only bits per byte compare."""
    scored = [run for run in results if run.val_loss]
    if not scored:
        return "loss"
    tokenizers_differ = len({run.tokenizer_id for run in scored}) > 1
    return (
        "val_bits_per_byte"
        if tokenizers_differ and all(run.val_bits_per_byte for run in scored)
        else "val_loss"
    )


def ranked(results: Sequence[Result]) -> list[Result]:
    """Best first: by `ranking_metric`, and without that by training loss. Failed runs come last."""
    metric = ranking_metric(results)
    return sorted(
        results,
        key=lambda run: (run.state == "failed", getattr(run, metric) or math.inf, run.loss or math.inf),
    )


def differing_keys(results: Sequence[Result]) -> list[str]:
    keys = dict.fromkeys(key for run in results for key in run.values)
    return [key for key in keys if len({json.dumps(run.values.get(key)) for run in results}) > 1]


def families(results: Sequence[Result], *free: str) -> dict[str, list[Result]]:
    """Runs whose settings differ in these keys alone, under a name for the other differences."""
    keys = [key for key in differing_keys(results) if is_setting(key) and not covers(free, key)]
    by_key = defaultdict(list)
    for run in results:
        by_key[as_overrides({key: run.values.get(key) for key in keys})].append(run)
    return by_key


def as_overrides(values: dict[str, Any]) -> str:
    def show(value: Any) -> str:
        if isinstance(value, float) and value > 1e6 and float(f"{value:g}") == value:
            return f"{value:g}"
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return " ".join(f"{key}={show(value)}" for key, value in values.items())


def edges(results: Sequence[Result]) -> list[str]:
    """A sentence for each key whose best value is the least or the most that was tried."""
    tried = ranked([run for run in results if run.state in ("done", "failed")])
    if not tried or tried[0].state != "done" or not (tried[0].val_loss or tried[0].loss):
        return []
    best = tried[0]
    notes = []
    for key in differing_keys(tried):
        value = best.values.get(key)
        if covers(_NOT_TUNED, key) or not is_setting(key) or type(value) not in (int, float) or not value:
            continue
        family = next(runs for runs in families(tried, key).values() if runs[0] is best)
        others = {run.values[key] for run in family if type(run.values.get(key)) is type(value)} - {value}
        if others and not min(others) < value < max(others):
            end, beyond = ("highest", "higher") if value > max(others) else ("lowest", "lower")
            notes.append(
                f"The best {key}={value:g} is at the edge: it is the {end} that was tried. Try {beyond} ones."
            )
    return notes


def _other_validation(one: Result, other: Result) -> list[str]:
    """Content overrides names: `bpe:N` depends on the data, and a file may have changed between the runs."""
    changed = validation_changes(one.config, other.config)
    first = RunDirectory(one.path)
    second = RunDirectory(other.path)
    with suppress(OSError):
        if len({(run.tokenizer_dir / "tokenizer.json").read_bytes() for run in (first, second)}) == 1:
            changed.pop("data.tokenizer", None)
        else:
            changed.setdefault("data.tokenizer", (one.config.data.tokenizer, "other ids under that name"))
    return describe(changed) or (edited_validation if one.config.data.validation else _known_edits)(
        one, other
    )


def edited_validation(one: Result, other: Result) -> list[str]:
    """By each run's latest start. The first release recorded no hash."""
    starts = [
        [event for event in RunDirectory(run.path).events() if "validation" in event] for run in (one, other)
    ]
    differ = all(starts) and starts[0][-1]["validation"] != starts[1][-1]["validation"]
    return ["data.validation: the content or the order of its files changed"] if differ else []


def edited_files(one: Result, other: Result) -> list[str]:
    old, new = (RunDirectory(run.path).history() for run in (one, other))
    return changed_files(old.segments[-1].files, new.segments[-1].files) if old and new else []


def _known_edits(one: Result, other: Result) -> list[str]:
    with suppress(UserError):  # a damaged history must not stop a ranking
        return edited_files(one, other)
    return []


def validation_differences(runs: dict[str, Result]) -> list[str]:
    """Of runs by name."""
    names = list(runs)
    return [
        f"The validation loss of {name} covers other tokens than that of {names[0]}: " + "; ".join(cause)
        for name in names[1:]
        if (cause := _other_validation(runs[names[0]], runs[name]))
    ]


def training_differences(runs: dict[str, Result]) -> list[str]:
    """Those that no key shows, and that `validation_differences` does not tell of."""
    pairs = [(name, run) for name, run in runs.items() if run.config.data.validation or not run.val_loss]
    return [
        f"{name} was trained on other data than {first}: " + "; ".join(edits)
        for first, one in pairs[:1]
        for name, other in pairs[1:]
        if not any(covers(["data"], key) for key in changes(one.config, other.config))
        and (edits := _known_edits(one, other))
    ]
