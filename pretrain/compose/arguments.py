"""From `key=value` arguments and YAML files to a checked Config. Hydra composes; the schema judges."""

import argparse
import functools
import itertools
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pretrain.comm.environment import launched_size
from pretrain.compose.config_file import GROUPS, ConfigFile, is_config_file, read_config_files
from pretrain.compose.layers import Layers, select
from pretrain.compose.plugins import plugin_keys, resolve_plugins
from pretrain.compose.presets import SUFFIXES, UsersPresets, preset_file, read_preset
from pretrain.compose.secrets import resolve_interpolations
from pretrain.compose.yaml_file import wants_text
from pretrain.config import Config
from pretrain.config.model import SIZE_KEYS
from pretrain.config.origins import Level, flatten
from pretrain.config.plugins import loaded_keys
from pretrain.config.schema import is_whole
from pretrain.config.urls import check_urls
from pretrain.errors import UserError, suggest
from pretrain.evaluate.tasks import is_task_file
from pretrain.launcher.local import is_own_rank
from pretrain.plugins.trust import accept_edits, accept_task_files, check_stored_task_file, note_opened_runs
from pretrain.registry import RULES, SCHEDULES

MOST_JOBS = 10_000
MOST_NESTING = 20
_NAMED = {"optim": RULES, "schedule": SCHEDULES}  # any registered name serves as a preset
_hydra = threading.Lock()  # its state is global

_PACKAGE = Path(__file__).parents[1]
PRESETS = (
    _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
)  # wheel, or checkout


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="and YAML files; see docs/config.md"
    )
    parser.add_argument(
        "--config-dir", "-cd", metavar="DIR", help="your own presets, such as DIR/experiment/NAME.yaml"
    )


@functools.cache
def _parse(argument: str) -> Override:
    """A value that Hydra's grammar refuses, such as a path with spaces or brackets, is taken as text."""
    key, equals, value = argument.partition("=")
    if not re.fullmatch(r"[+~]*[\w.-]+", key) or not (equals or key.startswith("~")):
        raise UserError(
            f"{argument} is not an override. Write key=value, such as data.train=my-corpus/, or FILE.yaml."
        )
    if (
        max(itertools.accumulate((c in "[{(") - (c in "]})") for c in argument)) + key.count(".")
        > MOST_NESTING
    ):
        raise UserError(f"{key} is nested more than {MOST_NESTING} deep.")
    parser = OverridesParser.create()
    try:
        return parser.parse_override(argument)
    except HydraException:
        if value.startswith(("[", "{", "'", '"')):
            raise UserError(
                f"{argument} cannot be read. Close every bracket, and quote items with unusual characters: "
                f"\"{key}=['a b','c']\"."
            ) from None
    quoted = re.sub(r"(\\*)('|$)", lambda match: 2 * match[1] + ("\\'" if match[2] else ""), value)
    return parser.parse_override(f"{key}='{quoted}'")


def key_of(argument: str) -> str:
    """The key or group that an argument sets. A file has none."""
    return "" if is_config_file(argument) else _parse(argument).key_or_group


def _files(overrides: Sequence[str]) -> list[ConfigFile]:
    for argument in filter(is_config_file, overrides):
        if "," in argument and all(map(is_config_file, argument.split(","))):
            raise UserError(
                f"{argument} names several files. Add --multirun to run each, or part them by spaces."
            )
    return [
        file for argument in overrides if is_config_file(argument) for file in read_config_files(argument)
    ]


