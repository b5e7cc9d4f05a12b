"""A search's results, as JSON and in words."""

from typing import Any

from pretrain.arch.fp8 import fp8_share
from pretrain.comm.devices import GIB, Device
from pretrain.data.length import flops_per_token, tokens_through, total_steps
from pretrain.planner.search import Candidate, Search


def describe(layout: Candidate, device: Device) -> dict[str, Any]:
    return describe_all([layout], device)[0]


def describe_all(layouts: list[Candidate], device: Device) -> list[dict[str, Any]]:
    """Layouts of one run."""
    config = layouts[0].estimate.config
    flops = flops_per_token(config)(max(config.data.seq_lens))
    peak = device.bf16_flops / (1 - (fp8_share(config) / 2 if device.name != "cpu" else 0))
    run_tokens = tokens_through(config, total_steps(config))
    return [_described(layout, run_tokens, peak / flops) for layout in layouts]


def _described(layout: Candidate, run_tokens: int, peak_tokens_per_s: float) -> dict[str, Any]:
    """`peak_tokens_per_s` is what one device would train at its data sheet's FLOP/s."""
    estimate = layout.estimate
    tokens_per_s = estimate.global_rows * max(estimate.config.data.seq_lens) / layout.step_seconds
    return {
        "overrides": layout.overrides,
        **vars(estimate.mesh),
        "memory_bytes": layout.memory_bytes,
        "memory": layout.memory,
        "offloaded_bytes": max(map(estimate.offloaded, range(estimate.mesh.pp))),
        "traffic_bytes": layout.traffic,
        "step_seconds": layout.step_seconds,
        "run_seconds": run_tokens / tokens_per_s,
        "seconds": layout.seconds,
        "tokens_per_s": tokens_per_s,
        "mfu": tokens_per_s / (peak_tokens_per_s * estimate.mesh.size),
    }


def summary(layout: Candidate, device: Device) -> str:
    return (
        f"{layout.estimate.mesh.size:,} × {device.name}: an estimated {in_bytes(layout.memory_bytes)} of "
        f"{in_bytes(device.memory)} a rank, and {layout.step_seconds:.3g} s a step, with "
        + " ".join(layout.overrides)
    )


def why_none(search: Search) -> str:
    if not (smallest := search.smallest):
        return "No layout works with the `parallel` keys that were given. Leave some out."
    return (
        f"No layout fits {search.world_size} × {search.device.name}. The smallest needs an estimated "
        f"{in_bytes(smallest.memory_bytes)} a rank, and {in_bytes(search.limit)} is usable "
        f"({' '.join(smallest.overrides)}). Use more ranks, or give fewer `parallel` and `train` keys."
    )


def in_bytes(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"


def duration(seconds: float) -> str:
    units = ((86400, "d"), (3600, "h"), (60, "min"))
    return next(
        (f"{seconds / size:,.1f} {name}" for size, name in units if seconds >= size), f"{seconds:.0f} s"
    )
