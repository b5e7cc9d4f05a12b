"""Which keys define a run's result, and how two configs differ in them."""

import json
from collections.abc import Iterable
from typing import Any

from pretrain.config.origins import flatten
from pretrain.config.recurrent import RECURRENT_KINDS
from pretrain.config.roles import Role, keys_with
from pretrain.config.schema import Config
from pretrain.plugins.locate import short_name

FREE_KEYS = keys_with(Role.FREE, Config)
RECORDED_KEYS = keys_with(Role.RECORDED, Config)

Changes = dict[str, tuple[Any, Any]]  # key -> (old, new)


def covers(names: Iterable[str], key: str) -> bool:
    """Whether the key is one of the names, or lies in a group that is."""
    return any(key == name or key.startswith(f"{name}.") for name in names)


def leaves_result_alone(key: str) -> bool:
    return covers(FREE_KEYS, key) and not covers(RECORDED_KEYS, key)


def _defining(config: Config) -> dict[str, Any]:
    values = {key: value for key, value in flatten(config.to_dict()) if not leaves_result_alone(key)}
    model = config.model
    data = config.data
    # Spelling out a default changes nothing, and neither does a key that another overrides.
    values |= {"model.kv_heads": model.key_heads, "model.head_dim": model.head_size}
    for kind in RECURRENT_KINDS:
        if kind in model.attention_kinds:
            values |= dict(flatten({"model": {kind: model.mixer_keys(kind).model_dump()}}))
    if data.validation:
        values |= {"data.holdout": None}
    if data.mix:
        values |= {"data.train": None}
    values["plugins"] = [f"{short_name(name)} {hash:.12}" for name, hash in config.hashed_plugins]
    del values["plugin_hashes"]
    distill = config.train.distill
    if distill.checksum:
        values["train.distill.teacher"] = f"{distill.teacher} {distill.checksum:.12}"
    return values


def changes(old: Config, new: Config) -> Changes:
    before = _defining(old)
    after = _defining(new)
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    if old.plugin_hashes and old.plugin_hashes == new.plugin_hashes:  # the same code, under any name
        del pairs["plugins"]
    if old.train.distill.checksum and old.train.distill.checksum == new.train.distill.checksum:  # likewise
        del pairs["train.distill.teacher"]
    return {key: pair for key, pair in pairs.items() if not _same(*pair)}


def validation_changes(old: Config, new: Config) -> Changes:
    """The keys by which two runs' `val_loss` cover other tokens."""

    def deciding(config: Config) -> dict[str, Any]:
        data = config.data
        values: dict[str, Any] = {"eval.tokens": config.eval.tokens, "data.tokenizer": data.tokenizer}
        values["data.version"] = max(data.version, 1)  # 0 and 1 score the same tokens
        values |= {f"data.{key}": getattr(data, key) for key in keys_with(Role.TOKENS, type(data))}
        if data.validation:
            return values | {"data.validation": data.model_dump(mode="json")["validation"]}
        values["data.holdout"] = data.holdout
        values["the sources under data.holdout"] = sorted(
            " ".join(filter(None, (str(source.path), source.text_field, source.chat_loss)))
            for source in data.sources.values()
        )
        return values if data.holdout else {}

    before, after = deciding(old), deciding(new)
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    return {key: pair for key, pair in pairs.items() if before and after and not _same(*pair)}


def _same(old: Any, new: Any) -> bool:
    """A warm-up of 1 is a step, and one of 1.0 is the whole run."""
    return old == new and (not old or type(old) is type(new))


def describe(changed: Changes) -> list[str]:
    def show(value: Any) -> str:
        return f"{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False):.200}"

    return [f"{key}: {show(old)} -> {show(new)}" for key, (old, new) in changed.items()]
