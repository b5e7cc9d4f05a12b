"""A unit's forward and backward pass over one micro-batch, played on a timeline.

Each method follows the order of launches and waits in the module of `parallel/` that it names.
"""

import functools
from typing import NamedTuple

from pretrain.arch.attention import AttentionSpec
from pretrain.arch.block import BlockSpec
from pretrain.arch.feed_forward import FeedForwardSpec
from pretrain.arch.layer import LayerSpec, active_size
from pretrain.arch.method import methods_of
from pretrain.arch.mixer import MixerSpec
from pretrain.arch.specs import SPLIT_BY, TensorSpec
from pretrain.planner.estimate import HEAD_CHUNK_TOKENS, Estimate
from pretrain.planner.footprint import UnitKind
from pretrain.planner.speeds import Speeds
from pretrain.planner.timeline import Timeline

HIDDEN_BY_CAUSALITY = 0.3  # half the matmuls, at a lower speed than a linear layer's
FP8_CAST_PASSES = 3  # over a bf16 tensor: for its maximum, to read it, and to write two fp8 copies
LOSS_ALL_REDUCES = 2  # of the logits' statistics, for each of the head's chunks under `tp`


class UnitTime(NamedTuple):
    forward: Timeline
    backward: Timeline
    deferred: float  # seconds of weight gradients that a zero-bubble schedule takes out of backward

    @property
    def seconds(self) -> float:
        return self.forward.now + self.backward.now + self.deferred


class Matmuls(NamedTuple):
    """Some of a layer's matmuls, as the weights that a token meets or as seconds."""

    forward: float = 0  # the input gradient takes as much
    weight_gradient: float = 0


class Layer(NamedTuple):
    spec: LayerSpec
    column: Matmuls  # outputs split over `tp`
    row: Matmuls  # inputs split over `tp`
    routed: Matmuls  # the experts'
    shared: Matmuls  # the shared experts'
    other: Matmuls


def _role(spec: TensorSpec) -> str:
    if "expert" in spec.axes:
        return "routed"
    splits_outputs, splits_inputs = (SPLIT_BY.get(axis) == "tp" for axis in spec.axes[-2:])
    if spec.layer == "moe" and (splits_outputs or splits_inputs):
        return "shared"
    return "column" if splits_outputs else "row" if splits_inputs else "other"


@functools.lru_cache(maxsize=4096)
def _layers(kind: UnitKind, fp8_speedup: float) -> list[Layer]:
    """A block's layers in weights, of which one in fp8 counts for less."""
    assert isinstance(kind.spec, BlockSpec)
    layers = []
    for layer in kind.spec.layers:
        roles = dict.fromkeys(Layer._fields[1:], Matmuls())
        for spec in kind.tensors:
            if spec.layer == layer.name and spec.kind in ("matrix", "gate", "router") and not spec.is_vector:
                weights = active_size(spec, layer.model) / (fp8_speedup if spec in kind.in_fp8 else 1)
                forward, weight_gradient = roles[_role(spec)]
                roles[_role(spec)] = Matmuls(forward + weights, weight_gradient + weights * (not spec.frozen))
        layers.append(Layer(layer, **roles))
    return layers


@functools.lru_cache(maxsize=4096)
def _other_flops(kind: UnitKind, seq_len: int) -> float:
    """For each token, in both passes: a block's beside its layers' matmuls and its mixing."""
    block = kind.spec
    assert isinstance(block, BlockSpec)
    flops = block.flops_per_token(seq_len) - block.attention.mixing_flops(seq_len)
    flops += sum(method.flops_per_token(block.layer) for method in methods_of(block.model))
    groups: list[Matmuls] = [group for layer in _layers(kind, 1) for group in layer[1:]]
    return max(0, flops - 6 * sum(group.forward for group in groups))


