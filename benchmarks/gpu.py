"""Our training step against torchtitan's (titan.py) on one GPU: python -m benchmarks.gpu [SHAPE ...]

The contenders do not fit on a GPU together, so each turn is a process of its own, and each round reverses
their order. A time is the median of all timed steps. Our first turn starts with empty caches.
With --quick there is one turn each, against the peer with Muon alone, and the caches stay as they are.
"""

import argparse
import importlib.util
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

from benchmarks.speed import verdict
from pretrain.config import Config

WARM_UP_STEPS = 3  # ours runs the first eagerly, and captures the second
COLD_S, WARM_S = 30, 10


def shape(rows: int, seq_len: int, tokens: int = 65536, **model: Any) -> Config:
    train = {"global_batch": tokens // seq_len, "micro_batch": rows, "steps": 1000, "precision": "bf16"}
    data = {"seq_len": seq_len, "tokenizer": "bytes", "mask_documents": False}
    return Config.from_dict({"model": model, "train": train, "data": data, "optim": {"lr": 1e-4}})


class Race(NamedTuple):
    config: Config
    speeds: dict[str, float]  # our targets with Muon, as multiples of the peer with each optimizer


def _sizes(dim: int, layers: int, heads: int, kv_heads: int, ffn_dim: int, vocab: int, tied: bool) -> dict:
    attention = {"heads": heads, "kv_heads": kv_heads}
    return dict(dim=dim, layers=layers, **attention, ffn_dim=ffn_dim, vocab_size=vocab, tie_embeddings=tied)


RACES = {
    "124M": Race(shape(32, 1024, **_sizes(768, 12, 12, 12, 2048, 50257, True)), {"muon": 1.05, "adamw": 1}),
    "135M": Race(shape(16, 2048, **_sizes(576, 30, 9, 3, 1536, 49152, True)), {"muon": 1.05, "adamw": 1}),
    "1B": Race(shape(4, 4096, **_sizes(2048, 16, 32, 8, 8192, 128256, True)), {"muon": 1.03}),
    # A quarter of the layers and vocabulary of Llama 3 8B, and of OLMoE.
    "8B/4": Race(shape(1, 8192, **_sizes(4096, 8, 32, 8, 14336, 32000, False)), {"muon": 1.05}),
    "MoE/4": Race(
        shape(4, 4096, **_sizes(2048, 4, 16, 16, 1024, 12544, False), moe={"experts": 64, "top_k": 8}),
        {"muon": 1.4},
    ),
}
FP8_SPEEDS = {"1B": (1.2, 1.05), "8B/4": (1.3, 1.1)}  # as multiples of our bf16, and of the peer's fp8


def minute(config: Config) -> Config:
    """The same kind of model, at a size that any CPU runs."""
    sizes = {"dim": 64, "layers": 2, "heads": 4, "kv_heads": 2, "ffn_dim": 32, "vocab_size": 300}
    if config.model.moe.experts:
        sizes |= {"moe.experts": 4, "moe.top_k": 2}
    batch = {"data.seq_len": 32, "train.global_batch": 4, "train.micro_batch": 2}
    return config.replace({f"model.{key}": size for key, size in sizes.items()} | batch)


class Turn(NamedTuple):
    first_step: float  # seconds from the process's start to that step's end
    seconds: list[float]  # of each timed step
    memory: int  # the most bytes in tensors at once
    replayed: bool = False


def _timed(step: Callable[[int], float], numbers: range, device: Any) -> list[float]:
    from pretrain.kernels.peak import synchronize

    seconds = []
    for number in numbers:
        start = time.perf_counter()
        loss = step(number)
        synchronize(device)
        seconds.append(time.perf_counter() - start)
        if not math.isfinite(loss):
            raise ArithmeticError(f"the loss of step {number} is {loss}")
    return seconds


def ours(config: Config, steps: int, started: float, scratch: str, caches_in_scratch: bool = True) -> Turn:
    """The peak covers the whole turn: a replayed step allocates nothing, but holds what its capture did."""
    if caches_in_scratch:
        os.environ.update(
            XDG_CACHE_HOME=scratch, TRITON_CACHE_DIR=f"{scratch}/triton", CUDA_CACHE_PATH=f"{scratch}/cuda"
        )
    from pretrain.checkpoint.save import Saver
    from pretrain.comm.world import World
    from pretrain.data.tokenizer.loading import load_tokenizer
    from pretrain.engine.engine import Engine
    from pretrain.optim.optimizer import Optimizer
    from pretrain.preflight.synthetic import random_batch
    from pretrain.train.logging.metrics import peak_memory

    world = World.alone()
    engine = Engine(config, world)
    optimizer, batch = Optimizer(engine), random_batch(config, 1, range(config.train.global_batch))
    saver = Saver(world, scratch, config, load_tokenizer("bytes"))
    with ThreadPoolExecutor(1) as aside:  # as a run starts
        reserving = aside.submit(saver.reserve, [*engine.pieces(), *optimizer.pieces()])
        engine.initialize()
    reserving.result()

    def step(number: int) -> float:
        result = engine.forward_backward(batch)
        if config.optim.lr:
            optimizer.step(config.optim.lr, result.grad_norm, number)
        else:
            engine.shards_changed()
        return result.loss

    _timed(step, range(1, 2), world.device)
    first_step = time.time() - started
    seconds = _timed(step, range(2, WARM_UP_STEPS + steps + 1), world.device)[-steps:]
    turn = Turn(first_step, seconds, peak_memory(world.device), engine.graphs.replaying)
    world.leave()
    return turn


def peer(config: Config, steps: int, started: float) -> Turn:
    """The peak leaves out the warm-up, in which the compiler tries its kernels."""
    import torch

    from benchmarks import titan
    from pretrain.comm.world import World
    from pretrain.train.logging.metrics import peak_memory

    device = World.alone().device
    step = titan.trainer(config, device)
    _timed(step, range(1, 2), device)
    first_step = time.time() - started
    _timed(step, range(2, WARM_UP_STEPS + 1), device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    seconds = _timed(step, range(WARM_UP_STEPS + 1, WARM_UP_STEPS + steps + 1), device)
    return Turn(first_step, seconds, peak_memory(device))


def _in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def take_turns(config: Config, rounds: int, steps: int) -> dict[str, list[Turn]]:
    """Our turns, and the peer's with each optimizer."""
    turns: dict[str, list[Turn]] = {"ours": [], "muon": [], "adamw": []}
    with tempfile.TemporaryDirectory() as caches:
        for number in range(rounds):
            for name in list(turns)[:: -1 if number % 2 else 1]:
                if name == "ours":
                    turn = _in_a_process(ours, config, steps, time.time(), caches)
                else:
                    turn = _in_a_process(peer, config.replace({"optim.name": name}), steps, time.time())
                turns[name].append(turn)
    return turns


def take_one_turn(config: Config, steps: int) -> dict[str, list[Turn]]:
    """Ours, and the peer's with Muon."""
    with tempfile.TemporaryDirectory() as scratch:
        our_turn = _in_a_process(ours, config, steps, time.time(), scratch, False)
    peer_turn = _in_a_process(peer, config.replace({"optim.name": "muon"}), steps, time.time())
    return {"ours": [our_turn], "muon": [peer_turn]}


def race_in_fp8(config: Config, targets: tuple[float, float], rounds: int, steps: int) -> Iterator[str]:
    """Forward and backward alone: at a rate of 0, no contender updates."""
    bf16, fp8 = (config.replace({"optim.lr": 0.0, "train.precision": each}) for each in ("bf16", "fp8"))
    seconds: dict[str, list[float]] = {"ours": [], "our bf16": [], "the peer's fp8": []}
    with tempfile.TemporaryDirectory() as caches:
        for number in range(rounds):
            turns = (ours, fp8, steps, 0, caches), (ours, bf16, steps, 0, caches), (peer, fp8, steps, 0)
            for name, turn in list(zip(seconds, turns, strict=True))[:: -1 if number % 2 else 1]:
                seconds[name] += _in_a_process(*turn).seconds
    own, *others = map(statistics.median, seconds.values())
    yield f"in fp8, {1e3 * own:,.1f} ms for forward and backward"
    for name, other, target in zip(list(seconds)[1:], others, targets, strict=True):
        yield f"{other / own:.3f}× {name} {verdict(other / own >= target, f'{target}×')}"


def report(race: Race, turns: dict[str, list[Turn]]) -> Iterator[str]:
    seconds = {
        name: statistics.median(s for turn in own for s in turn.seconds) for name, own in turns.items()
    }
    gib = {name: max(turn.memory for turn in own) / 2**30 for name, own in turns.items()}
    tokens = race.config.train.global_batch * race.config.data.seq_len
    how = "replayed as graphs" if all(turn.replayed for turn in turns["ours"]) else "NOT replayed as graphs"
    yield f"{1e3 * seconds['ours']:,.1f} ms a step, {tokens / seconds['ours']:,.0f} tokens/s, {how}"
    for name in [name for name in turns if name != "ours"]:
        speed, target = seconds[name] / seconds["ours"], race.speeds.get(name)
        line = f"{speed:.3f}× the peer with {name} ({1e3 * seconds[name]:,.1f} ms, {gib[name]:.1f} GiB)"
        yield f"{line} {verdict(speed >= target, f'{target}×')}" if target else line
    if "adamw" not in turns:  # a quick race, which has no cold start either
        yield f"{gib['ours']:.1f} GiB"
        return
    memory = gib["ours"] / gib["adamw"]
    yield f"{gib['ours']:.1f} GiB, {memory:.3f}× the peer's with adamw {verdict(memory <= 1, 'at most 1×')}"
    cold, *later = (turn.first_step for turn in turns["ours"])
    for state, took, limit in ("cold", cold, COLD_S), ("warm", statistics.median(later), WARM_S):
        yield f"the first step ends after {took:.1f} s {state} {verdict(took <= limit, f'{limit} s')}"


def _setting() -> tuple[bool, str]:
    """Whether there is a GPU, and what the figures will hold for."""
    from importlib.metadata import version

    from pretrain.comm.world import World
    from pretrain.kernels.peak import device_name

    device = World.alone().device
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "torchtitan"))
    return device.type == "cuda", f"{device_name(device)}, {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"default: all of {', '.join(RACES)}")
    parser.add_argument("--rounds", type=int, default=2, help="turns of each contender")
    parser.add_argument("--steps", type=int, default=7, help="timed steps in a turn")
    parser.add_argument("--quick", action="store_true", help="one turn each, against Muon alone")
    parser.add_argument("--dry-run", action="store_true", help="minute models, which need no GPU")
    parser.add_argument("--fp8", action="store_true", help=f"race {' and '.join(FP8_SPEEDS)} in fp8 too")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(RACES):
        parser.error(f"no shape is called {', '.join(sorted(unknown))}; choose from {', '.join(RACES)}")
    if arguments.rounds < 2 or arguments.steps < 1:
        parser.error("--rounds must be 2 or more, for a cold start and a warm one, and --steps 1 or more")
    if not importlib.util.find_spec("torchtitan"):
        parser.error("the peer is not installed: pip install --editable '.[bench]'")
    has_gpu, setting = _in_a_process(_setting)  # CUDA would keep some memory in this one
    if not has_gpu and not arguments.dry_run:
        parser.error("there is no GPU: run benchmarks.speed, or give --dry-run")
    print(setting + (". A dry run: its figures mean nothing." if arguments.dry_run else ""), flush=True)
    failed = False
    for name in arguments.shapes or RACES:
        race = RACES[name]
        if arguments.dry_run:
            race = race._replace(config=minute(race.config))
        try:
            if arguments.quick:
                turns = take_one_turn(race.config, arguments.steps)
            else:
                turns = take_turns(race.config, arguments.rounds, arguments.steps)
            lines = list(report(race, turns))
            if name in FP8_SPEEDS and arguments.fp8:
                lines += race_in_fp8(race.config, FP8_SPEEDS[name], arguments.rounds, arguments.steps)
        except Exception as error:  # a smaller GPU may still hold the other shapes
            failed, lines = True, ["FAILED", *str(error.__cause__ or error).splitlines()]
        print(f"{name:<7}" + ("\n" + 7 * " ").join(lines), flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