def sweep(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each job of a `--multirun`."""
    choices: list[list[str]] = []
    jobs = 1
    for argument in overrides:
        if is_config_file(argument):
            files = argument.split(",")  # a.yaml,b.yaml gives a job for each file
            choices.append(files if all(map(is_config_file, files)) else [argument])
            jobs *= len(choices[-1])
            continue
        override = _parse(argument)
        if override.is_sweep_override() and not override.is_discrete_sweep():
            raise UserError(
                f"{argument} has no list of values. Name them, as in {override.key_or_group}=1,2,3."
            )
        choices.append([argument])
        if override.is_sweep_override():
            values = itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1)
            rendered = _typed_items(override, list(values), argument.partition("=")[2])
            choices[-1] = [f"{override.get_key_element()}={value}" for value in rendered]
        if (jobs := jobs * len(choices[-1])) > MOST_JOBS:
            raise UserError(f"With {argument} the sweep has more than {MOST_JOBS} jobs.")
    return [list(job) for job in itertools.product(*choices)]


def sweep_names(jobs: list[list[str]], folder: Path) -> list[str]:
    """Each job's folder. Keys that name the folders of an earlier sweep there name the new ones too."""
    from pretrain.run.directory import sweep_folders

    def names_with(keys: set[str]) -> list[str]:
        rendered = [
            [_as_swept(override) if key_of(override) in keys else override for override in job]
            for job in jobs
        ]
        return sweep_folders(
            [*rendered, [override for override in rendered[0] if key_of(override) not in keys]]
        )[:-1]

    earlier = {path.parent.name for path in folder.glob("*/config.yaml")}
    keys = set(map(key_of, jobs[0])) - {""}
    swept = {frozenset(key for key in keys if f"_{key}-" in f"_{name}") for name in earlier}
    ways = [names_with(set(keys_swept)) for keys_swept in [frozenset(), *sorted(swept, key=sorted)]]
    resumed = (names for names in ways if earlier.intersection(names))
    return next(resumed, None) or names_with(set().union(*swept))


def _as_swept(argument: str) -> str:
    """A sweep spells 5e-3 as 0.005."""
    override = _parse(argument)
    is_number = isinstance(override.value(), float) and not wants_text(override.key_or_group.split("."))
    return f"{override.get_key_element()}={override.value()}" if is_number else argument


def compose_config(
    overrides: Sequence[str], config_dir: str | None = None, base: Config | None = None
) -> Config:
    """Presets, files and overrides on top of `base`, a saved config, or else on top of the defaults."""
    files = _files(overrides)
    parsed = _parsed(overrides)
    runs = [str(file.path) for file in files if file.is_a_runs]
    note_opened_runs(str(Path(run).parent) for run in runs)
    where = runs[-1] if runs else base and (base.model.init_from or base.run.dir)
    loaded = load_named_plugins(overrides, config_dir) if runs or (base and base.plugins) else None
    with _told([*_own_presets(parsed, config_dir), *(file.path for file in files)]):
        layers, named = _composed(parsed, files, config_dir, base)
        _refuse_a_clock_in_run_dir(layers.values)
        values = resolve_interpolations(layers.values)
        values |= resolve_plugins(values, loaded, where, inherits=base is None)
        for group, name in named.items():
            if name not in _NAMED[group]:
                raise _no_preset(group, name, _folders(config_dir))
        check_urls(values)
        config = Config.from_dict(values, layers.origins)
    task_files = list(filter(is_task_file, config.eval.tasks))
    if where and config.level_of("eval.tasks") == Level.SAVED:
        opened = [str(Path(run).parent) for run in runs]
        opened += filter(None, [base.run.dir, base.checkpoint.load, base.model.init_from] if base else [])
        for name in task_files:
            check_stored_task_file(name, opened)
    accept_task_files(task_files)
    return _as_typed(config, parsed)


def load_named_plugins(overrides: Sequence[str], config_dir: str | None = None) -> list[str]:
    """Import the plugins that the user names, ahead of opening a checkpoint or a run that needs them."""
    files = [file for file in _files(overrides) if not file.is_a_runs]
    parsed = [
        o for o in _parsed(overrides) if o.key_or_group in ("experiment", "plugins", "run.allow_change")
    ]
    if not files and not parsed:
        return []
    with _told([file.path for file in files]):
        composed = _composed(parsed, files, config_dir, None)[0].values
        values: Any = OmegaConf.to_container(OmegaConf.masked_copy(composed, ["run"]))
        names = OmegaConf.select(composed, "plugins")
        names = OmegaConf.to_container(names, resolve=True) if OmegaConf.is_config(names) else names
        added = plugin_keys(values | {"plugins": names})
    if "plugins" in added.run.allow_change:
        accept_edits()
    is_given = added.plugins or any(o.key_or_group == "plugins" for o in parsed)
    loaded_keys(added.plugins, added.run.allow_change if is_given else ())
    return added.plugins


def _own_presets(parsed: list[Override], config_dir: str | None) -> list[Path]:
    folders = _folders(config_dir)
    paths = [_preset_file(o.key_or_group, o.value(), folders) for o in parsed if _is_preset(o)]
    return [path for path in paths if path and not path.is_relative_to(PRESETS)]


def _is_preset(override: Override) -> bool:
    return override.key_or_group in GROUPS and not isinstance(override.value(), dict)


def _parsed(overrides: Sequence[str]) -> list[Override]:
    parsed = [_parse(argument) for argument in overrides if not is_config_file(argument)]
    for override in parsed:
        if override.is_sweep_override():
            raise UserError(
                f"{override.input_line} has several values. Add --multirun to run each, or write a list in "
                f"brackets: {override.key_or_group}=[a,b]."
            )
    return parsed


@contextmanager
def _told(files: list[Path]) -> Iterator[None]:
    """Turns Hydra's errors into ours, and names the files that a mistake may lie in."""
    sources = f"With {', '.join(map(str, files))}: " if files else ""
    try:
        yield
    except UserError as error:
        if not str(error).startswith(tuple(map(str, files))):
            error.args = (f"{sources}{error}",)
        raise
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, RecursionError) as error:
        where = f" ({error.full_key})" if getattr(error, "full_key", None) else ""  # type: ignore[union-attr]
        lines = str(error).split("\n\n")[0].split("\n    full_key")[0]
        raise UserError(f"{sources}The config cannot be composed{where}: {lines}") from None


