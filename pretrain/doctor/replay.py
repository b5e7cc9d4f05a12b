"""Replays collectives from a CUDA graph, as training does. They can hang where eager ones work."""

import torch

from pretrain.comm import gpu_settings
from pretrain.comm.world import World
from pretrain.doctor.runner import CheckRunner, Values
from pretrain.engine.graphs import RECORDERS

REPLAYS = 3
ADVICE = (
    "This is a check of CUDA graphs, which training avoids with train.graph=false. "
    "To find the cause, run again with NCCL_DEBUG=INFO."
)


def can_replay(world: World) -> bool:
    """Whether training would replay its collectives here. All ranks call it."""
    if world.device.type not in RECORDERS:
        return False
    return not any(world.host.gather_json(gpu_settings.why_graphs_are_unsafe()))


class CapturedCollectives:
    """A step's kinds of collectives, overlapping on two communicators, in one graph."""

    def __init__(self, runner: CheckRunner, world: World, elements: int) -> None:
        self._runner = runner
        ranks = list(range(world.size))
        self._everyone = world.group("doctor", [ranks])
        self._half = world.group("doctor-half", [ranks[0::2], ranks[1::2]])

        elements -= elements % self._half.size
        self._input = torch.zeros(1, device=world.device)  # every rank sends this value, in every element
        buffers = torch.zeros(4, elements, device=world.device)
        self._summed, self._sharded, self._sent, self._received = buffers

        self._run()  # NCCL makes its connections in the first call, which cannot be captured
        self._recorder = RECORDERS[world.device.type](world)
        world.before_leaving(self._recorder.close)
        self._replay = self._recorder.capture(self._run)

    def _run(self) -> None:
        everyone = self._everyone
        half = self._half
        for buffer in self._summed, self._sharded, self._sent:
            buffer.copy_(self._input)
        shard = self._sharded.view(half.size, -1)[half.rank]

        summing = everyone.all_reduce(self._summed)
        half.reduce_scatter(shard, self._sharded).wait()
        gathering = half.all_gather(self._sharded, shard)
        summing.wait()

        next_rank = (everyone.rank + 1) % everyone.size
        previous_rank = (everyone.rank - 1) % everyone.size
        everyone.exchange([(next_rank, self._sent)], [(previous_rank, self._received)]).wait()
        gathering.wait()

    def check_replays(self) -> Values:
        """Call it only once every rank has its graph."""
        wrong = set()
        for value in range(1, REPLAYS + 1):  # a new value each time, so that a stale result shows
            self._input.fill_(value)
            self._replay()
            # A training step also launches one uncaptured all-reduce while its graph runs.
            beside = self._input.clone()
            self._everyone.all_reduce(beside).wait()

            is_right = {
                "the all-reduce": self._summed == value * self._everyone.size,
                "the reduce-scatter or all-gather": self._sharded == value * self._half.size,
                "the receive": self._received == value,
                "the all-reduce beside the graph": beside == value * self._everyone.size,
            }
            wrong |= {name for name, elements in is_right.items() if not elements.all()}

        for name in sorted(wrong):
            self._runner.report(f"When a CUDA graph was replayed, {name} gave it a wrong result.", ADVICE)
        self._recorder.release()
        return {"graph replays": REPLAYS}
