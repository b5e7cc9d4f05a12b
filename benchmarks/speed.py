"""Our training step against the stock stack's (peer.py): python -m benchmarks.speed [CASE ...]

Each contender lives in processes of its own. They take turns, one step each, so that a slow spell of the
machine falls on all alike. A ratio is the median over those rounds.
"""

import argparse
import functools
import multiprocessing
import os
import resource
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.config import Config

WARM_UP_STEPS = 2
Step = Callable[[int], dict[str, float]]
Rounds = list[dict[str, float]]


def shape(batch: int, seq_len: int, **model: Any) -> Config:
    train = {"global_batch": batch, "micro_batch": batch, "steps": 1000}
    return Config.from_dict(
        {"model": model, "train": train, "data": {"seq_len": seq_len}, "optim": {"lr": 1e-3}}
    )


S = shape(8, 256, dim=384, layers=6, heads=6, kv_heads=2, ffn_dim=1024, vocab_size=8192)
V = S.replace({"model.vocab_size": 49152, "model.tie_embeddings": True})
EXPERTS = S.replace({"model.moe.experts": 8, "model.moe.top_k": 2, "model.moe.ffn_dim": 512})
# Nothing was tuned on these two.
ODD = shape(5, 333, dim=290, layers=4, heads=5, kv_heads=1, ffn_dim=777, vocab_size=10007)
WIDE = shape(4, 384, dim=640, layers=2, heads=5, kv_heads=5, ffn_dim=1706, vocab_size=5003)
# Gemma 3's and DeepSeek-V3's parts, at about the size of S.
GEMMA = shape(
    4, 512, dim=384, layers=6, heads=4, kv_heads=1, head_dim=96, ffn_dim=1024, vocab_size=16384,
    activation="geglu", norm_placement="sandwich", zero_centered_norm=True, qk_norm=True,
    tie_embeddings=True, scale_embedding=True, window=[*5 * [128], 0], rope_theta=1e6, local_rope_theta=1e4,
)  # fmt: skip
DEEPSEEK = shape(
    8, 256, dim=384, layers=4, heads=6, head_dim=96, rope_dim=32, ffn_dim=1024, vocab_size=8192,
    attention="mla", mla={"query_rank": 192, "kv_rank": 128},
    moe={
        "experts": 16, "top_k": 4, "ffn_dim": 128, "shared_experts": 1, "dense_layers": 1, "score": "sigmoid",
        "groups": 4, "top_groups": 2, "gate_scale": 2.5, "bias_rate": 0.001,
    },
)  # fmt: skip
# Qwen3.5's: heads of the published width, twice as many value heads as key heads, and a quarter rotated.
QWEN3_5 = shape(
    4, 512, dim=384, layers=4, heads=4, kv_heads=1, head_dim=128, rope_dim=32, ffn_dim=1024, vocab_size=8192,
    attention=["gdn", "gdn", "gdn", "gqa"], gdn={"heads": 6, "key_heads": 3}, attention_gate=True,
    qk_norm=True, zero_centered_norm=True,
)  # fmt: skip


class Race(NamedTuple):
    config: Config
    speeds: dict[str, float]  # our targets, as multiples of the peer with each optimizer
    memory: float
    ranks: int = 1


RACES = {
    "S": Race(S, {"muon": 1.5, "adamw": 1.0}, 0.9),
    "V": Race(V, {"muon": 1.7, "adamw": 1.3}, 0.6),
    "S-two-ranks": Race(S, {"muon": 1.35}, 0.9, ranks=2),
    "odd": Race(ODD, {"muon": 1.3}, 0.9),
    "wide": Race(WIDE, {"muon": 1.3}, 0.9),
    "experts": Race(EXPERTS, {"muon": 1.3}, 1.0),
    "gemma": Race(GEMMA, {"muon": 1.3}, 1.0),
    "deepseek": Race(DEEPSEEK, {"muon": 1.3}, 1.0),
    "qwen3_5": Race(QWEN3_5, {"muon": 2.0}, 1.0),
}


def ours(config: Config, world: Any, phases: bool = False) -> Step:
    from pretrain.engine.engine import Engine
    from pretrain.optim.optimizer import Optimizer
    from pretrain.preflight.synthetic import random_batch

    engine = Engine(config, world)
    engine.initialize()
    optimizer, rows = Optimizer(engine), engine.rows(config.train.global_batch)
    engine.timer.enabled = phases

    def step(number: int) -> dict[str, float]:
        engine.timer.seconds.clear()
        result = engine.forward_backward(random_batch(config, number, rows))
        optimizer.step(config.optim.lr, result.grad_norm, number)
        return {"loss": result.loss, "optimizer": engine.timer.seconds["optimizer"]}

    return step


