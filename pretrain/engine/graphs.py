"""Replays a training step as two CUDA graphs, collectives included: forward with backward, and the update.

The host's one read of the loss lies between the two. Each part runs eagerly first, which compiles its kernels
and connects NCCL. Before its graph is trusted, a replay must give the same result as an eager run.
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from pretrain.arch.model import why_shapes_vary
from pretrain.comm import gpu_settings
from pretrain.comm.world import World
from pretrain.config import Config
from pretrain.console import log
from pretrain.engine.cuda_recorder import CudaRecorder


class Recorder(Protocol):
    """A device's graph API."""

    def watch(self) -> AbstractContextManager[list[str]]:
        """Lists the source lines at which the work inside syncs with the host."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records the work without running it, and returns the function that replays it."""

    def has_room(self) -> bool:
        """Whether eager work fits beside the memory that the graphs hold."""

    def release(self) -> None:
        """Waits for running replays, destroys all graphs, and hands their memory back to the device."""

    def close(self) -> None:
        """Destroys all graphs on the way out, perhaps after an error. It never waits for another rank."""


FORWARD_BACKWARD = "Forward and backward"
RECORDERS: dict[str, Callable[[World], Recorder]] = {"cuda": CudaRecorder}  # by device type


class Capturable(NamedTuple):
    """A part of the step. Whatever changes from step to step must be a tensor among its inputs."""

    name: str
    owner: object  # one graph is kept for each name, and is valid only for the owner whose tensors it uses
    run: Callable[[Any], None]
    reset: Callable[[], None] = lambda: None  # clears the host's state from earlier runs


class ReplayCheck(NamedTuple):
    """How to compare a replay with an eager run."""

    prepare: Callable[[], None]  # gives every tensor that the work writes the same values before each run
    digest: Callable[[], Tensor]  # summarises the results
    tolerance: float = 0.0  # relative, of the digest


@dataclass
class _Graph:
    signature: list[object]  # the owner, the inputs' shapes and dtypes, and the inputs that are not tensors
    validated: bool = False
    static_inputs: Any = None
    replay: Callable[[], None] | None = None


