"""`eval.tasks`, through lm-evaluation-harness, which is an optional extra."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import math
import numbers
import os
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pretrain.config import Config
from pretrain.convert.hf.tokenizer_files import generation_config
from pretrain.data.tokenizer.loading import Tokenizer
from pretrain.errors import Failure, UserError
from pretrain.evaluate import task_index
from pretrain.evaluate.task_prompts import TaskEncoder, context_needed

if TYPE_CHECKING:
    from pretrain.engine.engine import Engine

Loaded = dict[str, Any]  # one entry of `eval.tasks`, as the harness loads it: its "tasks" and "groups"
RESAMPLES = 1000  # for the standard error of a metric that is no mean
# task_index.py and `_group_in` use the harness's private modules, which other versions lack or may change.
REQUIREMENT = "lm-eval>=0.4.13,<0.4.14"

_prompt_lengths: dict[tuple[Any, ...], list[int]] = {}  # a run evaluates many times, and measures once
_state_after_loading: dict[Any, tuple[Any, Any, Any]] = {}  # by task


def is_task_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml"))


def _random_state() -> tuple[Any, Any, Any]:
    import torch

    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_random_state(python_state: Any, numpy_state: Any, torch_state: Any) -> None:
    import torch

    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch_state)


@contextlib.contextmanager
def _as_in_lm_eval(tasks: Sequence[Any] = ()) -> Iterator[None]:
    """The random state of the `lm_eval` command at its start, or once it has loaded these tasks.

    A task may shuffle its answers with the global generators. The caller gets its own state back.
    """
    import torch

    callers_state = _random_state()
    if tasks:
        _set_random_state(*_state_after_loading[tasks[0]])
    else:
        random.seed(0)
        np.random.seed(1234)
        torch.default_generator.manual_seed(1234)
    for task in tasks:
        task.set_fewshot_seed(seed=1234)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # the harness prints, and stdout is for our results
            yield
    finally:
        _set_random_state(*callers_state)


def _require_harness() -> None:
    advice = f"Install it with: pip install '{REQUIREMENT}'"
    if not importlib.util.find_spec("lm_eval"):
        raise UserError(f"eval.tasks needs lm-evaluation-harness. {advice}")
    if not importlib.util.find_spec("lm_eval.tasks._index"):
        installed = importlib.metadata.version("lm-eval")
        raise UserError(f"eval.tasks needs another lm-evaluation-harness than {installed}. {advice}")


@functools.cache
def _load(names: tuple[str, ...], num_fewshot: int | None = None) -> list[Loaded]:
    """Each name by itself, from the same seeds, so that its scores do not depend on the others."""
    _require_harness()
    for name in filter(is_task_file, names):
        if not Path(name).is_file():
            raise UserError(f"eval.tasks: {name} does not exist.")
    manager = task_index.manager_of([name for name in names if not is_task_file(name)])
    entries = []
    defined_by: dict[str, str] = {}
    for name in dict.fromkeys(names):
        try:
            with _as_in_lm_eval():
                group = _group_in(name) if is_task_file(name) else None
                loaded = manager.load([group or name])
                _state_after_loading.update(dict.fromkeys(loaded["tasks"].values(), _random_state()))
        except UserError:
            raise
        except Exception as error:  # a task's file and its data set can fail in any way
            raise UserError(f"eval.tasks: cannot load {name}: {error!s:.500}") from None
        for task_name, task in loaded["tasks"].items():
            # A file or a group may define it otherwise, and one name can stand for only one score.
            definer = name if is_task_file(name) or loaded["groups"] else task_name
            if defined_by.setdefault(task_name, definer) != definer:
                raise UserError(
                    f"eval.tasks: {defined_by[task_name]} and {name} both hold {task_name}. Leave one out."
                )
            shots = task.get_config("num_fewshot")
            if num_fewshot is not None and shots != 0:  # a task may fix its own at 0
                shots = num_fewshot
            task.set_config(key="num_fewshot", value=shots or 0)
        entries.append(loaded)
    return entries


def _group_in(file: str) -> Any:
    """The group that a file defines, if any. Its members are the harness's own, or lie in its folder."""
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._index import Entry, Kind
    from lm_eval.tasks._yaml_loader import load_yaml

    path = Path(file).resolve()
    group = load_yaml(path, resolve_func=False)
    if "group" not in group or not isinstance(group.get("task"), list):
        return None
    for include_defaults in (False, True):
        manager = TaskManager(include_path=path.parent, include_defaults=include_defaults)
        # By its path, the harness loads only a task; by its name, it might find another file's group.
        manager.task_index[group["group"]] = Entry(group["group"], Kind.GROUP, path, group)
        if not (unknown := next(_unknown_members(group, manager.task_index), None)):
            return manager.load([group["group"]])["groups"][group["group"]]
    raise UserError(
        f"eval.tasks: {file} names {unknown}, which is neither the harness's nor in a .yaml file beside it."
    )


def _unknown_members(group: dict[str, Any], index: dict[str, Any]) -> Iterator[str]:
    for member in group["task"]:
        member = member if isinstance(member, dict) else {"task": member}
        name = member.get("group") or member["task"]
        definition = (index[name].cfg or {}) if name in index else group | {"task": name} | member
        if isinstance(definition.get("task"), list):
            yield from _unknown_members(definition, index)
        elif name not in index and not definition.keys() & {"dataset_path", "custom_dataset"}:
            yield name