def _serve(build: Callable[[Any], Step], environment: dict[str, str], orders: Connection) -> None:
    """One rank of a contender: takes a step's number, and answers with its measurements."""
    os.environ.update(environment)
    from pretrain.comm.world import World
    from pretrain.kernels.peak import synchronize
    from pretrain.train.logging.metrics import peak_memory

    world = World.join()
    step = build(world)
    while number := orders.recv():
        if number == WARM_UP_STEPS + 1:  # forget the peak so far, so that compiling does not count
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")
        faults, start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
        report = step(number)
        synchronize(world.device)
        seconds, faults = (
            time.perf_counter() - start,
            resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults,
        )
        orders.send(report | {"seconds": seconds, "faults": faults, "memory": peak_memory(world.device)})
    world.leave()


class Contender:
    def __init__(self, build: Callable[[Any], Step], ranks: int, cleanup: ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": ranks}
        self._ranks = []
        for rank in range(ranks):
            own = job | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": ranks}
            near, far = multiprocessing.Pipe()
            arguments = build, {name: str(value) for name, value in own.items()}, far
            process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
            process.start()
            cleanup.callback(process.kill)
            cleanup.callback(process.join, 10)
            self._ranks.append(near)
        cleanup.callback(self.start, 0)

    def start(self, number: int) -> None:
        for rank in self._ranks:
            rank.send(number)

    def finish(self) -> dict[str, float]:
        """The largest of each measurement over the ranks."""
        reports = [rank.recv() for rank in self._ranks]
        return {name: max(report[name] for report in reports) for name in reports[0]}


def take_turns(builds: list[Callable[[Any], Step]], rounds: int, ranks: int = 1) -> list[Rounds]:
    with ExitStack() as cleanup:
        contenders = [Contender(build, ranks, cleanup) for build in builds]
        results: list[Rounds] = [[] for _ in builds]
        for number in range(1, WARM_UP_STEPS + 1):  # untimed, so all at once
            for contender in contenders:
                contender.start(number)
            for contender in contenders:
                contender.finish()
        for number in range(WARM_UP_STEPS + 1, WARM_UP_STEPS + rounds + 1):
            for contender, own in list(zip(contenders, results, strict=True))[:: 1 if number % 2 else -1]:
                contender.start(number)
                own.append(contender.finish())
    return results


def median(rounds: Rounds, name: str) -> float:
    return statistics.median(each[name] for each in rounds)


def time_ratios(first: Rounds, second: Rounds) -> list[float]:
    return [a["seconds"] / b["seconds"] for a, b in zip(first, second, strict=True)]


def verdict(holds: bool, target: str) -> str:
    return f"[target {target}: {'met' if holds else 'MISSED'}]"


def _peer_variants(race: Race) -> Iterator[Any]:
    import torch

    from benchmarks import peer

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # Where a bf16 product is the slower one, a step of them is not worth timing.
    for autocast in (False, True) if peer.faster_dtype(device) == torch.bfloat16 else (False,):
        if race.config.model.moe.experts:
            for experts, compiled in ("grouped_mm", True), ("grouped_mm", False), ("eager", False):
                yield peer.Variant(autocast, experts=experts, compile=compiled)
        elif "gdn" in race.config.model.attention_kinds:
            yield from (peer.Variant(autocast, compile=compiled) for compiled in (True, False))
        else:
            yield from (peer.Variant(autocast, zero) for zero in (False, True)[: race.ranks])


def against_peer(race: Race, rounds: int) -> Iterator[str]:
    from benchmarks import peer

    variants, tokens = list(_peer_variants(race)), race.config.train.global_batch * race.config.data.seq_len
    peers = [
        functools.partial(peer.trainer, variant, race.config.replace({"optim.name": optimizer}))
        for optimizer in race.speeds
        for variant in variants
    ]
    us, *others = take_turns([functools.partial(ours, race.config), *peers], rounds, race.ranks)
    for index, (optimizer, target) in enumerate(race.speeds.items()):
        entries = zip(variants, others[index * len(variants) :], strict=False)
        variant, them = min(entries, key=lambda entry: statistics.median(time_ratios(entry[1], us)))
        low, speed, high = statistics.quantiles(time_ratios(them, us), method="inclusive")
        yield f"against the fastest peer with {optimizer} ({variant}):"
        yield (
            f"  {tokens / median(us, 'seconds'):,.0f} and {tokens / median(them, 'seconds'):,.0f} tokens/s, "
            f"{speed:.2f}× (quartiles {low:.2f}–{high:.2f}) {verdict(speed >= target, f'{target}×')}"
        )
        if optimizer == "muon":
            memory = us[-1]["memory"] / them[-1]["memory"]
            yield (
                f"  {us[-1]['memory'] / 2**20:,.0f} and {them[-1]['memory'] / 2**20:,.0f} MiB, {memory:.2f}× "
                f"{verdict(memory <= race.memory, f'{race.memory}×')}"
            )
            yield f"  {median(us, 'faults'):,.0f} and {median(them, 'faults'):,.0f} page faults a step"


def large_batches(rounds: int) -> Iterator[str]:
    builds = [
        functools.partial(ours, S.replace({"train.global_batch": size}), phases=True) for size in (8, 64, 80)
    ]
    one, eight, ten = take_turns(builds, max(2, rounds // 3))  # these steps are long
    share = statistics.median(each["optimizer"] / each["seconds"] for each in eight)
    cost, memory = statistics.median(time_ratios(ten, one)), ten[-1]["memory"] / one[-1]["memory"]
    yield f"the optimizer takes {share:.1%} of a step of 64 sequences {verdict(share < 0.05, 'under 5%')}"
    yield f"ten times the batch takes {cost:.1f}× the time {verdict(cost <= 10, '10×')}"
    yield f"and {memory:.3f}× the memory {verdict(memory <= 1.05, '1.05×')}"


def document_masks(rounds: int) -> Iterator[str]:
    plain = S.replace({"data.seq_len": 4096, "train.global_batch": 1})
    configs = plain, plain.replace({"data.mask_documents": True})
    speed = statistics.median(
        time_ratios(*take_turns([functools.partial(ours, each) for each in configs], rounds))
    )
    yield f"4,096 tokens run {speed:.2f}× as fast with document masks {verdict(speed > 1, 'over 1×')}"


def long_sequences(rounds: int) -> Iterator[str]:
    """With no attention layer, whose cost is quadratic. The first length's memory is mostly Python's."""
    lengths = 1024, 4096, 16384
    for kind in "gdn", "kda", "mamba2", "conv":
        configs = [shape(1, n, dim=128, layers=2, heads=2, vocab_size=512, attention=kind) for n in lengths]
        results = take_turns([functools.partial(ours, each) for each in configs], max(2, rounds // 2))
        micros = [1e6 * median(each, "seconds") / n for each, n in zip(results, lengths, strict=True)]
        memory = [each[-1]["memory"] for each in results]
        added = [(memory[i] - memory[i - 1]) / (lengths[i] - lengths[i - 1]) / 2**10 for i in (1, 2)]
        is_linear = micros[2] <= 1.2 * micros[0] and added[1] <= 1.2 * added[0]
        yield (
            f"{kind} at 1,024, 4,096 and 16,384 tokens: {', '.join(f'{each:.0f}' for each in micros)} µs a "
            f"token; {added[0]:.0f}, then {added[1]:.0f} KiB for each more {verdict(is_linear, 'linear')}"
        )


def attention_alone(block: int, top_k: int, world: Any) -> Step:
    """Forward and backward on 8,192 tokens, with the choice of blocks. A block of 0 is dense."""
    import torch

    from pretrain import kernels

    dtype = torch.bfloat16 if kernels.has_fast_bf16(world.device) else torch.float32
    chosen = kernels.choose("auto", world.device, dtype, False)
    torch.manual_seed(0)
    grad, *qkv = (torch.randn(1, 8192, heads, 64).to(world.device, dtype) for heads in (4, 4, 2, 2))
    sparsity, qkv = kernels.Sparsity(block, top_k) if block else None, [x.requires_grad_() for x in qkv]

    def step(number: int) -> dict[str, float]:
        with chosen.in_use():
            out = kernels.attention(*qkv, None, kernels.AttentionOptions(sparsity=sparsity))
            torch.autograd.grad(out, qkv, grad)
        return {}

    return step


def sparse_attention(rounds: int) -> Iterator[str]:
    sizes = [(block, 8192 // block // 8 - 1) for block in (64, 128, 256, 512)]  # its own block is one of them
    builds = [functools.partial(attention_alone, *size) for size in [(0, 0), *sizes]]
    dense, *others = take_turns(builds, rounds)
    yield f"dense attention on 8,192 tokens takes {median(dense, 'seconds'):.2f} s; an eighth of the blocks:"
    for (block, top_k), sparse in zip(sizes, others, strict=True):
        speed = statistics.median(time_ratios(dense, sparse))
        yield f"  block={block} top_k={top_k}: {speed:.2f}× as fast {verdict(speed >= 3, '3×')}"


CASES: dict[str, Callable[[int], Iterator[str]]] = {
    **{name: functools.partial(against_peer, race) for name, race in RACES.items()},
    "batches": large_batches,
    "masks": document_masks,
    "lengths": long_sequences,
    "sparse": sparse_attention,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=9, help="timed steps of each contender")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case is called {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    if arguments.rounds < 2:
        parser.error("--rounds must be 2 or more")
    for name in arguments.cases or CASES:
        print(f"{name:<13}" + ("\n" + 13 * " ").join(CASES[name](arguments.rounds)), flush=True)


if __name__ == "__main__":
    main()
