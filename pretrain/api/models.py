"""`pretrain.load_model`"""

import os

import torch

from pretrain.api.configs import as_texts
from pretrain.checkpoint.load import fill_pieces
from pretrain.checkpoint.reader import CheckpointReader, Reader
from pretrain.compose.arguments import compose_config, load_named_plugins
from pretrain.convert.init_from import with_source
from pretrain.engine.pieces import Piece
from pretrain.errors import UserError
from pretrain.evaluate.saved import starting_config, with_stored_model
from pretrain.model.whole import LanguageModel
from pretrain.plugins.trust import trusting
from pretrain.sharding.boxes import Box

_DTYPES = {"auto": torch.float32, "fp32": torch.float32, "fp64": torch.float64, "bf16": torch.bfloat16}


def load_model(
    checkpoint: str | os.PathLike[str] | None, *overrides: str, trust_plugins: bool = False
) -> LanguageModel:
    """A checkpoint, a run's newest valid one or a transformers model, as an `nn.Module` on the CPU."""
    if checkpoint is None:
        raise UserError("There is no checkpoint to load: the run has not saved one.")
    source = os.fspath(checkpoint)
    arguments = as_texts(overrides)

    def load(reader: Reader) -> LanguageModel:
        is_fp64 = isinstance(reader, CheckpointReader) and reader.manifest.dtype == "float64"
        base = starting_config(source, reader).replace({"train.precision": "fp64" if is_fp64 else "fp32"})
        config = compose_config(arguments, base=base)
        config = with_stored_model(config, source, reader)
        if config.train.precision not in _DTYPES:
            raise UserError(f"train.precision={config.train.precision} is only for training. Use bf16.")
        model = LanguageModel(config, _DTYPES[config.train.precision])
        for name, weight in model.named_parameters():
            values = torch.empty(weight.shape, dtype=torch.promote_types(weight.dtype, torch.float32))
            fill_pieces(reader, [Piece(name, Box.whole(tuple(weight.shape)), values, True)])
            weight.detach().copy_(values)
        return model.eval()

    with trusting(trust_plugins):
        load_named_plugins(arguments)
        return with_source(source, load)
