"""`model.init_from`: the shape, weights and tokenizer of a checkpoint or a transformers model."""

import functools
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import yaml

from pretrain.arch.method import methods_in, methods_of
from pretrain.arch.model import model_specs
from pretrain.arch.specs import Shape, state_name
from pretrain.arch.traits import MULTIPLIERS, differing_traits, traits, value_of
from pretrain.checkpoint.catalog import candidates, first_valid, is_ours, list_checkpoints
from pretrain.checkpoint.manifest import read_manifest
from pretrain.checkpoint.reader import CheckpointReader, Reader, StoredBlock, Target
from pretrain.checkpoint.remote import local_source
from pretrain.config import Config
from pretrain.config.changes import covers
from pretrain.config.defaults import check_router_learns
from pretrain.config.model import NONE, SIZE_KEYS, ModelConfig
from pretrain.config.origins import Level
from pretrain.config.section import as_list
from pretrain.console import log
from pretrain.convert import depth
from pretrain.convert.growth import Grown
from pretrain.convert.hf.families import to_transformers
from pretrain.convert.hf.pretrained import PretrainedReader
from pretrain.convert.source_tokenizer import keeps_tokenizer
from pretrain.errors import UserError
from pretrain.registry import CHOICES, METHODS
from pretrain.sharding.boxes import Box

if TYPE_CHECKING:
    from pretrain.comm.world import World
    from pretrain.engine.pieces import Piece

T = TypeVar("T")

_KINDS = tuple(key.removeprefix("model.") for key in CHOICES if key.startswith("model."))


def with_source(source: str, use: Callable[[Reader], T]) -> T:
    """`use` a transformers model, a checkpoint, or the newest of a run's that turns out to be valid."""
    source = local_source(source)
    if not is_ours(Path(source).expanduser()):
        return use(PretrainedReader(source))
    return first_valid(candidates(source), lambda path: use(CheckpointReader(path).whole()))


def open_source(source: str) -> Reader:
    return with_source(source, lambda reader: reader)


def fetch_weights(source: str) -> None:
    """Download and check a transformers model's files ahead of the ranks that will read them."""
    if isinstance(reader := open_source(source), PretrainedReader):
        _ = reader.all_blocks


def resolve_init_from(config: Config, to_train: bool = False, same_layers: bool = False) -> Config:
    """The source's model and tokenizer, in every key that the user has not chosen for this run.

    `same_layers` is for commands that use the stored model as it is.
    """
    if not (source := config.model.init_from):
        return config
    try:
        reader = open_source(source)
    except UserError as error:
        raise UserError(f"model.init_from: {error}") from None
    if isinstance(reader, PretrainedReader):
        reader.say_what_is_left_out()
    is_stale = config.level_of("model.init_layers") <= Level.SAVED < config.level_of("model.init_from")
    if config.model.init_layers and (same_layers or is_stale):  # it counts the layers of another source
        config = config.derive({"model.init_layers": None})
    asked = _with_depth(config, reader.config.model, same_layers)
    trained = depth.with_layers(reader.trained_config.model, asked)
    stored = depth.with_layers(reader.config.model, asked)
    taken = {f"model.{key}": value for key, value in _taken_keys(config, trained).items()}
    path = Path(source).expanduser()
    if reader.tokenizer and keeps_tokenizer(config, "model.init_from", reader.config, reader.tokenizer):
        lasting = path.absolute() / "tokenizer"  # a run's own copy outlives each of its checkpoints
        taken["data.tokenizer"] = str(lasting) if is_ours(path) and lasting.is_dir() else reader.tokenizer
    resolved = with_routing_biases(config.replace(taken, Level.SOURCE), trained)
    resolved = resolved.derive(
        {
            "model.init_from": str(path.absolute()) if path.exists() else source,
            "model.options": merged_options(config, trained, "model.init_from"),
        }
    )
    _refuse_contradictions(resolved, stored)
    refuse_keys_of_another_run(resolved, "model.init_from", trained, stored)
    depth.check_new_layers(reader.config.model, resolved)
    if to_train:
        check_router_learns(resolved, trained)
        if depth.has_other_layers(reader.config.model, asked):
            log.info("%s", depth.describe_layers(reader.config.model, asked))
    return resolved


def _with_depth(config: Config, source: ModelConfig, same_layers: bool) -> ModelConfig:
    """The config's model with its number of layers settled, once the source is known to have them."""
    model = config.model
    if leaves_to(config, "layers", "model.init_from"):
        model = _with(model, "layers", len(model.init_layers) if model.init_layers else source.layers)
    if not depth.has_other_layers(source, model):
        return model
    if same_layers or (model.layers < source.layers and not model.init_layers):
        depth.refuse_other_depth(source, model, may_choose=not same_layers)
    depth.check_layers(source, model)
    return model


def _taken_keys(config: Config, theirs: ModelConfig) -> dict[str, Any]:
    ours = config.model
    added = added_keys(ours, theirs)
    keys = dict.fromkeys([*traits(theirs), *traits(ours), *_KINDS, *MULTIPLIERS])  # a default may be absent
    keys |= dict.fromkeys(key for method in methods_of(theirs) for key in method.inherited)
    keys.pop("options", None)
    values = {key: value_of(theirs, key) for key in keys if not covers(added, key)}
    return {key: value for key, value in values.items() if leaves_to(config, key, "model.init_from")}


