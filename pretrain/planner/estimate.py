"""Formulas for one rank's peak tensor memory, and for the bytes that it sends in a step.

They describe the tuned kernels, the busiest data rank, and experts with even loads.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable

from pretrain.arch import dispatch
from pretrain.arch.block import BlockSpec
from pretrain.arch.feed_forward import FeedForwardSpec
from pretrain.arch.layer import LayerSpec, RankSizes
from pretrain.arch.method import methods_of
from pretrain.arch.mixer import ContextCost, ContextSizes, MixerSpec
from pretrain.arch.teacher import teacher_config
from pretrain.config import Config
from pretrain.data.length import global_batch, sequence_length
from pretrain.planner.communicators import communicator_bytes, communicators
from pretrain.planner.footprint import BucketSize, Footprint, Footprints, UnitKind
from pretrain.planner.muon_traffic import muon_elements, muon_sent
from pretrain.planner.schedules import deferred_bytes, in_flight
from pretrain.planner.teacher import TeacherCosts
from pretrain.sharding.boxes import share
from pretrain.sharding.code_layout import code_sizes
from pretrain.sharding.mesh import Mesh
from pretrain.sharding.owners import ROUND_ELEMENTS
from pretrain.sharding.pipeline import schedule_of
from pretrain.sharding.sequence import padded_length, ulysses_size

HEAD_CHUNK_TOKENS = {"cpu": 512, "cuda": 8192}  # as in kernels/ops/head.py
STACK_ELEMENTS = 2**27  # as in kernels/ops/newton_schulz.py
WIDTHS = {"fp8": 2, "bf16": 2, "fp32": 4, "fp64": 8}


@functools.lru_cache(maxsize=4096)
def _saved_by(layer: LayerSpec, sizes: RankSizes) -> float:
    return layer.saved_per_token(sizes)


@functools.lru_cache(maxsize=4096)
def _saved(kind: UnitKind, sizes: RankSizes, recompute: str) -> float:
    """Bytes for each token that a unit keeps for backward, its input included."""
    spec = kind.spec
    stream = sizes.residual * sizes.itemsize
    if not isinstance(spec, BlockSpec):
        return spec.saved_per_token(sizes)
    around = sum(method.saved_per_token(spec.layer, sizes) for method in methods_of(spec.model))
    if recompute == "full":
        return around + stream
    layers = spec.layers if recompute == "none" else (spec.attention,)
    saved = sum(_saved_by(layer, sizes) + _saved_in_fp8(kind, sizes, layer) for layer in layers)
    return around + spec.saved_per_token(sizes) + saved + (0 if recompute == "none" else stream)


@functools.lru_cache(maxsize=4096)
def _context_cost(kind: UnitKind, context: ContextSizes) -> ContextCost:
    if context.ring == context.ulysses == 1 or not isinstance(kind.spec, BlockSpec):
        return ContextCost()
    return kind.spec.attention.context_cost(context)


def _saved_in_fp8(kind: UnitKind, sizes: RankSizes, layer: LayerSpec) -> float:
    """An fp8 matmul keeps a byte of each input in place of two. Attention still keeps its own output."""
    matmuls = {matrix.joined or matrix.name: matrix for matrix in kind.in_fp8 if matrix.layer == layer.name}
    if isinstance(layer, MixerSpec) and (own := layer.saved_in_fp8([*matmuls.values()], sizes)) is not None:
        return own
    change = 0.0
    for spec in matmuls.values():
        if spec.axes[-1] in ("dim", "latent"):
            change -= 0 if sizes.splits_tokens else spec.shape[-1]  # a gathered input is kept as it came
        else:
            change += (1 if spec.axes[-1] == "heads" else -1) * spec.shape[-1] / sizes.tp
    return change


@functools.lru_cache(maxsize=4096)
def _muon_space(rank: Footprint, ranks: int, stacks: bool) -> float:
    """Elements, in a pipeline stage of this many ranks. A GPU iterates on `stacks` of equal matrices."""
    owned: Counter[tuple[int, int]] = Counter()
    for bucket, count in rank.buckets.items():
        for short, long, matrices in bucket.matrices:
            owned[short, long] += count * matrices
    if not owned:
        return 0
    short, long = max(owned, key=math.prod)
    largest = short * long
    iterating = 2 * short * long + 3 * short * short
    if stacks:
        for (short, long), count in owned.items():
            stacked = min(math.ceil(count / ranks), max(STACK_ELEMENTS // (short * long), 1))
            iterating = max(iterating, stacked * max(3 * short * long, short * long + 5 * short * short))
    there, _, back, _ = muon_elements(rank, ranks)
    if not there:
        return iterating
    gathered = max(largest, min(there, ROUND_ELEMENTS))
    rounds = math.ceil(there / gathered)
    packed = 1 - 1 / ranks  # what a rank would send to itself is copied directly
    arriving = gathered + packed * (gathered + there / rounds)
    leaving = packed * (gathered + back / rounds)
    if rounds == 1:
        return max(arriving, gathered + max(iterating, leaving))
    return gathered + arriving + iterating + (leaving if rounds > 2 else 0)


class Estimate:
    """`train.precision=auto` counts as bf16 on "cuda", and as fp32 on "cpu"."""

    def __init__(
        self, config: Config, world_size: int, device: str = "cpu", footprints: Footprints | None = None
    ) -> None:
        self.config = config
        self.device = device
        self.schedule = schedule_of(config)
        self.ulysses = ulysses_size(config)
        self.mesh = mesh = Mesh.of(config, world_size)
        footprints = footprints or Footprints(config)
        self.ranks = footprints.of(config, mesh)  # by pipeline rank
        model = config.model
        train = config.train
        self.itemsize = WIDTHS.get(train.precision, 2 if device == "cuda" else 4)  # bytes an element
        self.sum_itemsize = max(4, self.itemsize)

        # The stage with the most tokens in a step, counted in the longest sequences.
        starts = (1, *(stage.start for stage in config.data.stages))
        longest = max(config.data.seq_lens)
        most = max(global_batch(config, step) * sequence_length(config, step) for step in starts)
        self.global_rows = math.ceil(most / longest)
        self.rows = len(share(self.global_rows, mesh.dp, 0))
        self.micro_batches = math.ceil(self.rows / train.micro_batch_size)
        self.positions = padded_length(longest, config, mesh) // mesh.cp
        self.tokens = math.ceil(self.rows / self.micro_batches) * self.positions  # of one micro-batch
        self.splits_tokens = mesh.tp > 1 and config.parallel.sequence
        self.residual = model.dim / (mesh.tp if self.splits_tokens else 1)  # elements for each token
        self.padding = dispatch.padding(config, device)
        self.sizes = RankSizes(
            mesh.tp, self.splits_tokens, self.residual, self.itemsize, self.sum_itemsize, mesh.cp, longest
        )._replace(expert_padding=self.padding, fp8_experts=footprints.fp8_experts)
        self.streams = footprints.streams
        self._sums_over_cp = mesh.cp > 1 and footprints.sums_over_sequences
        self.expert_chunks = dispatch.chunk_count(config, self.tokens) if mesh.ep > 1 else 1
        self.context = ContextSizes(
            tp=mesh.tp,
            ulysses=self.ulysses,
            ring=mesh.cp // self.ulysses,
            positions=self.positions,
            forward_passes=2 if train.recompute == "full" else 1,
            itemsize=self.itemsize,
            sum_itemsize=self.sum_itemsize,
        )
        self.teacher: TeacherCosts | None = None
        if teacher := teacher_config(config):
            self.teacher = TeacherCosts(Estimate(teacher, world_size, device, footprints.teacher))

    def memory(self, pp_rank: int = 0) -> dict[str, int]:
        """Bytes by kind. Their sum is the peak: `buffers` is whatever else is alive at that moment."""
        rank = self.ranks[pp_rank]
        weights = gradients = state = 0.0
        for bucket, count in rank.buckets.items():
            held = bucket.shard if self._transient(bucket) else bucket.whole
            held += bucket.whole if self._transient(bucket) and self.mesh.pp > 1 else 0
            # Gathers in fp8 need a shard in bf16 and one in fp8, and no whole in bf16.
            own = 3 * bucket.shard if bucket.gathered_in_fp8 else held * self._width(bucket)
            weights += count * (own + self._code(bucket))
            weights += 0 if self._transient(bucket) and self.mesh.pp == 1 else count * 2 * bucket.in_fp8
            gradients += 0 if bucket.frozen else count * held * self.sum_itemsize
            state += count * self._state(bucket)
        state -= self.offloaded(pp_rank)
        weights += self.teacher.weights(pp_rank) if self.teacher else 0
        activations = self._activations(rank)
        if (
            pp_rank < self.mesh.pp - 1 and self.micro_batches <= self.mesh.pp - pp_rank
        ):  # no forward pass meets the whole gradients
            whole = sum(
                count * bucket.whole
                for bucket, count in rank.buckets.items()
                if self._transient(bucket) and not bucket.frozen
            )
            gradients -= min(whole * self.sum_itemsize, activations / self.micro_batches)
        muon = _muon_space(rank, self.mesh.size // self.mesh.pp, self.device == "cuda") * self.itemsize
        buffers = max(self._work_space(rank, activations), max(muon, self._streaming(rank)) - activations)
        kinds = {"weights": weights, "gradients": gradients, "optimizer": state, "activations": activations}
        kinds |= {"buffers": buffers, "communicators": 0}
        if self.device == "cuda":
            mixers = (kind.spec.attention for kind in rank.units if isinstance(kind.spec, BlockSpec))
            gathers_over_cp = any(mixer.gathers_over_cp for mixer in mixers)
            whole_cp = self._sums_over_cp or gathers_over_cp
            in_bf16 = self.config.parallel.reduce_dtype == "bf16"
            groups = communicators(self.mesh, rank, self.ulysses, whole_cp, in_bf16)
            kinds["communicators"] = communicator_bytes(groups)
        return {kind: round(size) for kind, size in kinds.items()}

    def offloaded(self, pp_rank: int = 0, frozen_too: bool = True) -> int:
        """Bytes of state that rest in the host's memory. What is not frozen travels in every step."""
        if self.config.parallel.offload == "none":
            return 0
        buckets = self.ranks[pp_rank].buckets
        return round(
            sum(buckets[each] * self._state(each) for each in buckets if frozen_too or not each.frozen)
        )

    def _state(self, bucket: BucketSize) -> float:
        """Bytes of its slots, and of master weights that are not the weights themselves."""
        master = bucket.shard if self._width(bucket) < self.sum_itemsize else 0
        return (master + bucket.slots) * self.sum_itemsize

    def _streaming(self, rank: Footprint) -> float:
        """Three buckets' offloaded state is on the device at once. Blocks lie between the two ends."""
        if self.config.parallel.offload == "none":
            return 0
        blocks = [bucket.streamed for kind in rank.units if kind.name == "block" for bucket in kind.buckets]
        largest = max(bucket.streamed for bucket in rank.buckets)
        return (largest + 2 * max(blocks, default=0)) * self.sum_itemsize

    def _transient(self, bucket: BucketSize) -> bool:
        return self.config.parallel.shard == "parameters" and bucket.shards > 1

    def _width(self, bucket: BucketSize) -> int:
        return self.sum_itemsize if bucket.full_precision else self.itemsize

    def _code(self, bucket: BucketSize) -> int:
        """The bytes of its shard in `parallel.compress_gathers`'s code, if it has one."""
        is_coded = self.config.parallel.compress_gathers and self._width(bucket) == 2 and bucket.shards > 1
        is_coded = is_coded and not bucket.gathered_in_fp8 and not self._stays_gathered(bucket)
        return sum(code_sizes(bucket.shard)) if is_coded else 0

    def _stays_gathered(self, bucket: BucketSize) -> bool:
        return bucket.frozen and not self._transient(bucket)

    def is_rounded(self, bucket: BucketSize) -> bool:
        """Whether its gradients travel in bf16."""
        return self.config.parallel.reduce_dtype == "bf16" and not bucket.full_precision

    def _gradient_width(self, bucket: BucketSize) -> int:
        """The bytes in which an element of its gradient travels."""
        return 0 if bucket.frozen else 2 if self.is_rounded(bucket) else self.sum_itemsize

    def is_recomputed(self, layer: LayerSpec) -> bool:
        recompute = self.config.train.recompute
        if isinstance(layer, FeedForwardSpec):
            return recompute != "none"
        return recompute == "full" and isinstance(layer, MixerSpec | BlockSpec)

    def hidden(self, kind: UnitKind) -> float:
        """The feed-forward layer's hidden elements for each token."""
        return kind.spec.feed_forward.width / self.mesh.tp if isinstance(kind.spec, BlockSpec) else 0

    def _kept(self, kind: UnitKind, recompute: str) -> float:
        """Bytes for each token that a unit keeps for backward."""
        if not kind.has_backward:
            return 0
        saved = _saved(kind, self.sizes, recompute)
        return saved if recompute == "full" else saved + self.context_cost(kind).ring_saved

    def context_cost(self, kind: UnitKind) -> ContextCost:
        return _context_cost(kind, self.context)

    def _activations(self, rank: Footprint, at_head: bool = False) -> float:
        """At their peak, or the most that the head's forward pass meets."""
        pp = self.mesh.pp
        count = self.micro_batches
        recompute = self.config.train.recompute
        output = self.streams * self.residual * self.itemsize if pp > 1 else 0
        sizes = [
            output + sum(self._kept(kind, recompute) * n for kind, n in stage.items())
            for stage in rank.stages
        ]
        if self.ulysses > 1 and recompute != "full":
            for index, stage in enumerate(rank.stages):
                sizes[index] += sum(self.context_cost(kind).ulysses_saved * n for kind, n in stage.items())
        if self.schedule != "1f1b":
            sizes += [sum(deferred_bytes(kind, self.sizes) * n for kind, n in s.items()) for s in rank.stages]
            # The work space already has the operands of the block that backward is in.
            sizes.append(min(self._kept(k, recompute) - deferred_bytes(k, self.sizes) for k in rank.units))
        moments = in_flight(rank.pp_rank, pp, len(rank.stages), min(count, 4 * pp), self.schedule, at_head)
        return self.tokens * max(sum(map(operator.mul, held, sizes)) for held in moments)

    def _whole(self, buckets: Iterable[BucketSize], weights: bool, gradients: bool) -> float:
        """What `shard=parameters` holds of these buckets only while they are in use."""
        if self.mesh.pp > 1:
            return 0
        total = 0
        for bucket in filter(self._transient, buckets):
            if weights and bucket.gathered_in_fp8:
                total += bucket.whole
            elif weights:
                total += bucket.whole * self._width(bucket) + gradients * 2 * bucket.in_fp8
            if gradients and not bucket.frozen:
                total += bucket.whole * self.sum_itemsize
        return total

    def _reducing(self, buckets: Iterable[BucketSize]) -> float:
        """Gradients on their way out. gloo receives every peer's part before it adds them up."""
        buckets = [bucket for bucket in buckets if not bucket.frozen]
        # In bf16, what is sent and what arrives take two bytes each. A transient whole is freed for them.
        rounded = sum(
            4 * bucket.whole * (bucket.shards > 1 or bucket.replicas > 1) * (not self._transient(bucket))
            for bucket in filter(self.is_rounded, buckets)
        )
        arriving = sum(
            bucket.shard * (bucket.shards - 1) * (self.device == "cpu")
            + bucket.shard * (self._transient(bucket) and self.micro_batches > 1)
            for bucket in buckets
        )
        return rounded + arriving * self.sum_itemsize + self._whole(buckets, False, True)

    def _work_space(self, rank: Footprint, activations: float) -> float:
        """The most that one unit needs beyond the saved activations."""
        model = self.config.model
        recompute = self.config.train.recompute
        tokens = self.tokens
        ends = {kind.name: kind.buckets for kind in rank.units if kind.name in ("embedding", "head")}
        stream = tokens * self.residual * self.itemsize
        p2p = 4 * self.streams * stream if self.mesh.pp > 1 else 0
        needs = []
        if teacher := self.teacher:  # it runs before its micro-batch has any activations
            p2p += 2 * teacher.stream if self.mesh.pp > 1 else 0
            held = min(self.micro_batches, self.mesh.pp - rank.pp_rank) * len(rank.stages)
            needs.append(teacher.work_space(rank.pp_rank) - activations / held)
        if "head" in ends:
            vocabulary = math.ceil(model.vocabulary / self.mesh.tp)
            logits = min(tokens * (2 if teacher else 1), HEAD_CHUNK_TOKENS[self.device]) * vocabulary
            logits = 3 * tokens * vocabulary if self.config.train.kernels == "reference" else logits
            head = (logits + tokens * model.dim) * self.itemsize + self._whole(ends["head"], True, True)
            head += teacher.at_head(rank.pp_rank) if teacher else 0
            # The logits live only in forward, and the activations may peak later.
            needs.append(head + self._activations(rank, at_head=True) - activations)
        for kind in rank.units:
            if kind.name in ends:
                continue
            again = (self._kept(kind, "none") - self._kept(kind, recompute)) * tokens
            flowing = 2 * self.hidden(kind)
            routed = kind.spec.feed_forward.routed_copies if isinstance(kind.spec, BlockSpec) else 0
            if self.mesh.ep > 1:  # what arrives, and its sorted copy
                flowing += 2 * routed * model.routed_dim * self.padding
            else:  # the gradient of the experts' results
                flowing = max(flowing, routed * model.routed_dim)
            flowing += 2 * model.dim if self.splits_tokens else 0
            unit_bytes = again + stream + tokens * max(flowing * self.itemsize, self._mixer_work_space(kind))
            unit_bytes += 2 * self._whole(kind.buckets, True, False) + self._whole(kind.buckets, False, True)
            # The unit before it in backward is being reduced meanwhile, and has given up its activations.
            before = ends.get("head", kind.buckets)
            freed = (self.residual + model.dim) * self.itemsize * tokens if "head" in ends else 0
            needs.append(unit_bytes - freed + self._reducing(before))
            needs.append(
                unit_bytes - freed - self._kept(kind, recompute) * tokens + self._reducing(kind.buckets)
            )
            if "embedding" in ends:
                last = self._whole(ends["embedding"], True, True) + self._reducing(kind.buckets)
                needs.append(max(last, self._reducing(ends["embedding"])) + stream - activations)
        return p2p + max(needs)

    def _mixer_work_space(self, kind: UnitKind) -> float:
        """Bytes for each token. By then the feed-forward layer has given up its activations."""
        if not isinstance(kind.spec, BlockSpec):
            return 0
        needed = kind.spec.attention.work_space(self.config, self.device, self.sizes, self.positions)
        needed += 2 * self.config.model.dim * self.itemsize  # the gradients of its input and output
        return needed - _saved_by(kind.spec.feed_forward, self.sizes)

    def sent(self, pp_rank: int = 0, busiest: bool = False) -> dict[str, int]:
        """Bytes in one step, by axis. Muon's differ from rank to rank: the mean, or else the most."""
        mean, most = muon_sent(self.config, self.mesh, self.ranks[pp_rank])
        return self.sent_in_passes(pp_rank) | {"muon": round((most if busiest else mean) * self.itemsize)}

    def sent_in_passes(self, pp_rank: int) -> dict[str, int]:
        """A ring collective among n ranks sends (n - 1) / n of the whole."""
        rank = self.ranks[pp_rank]
        mesh = self.mesh
        tokens = max(self.rows, self.micro_batches) * self.positions
        stream = tokens * self.config.model.dim * self.itemsize
        ends = ((pp_rank == 0) + (pp_rank == mesh.pp - 1)) * (2 if self.schedule == "zbv" else 1)
        dispatched = sum(
            count * self.all_to_all_bytes(kind.spec.feed_forward)
            for kind, count in rank.units.items()
            if isinstance(kind.spec, BlockSpec)
        )
        all_to_alls = 4 if self.config.train.recompute == "none" else 6
        between = self.streams * self.residual
        sizes = {
            "dp": sum(count * self._bucket_bytes(bucket, rank) for bucket, count in rank.buckets.items()),
            "tp": self.tp_collectives(rank) * stream * (1 - 1 / mesh.tp),
            "cp": sum(count * self.context_cost(kind).ring_sent for kind, count in rank.units.items())
            * tokens
            + self.ulysses_bytes(rank),
            "pp": (2 * len(rank.stages) - ends) * tokens * between * self.itemsize,
            "ep": all_to_alls * dispatched * tokens,
        }
        teachers = self.teacher.sent(pp_rank) if self.teacher else {}
        return {axis: round(size + teachers.get(axis, 0)) for axis, size in sizes.items()}

    def all_to_all_bytes(self, layer: FeedForwardSpec) -> float:
        """What a rank sends for each token in one of a layer's all-to-alls."""
        elements = layer.routed_copies * self.config.model.routed_dim * self.padding
        return elements * self.itemsize * (1 - 1 / self.mesh.ep)

    def _bucket_bytes(self, bucket: BucketSize, rank: Footprint) -> float:
        gathers = reduces = 1
        if self._transient(bucket) and self.mesh.pp == 1:
            users = {kind.name for kind in rank.units if bucket in kind.buckets}
            reduces = self.micro_batches * max(1, len(users & {"embedding", "head"}))
            # The ends turn round while they still hold their weights.
            gathers = reduces + ("embedding" in users) if users & {"embedding", "head"} else 2 * reduces
            if self.teacher and "embedding" in users:  # its passes lie between two of the student's
                gathers += self.micro_batches - 1
            if not any(kind.has_backward for kind in rank.units if bucket in kind.buckets):
                gathers = self.micro_batches
        sent = gathers * self.gather_bytes(bucket) + reduces * self.reduce_bytes(bucket)
        return sent + self.replica_bytes(bucket)

    def gather_bytes(self, bucket: BucketSize) -> float:
        """What a rank sends in one all-gather of its weights."""
        width = 0 if self._stays_gathered(bucket) else 1 if bucket.gathered_in_fp8 else self._width(bucket)
        return (bucket.shards - 1) * (self._code(bucket) or bucket.shard * width)

    def reduce_bytes(self, bucket: BucketSize) -> float:
        """The same for one reduce-scatter of its gradients."""
        return (bucket.shards - 1) * bucket.shard * self._gradient_width(bucket)

    def replica_bytes(self, bucket: BucketSize) -> float:
        """The same for the step's all-reduce of a shard's gradients among its replicas."""
        return 2 * (1 - 1 / bucket.replicas) * bucket.shard * self._gradient_width(bucket)

    def tp_collectives(self, rank: Footprint) -> float:
        """All-gathers and reduce-scatters of the residual stream in a micro-batch. An all-reduce is two."""
        total = 0.0
        for kind, count in rank.units.items():
            for layer in (kind.spec, *kind.spec.layers) if isinstance(kind.spec, BlockSpec) else [kind.spec]:
                once, again = layer.tp_collectives(self.sizes)
                total += count * (once + again * self.is_recomputed(layer))
        return total

    def ulysses_bytes(self, rank: Footprint) -> float:
        """Sent in a step."""
        if self.ulysses == 1:
            return 0
        tokens = max(self.rows, self.micro_batches) * self.positions
        passes = 3 if self.config.train.recompute == "full" else 2
        per_layer = sum(count * self.context_cost(kind).ulysses_traded for kind, count in rank.units.items())
        return per_layer * tokens * passes * (1 - 1 / self.ulysses)
