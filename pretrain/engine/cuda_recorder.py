"""torch's CUDA graphs, behind `graphs.Recorder`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from pretrain.comm.world import World

MARGIN = 1.25  # eager work needs about as much memory as the graphs hold, and it fragments


class CudaRecorder:
    def __init__(self, world: World) -> None:
        self._device = world.device
        self._is_only_rank = world.size == 1
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._pool: Any = None  # the graphs never run at once, so they share one memory pool

    @contextmanager
    def watch(self) -> Iterator[list[str]]:
        """A sync would ruin a capture halfway. In an eager run torch can warn of it, and name the line."""
        lines: list[str] = []
        debug_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield lines
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
        for warning in caught:
            if "called a synchronizing" in str(warning.message):
                lines.append(f"{warning.filename}:{warning.lineno}")

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        if self._pool is None:
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)

        began = False
        work_error: BaseException | None = None
        try:
            with (
                # A capture that fails to end leaves its own stream current. This puts ours back.
                torch.cuda.stream(torch.cuda.current_stream(self._device)),
                # NCCL's watchdog and the checkpoint saver go on calling CUDA, which thread_local allows.
                torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"),
            ):
                began = True
                try:
                    work()
                except BaseException as error:
                    work_error = error
                    raise
        except BaseException:
            if began:
                self._clean_up_after_failure(graph)
            # After an error in the work, ending the capture fails too, with a message that hides the cause.
            if work_error is not None:
                raise work_error from None
            raise
        return graph.replay

    def has_room(self) -> bool:
        held = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        free, _ = torch.cuda.mem_get_info(self._device)
        return free > MARGIN * held

    def release(self) -> None:
        # Before it unmaps an expandable segment, torch waits only for the stream that allocated it. That is
        # the capture's stream, and not the one on which a replay may still be running.
        torch.cuda.synchronize(self._device)
        self._destroy_graphs()
        torch.cuda.empty_cache()  # eager work cannot use a dead pool, which stays reserved until this call

    def close(self) -> None:
        """A replay that waits for a dead rank never ends. CUDA lets a running graph be destroyed, and this
        unmaps no memory. A lone rank can wait, and its process may go on to other work."""
        if self._graphs and self._is_only_rank:
            with suppress(RuntimeError):  # a CUDA error is sticky, and is being reported already
                self.release()
        self._destroy_graphs()

    def _destroy_graphs(self) -> None:
        for graph in self._graphs:
            graph.reset()
        self._graphs = []
        self._pool = None  # a pool's handle dies with its last graph

    def _clean_up_after_failure(self, graph: torch.cuda.CUDAGraph) -> None:
        """Undoes what torch leaves behind when a capture cannot end."""
        # Old versions leave the generator's state marked as capturing, and refuse to draw from it.
        # A clone has the same seed and offset, without the mark.
        generator = torch.cuda.default_generators[self._device.index]
        generator.graphsafe_set_state(generator.clone_state())

        # Before 2.14, `reset` frees only the pool of a capture that ended. Later versions free any.
        if _torch_version() < (2, 14) and not _has_ended(graph):
            with suppress(RuntimeError):  # some versions have done this much
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            with suppress(RuntimeError):
                torch._C._cuda_releasePool(self._device.index, self._pool)


def _has_ended(graph: torch.cuda.CUDAGraph) -> bool:
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True


def _torch_version() -> tuple[int, int]:
    """A nightly build counts as the release that it leads to."""
    major, minor, *_ = torch.__version__.split(".")
    return int(major), int(minor)