def merged_options(config: Config, theirs: ModelConfig, source_key: str) -> dict[str, dict[str, Any]]:
    """Plugins' keys of the model. One option of the user's leaves the others to the source."""
    options = {group: dict(settings) for group, settings in theirs.options.items()}
    for group, settings in config.model.options.items():
        for key, value in settings.items():
            if not leaves_to(config, f"options.{group}.{key}", source_key):
                options.setdefault(group, {})[key] = value
    return options


def leaves_to(config: Config, key: str, source_key: str) -> bool:
    """Whether the weights that `source_key` names decide this key of the model."""
    if key == "vocab_size" and config.level_of(source_key) > Level.SAVED:
        return config.level_of("model.vocab_size") <= Level.SAVED  # a saved size came from a tokenizer
    return config.gives_way(f"model.{key}", to=source_key)


def with_routing_biases(config: Config, trained: ModelConfig) -> Config:
    """Trained routing biases decide the logits, so a rate of 0 holds them still and does not drop them."""
    moe = config.model.moe
    if not trained.moe.has_routing_bias or not moe.experts or moe.has_routing_bias:
        return config
    if config.level_of("model.moe.frozen_bias") >= Level.FILE:
        raise UserError("model.moe.frozen_bias=false would drop the trained routing biases. Leave it out.")
    return config.derive({"model.moe.frozen_bias": True})


def refuse_keys_of_another_run(
    config: Config, source_key: str, trained: ModelConfig, stored: ModelConfig
) -> None:
    """A config that was saved for other weights must not change what these compute.

    Either model's value is accepted: a checkpoint has one with schedules, and one as it was at its step.
    """
    if config.level_of(source_key) <= Level.SAVED:
        return
    model = config.model
    added = added_keys(model, trained)
    keys = [
        key
        for key in differing_traits(model, trained)
        if config.level_of(f"model.{key}") == Level.SAVED
        and not covers(added, key)
        and value_of(model, key) not in (value_of(trained, key), value_of(stored, key))
    ]
    if keys:
        raise UserError(
            f"The saved config has {as_arguments(model, keys)}, but the weights of {source_key} were trained "
            f"otherwise. For their values, add: {as_arguments(trained, keys)}\n"
            "To change them on purpose, give the saved values on the command line."
        )


def as_arguments(model: ModelConfig, keys: Sequence[str]) -> str:
    """The model's values of these keys, as a shell and Hydra read them."""
    values = {
        key: yaml.safe_dump([value_of(model, key)], default_flow_style=True, width=2**20) for key in keys
    }
    return shlex.join(f"model.{key}={text.strip()[1:-1]}" for key, text in values.items())


def added_keys(ours: ModelConfig, theirs: ModelConfig) -> list[str]:
    """The keys of what the config turns on and the source lacks. That is upcycled or refused, not dropped."""
    groups = {"moe.experts": ["moe", "sparse_feed_forward"]}
    groups |= {switch: [switch, name] for name in METHODS if (switch := METHODS[name].switch)}
    added = [switch for switch in groups if value_of(ours, switch) and not value_of(theirs, switch)]
    return [key for switch in added for key in groups[switch]]


def _shapes(model: ModelConfig) -> dict[str, tuple[Shape, int | None]]:
    """Each with the heads that it holds. Routing biases are left out, since new ones may start from zero."""
    specs = model_specs(model)
    return {name: (spec.shape, spec.heads) for name, spec in specs.items() if spec.kind != "balance"}


def _with(section: Any, key: str, value: Any) -> Any:
    """A copy with one key changed. It is not validated, since that key alone may make no working model."""
    name, _, inner = key.partition(".")
    return section.model_copy(update={name: _with(getattr(section, name), inner, value) if inner else value})


def contradictions(model: ModelConfig, source: ModelConfig) -> list[str]:
    """The keys by which the model calls for other weights than the source has."""
    differing = differing_traits(model, source)
    sizes = [key for key in differing if key in SIZE_KEYS and traits(model)[key] and traits(source)[key]]
    if not differing or (not sizes and _shapes(model) == _shapes(source)):
        return []

    def reshapes(key: str) -> bool:
        value = functools.reduce(getattr, key.split("."), model)
        return key not in SIZE_KEYS and _shapes(_with(source, key, value)) != _shapes(source)

    return [key for key in differing if key in sizes or reshapes(key)] or differing


