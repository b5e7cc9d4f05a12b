"""The layout of one start under `parallel.auto` or `train.micro_batch=auto`. The leader chooses for all."""

import math
from typing import TYPE_CHECKING, Any

from pretrain.comm.devices import DEVICES, Device, recognise
from pretrain.config import Config
from pretrain.console import log
from pretrain.errors import Failure, UserError
from pretrain.planner.auto import fixed_keys, free_keys
from pretrain.planner.describe import summary, why_none
from pretrain.planner.hardware import this_machine, with_precision
from pretrain.planner.search import Candidate, Search, value_of
from pretrain.run import records
from pretrain.run.directory import RunDirectory

if TYPE_CHECKING:
    from pretrain.comm.world import World

NEXT_LAYOUT = "The next start takes the next best layout that needs less."
SHRINK = 0.9  # of the estimate for a layout that ran out of memory: one that is barely smaller would too


def with_layout(config: Config, world: "World", directory: RunDirectory | None = None) -> Config:
    """The same object, if nothing is left to choose. `directory` remembers what ran out of memory."""
    from pretrain.checkpoint.load import from_leader

    if not free_keys(config):
        return config
    device = _least_device(world)
    planned = with_precision(config, device) if device.name == "cpu" else _as_on_gpu(config, world)
    return config.replace(from_leader(world, lambda: choose(planned, world.size, device, directory)))


def choose(config: Config, size: int, device: Device, directory: RunDirectory | None) -> dict[str, Any]:
    fixed = fixed_keys(config)
    case = [size, device.name, {key: value_of(config, key) for key in fixed}]
    failed = _ran_out(directory, case) if directory else []
    limit = SHRINK * min((event["memory_bytes"] for event in failed), default=math.inf)
    search = Search(config, size, device, fixed, limit)
    layout = next(iter(search.layouts()), None) or (_last_resort(search, failed) if failed else None)
    if directory and failed and not layout:
        with directory.writing():  # so that a later job tries them again: the memory may have been another's
            directory.add_event("layout", directory.status().step, "No layout is left.", case=None)
        smallest = " ".join(failed[-1]["overrides"])
        freer = "give fewer `parallel` and `train` keys" if config.parallel.auto else "parallel.auto=true"
        raise Failure(f"Memory ran out even in the smallest layout ({smallest}). Use more ranks, or {freer}.")
    if not layout:
        raise UserError(why_none(search))
    message = f"Layout for {summary(layout, device)}"
    log.info("%s", message)
    if directory:
        details = {"case": case, "overrides": layout.overrides, "memory_bytes": layout.memory_bytes}
        with directory.writing():
            directory.add_event("layout", directory.status().step, message, **details)
    return layout.values


def may_have_run_out(directory: RunDirectory, began: float) -> bool:
    """Whether a start chose a layout for CPUs and ended no step. Linux kills a rank that takes too much."""
    if (records.last(directory.metrics_file) or {}).get("time", 0) > began:
        return False
    chosen = (event for event in directory.events() if event["kind"] == "layout" and event["time"] > began)
    return any(event["case"] and event["case"][1] == "cpu" for event in chosen)


def _ran_out(directory: RunDirectory, case: list[Any]) -> list[records.Record]:
    """The events of the layouts that ran out of memory on as many such devices, with the same kept keys."""
    failed: list[records.Record] = []
    latest: records.Record = {}
    for event in directory.events():
        if event.get("kind") == "layout":
            latest = event
            failed = failed if event.get("case") else []
        elif event.get("kind") == "memory" and latest.get("case") == case:
            failed.append(latest)
    return failed


def _last_resort(search: Search, failed: list[records.Record]) -> Candidate | None:
    smallest = search.smallest
    is_untried = smallest and all(event["overrides"] != smallest.overrides for event in failed)
    return search.timed(smallest) if smallest and is_untried else None


def _least_device(world: "World") -> Device:
    """This rank's, with the least memory that any rank has. A GPU that we do not know runs as an H100."""
    import torch

    device = this_machine(world.local_size)
    if world.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(world.device)
        known = recognise(gpu.name) or DEVICES["H100"]._replace(name=gpu.name, memory=gpu.total_memory)
        device = known._replace(memory=min(known.memory, gpu.total_memory), gpus_per_node=world.local_size)
    return device._replace(memory=world.host.reduce_json(device.memory, min))


def _as_on_gpu(config: Config, world: "World") -> Config:
    """The estimate takes `auto` for bf16, which an old GPU lacks."""
    from pretrain.kernels import has_fast_bf16

    is_wide = config.train.precision == "auto" and not has_fast_bf16(world.device)
    return config.replace({"train.precision": "fp32"}) if is_wide else config
