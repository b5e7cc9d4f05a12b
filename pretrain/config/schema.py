"""The whole config, and its way from and to plain dictionaries."""

import copy
import functools
import inspect
import itertools
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import PrivateAttr, ValidationError, model_validator

from pretrain.config.checkpoint import CheckpointConfig, EvalConfig
from pretrain.config.conflicts import conflicts
from pretrain.config.data import DataConfig
from pretrain.config.model import ModelConfig
from pretrain.config.optim import OptimConfig, ScheduleConfig
from pretrain.config.options import Groups, Options
from pretrain.config.origins import Level, Origins, excluded_by
from pretrain.config.roles import Role
from pretrain.config.run import GuardConfig, LogConfig, ProfileConfig, RunConfig, WandbConfig
from pretrain.config.section import Section, Texts
from pretrain.config.slurm import SlurmConfig
from pretrain.config.training import ParallelConfig, TrainConfig
from pretrain.errors import UserError, suggest
from pretrain.plugins.loading import are_loaded
from pretrain.registry import OPTIONS, choices_of


class Config(Section):
    run: Annotated[RunConfig, Role.FREE] = RunConfig()
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: Annotated[OptimConfig, Role.ONLY_TRAINING_READS] = OptimConfig()
    schedule: Annotated[ScheduleConfig, Role.ONLY_TRAINING_READS] = ScheduleConfig()
    parallel: Annotated[ParallelConfig, Role.FREE] = ParallelConfig()
    checkpoint: Annotated[CheckpointConfig, Role.FREE | Role.ONLY_TRAINING_READS] = CheckpointConfig()
    eval: Annotated[EvalConfig, Role.FREE | Role.LASTING] = EvalConfig()
    guard: Annotated[GuardConfig, Role.FREE | Role.ONLY_TRAINING_READS] = GuardConfig()
    log: Annotated[LogConfig, Role.FREE | Role.LASTING | Role.ONLY_TRAINING_READS] = LogConfig()
    profile: Annotated[ProfileConfig, Role.FREE | Role.ONLY_TRAINING_READS] = ProfileConfig()
    wandb: Annotated[WandbConfig, Role.FREE | Role.LASTING | Role.ONLY_TRAINING_READS] = WandbConfig()
    slurm: Annotated[SlurmConfig, Role.FREE | Role.ONLY_TRAINING_READS] = SlurmConfig()
    plugins: Texts = []
    """Modules or `.py` files that every rank and command imports first ([python.md](python.md))."""
    plugin_hashes: Texts = []
    """The sha256 of each plugin's code, filled in when it is imported. Other code counts as a change of
    `plugins`."""
    options: Groups = {}
    """Keys that plugins add, as `options.NAME.KEY`."""

    _origins: Origins = PrivateAttr(Origins())

    @property
    def hashed_plugins(self) -> list[tuple[str, str]]:
        return list(
            zip(self.plugins, itertools.chain(self.plugin_hashes, itertools.repeat("unknown")), strict=False)
        )

    @property
    def origins(self) -> Origins:
        return self._origins

    def level_of(self, key: str) -> Level:
        """Where the value of a key, or the highest-ranking value of a group, came from."""
        return self._origins.level_of(key)

    def keys_from(self, lowest: Level) -> set[str]:
        """The keys that were set at this level or above."""
        return {key for key, level in self._origins.levels.items() if level >= lowest}

    def value_of(self, key: str) -> Any:
        """The value of a dotted key, as a config file would hold it."""
        return _lookup(self.model_dump(mode="json", include={key.partition(".")[0]}), key)

    def is_unchosen(self, key: str) -> bool:
        """Whether the value is a default, or from our presets or a source model, now or when it was saved."""
        level = self.level_of(key)
        if level != Level.SAVED:
            return level < Level.SAVED
        return self.value_of(key) in (default_of(key), self._origins.unchosen.get(key, default_of(key)))

    def gives_way(self, key: str, to: str) -> bool:
        """Whether the key `to` may decide this one. A saved key gives way only to one set above it."""
        is_final = self.level_of(key) == Level.SAVED and self.level_of(to) <= Level.SAVED
        return not is_final and self.is_unchosen(key)

    def check_names(self) -> None:
        for key, registry, name in choices_of(self):
            if not getattr(registry.find(key, str(name)), "for_matrices", True):
                raise UserError(f"{key}={name} cannot train a matrix. Use muon or adamw.")

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        if are_loaded(self.plugins, self.plugin_hashes):
            try:
                self.check_names()
                _check_options("options", self.options)
                _check_options("model.options", self.model.options)
            except UserError as error:
                raise ValueError(str(error)) from None
        return self

    @model_validator(mode="after")
    def _methods_agree(self) -> Self:
        if problems := list(conflicts(self)):
            raise ValueError("\n".join(problems))
        return self

    @staticmethod
    def from_dict(values: Mapping[str, Any], origins: Origins | None = None) -> "Config":
        """Without `origins`, the values are the caller's choices, or a whole config that was saved."""
        try:
            config = Config.model_validate(values)
        except ValidationError as error:
            raise UserError(_explain(error)) from None
        if origins is None:
            origins = Origins().merged(values, Level.SAVED if is_whole(values) else Level.COMMAND_LINE)
        config._origins = origins
        return config

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def replace(self, changes: Mapping[str, Any], level: Level = Level.COMMAND_LINE) -> "Config":
        """A checked copy with some keys changed: `config.replace({"parallel.tp": 2})`."""
        cleared = {key: default_of(key) for key in excluded_by(changes, self.model.init_from)}
        changes = {**cleared, **changes}
        return self._changed(changes, self._origins.without(list(changes)).merged(changes, level))

    def derive(self, changes: Mapping[str, Any]) -> "Config":
        """As `replace`, for values that are worked out and not chosen. Each key keeps its origin."""
        return self._changed(changes, self._origins) if changes else self

    def with_origins(self, origins: Origins) -> "Config":
        config = self.model_copy()
        config._origins = origins
        return config

    def _changed(self, changes: Mapping[str, Any], origins: Origins) -> "Config":
        before = self.to_dict()
        values = copy.deepcopy(before)
        if "plugins" in changes:
            values["plugin_hashes"] = []
        for key, value in changes.items():
            *parents, leaf = key.split(".")
            section = values
            for parent in parents:
                if section.get(parent) is None:
                    section[parent] = {}
                section = section[parent]
            section[leaf] = copy.deepcopy(value)
        if repr(values) == repr(before):  # by their text, since a warm-up of 1 is not one of 1.0
            return self.with_origins(origins)
        return Config.from_dict(values, origins)


