"""For every key, kind of start and pair of levels, the higher level's value is used."""

import functools
import itertools
import json
import shutil

import pytest
import yaml

from pretrain.arch.traits import MULTIPLIERS, traits
from pretrain.cli.eval import saved_config as inference_config
from pretrain.cli.train import as_trained, composed_jobs
from pretrain.compose import arguments as compose
from pretrain.config import Config
from pretrain.config.defaults import check_zeros_can_move
from pretrain.config.origins import EXCLUSIVE_KEYS, Level, flatten
from pretrain.convert.init_from import contradictions
from pretrain.errors import UserError
from tests.support.configs import slow_but
from tests.support.runs import Workplace

# Each has a test of its own, or names code to import.
SPECIAL = (
    "run.",
    "plugin",
    "model.init_from",
    "model.init_layers",
    "checkpoint.load",
    "checkpoint.reset",
    "data.tokenizer",
)
PLACES = ("our preset", "own experiment", "own file", "command line")  # from the lowest level up
STARTS = ("fresh", "import", "branch", "resume", "repeat", "saved file", "eval", "generate", "prune")
SOURCE_KEYS = ("model.rope_theta=77", "model.norm_eps=0.001", "model.logit_softcap=9", "eval.every=6")


class Arguments:
    config_dir = None
    multirun = False
    resume = None

    def __init__(self, **values):
        vars(self).update(values)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    place = Workplace(tmp_path_factory.mktemp("source"))
    place.train("run", *SOURCE_KEYS, "train.stop_at=1")
    return place.run("run")


@pytest.fixture
def presets(tmp_path, monkeypatch):
    """A copy of our presets, to which a test may add."""
    monkeypatch.setattr(compose, "PRESETS", shutil.copytree(compose.PRESETS, tmp_path / "conf"))
    (tmp_path / "mine/experiment").mkdir(parents=True)
    return tmp_path


def candidates(value):
    if isinstance(value, bool):
        return [not value, value]
    if isinstance(value, int | float):
        return [value * 2 or 2, value * 4 or 4, value / 2 or 0.25, value / 4 or 0.5]
    return [8, 4, 0.25, 0.5, "first", "second", ["first"], ["second"], [2], [3]]


def choices_of(key):
    """The values of a key that is one of a few words."""
    section, _, name = key.rpartition(".")
    holder = functools.reduce(getattr, section.split("."), Config())
    schema = json.dumps(type(holder).model_json_schema()["properties"][name].get("enum", []))
    return json.loads(schema) or {"optim.name": ["adamw", "muon"], "schedule.name": ["cosine", "wsd"]}.get(
        key, []
    )


@functools.cache
def two_values():
    """For each key, two values that the schema takes."""
    pairs = {}
    for key, default in flatten(Config().to_dict()):
        if key.startswith(SPECIAL):
            continue
        valid = []
        for value in choices_of(key) or candidates(default):
            try:
                checked = Config().replace({key: value}).value_of(key)
            except UserError:
                continue
            if checked == value and checked not in valid:
                valid.append(checked)
            if len(valid) == 2:
                pairs[key] = valid
                break
    return pairs


def arguments_for(folder, settings):
    """`settings` gives each place its dotted keys."""

    def nested(values):
        tree = {}
        for key, value in values.items():
            *groups, name = key.split(".")
            functools.reduce(lambda inner, group: inner.setdefault(group, {}), groups, tree)[name] = value
        return yaml.safe_dump(tree) if tree else ""

    words = []
    header = "# @package _global_\n"
    if "our preset" in settings or "own experiment" in settings:
        (folder / "conf/experiment/ours.yaml").write_text(header + nested(settings.get("our preset", {})))
        own = nested(settings.get("own experiment", {}))
        (folder / "mine/experiment/own.yaml").write_text(f"{header}defaults: [ours, _self_]\n{own}")
        words.append("+experiment=own")
    if settings.get("own file"):
        (folder / "own.yaml").write_text(nested(settings["own file"]))
        words.append(str(folder / "own.yaml"))
    for key, value in settings.get("command line", {}).items():
        words.append(f"{key}={yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]}")
    return words


def used(start, source, folder, settings):
    """The config that the command would work with."""
    words = arguments_for(folder, settings)
    config_dir = str(folder / "mine")
    if start in ("eval", "generate", "prune"):
        arguments = Arguments(checkpoint=str(source.path), overrides=words, config_dir=config_dir)
        return inference_config(arguments, start)[0]
    new_dir = f"run.dir={folder}/new"
    words = {
        "fresh": [*words, new_dir],
        "import": [*words, new_dir, f"model.init_from={source.path}"],
        "branch": [*words, new_dir, f"checkpoint.load={source.path}"],
        "resume": words,
        "repeat": [*words, f"run.dir={source.path}"],
        "saved file": [*words, str(source.config_file), new_dir],
    }[start]
    resume = str(source.path) if start == "resume" else None
    (config,) = composed_jobs(Arguments(overrides=words, config_dir=config_dir, resume=resume))
    return as_trained(config)


def stored_level(start, key, source_traits):
    """The level at which the stored run speaks on this key, if it does."""
    if start in ("resume", "saved file", "eval", "generate", "prune"):
        return Level.SAVED
    is_trait = key.removeprefix("model.") in source_traits
    if start in ("import", "branch") and key.startswith("model.") and is_trait:
        return Level.SOURCE
    return None


