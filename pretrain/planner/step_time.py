"""A rough model of a step's time, for ranking layouts.

The constants of computation are fitted to one H100 (docs/measurements.md). Those of links are assumptions.
"""

import math

from pretrain.arch.block import BlockSpec
from pretrain.arch.model import why_shapes_vary
from pretrain.comm.devices import Device
from pretrain.config.newton_schulz import coefficients
from pretrain.planner.estimate import Estimate
from pretrain.planner.footprint import Footprint, UnitKind
from pretrain.planner.muon_traffic import muon_elements
from pretrain.planner.schedules import bubble

BEST_UTILISATION = 0.72  # of the data sheet's FLOP/s, on large matrices
HALF_SPEED_SIZE = {"cuda": 384, "cpu": 16}  # a matmul this many rows or columns across runs at half that
HIDDEN_BY_CAUSALITY = 0.3  # half the matmuls, at a lower speed than a linear layer's
FP8_CAST_PASSES = 3  # over a bf16 tensor: for its maximum, to read it, and to write two fp8 copies
USABLE_BANDWIDTH = 0.75
LAUNCH_S = 10e-6
HOP_S = 2e-6  # a collective's fixed cost, and that of each rank in its ring
EAGER_S = 3.4e-3
REPLAYED_S = 100e-6  # the least time for one unit's forward and backward
SLOWDOWN = {2: 1, 4: 2, 8: 16}  # on a GPU, by bytes an element