def _folders(config_dir: str | None) -> list[Path]:
    if config_dir and not Path(config_dir).is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    return [PRESETS, Path(config_dir).resolve()] if config_dir else [PRESETS]


def _composed(
    parsed: list[Override], files: list[ConfigFile], config_dir: str | None, base: Config | None
) -> tuple[Layers, dict[str, str]]:
    """Also the `optim=NAME` and `schedule=NAME` that are no presets, and so must be registered."""
    folders = _folders(config_dir)
    given = {o.key_or_group: o.value() for o in parsed if _is_preset(o)}
    presets = {group: name for file in files for group, name in file.presets.items()} | given
    missing = {group: str(name) for group, name in presets.items() if not _preset_file(group, name, folders)}
    for group in missing.keys() - _NAMED.keys():
        raise _no_preset(group, missing[group], folders)
    ours, users = _compose_presets({key: presets[key] for key in presets if key not in missing}, folders)

    layers = Layers(base)
    layers.add_preset(ours)
    for file in files:
        if file.is_a_runs:
            layers.add_run(file.values, file.path.parent)
    layers.add(users, Level.FILE)
    for group in ("optim", "schedule"):
        if group in presets and group not in given:
            layers.add(_named_preset(group, presets[group], folders), Level.FILE)
    preset_keys = {key for key, _ in [*flatten(ours), *flatten(users)]}
    for file in files:
        if file.is_a_runs:
            continue
        if file.under_presets:
            layers.add(select(file.values, lambda key, _: key not in preset_keys), Level.FILE)
        elif is_whole(file.values):
            layers.add_copy(file.values)
        else:
            layers.add(file.values, Level.FILE)
    for group in sorted(given.keys() - {"experiment"}):
        _add_command_line_preset(layers, group, given[group], folders)
    arguments = [o for o in parsed if not _is_preset(o)]
    pairs = [(o.key_or_group, None if o.is_delete() else o.value()) for o in arguments]
    layers.add_in_order(pairs, Level.COMMAND_LINE)
    return layers, missing


def _add_command_line_preset(layers: Layers, group: str, name: Any, folders: list[Path]) -> None:
    """`optim=NAME` chooses all that the preset says. Of a model of ours, `model=NAME` chooses the sizes."""
    values = _named_preset(group, name, folders)
    if group == "model" and _preset_file(group, name, [PRESETS]):
        layers.add_preset(values)
        values = select(values, lambda key, _: key.removeprefix("model.") in SIZE_KEYS)
    layers.add(values, Level.COMMAND_LINE)