def independent_keys():
    """`parallel.auto` frees the layout's keys, and a schedule of sparse attention decides inference's."""
    deciding = (
        "parallel.auto",
        "parallel.keep",
        "model.sparse_attention.start",
        "model.sparse_attention.until",
    )
    return [key for key in two_values() if key not in deciding]


@pytest.fixture(scope="module")
def groups(source):
    """Sets of keys whose second values work together, so that one command tries many.

    Those under `False` contradict the source's weights, and are refused wherever these are loaded.
    """
    saved = source.config()

    def is_valid(keys):
        try:
            for base in (saved, Config()):
                check_zeros_can_move(base.replace({key: two_values()[key][1] for key in keys}))
        except UserError:
            return False
        return True

    def fits_weights(key):
        model = saved.replace({key: two_values()[key][1]}).model
        is_rescaled = key.removeprefix("model.") in MULTIPLIERS
        return not (is_rescaled or contradictions(model, saved.model))

    found = {True: [], False: []}
    for key in filter(lambda key: is_valid([key]), independent_keys()):
        sets = found[not key.startswith("model.") or fits_weights(key)]
        if group := next((group for group in sets if is_valid([*group, key])), None):
            group.append(key)
        else:
            sets.append([key])
    return found


def keys_used(start, source, folder, keys, place):
    """Every lower place sets another value. If the command is refused, each half of the keys is tried."""
    values = two_values()
    settings = {lower: {key: values[key][0] for key in keys} for lower in PLACES[: PLACES.index(place)]}
    settings[place] = {key: values[key][1] for key in keys}
    try:
        config = used(start, source, folder, settings)
    except UserError:
        halves = [keys[: len(keys) // 2], keys[len(keys) // 2 :]] if len(keys) > 1 else []
        return [key for half in halves for key in keys_used(start, source, folder, half, place)]
    assert {key: config.value_of(key) for key in keys} == settings[place]
    return keys


def test_nearly_every_key_is_tried(groups):
    keys = [key for key, _ in flatten(Config().to_dict()) if not key.startswith(SPECIAL)]
    assert sum(map(len, groups[True] + groups[False])) > 0.85 * len(keys)


@pytest.mark.parametrize("place", PLACES[1:])
@pytest.mark.parametrize("start", slow_but(STARTS, "import"))
def test_the_users_level_overrides_every_lower_one(start, place, source, groups, presets):
    sets = groups[True] + (groups[False] if start in ("fresh", "saved file") else [])
    if start in ("eval", "generate", "prune"):  # they load no teacher, and say so
        sets = [[key for key in keys if not key.startswith("train.distill.")] for keys in sets]
    accepted = [key for keys in sets for key in keys_used(start, source, presets, keys, place)]
    assert len(accepted) > 0.95 * sum(map(len, sets))


@pytest.mark.parametrize("start", slow_but(sorted(set(STARTS) - {"fresh", "repeat"}), "branch", "resume"))
def test_the_stored_run_overrides_our_presets_and_the_defaults(start, source, presets):
    saved = source.config()
    source_traits = traits(saved.model)
    # What a preset adds to the model is upcycled or refused, and inference has one rank and no compiling.
    skipped = ("model.moe", "model.tape", "model.share_layers", "model.mtp", "model.residual_scalars")
    skipped += ("model.sparse_attention", "model.elastic", "parallel.", "train.compile")
    keys = [
        key
        for key in independent_keys()
        if stored_level(start, key, source_traits) and not key.startswith(skipped)
    ]
    assert len(keys) > 10
    preset = {key: next(value for value in two_values()[key] if value != saved.value_of(key)) for key in keys}
    for settings in ({}, {"our preset": preset}):
        config = used(start, source, presets, settings)
        assert {key: config.value_of(key) for key in keys} == {key: saved.value_of(key) for key in keys}


EXAMPLES = {
    "train.steps": 7,
    "train.tokens": 7000,
    "train.tokens_per_parameter": 2.0,
    "train.flops": 1e9,
    "data.train": "mine.jsonl",
    "data.mix": {"old": {"path": "old.jsonl"}},
    "data.holdout": 0.1,
    "data.validation": "valid.jsonl",
}


@pytest.mark.parametrize(("lower", "higher"), list(itertools.combinations(("saved", *PLACES[1:]), 2)))
def test_keys_that_exclude_each_other_follow_the_same_order(lower, higher, presets):
    for shift in (1, -1):
        losers = {group[0 if shift > 0 else -1]: None for group in EXCLUSIVE_KEYS}
        winners = {group[1 if shift > 0 else -2]: None for group in EXCLUSIVE_KEYS}
        settings = {
            place: {key: EXAMPLES[key] for key in keys}
            for place, keys in [(lower, losers), (higher, winners)]
        }
        base = Config().replace(settings.pop("saved")) if lower == "saved" else None
        config = compose.compose_config(arguments_for(presets, settings), str(presets / "mine"), base)
        assert [key for key in [*losers, *winners] if config.value_of(key)] == list(winners)


def test_replace_clears_the_keys_that_a_change_excludes():
    mixed = Config().replace(
        {"data.mix": EXAMPLES["data.mix"], "train.steps": 7, "checkpoint.load": "parent"}
    )
    changed = mixed.replace({"data.train": "mine.jsonl", "train.tokens": 900, "model.init_from": "other"})
    assert (changed.data.mix, changed.train.steps, changed.checkpoint.load) == (None, None, None)
    assert mixed.derive({"optim.lr": 1.0}).level_of("optim.lr") == Level.DEFAULT
