"""Sizes expert parallelism's buffers by the recent load, and notices a step that overflows them.

Fixed sizes spare the host a read in every sparse layer, so that a step can be replayed as a graph. A step
that overflows is done again with exact sizes, as in Megatron-LM. No size changes a bit of any result, so
nothing here is saved. Every rank sees the same loads, and so takes the same decisions.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from pretrain.arch import dispatch
from pretrain.comm.world import World
from pretrain.console import log
from pretrain.data.batch import Batch
from pretrain.model.moe import MixtureOfExperts
from pretrain.parallel.expert import Buffers
from pretrain.sharding.plan import Plan
from pretrain.sharding.sequence import micro_batch_rows, padded_length

# Each new size costs a capture, which takes a few steps' time. So sizes change early, by much, and seldom.
CROWDED = 0.92  # a load that fills this share of the buffers makes them grow,
GROWTH = 1.6  # to this multiple of that load: a young router's load can double within a few steps
CALM_STEPS = 200  # they shrink by the largest load of so many steps since their last change,
MARGIN = 1.3  # to this multiple of it,
ROOMY = 0.88  # if that is at most this share of their size
LARGEST = 4.0  # beyond this, the padding would cost more than the host's reads
USABLE_MEMORY = 0.9  # the rest of a GPU is left for fragments


class BufferSize:
    """The size, in even shares, for the next step. Loads are those of a step's busiest pair of ranks."""

    def __init__(self, first: float, worst_load: float) -> None:
        self.size = first  # 0: exact sizes
        self.limit = max(first, LARGEST)
        self._worst_load = worst_load
        self._loads: deque[float] = deque(maxlen=CALM_STEPS)

    def observe(self, load: float) -> None:
        self._loads.append(load)
        if self.size and load > CROWDED * self.size:
            wanted = self._fitting(load, GROWTH)
            if wanted > self.size or not wanted:
                self._change(wanted)
        elif len(self._loads) == CALM_STEPS:
            wanted = self._fitting(max(self._loads), MARGIN)
            if wanted and (wanted <= ROOMY * self.size or not self.size):
                self._change(wanted)

    def _fitting(self, load: float, margin: float) -> float:
        """0, if the load does not fit within the limit."""
        if load > self.limit:
            return 0
        # Capacities are rounded up to whole tokens, so a load may be a little above the worst.
        wanted = max(min(margin * max(load, 1), self._worst_load), load)
        return min(wanted, self.limit)

    def _change(self, size: float) -> None:
        self.size = size
        self._loads.clear()


class ExpertBuffers:
    def __init__(self, plan: Plan, units: Iterable[nn.Module], world: World, has_graphs: bool) -> None:
        self._plan = plan
        self._config = plan.config
        self._world = world
        self._travels = (
            plan.mesh.ep > 1 and plan.config.model.moe.experts > 0
        )  # `ep` may be for a teacher alone
        self._layers = [
            module for unit in units for module in unit.modules() if isinstance(module, MixtureOfExperts)
        ]
        self._first = dispatch.first_buffer(plan.config, "cuda" if has_graphs else world.device.type)
        self._policy = self._new_policy()
        self._tokens = 0  # of the step's largest micro-batch, on one rank
        self._knows_limit = False

    @property
    def are_exact(self) -> bool:
        """Whether the next step's host reads the sizes."""
        return self._travels and not self._policy.size

    def for_step(self, batch: Batch) -> Buffers:
        config = self._config
        mesh = self._plan.mesh
        if not self._travels:
            return Buffers()
        rows = len(micro_batch_rows(batch.global_rows, config.train.micro_batch_size, mesh.dp, 0)[0])
        tokens = rows * padded_length(batch.tokens.shape[1] - 1, config, mesh) // mesh.cp
        if tokens > self._tokens:  # what had room for smaller micro-batches may not have it now
            self._policy = self._new_policy()
            self._knows_limit = False
        self._tokens = tokens
        capacity = dispatch.chunk_rows(config, tokens, self._policy.size)
        # `guard.replay` compares all that is sent.
        return Buffers(dispatch.chunk_count(config, tokens), capacity, zeroed=config.guard.replay)

    @contextmanager
    def in_use(self, buffers: Buffers) -> Iterator[None]:
        """Only around a training step's passes. All other work has exact sizes, and cannot overflow."""
        for layer in self._layers:
            layer.ep_buffers = buffers
        try:
            yield
        finally:
            for layer in self._layers:
                layer.ep_buffers = Buffers()

    def follow(self, most_sent: int) -> None:
        """After each step, with the most rows that a rank sent to another."""
        if not self._first:
            return
        policy = self._policy
        if not self._knows_limit and self._world.device.type == "cuda":
            policy.limit = min(policy.limit, self._first * self._room_to_grow())
        self._knows_limit = True

        before = policy.size
        load = most_sent / dispatch.even_share(self._config, self._tokens)
        policy.observe(load)
        if policy.size == before:
            return
        if policy.size:
            log.info("The experts' buffers now hold %.2f even shares.", policy.size)
        else:
            log.info(
                "A rank sent another %.2f even shares of its tokens, and the experts' buffers can hold %.2f. "
                "Steps run eagerly, with exact sizes, until the loads are more even.",
                load,
                policy.limit,
            )

    def _new_policy(self) -> BufferSize:
        return BufferSize(self._first, dispatch.worst_load(self._config))

    def _room_to_grow(self) -> float:
        """As a factor, after a step with the first size. At worst, all that a step allocates grows by it."""
        device = self._world.device
        peak = torch.cuda.max_memory_allocated(device)
        of_a_step = peak - torch.cuda.memory_allocated(device)
        free, _ = torch.cuda.mem_get_info(device)
        spare = USABLE_MEMORY * (free + torch.cuda.memory_reserved(device)) - peak
        return self._world.host.reduce_json(1 + max(spare, 0) / max(of_a_step, 1), min)