class UnitTimer:
    def __init__(self, estimate: Estimate, speeds: Speeds) -> None:
        self.estimate = estimate
        self.speeds = speeds
        self.mesh = mesh = estimate.mesh
        self.config = config = estimate.config
        self.seq_len = max(config.data.seq_lens)
        self.defers = estimate.schedule != "1f1b"
        self.columns = config.model.dim / mesh.tp
        self.efficiency = speeds.efficiency(estimate.tokens, self.columns)
        self.chunks = config.parallel.sequence_chunks if estimate.splits_tokens else 1
        self.stream_bytes = estimate.tokens * config.model.dim * estimate.itemsize

    def time(self, kind: UnitKind) -> UnitTime:
        self._held = 0.0  # weight gradients that wait for a collective of `tp`
        self._deferred = 0.0
        forward = Timeline()
        backward = Timeline()
        if isinstance(kind.spec, BlockSpec):
            self._block(kind, forward, backward)
        else:
            self._end(kind, forward, backward)

        # No unit is quicker than its kernels' fixed costs.
        forward.compute(max(0, self.speeds.least_unit - forward.now - backward.now - self._deferred))
        return UnitTime(forward, backward, self._deferred)

    def _end(self, kind: UnitKind, forward: Timeline, backward: Timeline) -> None:
        """The head makes its gradients in forward."""
        forward.compute(self._flop_seconds(kind.flops) + self._memory_seconds(kind))
        streams, _ = kind.spec.tp_collectives(self.estimate.sizes)
        forward.communicate("tp", self._whole_tp_seconds(streams / 2))
        if kind.name == "head":
            chunks = -(-self.estimate.tokens // HEAD_CHUNK_TOKENS[self.estimate.device])
            forward.communicate("tp", LOSS_ALL_REDUCES * chunks * self.speeds.ring(self.mesh.tp - 1, 1, 1))
        if kind.has_backward:
            backward.communicate("tp", self._whole_tp_seconds(streams / 2))

    def _block(self, kind: UnitKind, forward: Timeline, backward: Timeline) -> None:
        layers = [self._in_seconds(layer) for layer in _layers(kind, self.speeds.fp8_speedup)]
        # The rest is a third in forward and two in backward, and each layer has an equal part of it.
        flops = _other_flops(kind, self.seq_len)
        flops += sum(layer.spec.repeated_flops(self.estimate.sizes) for layer in layers)
        rest = (self._memory_seconds(kind) + self._flop_seconds(flops)) / 3 / len(layers)
        for layer in layers:
            self._forward(forward, kind, layer, rest, again=False)
        streams, streams_again = kind.spec.tp_collectives(self.estimate.sizes)  # the block's own
        forward.communicate("tp", self._whole_tp_seconds(streams / 2))
        if not kind.has_backward:
            return

        for layer in layers:
            if self.estimate.is_recomputed(layer.spec):
                self._forward(backward, kind, layer, rest, again=True)
        for layer in reversed(layers):
            self._backward(backward, kind, layer, 2 * rest)
        self._run_held(backward)
        streams_again *= self.estimate.is_recomputed(kind.spec)
        backward.communicate("tp", self._whole_tp_seconds(streams / 2 + streams_again))

    # Tensor parallelism: parallel/tensor.py

    def _forward(self, timeline: Timeline, kind: UnitKind, layer: Layer, rest: float, again: bool) -> None:
        streams, streams_again = layer.spec.tp_collectives(self.estimate.sizes)
        if self._is_chunked(layer):
            arrivals = self._start_chunks(timeline, self._gathered_streams(layer))
            for arrival in arrivals:
                timeline.wait(arrival)
                timeline.compute(self._chunk_seconds(layer.column))
            self._inner_forward(timeline, kind, layer, rest)
            timeline.wait(self._scatter_chunks(timeline, layer.row, 1))
            return

        if again:
            streams = streams_again
        else:
            streams = self._gathered_streams(layer) + 1 if self._gathers(layer) else streams / 2
        timeline.compute(layer.column.forward)
        self._inner_forward(timeline, kind, layer, rest)
        timeline.compute(layer.row.forward)
        timeline.communicate("tp", self._whole_tp_seconds(streams))

    def _backward(self, timeline: Timeline, kind: UnitKind, layer: Layer, rest: float) -> None:
        if self._is_chunked(layer):
            gathered = self._gathered_streams(layer)
            arrivals = self._start_chunks(timeline, 1)
            inputs = self._start_chunks(timeline, gathered if layer.column.weight_gradient else 0)
            self._run_held(timeline)
            for arrival in arrivals:
                timeline.wait(arrival)
                timeline.compute(self._chunk_seconds(layer.row))
            self._hold(timeline, layer.row)
            self._inner_backward(timeline, kind, layer, rest)
            departure = self._scatter_chunks(timeline, layer.column, gathered)
            timeline.wait(inputs[-1])
            self._weight_gradient(timeline, layer.column)
            timeline.wait(departure)
            return

        streams, _ = layer.spec.tp_collectives(self.estimate.sizes)
        streams = 2 * self._gathered_streams(layer) + 1 if self._gathers(layer) else streams / 2
        summing = timeline.start("tp", self._whole_tp_seconds(streams))
        self._run_held(timeline)
        timeline.wait(summing)
        timeline.compute(layer.row.forward)
        self._hold(timeline, layer.row)
        self._inner_backward(timeline, kind, layer, rest)
        timeline.compute(layer.column.forward)
        self._hold(timeline, layer.column)

    def _gathers(self, layer: Layer) -> bool:
        """Whether its own projections gather and scatter the tokens. Other layers do it around them."""
        return self.estimate.splits_tokens and layer.column.forward > 0 and layer.row.forward > 0

    def _is_chunked(self, layer: Layer) -> bool:
        """A compiled block waits for each collective at once."""
        return self._gathers(layer) and not self.config.train.compile

    def _gathered_streams(self, layer: Layer) -> float:
        """The column-parallel linears' inputs, in residual streams. They travel thrice, and the sum twice."""
        streams, _ = layer.spec.tp_collectives(self.estimate.sizes)
        return (streams - 2) / 3

    def _start_chunks(self, timeline: Timeline, streams: float) -> list[float]:
        seconds = self._tp_seconds(streams / self.chunks)
        return [timeline.start("tp", seconds) for _ in range(self.chunks)]

    def _scatter_chunks(self, timeline: Timeline, matmuls: Matmuls, streams: float) -> float:
        """Each chunk leaves while the next is computed. Returns when the last has left."""
        seconds = self._tp_seconds(streams / self.chunks)
        for _ in range(self.chunks):
            timeline.compute(self._chunk_seconds(matmuls))
            departure = timeline.start("tp", seconds)
        return departure

    def _chunk_seconds(self, matmuls: Matmuls) -> float:
        efficiency = self.speeds.efficiency(self.estimate.tokens / self.chunks, self.columns)
        return matmuls.forward / self.chunks * self.efficiency / efficiency

    def _tp_seconds(self, streams: float) -> float:
        """One collective, of this many times the residual stream."""
        return self.speeds.ring(streams * self.stream_bytes * (1 - 1 / self.mesh.tp), self.mesh.tp, 1)

    def _whole_tp_seconds(self, streams: float) -> float:
        """All-gathers and reduce-scatters, each in its chunks; or else one all-reduce."""
        count = max(1, round(streams)) * self.chunks if self.estimate.splits_tokens else 1
        return count * self._tp_seconds(streams / count)

    def _weight_gradient(self, timeline: Timeline, matmuls: Matmuls) -> None:
        if self.defers:
            self._deferred += matmuls.weight_gradient
        else:
            timeline.compute(matmuls.weight_gradient)

    def _hold(self, timeline: Timeline, matmuls: Matmuls) -> None:
        if self.defers or self.config.train.compile or self.mesh.tp == 1:
            self._weight_gradient(timeline, matmuls)
        else:
            self._held += matmuls.weight_gradient

    def _run_held(self, timeline: Timeline) -> None:
        timeline.compute(self._held)
        self._held = 0

    # What lies between a layer's column-parallel and row-parallel linears

    def _inner_forward(self, timeline: Timeline, kind: UnitKind, layer: Layer, rest: float) -> None:
        timeline.compute(rest + layer.other.forward)
        if isinstance(layer.spec, MixerSpec):
            self._mix(timeline, kind, layer.spec, backward=False)
        elif layer.routed.forward:
            self._experts(timeline, layer, backward=False)

    def _inner_backward(self, timeline: Timeline, kind: UnitKind, layer: Layer, rest: float) -> None:
        if isinstance(layer.spec, MixerSpec):
            self._mix(timeline, kind, layer.spec, backward=True)
        elif layer.routed.forward:
            self._experts(timeline, layer, backward=True)
        timeline.compute(rest + layer.other.forward)
        self._weight_gradient(timeline, layer.other)

    # Context parallelism: parallel/ulysses.py and parallel/ring.py

    def _mix(self, timeline: Timeline, kind: UnitKind, mixer: MixerSpec, backward: bool) -> None:
        estimate = self.estimate
        context = estimate.context
        flops = mixer.mixing_flops(self.seq_len) - HIDDEN_BY_CAUSALITY * mixer.causal_flops(self.seq_len)
        seconds = flops * estimate.tokens / self.mesh.tp / (self.speeds.mixing_flops * self.efficiency)
        seconds *= (1 + backward) / 3
        cost = estimate.context_cost(kind)
        span = self.mesh.tp * self.mesh.cp

        # One all-to-all brings the heads, and another takes them back.
        traded = cost.ulysses_traded * estimate.tokens * (1 - 1 / context.ulysses)
        timeline.communicate("cp", 2 * self.speeds.all_to_all(traded / 2, context.ulysses, self.mesh.tp))
        sent = cost.ring_sent * estimate.tokens
        passes = context.forward_passes + 1
        if not (sent and self._goes_round(mixer)):
            timeline.communicate("cp", self.speeds.direct(sent / passes, span))
            timeline.compute(seconds)
            return

        # Keys and values make all turns but the last. Their gradients make every turn, in fp32.
        widening = context.sum_itemsize / context.itemsize
        keys = sent / (passes * (context.ring - 1) + context.ring * widening)
        hop = self.speeds.direct(keys, span)
        gradients_hop = self.speeds.direct(keys * widening, span) if backward else 0
        gradients = 0.0
        for turn in range(context.ring):
            arrival = timeline.start("cp", hop if turn < context.ring - 1 else 0)
            timeline.compute(seconds / context.ring)
            timeline.wait(gradients)
            gradients = timeline.start("cp", gradients_hop)
            timeline.wait(arrival)
        timeline.wait(gradients)

    def _goes_round(self, mixer: MixerSpec) -> bool:
        """A window's halo, and the keys of sparse attention, are fetched in one go."""
        if not isinstance(mixer, AttentionSpec) or mixer.sparsity:
            return False
        return not mixer.window or mixer.window >= self.estimate.positions * self.mesh.cp

    # Expert parallelism: parallel/expert.py

    def _experts(self, timeline: Timeline, layer: Layer, backward: bool) -> None:
        """All chunks leave at once, and each returns as soon as its experts are done."""
        mesh = self.mesh
        chunks = self.estimate.expert_chunks
        assert isinstance(layer.spec, FeedForwardSpec)
        sent = self.estimate.all_to_all_bytes(layer.spec) * self.estimate.tokens
        group = mesh.ep, mesh.tp * mesh.cp
        all_to_all = self.speeds.all_to_all(sent / chunks, *group)
        if not backward:
            timeline.communicate("ep", self.speeds.all_to_all(mesh.ep - 1, *group))  # the counts

        arrivals = [timeline.start("ep", all_to_all) for _ in range(chunks)]
        if not backward:
            timeline.compute(layer.shared.forward)
        weight_gradient = Matmuls(weight_gradient=layer.routed.weight_gradient / chunks)
        for index, arrival in enumerate(arrivals):
            timeline.wait(arrival)
            timeline.compute(layer.routed.forward / chunks)
            if backward and index < chunks - 1:
                self._weight_gradient(timeline, weight_gradient)
            returned = timeline.start("ep", all_to_all)
        if backward:
            timeline.compute(layer.shared.forward)
            self._weight_gradient(timeline, layer.shared)
            self._weight_gradient(timeline, weight_gradient)
        timeline.wait(returned)

    # Computation

    def _in_seconds(self, layer: Layer) -> Layer:
        per_weight = self._flop_seconds(2)
        groups: tuple[Matmuls, ...] = layer[1:]
        return Layer(layer.spec, *(Matmuls(per_weight * a, per_weight * b) for a, b in groups))

    def _flop_seconds(self, flops: float) -> float:
        """For each token of the micro-batch, shared among the ranks of `tp`."""
        return flops * self.estimate.tokens / self.mesh.tp / (self.speeds.flops * self.efficiency)

    def _memory_seconds(self, kind: UnitKind) -> float:
        """Norms, residuals, activations and routing pass over memory, as a micro-batch does over weights."""
        estimate = self.estimate
        passed = 20 * estimate.residual
        if isinstance(kind.spec, BlockSpec):
            passed += 8 * (estimate.hidden(kind) + kind.spec.feed_forward.routed_copies * kind.spec.model.dim)
        if estimate.device == "cuda":
            for spec in kind.in_fp8:  # each input and gradient is cast
                copies = kind.spec.model.moe.top_k if "expert" in spec.axes else 1
                passed += FP8_CAST_PASSES * copies * sum(spec.shape[-2:]) / self.mesh.tp
        moved = passed * estimate.tokens * estimate.itemsize
        if kind.flops:
            weights = sum(bucket.whole for bucket in kind.buckets)
            moved += 2 * weights * (estimate.itemsize + estimate.sum_itemsize)
        return moved / self.speeds.memory_bandwidth
