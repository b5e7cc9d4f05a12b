"""The stage that gives a config what it leaves open: from its source model, or from the run so far.

It reads no data and trains no tokenizer, so `--cfg job` can print its result.
"""

from pathlib import Path
from typing import NamedTuple

from pretrain.arch.method import model_at_step
from pretrain.arch.traits import value_of
from pretrain.checkpoint.catalog import find_checkpoint, first_to_resume, newest_first
from pretrain.checkpoint.manifest import Manifest, read_complete, read_manifest, tokenizer_dir
from pretrain.checkpoint.remote import local_source
from pretrain.config import Config
from pretrain.config.changes import covers
from pretrain.config.defaults import (
    check_router_learns,
    check_zeros_can_move,
    with_environment_defaults,
    with_model_defaults,
    with_rate_for_trained_weights,
    with_saved_defaults,
)
from pretrain.config.model import ModelConfig
from pretrain.config.origins import Level, flatten, is_same_source
from pretrain.config.roles import Role, keys_with
from pretrain.config.schema import default_of
from pretrain.convert.init_from import (
    added_keys,
    leaves_to,
    merged_options,
    refuse_keys_of_another_run,
    resolve_init_from,
    with_routing_biases,
)
from pretrain.convert.source_tokenizer import is_same_tokenizer, keeps_tokenizer
from pretrain.data.corpus import absolute_paths
from pretrain.errors import UserError
from pretrain.evaluate.tasks import is_task_file
from pretrain.plugins.trust import check_stored_task_file
from pretrain.preflight.teacher import with_teacher
from pretrain.run.history import History
from pretrain.run.start import Start

_SOURCE_KEYS = ("checkpoint.load", "model.init_from")  # in order of precedence


class Inherited(NamedTuple):
    config: Config
    manifest: Manifest | None = None  # of the checkpoint that a branch or a resume loads
    checkpoint: Path | None = None
    keeps_tokenizer: bool = False  # the checkpoint's copy stands for `data.tokenizer`

    @property
    def tokenizer_dir(self) -> Path | None:
        return tokenizer_dir(self.checkpoint) if self.checkpoint and self.keeps_tokenizer else None

    @property
    def has_same_ids(self) -> bool:
        """Whether the config's tokenizer is the checkpoint's, under whatever name."""
        name = self.config.data.tokenizer
        if self.keeps_tokenizer or not (name and self.checkpoint):
            return self.keeps_tokenizer
        return is_same_tokenizer(name, str(tokenizer_dir(self.checkpoint)))


def inherit(config: Config, start: Start, recorded: History | None) -> Inherited:
    config = with_teacher(
        config, recorded.segments[-1].settings if recorded and start.kind == "resume" else None
    )
    if start.kind == "resume":
        return _from_own_checkpoint(config, start.source, recorded)
    config = with_environment_defaults(config)
    if start.kind == "branch":
        return _from_parent(config, start.source)
    check_zeros_can_move(config)
    return Inherited(with_model_defaults(resolve_init_from(config, to_train=True)))


def inherit_without_run(config: Config) -> Inherited:
    """For commands that ignore `run.dir`. A saved config has its parent's keys, and may outlive it."""
    config = with_teacher(config, to_train=False)
    if config.checkpoint.load and config.level_of("checkpoint.load") > Level.SAVED:
        return _from_parent(config, config.checkpoint.load)
    return Inherited(with_model_defaults(resolve_init_from(config)))


def _from_parent(config: Config, source: str) -> Inherited:
    """A branch has its parent's model, tokenizer and peak rate, unless the user chooses others."""
    try:
        path = find_checkpoint(local_source(source))
    except UserError as error:
        raise UserError(f"checkpoint.load: {error}") from None
    manifest = read_manifest(path)
    parent = manifest.config
    reset = config.checkpoint.reset
    trained = model_at_step(parent.model, manifest.step)
    _refuse_two_sources(config, parent)

    config = _with_model_of(config, trained if "progress" in reset else parent.model, "checkpoint.load")
    config = with_routing_biases(config, trained)
    refuse_keys_of_another_run(config, "checkpoint.load", parent.model, trained)
    check_router_learns(config, trained)

    if "progress" in reset and "optimizer" in reset:  # only the weights go on, as with `model.init_from`
        config = with_rate_for_trained_weights(config, "checkpoint.load")
    elif config.gives_way("optim.lr", to="checkpoint.load"):
        config = config.replace({"optim.lr": parent.optim.lr}, Level.SOURCE)

    config = _with_data_version(config, parent)
    keeps = keeps_tokenizer(config, "checkpoint.load", parent, str(tokenizer_dir(path)))
    if keeps:
        config = config.replace({"data.tokenizer": parent.data.tokenizer}, Level.SOURCE)
    return Inherited(config, manifest, path, keeps)