def _refuse_a_clock_in_run_dir(composed: Any) -> None:
    """Ranks of torchrun or srun each compose the config, and would each make a folder of their own."""
    written = str(dict(flatten(OmegaConf.to_container(composed))).get("run.dir"))  # type: ignore[arg-type]
    if launched_size() > 1 and not is_own_rank() and re.search(r"(?<!\\)\$\{now:", written):
        raise UserError(
            f"run.dir={written} depends on the time, and the ranks start at different times. "
            "Give a fixed name, or let the shell that starts them fill in the time."
        )


def _as_typed(config: Config, overrides: list[Override]) -> Config:
    """Hydra reads 2024_01_05 and 0.10 as numbers. Where the key wants text, it gets what was typed."""
    texts = {key for key, value in flatten(config.to_dict()) if isinstance(value, str)}
    last = {override.key_or_group: override for override in overrides}
    rendered: dict[str, Any] = {}
    for key, override in last.items():
        value = override.value()
        typed = str(override.input_line).partition("=")[2]
        if key in texts and isinstance(value, int | float):
            rendered[key] = typed
        elif isinstance(value, list) and (items := _typed_items(override, value, typed[1:-1])) != value:
            rendered[key] = items
    return config.derive(rendered)


def _typed_items(override: Override, values: list[Any], typed: str) -> list[Any]:
    """Likewise for the values of a list or a sweep."""
    words = [word.strip() for word in typed.split(",")]
    if len(words) != len(values) or "(" in typed or not wants_text(override.key_or_group.split(".")):
        return values
    pairs = zip(words, values, strict=True)
    return [word if re.fullmatch(r"[-+\d_.eE]+", word) else value for word, value in pairs]


def _preset_file(group: str, name: Any, folders: list[Path]) -> Path | None:
    return preset_file(f"{group}/{name}", folders)


def _no_preset(group: str, name: str, folders: list[Path]) -> UserError:
    known = {path.stem for folder in folders for path in folder.glob(f"{group}/*") if path.suffix in SUFFIXES}
    registry = _NAMED.get(group)
    if registry:
        known |= {table for table in registry if registry.plugin_of(table)}
    more = " A plugin can add others." if registry else ""
    return UserError(f"{group}={name} is not a preset. {suggest(name, sorted(known))}{more}")


def _compose_presets(presets: dict[str, Any], folders: list[Path]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys that our presets set, and those that the user's own do. Interpolations stay as written."""
    if not presets:
        return {}, {}
    overrides = [f"{'+' if group == 'experiment' else ''}{group}='{name}'" for group, name in presets.items()]
    overrides += [f"hydra.searchpath=[{_quoted(f'presets://{folder}')}]" for folder in folders[1:]]
    with _hydra:
        callers = GlobalHydra.instance().hydra  # `load_config` may be called from a Hydra application
        GlobalHydra.instance().clear()
        ConfigStore.instance().store("base", {})
        UsersPresets.settings.clear()
        Plugins.instance().register(UsersPresets)
        try:
            with initialize_config_dir(str(PRESETS), version_base="1.3"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                composed = compose("config", overrides)
        except MissingConfigException as error:
            raise UserError(f"A preset names {error.missing_cfg_file}, which does not exist.") from None
        finally:
            GlobalHydra.instance().hydra = callers
        users_settings = list(UsersPresets.settings)
    if "experiment" in composed:
        raise UserError(
            f"experiment/{presets['experiment']}.yaml must start with the line `# @package _global_`."
        )
    OmegaConf.set_struct(composed, False)
    if "model" in presets:  # it overrides sizes that an experiment sets itself
        composed.merge_with(_named_preset("model", presets["model"], folders))
    values: Any = OmegaConf.to_container(composed)
    ours = select(values, lambda *setting: setting not in users_settings)
    return ours, select(values, lambda *setting: setting in users_settings)


def _named_preset(group: str, name: Any, folders: list[Path]) -> dict[str, Any]:
    """A name that has no file is that of a plugin's optimizer or schedule."""
    path = _preset_file(group, name, folders)
    if not path:
        return {group: {"name": str(name)}}
    values, _ = read_preset(path, group)
    values.pop("defaults", None)
    return {group: values.get(group, values)}


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"
