"""Each rank's matrix speed and bandwidth, beside the others'."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from pretrain.comm.devices import recognise
from pretrain.comm.group import Group, Pending
from pretrain.comm.world import World
from pretrain.doctor import replay
from pretrain.doctor.runner import EXCLUDE, CheckRunner, Values
from pretrain.kernels.peak import device_name, measured_flops, synchronize

# A rank is slow below this share of the median. CPUs are shared, and so vary more.
SLOW_MATMULS = {"cuda": 0.8, "cpu": 0.4}
SLOW_LINK = {"cuda": 0.5, "cpu": 0.1}
OF_DATA_SHEET = 0.4
ELEMENTS = {"cuda": 2**26, "cpu": 2**19}  # of float32, in a message
TURNS = 3
REPEATS = 4
WITHIN = "GB/s within the node"
ACROSS = "GB/s to other nodes"
_NETWORK = "Run again with NCCL_DEBUG=INFO, and check GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."


def matrix_speed(runner: CheckRunner) -> None:
    def look() -> Values | None:
        if not (device := runner.device):
            return None
        if runner.size > 1:  # the same on any node, however many ranks share it
            torch.set_num_threads(1)
        flops = measured_flops(device, torch.bfloat16)
        known = recognise(device_name(device)) if device.type == "cuda" else None
        if known and flops < OF_DATA_SHEET * known.bf16_flops:
            runner.report(
                f"It reaches {flops / known.bf16_flops:.0%} of the {known.name}'s data sheet.",
                f"`nvidia-smi -q -d PERFORMANCE,PIDS` shows throttling and other processes. {EXCLUDE}",
            )
        return {"TFLOP/s": flops / 1e12}

    runner.run_on_all_ranks(look)
    _report_slow_ones(runner, "TFLOP/s", SLOW_MATMULS)


def collectives(runner: CheckRunner) -> None:
    """An all-reduce is as slow on every rank, so pairs find the slow one: it is slow with every partner."""
    links = _Links(runner)
    pairs = [functools.partial(links.pairs, way) for way in (WITHIN, ACROSS)]
    eager: list[Callable[[], Values | None]] = [links.join, links.all_reduce, *pairs]
    steps = [(step, _NETWORK) for step in eager]
    steps += [(links.capture_graph, replay.ADVICE), (links.replay_graph, replay.ADVICE)]
    for step, advice in steps:
        try:
            runner.run_on_all_ranks(step, advice)
        finally:  # one rank that fails or dies holds up all the others
            runner.problems = [
                problem for problem in runner.problems if not problem.may_be_anothers
            ] or runner.problems
        if runner.broadcast(bool(runner.problems)):
            return
    runner.run_on_all_ranks(links.world.leave)
    for way in (WITHIN, ACROSS):
        _report_slow_ones(runner, way, SLOW_LINK)


class _Links:
    world: World
    group: Group

    def __init__(self, runner: CheckRunner) -> None:
        self.runner = runner
        self._captured: replay.CapturedCollectives | None = None

    def join(self) -> None:
        self.world = world = World.join(self.runner.patience)  # at its limit, NCCL ends the process
        places = world.host.gather_json([self.runner.node, world.local_rank])
        self.peers = {
            way: [rank for rank, place in enumerate(places) if place[part] == places[world.rank][part]]
            for part, way in enumerate((WITHIN, ACROSS))
        }
        self.group = world.group("doctor", [list(range(world.size))])
        self.sent, self.received = torch.zeros(2, ELEMENTS[world.device.type], device=world.device)

    def all_reduce(self) -> Values:
        size = self.world.size
        speed = self._speed(lambda: self.group.all_reduce(self.sent))
        self.group.all_reduce(self.received.fill_(self.world.rank % 2)).wait()
        if not (self.received == size // 2).all():
            self.runner.report("An all-reduce gave it a wrong sum.")
        return {"GB/s in an all-reduce": speed * 2 * (size - 1) / size}

    def pairs(self, way: str) -> Values:
        """Neighbours meet, as cards may be bridged in pairs. Then in turn k the i-th meets the (k - i)-th."""
        peers = self.peers[way]
        speeds = []
        position = peers.index(self.world.rank)
        for at in (
            min(position ^ 1, len(peers) - 1),
            *((turn - position) % len(peers) for turn in range(TURNS)),
        ):
            partner = peers[at]
            if partner != self.world.rank:
                ends = [(partner, self.sent)], [(partner, self.received)]
                speeds.append(self._speed(functools.partial(self.group.exchange, *ends)))
        return {way: max(speeds)} if speeds else {}

    def capture_graph(self) -> None:
        if replay.can_replay(self.world):
            self._captured = replay.CapturedCollectives(self.runner, self.world, len(self.sent))

    def replay_graph(self) -> Values | None:
        return self._captured.check_replays() if self._captured else None

    def _speed(self, start: Callable[[], Pending]) -> float:
        """The best of a few. The first also waits for the partner, and connects."""
        seconds = []
        for _ in range(REPEATS):
            began = time.perf_counter()
            start().wait()
            synchronize(self.world.device)
            seconds.append(time.perf_counter() - began)
        return self.sent.nbytes / min(seconds) / 1e9


def _report_slow_ones(runner: CheckRunner, key: str, shares: dict[str, float]) -> None:
    by_rank = {rank: values[key] for rank, values in runner.values.items() if key in values}
    share = shares[runner.device.type if runner.device else "cpu"]
    usual = statistics.median_high(by_rank.values()) if by_rank else 0
    for rank in (rank for rank, speed in by_rank.items() if speed < share * usual):
        runner.report(f"It reaches {by_rank[rank]:.3g} {key}, and the others {usual:.3g}.", rank=rank)
