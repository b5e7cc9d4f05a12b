"""Runs each block that has a plugin's code on random values, and refuses one that cannot train rightly.

A run is a function of its config and its tensors. A layer breaks that if it holds other state,
draws random numbers, or looks at later tokens or other rows. The probe has the model's real widths, since a
plugin's code may depend on them, but all its described matrices share one buffer. Plain modules have
a check of their own, in plain_check.py.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pretrain.arch.block import BlockSpec
from pretrain.arch.model import model_specs, plain_layers, unit_specs
from pretrain.arch.specs import SPLIT_BY
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.model.activations import PluginActivation
from pretrain.model.cache import KeyValueCache, Recurrence
from pretrain.model.inputs import Extras, Inputs
from pretrain.model.parts import Parts
from pretrain.model.plain import PlainLayer
from pretrain.model.plain_check import autograd_nodes, check_plain_layer, has_changed, share_differing
from pretrain.model.plain_hooks import reporting_to
from pretrain.model.plain_trial import trial_weight
from pretrain.model.projection import Projection
from pretrain.model.whole import plain_inputs
from pretrain.parallel.axes import Axes
from pretrain.plugins.blame import mistake_in, place_of
from pretrain.registry import choices_of
from pretrain.sharding.boxes import Box

ROWS = 2
LONGEST_PROBE = 1024  # tokens in a row: the probe is not sharded, so it must stay small
PLAIN_KEYS = {
    "parallel": {},
    "optim": {},
    "train.compile": False,
    "train.recompute": "none",
    # A capacity makes a token's experts depend on the tokens before it, which is no plugin's doing.
    "model.moe.capacity": None,
    "model.moe.eval_capacity": None,
}


class PluginTraits(NamedTuple):
    mixes_positions: bool = False  # outside `Attention.attend` and `cache.recur`, which keep a past


def check_plugin_layers(config: Config, device: torch.device, dtype: torch.dtype) -> PluginTraits:
    """Call it with the run's kernels in use."""
    choices = plugin_choices(config)
    if not choices:
        return PluginTraits()
    plain = plain_layers(config.model)
    for layer in plain:
        check_plain_layer(config, layer, device, dtype)
    mixes_positions = bool(plain)  # nothing tells us that one does not
    if len(choices) == len({type(spec) for spec in plain}):
        return PluginTraits(mixes_positions)
    for spec in _distinct_blocks(config):
        probe = _Probe(config, spec, " ".join(choices), device, dtype)
        probe.check_weights()
        with reporting_to("works only in a plain nn.Module. A described layer has `inputs.extras`."):
            probe.check_graph()
        probe.check_repeats()
        probe.check_causal()
        probe.check_split_activation()
        cache = _TokenwiseCache()
        mixes_outside_cache = probe.mixes_positions(cache)
        if mixes_outside_cache or cache.has_recurrence:
            probe.check_own_mixing()
        mixes_positions |= mixes_outside_cache
    return PluginTraits(mixes_positions)


def plugin_choices(config: Config) -> list[str]:
    """The `model.KEY=NAME` that choose a plugin's code."""
    return [
        f"{key}={name}"
        for key, registry, name in choices_of(config)
        if key.startswith("model.") and registry.plugin_of(name)
    ]


def _distinct_blocks(config: Config) -> list[BlockSpec]:
    """The first block with each set of tensors."""
    first_of_kind: dict[object, BlockSpec] = {}
    for spec in unit_specs(config.model):
        if isinstance(spec, BlockSpec):
            tensors = [tensor for layer in (spec, *spec.layers) for tensor in layer.all_tensors()]
            shapes = tuple((tensor.name, tensor.shape) for tensor in tensors)
            first_of_kind.setdefault((*map(type, spec.layers), shapes), spec)
    return list(first_of_kind.values())


