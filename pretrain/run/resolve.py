"""Fills in what a config leaves to `model.init_from`, the tokenizer and the working directory."""

from pathlib import Path

from pretrain.config import Config
from pretrain.data.corpus import absolute_paths
from pretrain.data.tokenizer import Tokenizer, check_rows, open_tokenizer
from pretrain.errors import UserError
from pretrain.evaluate.tasks import is_task_file
from pretrain.run.inherit import inherit_without_run


def resolve(config: Config) -> tuple[Config, Tokenizer]:
    inherited = inherit_without_run(config)
    return with_tokenizer(with_absolute_paths(inherited.config), inherited.tokenizer_dir)


def with_absolute_paths(config: Config) -> Config:
    """So that the saved config works from any folder. A name that is no path here is left as it is."""

    def absolute(name: str | None) -> str | None:
        return str(Path(name).expanduser().absolute()) if name and Path(name).expanduser().exists() else name

    return (
        absolute_paths(config)
        .with_origins(config.origins)
        .derive(
            {
                "run.dir": str(Path(config.run.dir).expanduser().absolute()),
                "model.init_from": absolute(config.model.init_from),
                "checkpoint.load": absolute(config.checkpoint.load),
                "eval.tasks": [absolute(task) if is_task_file(task) else task for task in config.eval.tasks],
            }
        )
    )


def with_tokenizer(config: Config, saved: Path | None = None) -> tuple[Config, Tokenizer]:
    tokenizer = open_tokenizer(config, saved)
    extra = config.train.objective.extra_ids
    needed = tokenizer.vocab_size + extra
    size = config.model.vocab_size or needed
    if extra and size < needed:
        advice = f"Use model.vocab_size={needed} or more, or null for the tokenizer's size."
        if config.model.init_from:
            advice = f"Give model.vocab_size={needed} on the command line to add rows to model.init_from."
        raise UserError(
            f"model.vocab_size={size} is smaller than the {tokenizer.vocab_size} ids of "
            f"data.tokenizer={config.data.tokenizer} and the {extra} that train.objective adds. {advice}"
        )
    config = config.derive({"model.vocab_size": size})
    check_rows(config, tokenizer)
    return config, tokenizer
