"""The stage that opens the tokenizer, and so settles the size of the vocabulary."""

from pathlib import Path

from pretrain.config import Config
from pretrain.data.tokenizer.loading import Tokenizer, check_rows, open_tokenizer
from pretrain.errors import UserError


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