class StepTime:
    def __init__(self, estimate: Estimate, device: Device) -> None:
        self.estimate = estimate
        self.device = device
        self.mesh = estimate.mesh
        model = estimate.config.model
        half = HALF_SPEED_SIZE[estimate.device]
        slowdown = SLOWDOWN[estimate.itemsize] if estimate.device == "cuda" else 1
        self.peak = BEST_UTILISATION * device.bf16_flops / slowdown
        eager = estimate.device == "cuda" and (
            not estimate.config.train.graph or why_shapes_vary(estimate.config)
        )
        self.least_s = EAGER_S if eager else REPLAYED_S
        self.speed = self.peak / (1 + half / estimate.tokens + half * self.mesh.tp / model.dim)

    def seconds(self, pp_rank: int) -> dict[str, float]:
        """By phase. `communication` is the part that computation does not hide."""
        estimate = self.estimate
        mesh = self.mesh
        rank = self.estimate.ranks[pp_rank]
        parallel = estimate.config.parallel
        count = estimate.micro_batches
        sent = estimate.sent_in_passes(pp_rank)
        blocks = sum(rank.units.values())
        compute = count * sum(self._unit_seconds(kind) * n for kind, n in rank.units.items())
        inner = mesh.tp * mesh.cp
        scores = sum(self._score_flops(kind) * n for kind, n in rank.units.items())
        attention = scores * estimate.tokens * count

        tensor = self._ring(sent["tp"], mesh.tp, 1, estimate.tp_collectives(rank) * count)
        ulysses = estimate.ulysses
        traded = estimate.ulysses_bytes(rank)
        context = self._direct(sent["cp"] - traded, inner, 3 * (mesh.cp // ulysses - 1) * blocks * count)
        heads = self._direct(traded, mesh.tp * ulysses, 4 * blocks * count * (ulysses > 1))
        expert = self._direct(sent["ep"], inner * mesh.ep, 4 * blocks * count * (mesh.ep > 1))
        pipeline = self._direct(sent["pp"], mesh.size, 0)
        transient = parallel.shard == "parameters" and mesh.pp == 1
        ring = parallel.shard_size or mesh.dp * mesh.cp
        between = (
            sum(2 * (1 - 1 / b.replicas) * b.shard * n for b, n in rank.buckets.items())
            * estimate.sum_itemsize
        )
        data = self._ring(sent["dp"] - between, ring, mesh.tp, blocks * (3 * count if transient else 2))
        data += self._direct(between, mesh.size, 0)
        # Buckets travel beside every micro-batch if they are transient, and else beside the first and last.
        beside = (compute if transient else compute / count) * parallel.overlap
        exposed = (
            tensor / (parallel.sequence_chunks if estimate.splits_tokens else 1) ** 0.5
            + _unhidden(context, attention / self.speed)
            + _unhidden(pipeline, compute)
            + _unhidden(data, beside)
            + heads
            + expert
        )
        weights = count * self._deferred_seconds(rank) if estimate.schedule != "1f1b" else 0
        work = compute + tensor + heads + expert
        waits = bubble(mesh.pp, len(rank.stages), count, estimate.schedule, work, weights)
        optimizer = self._optimizer_seconds(rank) + self._muon_seconds(rank)
        return {"compute": compute, "communication": exposed, "bubble": waits, "optimizer": optimizer}

    def _deferred_seconds(self, rank: Footprint) -> float:
        """A micro-batch's weight gradients: a third of the blocks' matmuls with weights."""
        flops = 0.0
        for kind, n in rank.units.items():
            if isinstance(kind.spec, BlockSpec):
                spared = 3 * sum(spec.size for spec in kind.in_fp8) * (self.estimate.device == "cuda")
                flops += n * ((kind.flops - spared) / self.mesh.tp - self._score_flops(kind))
        return flops / 3 * self.estimate.tokens / self.speed

    def _unit_seconds(self, kind: UnitKind) -> float:
        estimate = self.estimate
        model = self.estimate.config.model
        # Norms, residuals, activations and routing pass over memory, and each micro-batch over the weights.
        flops = kind.flops / self.mesh.tp
        passed = 20 * estimate.residual
        if isinstance(kind.spec, BlockSpec):
            again = {"none": 0, "selective": 6 * model.dim * estimate.hidden(kind), "full": flops / 3}
            seq_len = max(estimate.config.data.seq_lens)
            skipped = HIDDEN_BY_CAUSALITY * kind.spec.attention.causal_flops(seq_len) / self.mesh.tp
            flops += again[estimate.config.train.recompute] - skipped
            passed += 8 * (estimate.hidden(kind) + kind.spec.feed_forward.routed_copies * model.routed_dim)
        if (
            kind.in_fp8 and estimate.device == "cuda"
        ):  # twice the speed, after casts of each input and gradient
            flops -= 3 * sum(spec.size for spec in kind.in_fp8) / self.mesh.tp
            passed += FP8_CAST_PASSES * sum(sum(spec.shape) for spec in kind.in_fp8) / self.mesh.tp
        moved = passed * estimate.tokens * estimate.itemsize
        moved += (
            sum(bucket.whole for bucket in kind.buckets)
            * 2
            * (estimate.itemsize + estimate.sum_itemsize)
            * bool(flops)
        )
        return max(self.least_s, flops * estimate.tokens / self.speed + moved / self.device.memory_bandwidth)

    def _score_flops(self, kind: UnitKind) -> float:
        """Attention's own, for each token on this rank."""
        if not isinstance(kind.spec, BlockSpec):
            return 0
        return kind.spec.attention.mixing_flops(max(self.estimate.config.data.seq_lens)) / self.mesh.tp

    def _muon_seconds(self, rank: Footprint) -> float:
        """All wait for the busiest link: an owner's on the way there, and its or a primary's back."""
        stage = self.mesh.size // self.mesh.pp
        _, owned, returned, replicated = muon_elements(rank, stage)
        return self._direct((owned + max(owned, returned) + replicated) * self.estimate.itemsize, stage, 0)

    def _optimizer_seconds(self, rank: Footprint) -> float:
        optim = self.estimate.config.optim
        iterations = len(coefficients(optim.ns_preset, optim.ns_iterations))
        costs = [
            (iterations * short * short * (2 * long + 4 * short), matrices * count)
            for bucket, count in rank.buckets.items()
            for short, long, matrices in bucket.matrices
        ]
        shared_out = sum(cost * count for cost, count in costs) * self.mesh.pp / self.mesh.size
        flops = max([shared_out, *(cost for cost, _ in costs)])
        moved = (
            sum(bucket.shard * count for bucket, count in rank.buckets.items())
            * 8
            * self.estimate.sum_itemsize
        )
        return flops / self.peak + moved / self.device.memory_bandwidth

    def _ring(self, size: float, ranks: int, stride: int, collectives: float) -> float:
        """A ring that leaves its node can use the network adapter of each of its members there."""
        device = self.device
        members = math.ceil(device.gpus_per_node / stride)
        bandwidth = device.link_bandwidth
        if ranks > members:
            bandwidth = min(bandwidth, members * device.network_bandwidth)
        return size / (USABLE_BANDWIDTH * bandwidth) + collectives * (LAUNCH_S + ranks * HOP_S) * (ranks > 1)

    def _direct(self, size: float, span: int, messages: int) -> float:
        """From rank to rank, within a group that spans this many consecutive ranks."""
        device = self.device
        bandwidth = device.link_bandwidth if span <= device.gpus_per_node else device.network_bandwidth
        return size / (USABLE_BANDWIDTH * bandwidth) + messages * LAUNCH_S


def _unhidden(seconds: float, beside: float) -> float:
    """Overlap is never perfect: a tenth always shows."""
    return max(seconds - beside, seconds / 10)