def is_whole(values: Mapping[str, Any]) -> bool:
    """Whether the values spell out a whole config, as only a saved or printed one does."""
    return "plugin_hashes" in values and all(name in values for name in ("model", "optim", "schedule"))


def default_of(key: str) -> Any:
    """None for a key that the defaults lack, such as a source of `data.mix`."""
    return copy.deepcopy(_lookup(_default_values(), key))


@functools.cache
def _default_values() -> dict[str, Any]:
    return Config.model_construct().to_dict()


def _lookup(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = values.get(name) if isinstance(values, Mapping) else None
    return values


def _check_options(prefix: str, groups: dict[str, dict[str, Any]]) -> None:
    known = {name: f"{OPTIONS[name].prefix}.{name}" for name in OPTIONS}
    for name, values in groups.items():
        if known.get(name) != f"{prefix}.{name}":
            hint = suggest(f"{prefix}.{name}", known.values()) if known else "Name its module in `plugins`."
            raise UserError(f"{prefix}.{name} is not a config key: no plugin has registered it. {hint}")
        try:
            OPTIONS[name].model_validate(values)
        except ValidationError as error:
            raise UserError(_explain(error, OPTIONS[name], f"{prefix}.{name}.")) from None


def section_in(annotation: Any) -> type[Section] | None:
    """The section that a key holds, alone or inside a list, dictionary or union."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def named_section_in(section: type[Section]) -> type[Section] | None:
    """What the section holds under names that the user makes up, as `optim.groups` does."""
    return section_in(inspect.get_annotations(section).get("__pydantic_extra__"))


def all_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if inner := section_in(field.annotation):
            yield from all_keys(inner, f"{prefix}{name}.")


def _key_of(location: Sequence[str | int], root: type[Section], prefix: str) -> tuple[str, type[Section]]:
    """The dotted key of an error, without pydantic's labels for union members, and the section it is in."""
    parts: list[str] = []
    owner = root
    inner: type[Section] | None = root
    for part in map(str, location):
        if inner is None:
            break
        if "[" not in part and part != inner.__name__:
            owner = inner
            parts.append(part)
            if part in inner.model_fields:
                inner = section_in(inner.model_fields[part].annotation)
            else:
                inner = named_section_in(inner) or inner
    return prefix + ".".join(parts), owner


def _explain(error: ValidationError, root: type[Section] = Config, prefix: str = "") -> str:
    """One line for each wrong key."""
    lines: dict[str, str] = {}
    problems = error.errors()
    for problem in problems:
        (key, section) = _key_of(problem["loc"], root, prefix)
        given = problem["input"]
        if problem["type"] == "value_error":
            line = str(problem["ctx"]["error"])
        elif problem["type"] == "extra_forbidden":
            line = f"{key} is not a config key. {_nearest_key(key, section)}"
        elif problem["type"] == "missing":
            line = f"{key} is missing."
        elif problem["type"] == "literal_error":
            choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            line = f"{key}={given} is not a valid value. {suggest(str(given), choices, list_all=True)}"
        else:
            wanted = [other["msg"] for other in problems if _key_of(other["loc"], root, prefix)[0] == key]
            wishes = " or ".join(dict.fromkeys(wish.removeprefix("Input should be ") for wish in wanted))
            if problem["type"] == "model_type":
                wishes = "a group of keys with their values"
            verb = "it should be " if wanted[0].startswith("Input should be ") else ""
            line = f"{key}={given!r:.80} is not valid: {verb}{wishes}.{_default_hint(key, section)}"
        lines.setdefault(key, line)
    return "\n".join(lines.values())


def _nearest_key(key: str, section: type[Section]) -> str:
    if key == "parallel.dp":  # its nearest names mean something else
        return "Leave it out: data parallelism takes the ranks that tp, cp and pp leave over."
    parent, dot, leaf = key.rpartition(".")
    siblings = [parent + dot + name for name in section.model_fields]
    elsewhere = [other for other in all_keys() if other.endswith(f".{leaf}")]
    if elsewhere and not issubclass(section, Options):
        return f"Did you mean {' or '.join(elsewhere)}?"
    return suggest(key, siblings)


def _default_hint(key: str, section: type[Section]) -> str:
    field = section.model_fields.get(key.rpartition(".")[2])
    if field is None or not isinstance(field.default, int | float | str):
        return ""
    return f" The default is {field.default}."
