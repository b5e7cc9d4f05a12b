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
from pretrain.doctor.visit import EXCLUDE, Values, Visit
from pretrain.kernels.peak import device_name, measured_flops, synchronize

# A rank is slow below this share of the median. CPUs are shared, and so vary more.
SLOW_PRODUCTS = {"cuda": 0.8, "cpu": 0.4}
SLOW_LINK = {"cuda": 0.5, "cpu": 0.1}
OF_DATA_SHEET = 0.4
ELEMENTS = {"cuda": 2**26, "cpu": 2**19}  # of float32, in a message
TURNS, REPEATS = 3, 4
WITHIN, ACROSS = "GB/s within the node", "GB/s to other nodes"
_NETWORK = "Run again with NCCL_DEBUG=INFO, and check GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."


def matrix_speed(visit: Visit) -> None:
    def look() -> Values | None:
        if not (device := visit.device):
            return None
        if visit.size > 1:  # the same on any node, however many ranks share it
            torch.set_num_threads(1)
        flops = measured_flops(device, torch.bfloat16)
        known = recognise(device_name(device)) if device.type == "cuda" else None
        if known and flops < OF_DATA_SHEET * known.bf16_flops:
            visit.blame(
                f"It reaches {flops / known.bf16_flops:.0%} of the {known.name}'s data sheet.",
                f"`nvidia-smi -q -d PERFORMANCE,PIDS` shows throttling and other processes. {EXCLUDE}",
            )
        return {"TFLOP/s": flops / 1e12}

    visit.ask(look)
    _blame_slow_ones(visit, "TFLOP/s", SLOW_PRODUCTS)


def collectives(visit: Visit) -> None:
    """An all-reduce is as slow on every rank, so pairs find the slow one: it is slow with every partner."""
    links = _Links(visit)
    pairs = [functools.partial(links.pairs, way) for way in (WITHIN, ACROSS)]
    eager: list[Callable[[], Values | None]] = [links.join, links.all_reduce, *pairs]
    steps = [(step, _NETWORK) for step in eager]
    steps += [(links.capture_graph, replay.ADVICE), (links.replay_graph, replay.ADVICE)]
    for step, advice in steps:
        try:
            visit.ask(step, advice)
        finally:  # one rank that fails or dies holds up all the others
            visit.problems = [each for each in visit.problems if not each.may_be_anothers] or visit.problems
        if visit.tell(bool(visit.problems)):
            return
    visit.ask(links.world.leave)
    for way in (WITHIN, ACROSS):
        _blame_slow_ones(visit, way, SLOW_LINK)


class _Links:
    world: World
    group: Group

    def __init__(self, visit: Visit) -> None:
        self.visit = visit
        self._captured: replay.CapturedCollectives | None = None

    def join(self) -> None:
        self.world = world = World.join(self.visit.patience)  # at its limit, NCCL ends the process
        places = world.host.gather_json([self.visit.node, world.local_rank])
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
            self.visit.blame("An all-reduce gave it a wrong sum.")
        return {"GB/s in an all-reduce": speed * 2 * (size - 1) / size}

    def pairs(self, way: str) -> Values:
        """Neighbours meet, as cards may be bridged in pairs. Then in turn k the i-th meets the (k - i)-th."""
        peers, speeds = self.peers[way], []
        own = peers.index(self.world.rank)
        for at in min(own ^ 1, len(peers) - 1), *((turn - own) % len(peers) for turn in range(TURNS)):
            partner = peers[at]
            if partner != self.world.rank:
                ends = [(partner, self.sent)], [(partner, self.received)]
                speeds.append(self._speed(functools.partial(self.group.exchange, *ends)))
        return {way: max(speeds)} if speeds else {}

    def capture_graph(self) -> None:
        if replay.can_replay(self.world):
            self._captured = replay.CapturedCollectives(self.visit, self.world, len(self.sent))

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


def _blame_slow_ones(visit: Visit, key: str, shares: dict[str, float]) -> None:
    found = {rank: values[key] for rank, values in visit.values.items() if key in values}
    share = shares[visit.device.type if visit.device else "cpu"]
    usual = statistics.median_high(found.values()) if found else 0
    for rank in (rank for rank, speed in found.items() if speed < share * usual):
        visit.blame(f"It reaches {found[rank]:.3g} {key}, and the others {usual:.3g}.", rank=rank)