def check_tasks(tasks: Sequence[str], world_size: int = 1, num_fewshot: int | None = None) -> None:
    """Fetch the tasks now, so that a mistake shows before any training."""
    if not tasks:
        return
    entries = _load(tuple(tasks), num_fewshot)
    for name, task in (item for loaded in entries for item in loaded["tasks"].items()):
        if num_fewshot and task.get_config("num_fewshot"):
            is_among_them = task.fewshot_cfg.split == task.get_config("test_split")  # the question itself
            with _as_in_lm_eval([task]):
                most = len(task.fewshot_docs() or ()) - is_among_them
            if num_fewshot > most:
                raise UserError(
                    f"eval.num_fewshot={num_fewshot} is more examples than {name} has. "
                    f"Use eval.num_fewshot={max(0, most)} or fewer."
                )
        if getattr(task, "UNSAFE_CODE", False):
            raise UserError(
                f"eval.tasks: {name} runs the code that a model writes. Score an export of the model."
            )
        if getattr(task, "MULTIMODAL", False):
            raise UserError(f"eval.tasks: {name} needs images or sound, and a model here reads only text.")
        if world_size > 1 and task.get_config("output_type") == "generate_until":
            raise UserError(
                f"eval.tasks: {name} generates text, which only one process can do. "
                "Leave it out here, and score it with `pretrain eval --nproc 1`."
            )


def check_fewshot_fits(config: Config, tokenizer: Tokenizer) -> None:
    """A few-shot prompt that is cut to the context loses its examples, and is few-shot only in name."""
    if not config.eval.tasks or config.eval.truncate_fewshot:
        return
    for name, task in _tasks_of(config).items():
        if not (shots := task.get_config("num_fewshot")):
            continue
        lengths = _lengths_of(task, config, tokenizer)
        if count := sum(length > config.data.seq_len for length in lengths):
            raise UserError(
                f"eval.tasks: {count:,} of the {len(lengths):,} {shots}-shot prompts of {name} do not "
                f"fit data.seq_len={config.data.seq_len}, and would lose examples. Use "
                f"data.seq_len={max(lengths)}, or a smaller eval.num_fewshot. To cut them as lm_eval "
                "does, give eval.truncate_fewshot=true."
            )


def _truncated_prompts(config: Config, tokenizer: Tokenizer) -> dict[str, float]:
    """How many of each task's requests lose their start to the context, as they do in the harness."""
    counts: dict[str, float] = {}
    for name, task in _tasks_of(config).items():
        if count := sum(length > config.data.seq_len for length in _lengths_of(task, config, tokenizer)):
            counts[name] = count
    return counts


def _tasks_of(config: Config) -> dict[str, Any]:
    entries = _load(tuple(config.eval.tasks), config.eval.num_fewshot)
    return {name: task for loaded in entries for name, task in loaded["tasks"].items()}


def _lengths_of(task: Any, config: Config, tokenizer: Tokenizer) -> list[int]:
    from lm_eval.evaluator_utils import get_sample_size

    key = (task, config.eval.limit, config.data.seq_len, tokenizer.fingerprint)
    if key not in _prompt_lengths:
        encoder = TaskEncoder(tokenizer, config.model.vocabulary)
        with _as_in_lm_eval([task]):
            task.build_all_requests(limit=get_sample_size(task, config.eval.limit))
        _prompt_lengths[key] = [
            context_needed(request, encoder, config.data.seq_len) for request in task.instances
        ]
    return _prompt_lengths[key]


def score_tasks(
    engine: "Engine", tokenizer: Tokenizer, inherited: dict[str, Any]
) -> dict[str, dict[str, float]]:
    """`inherited` is what an imported model came with, such as its end ids. The result has:

    - "tasks" and "task_stderr", by `task/metric`, or `task/metric/filter` if answers are filtered;
    - "task_truncated_prompts", by task, if there are any.
    """
    config = engine.config
    settings = config.eval
    host = engine.world.host
    check = functools.partial(check_tasks, settings.tasks, host.size, settings.num_fewshot)
    host.agree(lambda: None if host.rank else check())
    task_index.receive_from_leader(host)
    host.agree(check)
    truncated = host.agree(lambda: _truncated_prompts(config, tokenizer))

    from lm_eval.evaluator import evaluate

    from pretrain.evaluate.harness import HarnessModel

    model = HarnessModel(engine, tokenizer, generation_config(inherited, tokenizer))
    os.environ["DISABLE_MULTIPROC"] = "1"  # or the harness's bootstrap forks this rank once for each core
    results: dict[str, dict[str, Any]] = {}
    for loaded in _load(tuple(settings.tasks), settings.num_fewshot):
        try:
            with _as_in_lm_eval(list(loaded["tasks"].values())):
                outcome = evaluate(
                    model, loaded, settings.limit, bootstrap_iters=RESAMPLES, log_samples=False
                )
        except OverflowError:  # from the `exp` of a perplexity
            raise Failure(
                f"eval.tasks: a score of {', '.join(loaded['tasks']):.200} is not finite."
            ) from None
        results |= outcome["results"]

    report = _by_metric(results)
    if truncated:
        report["task_truncated_prompts"] = truncated
    return report


def _by_metric(results: dict[str, dict[str, Any]]) -> dict[str, dict[str, float]]:
    """The harness names a value `metric,filter`, and its standard error `metric_stderr,filter`."""
    scores = {}
    errors = {}
    for task, values in results.items():
        for key, value in values.items():
            if "," not in key or not isinstance(value, numbers.Real):
                continue
            metric = key.replace("_stderr,", ",").removesuffix(",none").replace(",", "/")
            if "_stderr," in key:
                if math.isfinite(value):  # one example has none
                    errors[f"{task}/{metric}"] = float(value)
            elif math.isfinite(value):
                scores[f"{task}/{metric}"] = float(value)
            else:
                raise Failure(f"eval.tasks: the score {task}/{metric} is not finite, but {value}.")
    return {"tasks": scores, "task_stderr": errors}
