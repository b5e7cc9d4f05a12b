"""One bucket on one rank: flat weights and gradients, this rank's shard of them, and their collectives."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pretrain import kernels
from pretrain.arch.specs import Shape
from pretrain.comm.coding import encode_
from pretrain.comm.group import Pending
from pretrain.comm.host_link import host_zeros
from pretrain.comm.rounded import all_gather_in_bf16, reduce_scatter_in_bf16
from pretrain.comm.world import World
from pretrain.engine.pieces import Shard
from pretrain.sharding.code_layout import code_sizes
from pretrain.sharding.cuts import joined_sets
from pretrain.sharding.plan import BucketPlan, Plan

if TYPE_CHECKING:
    from pretrain.engine.fp8_gathers import Fp8Shard


class Bucket:
    """`weights` and `gradients` are whole. `master` and `gradient` are this rank's shard.

    Normally the shards are views into the whole, and the collectives work in place. With
    `shard=parameters` the bucket is *transient*: the whole has memory only while a unit needs it.
    A *frozen* bucket has no gradients. Unless it is transient, it is gathered only after it is loaded.
    """

    def __init__(
        self, plan: Plan, bucket: BucketPlan, world: World, dtype: torch.dtype, keeps_master: bool = True
    ) -> None:
        """Weights that are never trained or saved need no master: their shards are then in `dtype`."""
        self.sharers = world.group("shard", plan.shard_groups(bucket))
        self._replicas = world.group("replica", plan.replica_groups(bucket))
        self.units = bucket.units
        self.frozen = bucket.frozen
        self.spans_stages = len(bucket.split.pp_ranks) > 1
        self.transient = plan.config.parallel.shard == "parameters" and self.sharers.size > 1
        self.stays_gathered = self.frozen and not self.transient
        self.in_fp8 = bucket.in_fp8 and self.transient
        self.fp8_shard: Fp8Shard | None = None  # while it is set, gathers fill `casts` and not the weights
        # A routing bias's gradient is a count, of which the sign decides.
        self._reduces_in_bf16 = plan.config.parallel.reduce_dtype == "bf16" and not bucket.full_precision
        self.parameters: dict[str, nn.Parameter] = {}
        self.joined: dict[tuple[str, ...], nn.Parameter] = {}  # weights that lie end to end, as one
        self.casts: dict[object, Any] = {}  # its weights in fp8, for as long as a step uses them
        self.shards: list[Shard] = []
        self.code: Tensor | None = None  # of this rank's shard, with `parallel.compress_gathers`
        self.code_fits = False  # on all ranks
        if plan.mesh.place(world.rank).pp in bucket.split.pp_ranks:
            self._allocate(plan, bucket, world, dtype, keeps_master)

    def _allocate(
        self, plan: Plan, bucket: BucketPlan, world: World, dtype: torch.dtype, keeps_master: bool
    ) -> None:
        cuts = plan.cuts(bucket, world.rank)
        index = plan.shard_index(bucket, world.rank)
        sum_dtype = torch.promote_types(dtype, torch.float32)
        length = cuts.shard_length
        dtype = sum_dtype if bucket.full_precision else dtype
        self._weights = torch.zeros(length * self.sharers.size, dtype=dtype, device=world.device)
        self._gradients = self._weights.new_zeros(0 if self.frozen else len(self._weights), dtype=sum_dtype)
        local = slice(index.shard * length, (index.shard + 1) * length)
        self.published = self._weights[local].clone() if self.transient else self._weights[local]
        self._gradient = self._gradients[local].clone() if self.transient else self._gradients[local]
        if dtype == sum_dtype or not keeps_master:
            self._master = self.published
        elif plan.config.parallel.offload == "optimizer":
            (self._master,) = host_zeros([(length,)], sum_dtype, world.device)
        else:
            self._master = self.published.to(sum_dtype)
        primary = index.replica == plan.primary(bucket)
        gathers_bf16_often = self.sharers.size > 1 and not self.stays_gathered and not self.in_fp8
        if plan.config.parallel.compress_gathers and dtype == torch.bfloat16 and gathers_bf16_often:
            self.code = self._weights.new_empty(sum(code_sizes(length)), dtype=torch.uint8)

        for spec in bucket.specs:
            box = cuts.boxes[spec.name]
            offset = cuts.offsets[spec.name]
            self.parameters[spec.name] = self._parameter(offset, box.shape)
            if span := cuts.span(spec.name, index.shard):
                at = slice(offset + span.start - local.start, offset + span.stop - local.start)
                boxes = cuts.state_boxes(spec.name, index.shard)
                bf16_copy = None if self._master is self.published else self.published[at]
                self.shards.append(
                    Shard(spec, boxes, primary, self._master[at], self._gradient[at], bf16_copy)
                )
        for names in (names for names in joined_sets(bucket.specs) if len(names) > 1):
            shapes = [cuts.boxes[name].shape for name in names]
            rows = sum(shape[0] for shape in shapes)
            self.joined[names] = self._parameter(cuts.offsets[names[0]], (rows, *shapes[0][1:]))
        self.mark_stale()
        self.reset()

    def _parameter(self, offset: int, shape: Shape) -> nn.Parameter:
        parameter = nn.Parameter(self._weights.new_empty(0), requires_grad=not self.frozen)
        at = slice(offset, offset + math.prod(shape))
        # Through `.data`, so that autograd does not take a gather for a change of the weights.
        parameter.data = self._weights[at].view(shape)
        if not self.frozen:
            parameter.grad_dtype = self._gradients.dtype
            parameter.grad = self._gradients[at].view(shape)
        return parameter

    def copy_master_to_params(self) -> None:
        """The master weights were written from outside."""
        self.published.copy_(self._master.to(self.published.device))
        self.mark_stale()

    def mark_stale(self) -> None:
        self._gathered = False

    def reset(self) -> None:
        """Forget all that is under way. A graph must hold every gather, and its capture may end halfway."""
        self._gathering, self._reducing = Pending(), Pending()
        self._gathered = self._gathered and self.stays_gathered
        self._summing = self._has_gradient = False
        self.casts.clear()
        self._resize(self._weights, False)
        self._resize(self._gradients, False)

    def counted_gradients(self) -> list[Tensor]:
        """This rank's part of the gradient norm. The gaps between tensors are zero, so one span may serve."""
        if self.frozen:
            return []
        counted = [shard.gradient for shard in self.shards if shard.primary and shard.spec.kind != "balance"]
        return [self._gradient] if counted and len(counted) == len(self.shards) else counted

    def encode(self) -> Tensor:
        """Returns whether the code overflowed."""
        assert self.code is not None
        return encode_(self.code, self.published)

    def start_gather(self) -> None:
        if self._gathered:
            return
        self._gathered = True
        if self.fp8_shard:
            self._gathering = self.fp8_shard.start_gather()
            return
        self._resize(self._weights, True)
        if self.code is not None and self.code_fits:
            self._gathering = self._gather_codes(self.code)
        else:
            self._gathering = self.sharers.all_gather(self._weights, self.published)

    def _gather_codes(self, local: Tensor) -> Pending:
        codes = local.new_empty(self.sharers.size, len(local))
        arrival = self.sharers.all_gather(codes, local)

        def finish() -> None:
            arrival.wait()
            kernels.decode_weights_(self._weights.view(torch.int16).view(len(codes), -1), codes)

        return Pending(finish)

    def wait_for_weights(self, for_backward: bool = False) -> None:
        self.start_gather()
        self._gathering.wait()
        if for_backward and self.fp8_shard:
            self.fp8_shard.add_transposes()

    def release_weights(self) -> None:
        self.casts.clear()
        if self.transient:
            self._gathered = False
            self._resize(self._weights, False)

    def open_gradients(self) -> None:
        """Autograd is about to add to them."""
        if not self._summing:
            self.finish_reduce()
            self._summing = True
            self._resize(self._gradients, True)
            self._gradients.zero_()

    def start_reduce(self, last: bool) -> None:
        """Sum the sharers' gradients into the shards. After the step's `last` time, sum the replicas too."""
        adding = self._has_gradient
        self._has_gradient = not last
        self._summing = False
        arriving = torch.empty_like(self._gradient) if adding else self._gradient
        if self._reduces_in_bf16 and self.sharers.size > 1:
            scattering = reduce_scatter_in_bf16(self.sharers, arriving, self._gradients)
            self._resize(self._gradients, False)
        else:
            scattering = self.sharers.reduce_scatter(arriving, self._gradients)

        def finish() -> None:
            scattering.wait()
            self._resize(self._gradients, False)
            if adding:
                self._gradient += arriving
            if last:
                self._reducing = self._sum_replicas()

        self._reducing = Pending(finish)
        if self.sharers.size == 1:
            self.advance_reduce()

    def _sum_replicas(self) -> Pending:
        """In bf16 an all-reduce is taken apart, so that the sum between its two halves can be in fp32."""
        replicas = self._replicas
        if not self._reduces_in_bf16 or replicas.size == 1:
            return replicas.all_reduce(self._gradient)
        part = self._gradient.new_empty(math.ceil(len(self._gradient) / replicas.size))
        scattering = reduce_scatter_in_bf16(replicas, part, self._gradient)

        def gather() -> None:
            scattering.wait()
            self._reducing = all_gather_in_bf16(replicas, self._gradient, part)

        return Pending(gather)

    @property
    def holds_bf16_buffers(self) -> bool:
        """Whether a reduction is under way that takes memory beyond the bucket's own."""
        return self._reduces_in_bf16 and self._reducing.in_flight

    def advance_reduce(self) -> None:
        """Wait for the collective in flight, and start the one that follows it, if any."""
        self._reducing.wait()

    def finish_reduce(self) -> None:
        while self._reducing.in_flight:
            self.advance_reduce()

    def _resize(self, whole: Tensor, full: bool) -> None:
        """Views of the bucket, and tensors that autograd has saved, stay valid across this."""
        if self.transient:
            whole.untyped_storage().resize_(whole.nbytes if full else 0)