class Graphs:
    """All ranks make the same calls, and reach the same decisions."""

    def __init__(self, config: Config, world: World) -> None:
        self.replaying = False  # whether forward and backward have a validated graph
        self.failure: str | None = None  # why a capture or its check went wrong, if one did
        self._world = world
        self._required = config.train.graph is True
        self._recorder: Recorder | None = None
        self._graphs: dict[str, _Graph] = {}
        self._eager: set[str] = set()  # the names that have fallen back
        self._paused = False
        self._suspended = False
        self._has_room = True

        if not config.train.graph:
            return
        make_recorder = RECORDERS.get(world.device.type)
        if make_recorder is None:
            if self._required:
                self._log("Steps run eagerly: CUDA graphs need a GPU.")
        elif reason := why_shapes_vary(config) or self._first_of_any_rank(self._why_nccl_forbids()):
            self._log(f"Steps run eagerly: {reason}.")
        else:
            self._recorder = make_recorder(world)
            # NCCL's shutdown waits for ever while a graph holds its collectives.
            world.before_leaving(self.close)

    @property
    def enabled(self) -> bool:
        return self._recorder is not None

    @contextmanager
    def paused(self, pausing: bool = True) -> Iterator[None]:
        """Runs everything eagerly, for work that is not a plain step: an evaluation, a profile, a timing."""
        was_paused = self._paused
        if pausing:
            self._paused = True
            self._make_room()
        try:
            yield
        finally:
            self._paused = was_paused

    def suspend(self, suspending: bool) -> None:
        """While steps cannot be captured, the update runs eagerly too: its graph would only hold memory."""
        if suspending and not self._suspended:
            self.release()
            self.replaying = False
            self._graphs = {}
        self._suspended = suspending

    def release(self) -> None:
        """Frees the graphs and their memory. They are captured again when they are next needed."""
        self._drop_replays()
        if self._recorder:
            self._recorder.release()

    def close(self) -> None:
        """Destroys the graphs on the way out, when other ranks may have died."""
        self._drop_replays()
        if self._recorder:
            self._recorder.close()

    def run(self, work: Capturable, inputs: Any, check: ReplayCheck | None = None) -> None:
        """Does the work once: eagerly the first time, and as a graph when the signature repeats.

        With a `check`, the second time validates the graph. Work that has none must have had a `dry_run`.
        """
        timing = self._world.timer.enabled  # the timer syncs, so it cannot be captured
        if not self.enabled or work.name in self._eager or self._paused or self._suspended or timing:
            with self.paused(timing):
                work.run(inputs)
            return

        signature = _signature(work, inputs)
        graph = self._graphs.get(work.name)
        if graph is None or graph.signature != signature:
            if graph is not None:
                self.release()
            self._make_room()
            self._graphs[work.name] = _Graph(signature)
            work.run(inputs)
        elif check and not graph.validated:
            self._validate_capture(work, graph, inputs, check)
            if graph.validated and not self.replaying:
                log.info("Steps are replayed as CUDA graphs.")
                self.replaying = True
        elif graph.replay or self._capture(work, graph, inputs):
            _replay(graph, inputs)
        else:
            work.run(inputs)

    def dry_run(self, work: Capturable, inputs: Any, check: ReplayCheck) -> None:
        """Validates the work's graph on the made-up values of `check.prepare`, and then frees it.

        This is for work that overwrites its own inputs, which could not run twice on real values without a
        copy of them all.
        """
        check.prepare()
        work.run(inputs)
        self._validate_capture(work, _Graph(_signature(work, inputs)), inputs, check)
        self.release()

    def _validate_capture(self, work: Capturable, graph: _Graph, inputs: Any, check: ReplayCheck) -> None:
        """Runs eagerly, captures, replays and compares. However it ends, the work's results are in place."""
        assert self._recorder
        self._make_room()
        check.prepare()
        with self._recorder.watch() as syncs:
            work.run(inputs)
        expected = check.digest()

        if line := self._first_of_any_rank(syncs[0] if syncs else None):
            self._fall_back(work, f"{line} reads a value on the host", failed=False)
            return
        if not self._capture(work, graph, inputs):
            return

        fault = None
        try:
            check.prepare()
            _replay(graph, inputs)
            if not _digests_agree(check.digest(), expected, check.tolerance):
                fault = "its first replay differed from an eager run"
        except Exception as error:  # a driver may raise anything
            fault = f"its first replay failed ({first_line(error)})"
        if fault := self._first_of_any_rank(fault):
            self._fall_back(work, fault)
            check.prepare()
            work.run(inputs)
            return
        graph.validated = True

    def _capture(self, work: Capturable, graph: _Graph, inputs: Any) -> bool:
        """Whether the capture succeeded on all ranks."""
        assert self._recorder
        graph.static_inputs = tree_map_only(Tensor, Tensor.clone, inputs)
        fault = None
        work.reset()
        try:
            graph.replay = self._recorder.capture(lambda: work.run(graph.static_inputs))
        except Exception as error:
            fault = f"its capture failed ({first_line(error)})"
        work.reset()

        if fault := self._first_of_any_rank(fault):
            self._fall_back(work, fault)
            return False
        self._has_room = all(self._world.host.gather_json(self._recorder.has_room()))
        return True

    def _fall_back(self, work: Capturable, reason: str, failed: bool = True) -> None:
        gc.collect()  # the traceback of a failed capture holds its activations, in a reference cycle
        self.release()
        self._eager.add(work.name)
        if failed:
            self.failure = f"{work.name.lower()} cannot be replayed: {reason}"
        if work.name == FORWARD_BACKWARD:  # a graph of the update alone would only hold memory
            self._recorder = None
            self._graphs = {}
            self.replaying = False
        self._log(f"{work.name} will run eagerly: {reason}.", failed)

    def _make_room(self) -> None:
        """A graph keeps its activations' memory to itself, so eager work may not fit beside it."""
        if not self._has_room:
            self.release()

    def _drop_replays(self) -> None:
        for graph in self._graphs.values():
            graph.static_inputs = None
            graph.replay = None
        self._has_room = True

    def _why_nccl_forbids(self) -> str | None:
        return gpu_settings.why_graphs_are_unsafe() if self._world.size > 1 else None

    def _first_of_any_rank(self, reason: str | None) -> str | None:
        reasons = self._world.host.gather_json(reason)
        return next(filter(None, reasons), None)

    def _log(self, message: str, failed: bool = False) -> None:
        if failed or self._required:
            log.warning("%s", message)
        else:
            log.info("%s", message)


def first_line(error: Exception) -> str:
    line, _, _ = str(error).partition("\n")
    return f"{type(error).__name__}: {line}"


def _signature(work: Capturable, inputs: Any) -> list[object]:
    signature: list[object] = [weakref.ref(work.owner)]
    for leaf in tree_leaves(inputs):
        signature.append((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf)
    return signature


def _replay(graph: _Graph, inputs: Any) -> None:
    for static, fresh in zip(tree_leaves(graph.static_inputs), tree_leaves(inputs), strict=True):
        if isinstance(static, Tensor):
            static.copy_(fresh)
    assert graph.replay
    graph.replay()


def _digests_agree(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    # Some gradients are nothing but rounding error, so small entries are judged against the largest one.
    largest = expected.nan_to_num(nan=0, posinf=0, neginf=0).abs().max().item()
    return torch.allclose(actual, expected, rtol=tolerance, atol=tolerance * 1e-3 * largest, equal_nan=True)