def _upcycled(dense: ModelConfig, model: ModelConfig) -> ModelConfig:
    """The sparse model that a dense one's weights can fill."""
    plain = [kind if kind == NONE else "mlp" for kind in as_list(dense.feed_forward)]
    if _shapes(dense) != _shapes(_with(dense, "feed_forward", plain)):
        raise UserError(
            f"model.moe.experts={model.moe.experts} cannot upcycle {model.init_from}: experts have no place "
            f"for the weights of its model.feed_forward={dense.feed_forward}. Use model.moe.experts=0."
        )
    if model.moe.latent_dim:
        raise UserError(
            f"Experts that work in a latent cannot start from the feed-forward layers of {model.init_from}. "
            "Use model.moe.latent_dim=null."
        )
    if dense.mlp_bias and not model.moe.expert_bias:
        raise UserError(
            f"The experts would drop the biases of {model.init_from}. Use model.moe.expert_bias=true."
        )
    return _with(_with(dense, "moe", model.moe), "moe.ffn_dim", dense.ffn_dim)


def _refuse_contradictions(config: Config, source: ModelConfig) -> None:
    model = config.model
    if (model.vocab_size or 0) < source.vocabulary:
        raise UserError(
            f"model.vocab_size={model.vocab_size} contradicts the weights of {model.init_from}. "
            f"Leave it out, or use model.vocab_size={source.vocabulary} or more."
        )
    source = _with(source, "vocab_size", model.vocab_size)  # more ids get new rows
    fitting = _upcycled(source, model) if model.moe.experts and not source.moe.experts else source
    rescaled = [key for key in differing_traits(model, source) if key in MULTIPLIERS]
    if wrong := contradictions(model, fitting) or rescaled:
        given = ", ".join(f"model.{key}={value_of(model, key)}" for key in wrong)
        needed = " ".join(f"model.{key}={traits(fitting).get(key, value_of(fitting, key))}" for key in wrong)
        raise UserError(
            f"{given} contradicts the weights of {model.init_from}. Leave it out, or use {needed}."
        )
    holder = next(filter(None, (method.holds_zero_matrices() for method in methods_in(config))), None)
    if holder and model.moe.experts and model.moe.shared_experts and not source.moe.experts:
        raise UserError(
            f"New shared experts start at 0, where {holder} would keep them. "
            f"Use model.moe.shared_experts=0, or {holder}=false."
        )


class _Upcycled(Reader):
    """A dense model, whose feed-forward layers also answer for every expert."""

    def __init__(self, dense: Reader, experts: int) -> None:
        self.dense = dense
        self.path = dense.path
        self.shapes = dense.shapes | {
            name.replace(".mlp.", ".moe.experts."): (experts, *shape)
            for name, shape in dense.shapes.items()
            if ".mlp." in name
        }

    def blocks(self, name: str, box: Box) -> Sequence[StoredBlock]:
        return self.dense.blocks(name, box)

    def fill(self, name: str, targets: Sequence[Target]) -> None:
        if name in self.dense.shapes:
            return self.dense.fill(name, targets)
        # Each expert's slice of a target is a box of the dense tensor.
        slices = [(Box(box.start[1:], box.stop[1:]), expert) for box, out in targets for expert in out]
        self.dense.fill(name.replace(".moe.experts.", ".mlp."), slices)


def load_weights(source: str, model: ModelConfig, pieces: Sequence["Piece"], world: "World") -> None:
    """Fill the weights. Routers and shared experts that the source lacks keep their initial values."""
    from pretrain.checkpoint.load import agreed_paths, fill_pieces

    source = local_source(source)

    def fetched() -> list[Path]:
        reader = PretrainedReader(source)
        blocks = reader.all_blocks.values()
        return [reader.folder / "config.json", *{block.path for some in blocks for block in some}]

    def fill(reader: Reader) -> None:
        if depth.has_other_layers(reader.config.model, model):
            reader = depth.Restacked(reader, model)
        reader = Grown(reader, [(piece.name, piece.box) for piece in pieces])
        if model.moe.experts and not reader.config.model.moe.experts:
            reader = _Upcycled(reader, model.moe.experts)
        sparse = {state_name(name): spec for name, spec in model_specs(model).items() if spec.layer == "moe"}
        new = sparse.keys() - reader.shapes.keys()
        for piece in pieces:
            if piece.name in new and sparse[piece.name].writes_the_stream:  # a shared expert's output
                piece.data.detach().zero_()  # so that the model starts as the dense one
        fill_pieces(reader, [piece for piece in pieces if piece.name not in new])

    if is_ours(Path(source).expanduser()):
        paths = agreed_paths(world, lambda: candidates(source))
        first_valid(paths, lambda path: world.host.agree(lambda: fill(CheckpointReader(path))))
    else:
        files = agreed_paths(world, fetched)  # only a node that does not see them asks the hub too
        folder = str(files[0].parent) if all(map(os.path.exists, files)) else source
        world.host.agree(lambda: fill(PretrainedReader(folder)))


def say_if_not_exportable(model: ModelConfig) -> None:
    """At a run's start, while its keys can still be changed."""
    try:
        to_transformers(model)
    except UserError as error:
        log.info("`pretrain export` will refuse this run. %s", error)


def inheritance(config: Config, run_dir: Path) -> dict[str, Any]:
    """What an imported model brought with it, handed from each checkpoint to the next for `export`."""
    if in_run := [path for _, path in reversed(list_checkpoints(run_dir))]:
        return first_valid(in_run, read_manifest).inherited
    source = config.checkpoint.load or config.model.init_from
    return open_source(source).inherited if source else {}
