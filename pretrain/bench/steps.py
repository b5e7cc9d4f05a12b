"""Times the ops and a whole training step on this device, against plain torch and the matmul peak."""

import gc
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch

from pretrain import kernels
from pretrain.arch.fp8 import fp8_share
from pretrain.bench.ops import time_ops
from pretrain.comm.world import World
from pretrain.config import Config
from pretrain.console import table
from pretrain.data.batch import Batch
from pretrain.data.corpus import Corpus
from pretrain.data.length import flops_per_token, global_batch, tokens_through
from pretrain.data.loader import Loader, Origin
from pretrain.engine.engine import Engine
from pretrain.engine.fp8 import announce
from pretrain.kernels.peak import device_name, measured_flops, peak_flops, synchronize
from pretrain.optim.optimizer import Optimizer
from pretrain.optim.schedules import learning_rate
from pretrain.preflight.synthetic import random_batch

PHASES = ("forward", "backward", "communication", "optimizer", "data")
WARM_UP_STEPS = 2  # the second is captured


def _time_steps(
    config: Config, corpus: Corpus | None, world: World, repeats: int
) -> tuple[dict[str, Any], torch.dtype]:
    engine = Engine(config, world)
    optimizer = Optimizer(engine)  # before there are weights, which its graph's check would have to copy
    engine.initialize()
    timer = engine.timer

    def step(number: int, batch_of: Callable[[int], Batch]) -> dict[str, float]:
        timer.seconds.clear()
        start = time.perf_counter()
        with timer.phase("data"):
            batch = batch_of(number)
        result = engine.forward_backward(batch)
        optimizer.step(learning_rate(config, 1), result.grad_norm, number)
        synchronize(world.device)
        return {**{phase: timer.seconds[phase] for phase in PHASES}, "all": time.perf_counter() - start}

    def random(number: int) -> Batch:
        return random_batch(config, number, engine.rows(global_batch(config, number)))

    with ExitStack() as later:
        source: Callable[[int], Batch] = random
        if corpus is not None:
            source = later.enter_context(closing(Loader(config, corpus, Origin(1, {}), engine.rows))).batch
        timer.enabled = (
            True  # timing phases stalls a GPU and is never replayed, so other steps give the total
        )
        split = [step(number + 1, source) for number in range(1 + repeats)][1:]
        timer.enabled = False
        whole = [step(number + 2 + repeats, source) for number in range(WARM_UP_STEPS + repeats)][
            WARM_UP_STEPS:
        ]
    phases = {phase: statistics.median(phases[phase] for phases in split) for phase in PHASES}
    phases["other"] = statistics.median(2 * phases["all"] - sum(phases.values()) for phases in split)
    seconds = max(world.host.gather_json(statistics.median(seconds["all"] for seconds in whole)))
    tokens_per_s = tokens_through(config, 1) / seconds
    return {"seconds": seconds, "tokens_per_s": tokens_per_s, "phases": phases}, engine.dtype


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def bench(
    config: Config, corpus: Corpus | None, world: World, repeats: int, reference: bool
) -> dict[str, Any]:
    """All ranks call it. Phases and ops are this rank's. Without a corpus, the tokens are random."""
    stages = [stage for stage in config.to_dict()["data"]["stages"] if stage["start"] == 1]
    config = config.replace({"data.stages": stages})  # so that every step is alike
    if config.train.precision == "fp8":
        announce(config, world.device)
    step, dtype = _time_steps(config, corpus, world, repeats)
    with kernels.choose(config.train.kernels, world.device, dtype, config.train.deterministic).in_use():
        peak = sum(world.host.gather_json(peak_flops(world.device, dtype, fp8_share(config))))
        measured = measured_flops(world.device, dtype)
    steps = {"step": step}
    _release_memory()
    if reference:
        plain = config.replace({"train.kernels": "reference", "train.compile": False, "train.graph": False})
        steps["reference_step"], _ = _time_steps(plain, corpus, world, repeats)
        _release_memory()
    for timing in steps.values():
        timing["mfu"] = timing["tokens_per_s"] * flops_per_token(config)(config.data.seq_len) / peak
    return {
        "device": device_name(world.device),
        "ranks": world.size,
        "threads": torch.get_num_threads(),
        "precision": "fp8" if config.train.precision == "fp8" else str(dtype).removeprefix("torch."),
        "data": "random" if corpus is None else "corpus",
        "measured_flops": measured,
        "peak_flops": peak / world.size,
        **steps,
        "ops": [op._asdict() for op in time_ops(config, world.device, dtype, repeats)],
    }


def as_text(report: dict[str, Any]) -> str:
    lines = [
        f"{report['device']}, {report['precision']}",
        f"Ranks: {report['ranks']}. Threads a rank: {report['threads']}.",
        f"Measured matmul peak: {report['measured_flops'] / 1e9:,.0f} GFLOP/s a rank",
    ]
    ops = [["forward and backward", "tuned ms", "reference ms", "speed-up", "of peak"]]
    for op in report["ops"]:
        tuned = op["seconds"]
        plain = op["reference_seconds"]
        share = f"{op['flops'] / tuned / report['measured_flops']:.0%}" if op["flops"] else ""
        ops.append([op["name"], f"{1e3 * tuned:.3f}", f"{1e3 * plain:.3f}", f"{plain / tuned:.2f}×", share])

    steps = [report[name] for name in ("step", "reference_step") if name in report]
    labels = {"communication": "exposed communication", "data": "data wait"}
    rows = [[f"a step on {report['data']} data", *["ms", "reference ms"][: len(steps)]]]
    for phase in steps[0]["phases"]:
        rows.append([labels.get(phase, phase), *(f"{1e3 * step['phases'][phase]:,.1f}" for step in steps)])
    speed_up = [f"{steps[1]['seconds'] / steps[0]['seconds']:.2f}×"] if len(steps) > 1 else []
    rows.append(["whole step", *(f"{1e3 * step['seconds']:,.1f}" for step in steps), *speed_up])
    rows.append(["tokens/s", *(f"{step['tokens_per_s']:,.0f}" for step in steps)])
    rows.append(["MFU", *(f"{step['mfu']:.1%}" for step in steps)])
    return "\n".join([*lines, "", table(ops, numbers=True), "", table(rows, numbers=True)])
