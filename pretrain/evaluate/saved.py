"""A stored model, brought to life for `eval` and `generate`."""

from typing import TYPE_CHECKING

from pretrain.arch.method import method_changes, model_at_step
from pretrain.checkpoint.reader import Reader
from pretrain.config import Config
from pretrain.config.origins import Level, flatten
from pretrain.convert.init_from import load_weights, resolve_init_from
from pretrain.data.tokenizer.loading import Tokenizer, check_rows, open_tokenizer
from pretrain.errors import UserError

if TYPE_CHECKING:
    from pretrain.comm.world import World
    from pretrain.engine.engine import Engine


def starting_config(source: str, reader: Reader, tasks: bool = False) -> Config:
    """The config that the model was saved with, for one rank, and with its weights as `model.init_from`."""
    return reader.trained_config.replace(
        {
            "model.init_from": source,
            "model.init_layers": None,
            **method_changes(reader.config.model, lambda method: method.after_training()),
            "data.tokenizer": reader.tokenizer,
            # Or else a model might not fit the card that trained it.
            "parallel": {"offload": reader.trained_config.parallel.offload},
            **({} if tasks else {"eval.tasks": []}),  # their files would need trust
            "train.compile": False,
            **({"train.precision": "bf16"} if reader.config.train.precision == "fp8" else {}),
        }
    )


def with_stored_model(config: Config, source: str, reader: Reader) -> Config:
    """`config` is `starting_config` with the user's keys on top, such as the file that trained the model."""
    # Where the model follows a schedule, the checkpoint's step decides.
    scheduled = dict(flatten(config.model.model_dump(), "model."))
    at_step = flatten(model_at_step(config.model, reader.step).model_dump(), "model.")
    changes = {key: value for key, value in at_step if value != scheduled[key]}
    config = config.derive(
        {key: changes[key] for key in changes if config.level_of(key) < Level.COMMAND_LINE}
    )
    if reader.tokenizer and (config.data.tokenizer or "").startswith("bpe:"):
        config = config.derive({"data.tokenizer": None})  # trained again, it could give other ids
    config = config.derive({"train.distill": {}})  # a trained student needs no teacher
    return resolve_init_from(config.replace({"model.init_from": source}), same_layers=True)


def fitting_tokenizer(config: Config) -> Tokenizer:
    if not config.data.tokenizer:
        raise UserError(f"{config.model.init_from} has no tokenizer. Give data.tokenizer=NAME_OR_FOLDER.")
    tokenizer = open_tokenizer(config)
    check_rows(config, tokenizer)
    return tokenizer


def end_tokens(reader: Reader, tokenizer: Tokenizer) -> set[int]:
    """The separator, and the end ids that an imported model came with."""
    ids = (reader.inherited.get("generation") or reader.inherited.get("special_ids", {})).get("eos_token_id")
    ends = [tokenizer.eos_id, *(ids if isinstance(ids, list) else [ids])]
    return {end for end in ends if isinstance(end, int)}


def loaded_engine(config: Config, world: "World") -> "Engine":
    from pretrain.engine.engine import Engine

    engine = Engine(config, world)
    if config.model.moe.experts:
        engine.initialize()  # routers, if the source is dense
    load_weights(str(config.model.init_from), config.model, engine.pieces(), world)
    engine.copy_master_to_params()
    return engine