def _from_own_checkpoint(config: Config, run_dir: str, recorded: History | None) -> Inherited:
    """The run's saved config takes the place of whatever it began from, which may be gone by now.

    Other keys that define the run are not filled in: a command that leaves one out may mean another run.
    """
    # Quietly: the ranks report damage, once they have read every byte.
    path, manifest = first_to_resume(newest_first(run_dir), read_complete, quiet=True)
    saved = History.of(manifest, recorded).segments[-1].settings
    _refuse_another_source(config, saved, path)

    name = config.data.tokenizer
    stored = str(tokenizer_dir(path))
    keeps = name in (None, saved.data.tokenizer)
    if source_key := next((key for key in _SOURCE_KEYS if config.value_of(key)), None):
        config = _with_model_of(config, saved.model, source_key)
        if config.gives_way("optim.lr", to=source_key):
            config = config.derive({"optim.lr": saved.optim.lr})
        keeps = keeps_tokenizer(config, source_key, saved, stored)
    if not keeps and name and not name.startswith("bpe:"):
        keeps = is_same_tokenizer(name, stored)
    if keeps:
        config = config.derive({"data.tokenizer": saved.data.tokenizer})

    if config.level_of("data.version") < Level.SAVED:
        config = config.derive({"data.version": saved.data.version})
    config = with_routing_biases(with_saved_defaults(config, saved), saved.model)
    config = config.derive({key: saved.value_of(key) for key in (*_SOURCE_KEYS, "checkpoint.reset")})
    return Inherited(_with_lasting_keys(config, manifest.config), manifest, path, keeps)


def _with_model_of(config: Config, model: ModelConfig, source_key: str) -> Config:
    """Every key of `model` that the config leaves to the weights that `source_key` names."""
    # What a preset adds stays, to be refused: an experiment must not run without its method.
    skipped = [*keys_with(Role.INITIALIZATION, ModelConfig), "options", *added_keys(config.model, model)]
    scalings = ["rope_scaling", "local_rope_scaling"]  # each is one value: its keys depend on its type
    leaves = [key for key, _ in flatten(model.model_dump()) if not covers(scalings, key)]
    changes = {
        f"model.{key}": value_of(model, key)
        for key in [*leaves, *scalings]
        if not covers(skipped, key) and leaves_to(config, key, source_key)
    }
    config = config.replace(changes, Level.SOURCE)
    return config.derive({"model.options": merged_options(config, model, source_key)})


def _with_data_version(config: Config, parent: Config) -> Config:
    """A branch reads its parent's data by the parent's rules, and other data by today's."""
    level = config.level_of("data.version")
    data = absolute_paths(config).data
    if data.sources == parent.data.sources:
        return config.derive({"data.version": parent.data.version}) if level < Level.SAVED else config
    is_final = level >= max(Level.SAVED, config.level_of("data.train"), config.level_of("data.mix"))
    if is_final or level >= Level.FILE:
        return config
    return config.derive({"data.version": default_of("data.version")})


def _refuse_two_sources(config: Config, parent: Config) -> None:
    """Both keys are in order where a branch repeats the command that began its parent."""
    source = config.model.init_from
    is_named = config.level_of("model.init_from") >= max(Level.FILE, config.level_of("checkpoint.load"))
    if source and is_named and not is_same_source(source, parent.model.init_from):
        raise UserError(
            f"model.init_from={source} and checkpoint.load={config.checkpoint.load} each give the weights. "
            "Use model.init_from=null to branch, or checkpoint.load=null to start from that model."
        )


def _refuse_another_source(config: Config, saved: Config, checkpoint: Path) -> None:
    run_dir = config.run.dir
    for key in _SOURCE_KEYS:
        given = config.value_of(key)
        began = saved.value_of(key)
        if not given or is_same_source(given, began) or key in config.run.allow_change:
            continue
        if key == "checkpoint.load" and any(
            is_same_source(given, same_run) for same_run in (run_dir, str(checkpoint))
        ):
            continue  # which is what a resume loads anyway
        origin = saved.checkpoint.load or saved.model.init_from or "scratch"
        allowed = ",".join([*config.run.allow_change, key])
        raise UserError(
            f"{run_dir} holds a run that began from {origin}, so {key}={given} would not be loaded. "
            "For a new run, choose another run.dir. "
            f"If that run's source has only moved, resume it with 'run.allow_change=[{allowed}]'."
        )


def _with_lasting_keys(config: Config, saved: Config) -> Config:
    """A repeated command that leaves out `checkpoint.keep=0`, say, does not take it back."""
    keys = [key for key, _ in flatten(Config().to_dict()) if covers(keys_with(Role.LASTING, Config), key)]
    changes = {
        key: saved.value_of(key)
        for key in keys
        if config.level_of(key) < Level.SAVED and config.value_of(key) != saved.value_of(key)
    }
    for name in filter(is_task_file, changes.get("eval.tasks", [])):
        check_stored_task_file(name, [config.run.dir])
    return config.replace(changes, Level.SAVED) if changes else config
