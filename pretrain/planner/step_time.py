"""A rough model of a step's time, for ranking layouts.

The constants of computation are fitted to one H100 (docs/measurements.md). Those of links are assumptions.
What overlaps with what does not depend on them, and is tested against the null GPU's clock.
"""

from pretrain.arch.model import why_shapes_vary
from pretrain.comm.devices import Device
from pretrain.config.newton_schulz import coefficients
from pretrain.planner.bucket_time import BucketTimer, Traffic
from pretrain.planner.estimate import Estimate
from pretrain.planner.footprint import Footprint, UnitKind
from pretrain.planner.launches import step_launches
from pretrain.planner.schedules import bubble, exposed_messages
from pretrain.planner.speeds import Speeds
from pretrain.planner.teacher_time import teacher_seconds
from pretrain.planner.unit_time import UnitTime, UnitTimer

BEST_UTILISATION = 0.72  # of the data sheet's FLOP/s, on large matrices
HALF_SPEED_SIZE = {"cuda": 384, "cpu": 16}
SLOWDOWN = {2: 1, 4: 2, 8: 16}  # on a GPU, by bytes an element
USABLE_BANDWIDTH = 0.75


def speeds_of(device: Device, estimate: Estimate) -> Speeds:
    is_gpu = estimate.device == "cuda"
    flops = BEST_UTILISATION * device.bf16_flops / (SLOWDOWN[estimate.itemsize] if is_gpu else 1)
    return Speeds(
        flops=flops,
        link_bandwidth=USABLE_BANDWIDTH * device.link_bandwidth,
        network_bandwidth=USABLE_BANDWIDTH * device.network_bandwidth,
        gpus_per_node=device.gpus_per_node,
        mixing_flops=flops,
        memory_bandwidth=device.memory_bandwidth,
        host_bandwidth=USABLE_BANDWIDTH * device.host_bandwidth,
        half_speed_size=HALF_SPEED_SIZE[estimate.device],
        fp8_speedup=2 if is_gpu else 1,
        latency=10e-6,
        hop=2e-6,
        direct_latency=10e-6,
        launch=60e-6 if is_gpu else 0,  # with the Python around it
        message_launch=2e-6 if is_gpu else 0,
        least_unit=100e-6,
        shares_links=True,
        interference=0.1,
    )


class StepTime:
    def __init__(
        self, estimate: Estimate, speeds: Speeds, times: dict[UnitKind, UnitTime] | None = None
    ) -> None:
        """`times` keeps the units' passes, for layouts in which those are the same."""
        self.estimate = estimate
        self.speeds = speeds
        self.mesh = estimate.mesh
        self._units = UnitTimer(estimate, speeds)
        self._buckets = BucketTimer(estimate, speeds)
        self._replays = estimate.config.train.graph and not why_shapes_vary(estimate.config)
        self._times = {} if times is None else times

    def seconds(self, pp_rank: int) -> dict[str, float]:
        """By phase. `communication` is the part that computation does not hide.

        `compute` includes the time for which an eager step's GPU waits for the host.
        """
        estimate = self.estimate
        rank = estimate.ranks[pp_rank]
        count = estimate.micro_batches
        for kind in rank.units.keys() - self._times.keys():
            self._times[kind] = self._units.time(kind)

        compute = deferred = exposed = communicating = 0.0
        for kind, units in rank.units.items():
            time = self._times[kind]
            deferred += count * units * time.deferred
            for timeline in time.forward, time.backward:
                compute += count * units * timeline.computing
                exposed += count * units * timeline.exposed
                communicating += count * units * timeline.communicating
        compute += deferred
        if estimate.teacher:
            teaching, traffic = teacher_seconds(estimate.teacher.estimate, self.speeds, pp_rank)
            compute += teaching
            exposed += traffic.exposed
            communicating += traffic.total
        exposed_in_units = exposed

        transforming = self._muon_flops(rank) / self.speeds.flops
        for traffic in (
            self._buckets.shards(rank, self._times),
            self._buckets.replicas(rank, self._times),
            self._buckets.muon(rank, transforming),
            self._pipeline(rank),
        ):
            exposed += traffic.exposed
            communicating += traffic.total
        optimizer = self._optimizer_seconds(rank, transforming)
        compute += self._waiting_for_the_host(rank, compute + exposed + optimizer)

        work = compute + exposed_in_units
        waits = bubble(self.mesh.pp, len(rank.stages), count, estimate.schedule, work, deferred)
        waits += 2 * (self.mesh.pp - 1) * self._message_seconds()  # to the last stage, and back
        compute += self.speeds.interference * (communicating - exposed)
        return {"compute": compute, "communication": exposed, "bubble": waits, "optimizer": optimizer}

    def _waiting_for_the_host(self, rank: Footprint, busy: float) -> float:
        """The host runs ahead of the GPU, so the slower of the two sets the pace."""
        if self._replays:
            return 0
        teacher = self.estimate.teacher
        launching = 0.0
        for model in [self.estimate, teacher.estimate] if teacher else [self.estimate]:
            kernels, messages = step_launches(model, model.ranks[rank.pp_rank])
            launching += kernels * self.speeds.launch + messages * self.speeds.message_launch
        return max(0, launching - busy)

    def _message_seconds(self) -> float:
        estimate = self.estimate
        size = estimate.tokens * estimate.streams * estimate.residual * estimate.itemsize
        return self.speeds.direct(size, self.mesh.size)

    def _pipeline(self, rank: Footprint) -> Traffic:
        if self.mesh.pp == 1:
            return Traffic(0, 0)
        count = self.estimate.micro_batches
        exposed = exposed_messages(self.mesh.pp, len(rank.stages), count, self.estimate.schedule)
        total = max(exposed, 2 * len(rank.stages) * count)
        return Traffic(exposed * self._message_seconds(), total * self._message_seconds())

    def _muon_flops(self, rank: Footprint) -> float:
        optim = self.estimate.config.optim
        iterations = len(coefficients(optim.ns_preset, optim.ns_iterations))
        costs = [
            (iterations * short * short * (2 * long + 4 * short), matrices * count)
            for bucket, count in rank.buckets.items()
            for short, long, matrices in bucket.matrices
        ]
        shared_out = sum(cost * count for cost, count in costs) * self.mesh.pp / self.mesh.size
        return max([shared_out, *(cost for cost, _ in costs)])

    def _optimizer_seconds(self, rank: Footprint, transforming: float) -> float:
        elements = sum(bucket.shard * count for bucket, count in rank.buckets.items() if not bucket.frozen)
        updating = 8 * elements * self.estimate.sum_itemsize / self.speeds.memory_bandwidth
        # Offloaded state arrives and leaves at once, beside the update.
        streaming = self.estimate.offloaded(rank.pp_rank, frozen_too=False) / self.speeds.host_bandwidth
        return transforming + max(updating, streaming)
