"""Runs a plugin's plain `nn.Module` as a layer: [rows, positions, dim] -> the same, on any layout.

Tensor and context ranks gather whole sequences, each runs the module on them, and each keeps its own tokens.
Backward then leaves each with the gradient of those tokens, and the bucket's reduce-scatter sums them.
"""

import inspect

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.model.inputs import Inputs
from pretrain.model.parts import Parts
from pretrain.model.plain_hooks import Reports, reporting_to
from pretrain.model.plain_ops import plain_torch
from pretrain.parallel.tensor import TensorParallel
from pretrain.plugins.blame import mistake_in
from pretrain.registry import takes
from pretrain.sharding.sequence import zigzag

EXTRA_INPUTS = ("tokens", "document_ids")  # each [rows, positions], for a `forward` that names it


def construct(parts: Parts) -> nn.Module:
    spec = parts.spec
    named = {"layer": spec.layer} if spec.knows_its_layer else {}
    if not takes(spec.plugin_code, spec.model, **named):
        advice = "Write `def __init__(self, model)`, or `(self, model, layer)` for the layer's number."
        raise mistake_in(spec.plugin_code, "__init__", f"it is built from the model's config. {advice}")
    return spec.plugin_code(spec.model, **named)


class PlainLayer(nn.Module):
    def __init__(self, module: nn.Module, parts: Parts) -> None:
        super().__init__()
        self.module = module
        self.code = parts.spec.plugin_code
        self.name = parts.spec.name
        self.site = f"layers.{parts.spec.layer}.{self.name}"
        self.seq_len = parts.config.data.seq_len
        self.tp = parts.axes.tp
        self.cp = parts.axes.cp.group
        self.wanted = [name for name in EXTRA_INPUTS if name in inspect.signature(module.forward).parameters]
        if not takes(module.forward, None, **dict.fromkeys(self.wanted)):
            advice = "Write `def forward(self, x)`. It may also take `tokens` and `document_ids`, by name."
            raise mistake_in(self.code, "forward", f"it is called with [rows, positions, dim]. {advice}")

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        x = self._whole_rows(self.tp.all_gather_seq(x).unflatten(0, inputs.tokens.shape))
        padded_length = x.shape[1]
        length = padded_length - inputs.padding  # the module never sees what the layout has added
        x = x[:, :length].clone(memory_format=torch.contiguous_format)  # the module may write to it
        named = {name: self._extra_input(name, inputs)[:, :length] for name in self.wanted}

        is_training = inputs.row_keys is not None and torch.is_grad_enabled()
        if self.module.training != is_training:
            self.module.train(is_training)
        y = self._train(x, named, inputs) if is_training else self._evaluate(x, named)

        if inputs.padding:
            y = F.pad(y, (0, 0, 0, inputs.padding))
        if self.cp.size > 1:
            chunks = zigzag(padded_length, self.cp.size, self.cp.rank)
            y = torch.cat([y[:, chunk.start : chunk.stop] for chunk in chunks], 1)
        return self.tp.own_tokens(y.contiguous()).view(-1, y.shape[-1])

    def _train(self, x: Tensor, named: dict[str, Tensor], inputs: Inputs) -> Tensor:
        reports = Reports()
        y = self._call(x, named, inputs.row_keys, reports)
        if reports.loss is None and not reports.values:
            return y
        rows = self._whole_rows(inputs.padding_mask.int())[:, 0].sum()  # 0 if this rank had none left
        if reports.loss is not None:
            copies = self.tp.group.size * self.cp.size  # ranks that have computed the same loss
            inputs.extras.add_loss(reports.loss * (rows * inputs.sequence_weight / copies))
        for name, values in reports.statistics(rows).items():
            inputs.extras.statistics[f"{self.name}.{name}"] = values
        return y

    def _evaluate(self, x: Tensor, named: dict[str, Tensor]) -> Tensor:
        """Prompts have any length, and a module that works in chunks may take only those of training."""
        length = x.shape[1]
        missing = -length % self.seq_len
        if not missing:
            return self._call(x, named, None, None)
        try:
            return self._call(x.clone(), named, None, None)
        except (AssertionError, IndexError, RuntimeError, ValueError):
            named = {
                name: torch.cat([ids, ids[:, -1:].expand(-1, missing)], 1) for name, ids in named.items()
            }
            return self._call(F.pad(x, (0, 0, 0, missing)), named, None, None)[:, :length]

    def _call(
        self, x: Tensor, named: dict[str, Tensor], row_keys: Tensor | None, reports: Reports | None
    ) -> Tensor:
        shape = x.shape
        with plain_torch(x, row_keys, self.site), reporting_to(reports):
            y = self.module(x, **named)
        if not isinstance(y, Tensor):
            advice = "Return one tensor: of an RNN's or an attention's results, that is [0]."
            raise mistake_in(self.code, "forward", f"it returns a {type(y).__name__}. {advice}")
        if y.shape != shape:
            advice = "Return the input's shape, [rows, positions, dim]."
            raise mistake_in(self.code, "forward", f"it turns {list(shape)} into {list(y.shape)}. {advice}")
        return y.to(x.dtype)

    def _extra_input(self, name: str, inputs: Inputs) -> Tensor:
        if name == "tokens":
            return self._whole_rows(inputs.tokens).long()
        if inputs.document_starts is None:
            return inputs.tokens.new_zeros(len(inputs.tokens), inputs.tokens.shape[1] * self.cp.size).long()
        starts = self._whole_rows(inputs.document_starts)
        return (starts.diff(dim=1, prepend=starts[:, :1]) != 0).cumsum(1)

    def _whole_rows(self, x: Tensor) -> Tensor:
        """[rows, this context rank's positions, ...] -> [rows, all positions, ...]"""
        if self.cp.size == 1:
            return x
        gathered = TensorParallel(self.cp, True, 1).all_gather_seq(x.reshape(1, -1))
        halves = [part.chunk(2, 1) for part in gathered.view(self.cp.size, *x.shape)]
        return torch.cat([early for early, _ in halves] + [late for _, late in reversed(halves)], 1)