class _TokenwiseCache(KeyValueCache):
    """Takes attention's place, and mixes no positions. Whatever still mixes them is the plugin's own."""

    has_recurrence = False

    def recur(self, layer: object, x: Tensor, run: Recurrence) -> Tensor:
        self.has_recurrence = True
        return torch.cat([run(token, None)[0] for token in x.split(1)])

    def recur_rows(self, layer: object, run: Any, *inputs: Tensor) -> Tensor:
        return run(*(x[:, None] for x in inputs), None)[0][:, 0]

    def attend(self, layer: object, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any) -> Tensor:
        group = q.shape[2] // k.shape[2]
        k = k.repeat_interleave(group, 2)
        v = v.repeat_interleave(group, 2)
        return v * (1 + (q.tanh() + k.tanh()).mean(-1, keepdim=True))


class _Probe:
    def __init__(
        self, config: Config, spec: BlockSpec, choices: str, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.run_config = config
        self.length = min(max(config.data.seq_len, 4), LONGEST_PROBE)
        self.config = config.replace(PLAIN_KEYS | {"data.seq_len": min(config.data.seq_len, self.length)})
        self.spec = type(spec)(self.config.model, spec.layer)
        self.choices = choices
        self.device = device
        self.dtype = dtype
        self.generator = torch.Generator(device).manual_seed(0)
        self.specs = model_specs(self.config.model)
        self.weights = self._random_weights()
        self.x = self._random_stream()  # [rows, positions, dim]
        self.tokens = self._random_tokens()  # [rows, positions]
        self.sums_before = self._weight_sums()
        self.block = self._build()

    def check_weights(self) -> None:
        for name, weight in self.weights.items():
            if not weight.requires_grad and not self.specs[name].frozen:
                self._refuse(
                    f"{name} has requires_grad=False only in some runs, or in some of the layers that share "
                    "it. Remove that call, and use model.freeze.",
                    "__init__",
                )
        if has_changed(self.sums_before, self._weight_sums()):
            self._refuse(
                "a layer writes to its described weights as it is built. They are drawn or loaded "
                "afterwards, so its values would be lost. Make such a weight an nn.Parameter of its own.",
                "__init__",
            )

    def check_graph(self) -> None:
        x = self.x[0].clone().requires_grad_()  # one row, as the smallest micro-batch has
        known = {id(x), *map(id, self.weights.values())}
        unprojected = self._split_outside_projections()
        with torch.enable_grad():
            output = self.block(x, self._inputs(self.tokens[:1]))
        for node in autograd_nodes(output):
            leaf = getattr(node, "variable", None)
            if leaf is not None and id(leaf) not in known:
                self._refuse(
                    f"a block uses a parameter of shape {list(leaf.shape)} that its module does not list, "
                    "and that would be neither trained nor saved. Keep it in an attribute, an nn.ModuleList "
                    "or an nn.ParameterList of the nn.Module that uses it."
                )
            if id(leaf) in unprojected:
                self._refuse(
                    f"{unprojected[id(leaf)]} is split by parallel.tp, and needs "
                    "collectives. Multiply with parts.linear(NAME), or use parallel.tp=1."
                )
            function = getattr(node, "_forward_cls", None)
            if function and not function.__module__.startswith(("pretrain.", "torch.")):
                self._check_compiled_function(function)

    def _split_outside_projections(self) -> dict[int, str]:
        """Names, by the weight's `id`. Only a `Projection` has tensor parallelism's collectives."""
        if self.run_config.parallel.tp == 1:
            return {}
        projected = {
            name for module in self.block.modules() if isinstance(module, Projection) for name in module.names
        }
        return {
            id(weight): name
            for name, weight in self.weights.items()
            if self.specs[name].kind == "matrix"
            and name not in projected
            and any(SPLIT_BY.get(axis) == "tp" for axis in self.specs[name].axes)
        }

    def check_repeats(self) -> None:
        buffers = {name: buffer.clone() for name, buffer in self.block.named_buffers()}
        output = self._run(self.block, self.x, self.tokens)
        for name, buffer in self.block.named_buffers():
            if name in buffers and has_changed(buffers[name], buffer):
                self._refuse(
                    f"the buffer {name} changes in forward. Buffers are neither saved "
                    "nor shared between ranks, so keep them constant."
                )
        if self._differs(output, self._run(self.block, self.x, self.tokens)):
            self._refuse(
                "a block gives another output each time it runs, as with nn.Dropout. "
                "That would also run in evaluation, and differ after a resume. Use model.dropout, or a "
                "plain nn.Module."
            )
        if self._differs(output, self._run(self._build(), self.x, self.tokens)):
            self._refuse(
                "two builds from one seed differ. Draw from the global generator of torch, numpy or random.",
                "__init__",
            )

    def check_causal(self) -> None:
        output = self._run(self.block, self.x, self.tokens)
        cut = self.length // 2 | 1  # odd, so that it lies inside a chunk of a chunked layer
        changed = self._run(self.block, *self._redrawn(1, slice(None)))
        if self._differs(output[0], changed[0]):
            self._refuse(
                "one sequence's output depends on the others in its micro-batch. "
                "`x` is [tokens, dim]: view it as [*inputs.tokens.shape, dim], and keep the rows apart."
            )
        changed = self._run(self.block, *self._redrawn(0, slice(cut, None)))
        if self._differs(output[0, :cut], changed[0, :cut]):
            self._refuse(
                "a token's output depends on later tokens, so the model would see its "
                "targets. Make the layer causal."
            )

    @torch.no_grad()
    def check_split_activation(self) -> None:
        """A tensor rank has only some of the hidden features."""
        if self.run_config.parallel.tp == 1:
            return
        width = self.config.model.ffn_dim
        for layer in self.block.modules():
            if not isinstance(layer, PluginActivation):
                continue
            x = self._normal(self.length, layer.inputs, width, dtype=self.dtype)
            expected = layer(x.flatten(1))[:, : width // 2]
            with contextlib.suppress(RuntimeError):  # as from a parameter for each feature
                if not self._differs(expected, layer(x[..., : width // 2].flatten(1))):
                    continue
            raise mistake_in(
                layer.code,
                "forward",
                "it needs all hidden features at once, and parallel.tp splits them. Use parallel.tp=1, or "
                "write the whole feed-forward layer as a plain nn.Module.",
            )

    def mixes_positions(self, cache: _TokenwiseCache) -> bool:
        """A layer that works token by token commutes with a shuffle of the positions."""
        order = torch.randperm(self.length, generator=self.generator, device=self.device)
        inputs = self._inputs(self.tokens)._replace(cache=cache)
        output = self._forward(self.block, self.x, inputs)
        inputs = inputs._replace(tokens=self.tokens[:, order])
        by_position = ("positions", "cos", "sin", "local_cos", "local_sin")
        tables = {name: getattr(inputs, name) for name in by_position}
        inputs = inputs._replace(
            **{name: table[order] for name, table in tables.items() if table is not None}
        )
        shuffled = self._forward(self.block, self.x[:, order], inputs)
        # Rounding may tip a few tokens' routing, while mixing changes nearly every token.
        return self._share_differing(output[:, order], shuffled) > 0.25

    def check_own_mixing(self) -> None:
        parallel = self.run_config.parallel
        cause = "a layer mixes positions, or counts them, outside Attention.attend"
        if parallel.cp > 1:
            self._refuse(
                f"{cause}, and a context rank holds only some of them. Use parallel.cp=1, or a "
                "plain nn.Module."
            )
        if parallel.tp > 1 and parallel.sequence:
            self._refuse(
                f"{cause}, and sequence parallelism gives a rank only some. Use parallel.sequence=false."
            )
        if self.run_config.data.mask_documents and self._crosses_documents():
            self._refuse(
                f"{cause}, and sees across documents. Make it honour `inputs.document_starts`, or use "
                "data.mask_documents=false."
            )

    def _crosses_documents(self) -> bool:
        cut = self.length // 2 | 1
        starts = torch.zeros(ROWS, self.length, dtype=torch.int32, device=self.device)
        starts[:, cut:] = cut

        def second_document(x: Tensor, tokens: Tensor) -> Tensor:
            inputs = self._inputs(tokens)._replace(document_starts=starts)
            return self._forward(self.block, x, inputs)[0, cut:]

        changed = second_document(*self._redrawn(0, slice(cut)))
        return self._differs(second_document(self.x, self.tokens), changed)

    def _check_compiled_function(self, function: type) -> None:
        """Older Dynamo gives a zero gradient to a Function that returns the result of an in-place op."""
        if self.run_config.train.compile and torch.__version__ < "2.13":
            self._refuse(
                f"torch {torch.__version__} may compile the autograd Function "
                f"{function.__name__} to a zero gradient. Use train.compile=false, or torch 2.13 or later."
            )

    def _refuse(self, cause: str, method: str = "forward") -> None:
        """With the line of each plugin's layer in the block, since the probe cannot tell them apart."""
        codes = [part.plugin_code for part in (self.spec, *self.spec.layers) if part.wrapper is None]
        places = [f"\n    {place_of(code, method)}" for code in codes if code is not None]
        raise UserError(f"With {self.choices}, {cause}{''.join(places)}")

    def _build(self) -> nn.Module:
        boxes = {name: Box.whole(self.specs[name].shape) for name in self.weights}
        parts = Parts(self.config, Axes.alone(), self.weights, boxes, self.specs)
        block = parts.build(self.spec.module, self.spec, f"layers.{self.spec.layer}.")
        for layer in block.modules():
            if isinstance(layer, PlainLayer):  # it has a check of its own, and may mix positions
                layer.forward = lambda x, inputs: x  # type: ignore[method-assign]
        return block

    def _run(self, block: nn.Module, x: Tensor, tokens: Tensor) -> Tensor:
        return self._forward(block, x, self._inputs(tokens))

    @torch.no_grad()
    def _forward(self, block: nn.Module, x: Tensor, inputs: Inputs) -> Tensor:
        output = block(x.flatten(0, 1).clone(), inputs._replace(extras=Extras()))
        return output.view(x.shape).double()

    def _inputs(self, tokens: Tensor) -> Inputs:
        return plain_inputs(self.config.model, tokens, self.dtype)

    def _differs(self, one: Tensor, other: Tensor) -> bool:
        return self._share_differing(one, other) > 0

    def _share_differing(self, one: Tensor, other: Tensor) -> float:
        """Of the tokens, beyond rounding."""
        tolerance = 0.02 if self.dtype == torch.bfloat16 else 1e-4
        return share_differing(one, other, tolerance)

    def _redrawn(self, row: int, positions: slice) -> tuple[Tensor, Tensor]:
        x = self.x.clone()
        tokens = self.tokens.clone()
        x[row, positions] = self._random_stream()[row, positions]
        tokens[row, positions] = self._random_tokens()[row, positions]
        return x, tokens

    def _normal(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=dtype)

    def _random_stream(self) -> Tensor:
        """Small, so that the branches make up most of the block's output."""
        return 0.1 * self._normal(ROWS, self.length, self.config.model.dim, dtype=self.dtype)

    def _random_tokens(self) -> Tensor:
        vocabulary = self.config.model.vocabulary
        return torch.randint(vocabulary, (ROWS, self.length), generator=self.generator, device=self.device)

    def _random_weights(self) -> dict[str, nn.Parameter]:
        unit = self.spec.layer + 1
        specs = [spec for spec in self.specs.values() if unit in spec.units]
        shared = self._normal(max(spec.size for spec in specs), dtype=self.dtype)
        shared *= self.config.model.dim**-0.5
        weights = {}
        for spec in specs:
            if spec.module is not None:
                weights[spec.name] = trial_weight(spec, self.device, self.dtype)
                continue
            values = shared[: spec.size].view(spec.shape)
            if spec.kind in ("norm", "scalar"):
                values = values + 1
            if spec.full_precision:
                values = values.to(torch.promote_types(self.dtype, torch.float32))
            weights[spec.name] = nn.Parameter(values, not spec.frozen)
        return weights

    def _weight_sums(self) -> Tensor:
        return torch.stack([weight.detach().sum().double() for weight in self.weights.values()])
