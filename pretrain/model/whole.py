"""The whole model as an ordinary `nn.Module`, on one device and with no engine."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pretrain import kernels
from pretrain.arch.model import model_specs, unit_specs
from pretrain.arch.rope import rotation
from pretrain.arch.specs import state_name
from pretrain.config import Config
from pretrain.config.model import ModelConfig
from pretrain.model.cache import Span
from pretrain.model.inputs import Extras, Inputs
from pretrain.model.own_parameters import move_constants
from pretrain.model.parts import Parts
from pretrain.model.units import build_unit
from pretrain.parallel.axes import Axes
from pretrain.sharding.boxes import Box


class LanguageModel(nn.Module):
    """ids [rows, tokens] -> logits [rows, tokens, vocabulary], with no dropout.

    Its parameters have their checkpoint names, and start empty: `pretrain.load_model` fills them.
    """

    def __init__(self, config: Config, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config = config = config.replace({"train.compile": False, "log": {}, "optim": {}})
        specs = model_specs(config.model)
        weights = {}
        for name, spec in specs.items():
            own_dtype = torch.promote_types(dtype, torch.float32) if spec.full_precision else dtype
            is_trained = spec.kind != "balance" and not spec.frozen
            weights[name] = nn.Parameter(torch.empty(spec.shape, dtype=own_dtype), is_trained)
            *path, leaf = state_name(name).split(".")
            holder: nn.Module = self
            for step in path:
                holder = holder._modules.setdefault(step, nn.Module()) or holder
            holder.register_parameter(leaf, weights[name])
        boxes = {name: Box.whole(spec.shape) for name, spec in specs.items()}
        parts = Parts(config, Axes.alone(), weights, boxes, specs)
        self._units = [
            build_unit(parts, spec) for spec in unit_specs(config.model)
        ]  # a list: not registered again

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "LanguageModel":
        """`.to()` and `.cuda()` come here. They must also reach the buffers of a plugin's modules."""
        super()._apply(fn, recurse)
        table = next(self.parameters())
        for unit in self._units:
            move_constants(unit, table.device, table.dtype)
        return self

    def forward(self, ids: Tensor) -> Tensor:
        *layers, head = self._units
        table = next(self.parameters())
        vocabulary = self.config.model.vocabulary
        if ids.dim() != 2 or ids.is_floating_point() or not ids.numel():
            raise ValueError(
                f"ids must be integers of shape [rows, tokens], not {ids.dtype} {list(ids.shape)}."
            )
        if ids.min() < 0 or ids.max() >= vocabulary:
            raise ValueError(f"ids must lie from 0 to {vocabulary - 1}.")
        x = None
        inputs = plain_inputs(self.config.model, ids.long(), table.dtype)
        chosen = kernels.choose(self.config.train.kernels, ids.device, table.dtype, False)
        with chosen.for_varying_shapes.in_use():
            for layer in layers:
                x = layer(x, inputs)
            return head.logits(x).view(*ids.shape, -1)  # type: ignore[operator]


def plain_inputs(model: ModelConfig, ids: Tensor, dtype: torch.dtype, spans: Sequence[Span] = ()) -> Inputs:
    """For ids [rows, tokens] that have no targets. By default a row is one whole sequence."""
    spans = spans or [Span(range(ids.shape[1]), ids.shape[1])]
    dtype = torch.promote_types(dtype, torch.float32)
    by_span = [rotation(model, np.array(span.positions), span.length) for span in spans]
    rope_tables = {
        name: kernels.to_device(np.concatenate([tables[name] for tables in by_span]), ids.device, dtype)
        for name in by_span[0]
    }
    positions = np.concatenate([span.positions for span in spans])
    one = ids.new_ones((), dtype=dtype)
    return Inputs(
        tokens=ids,
        targets=torch.full_like(ids, -1),
        padding_mask=torch.ones_like(ids, dtype=torch.bool),
        positions=kernels.to_device(positions, ids.device, torch.int32),
        document_starts=None,
        dropout_keys=None,
        token_weight=one,
        sequence_weight=one,
        extras=Extras(),
        **rope_tables,  # type: ignore[arg-type]
    )
