"""The layouts of docs/measurements.md: `python -m benchmarks.layouts [PART…]`."""

import argparse
import functools
import statistics
import time

from benchmarks import speed
from pretrain.comm.group import Group, Pending
from pretrain.config import Config
from pretrain.planner.estimate import Estimate
from tests.support import memory
from tests.support.ranks import run_ranks

SHAPE = {"dim": 128, "layers": 12, "heads": 4, "kv_heads": 4, "ffn_dim": 384, "vocab_size": 1024}
BASE = Config.from_dict(
    {
        "model": SHAPE,
        "data": {"seq_len": 256, "mask_documents": True},
        "train": {"steps": 10, "global_batch": 8, "micro_batch": 2, "precision": "fp32"},
    }
)
AXES = {
    "data": lambda ranks: {},
    "parameters": lambda ranks: {"parallel.shard": "parameters"},
    "tp": lambda ranks: {"parallel.tp": ranks},
    "cp": lambda ranks: {"parallel.cp": ranks},
    "pp": lambda ranks: {"parallel.pp": ranks},
}


def started(world, config):
    from pretrain.engine.engine import Engine
    from pretrain.optim.optimizer import Optimizer
    from pretrain.preflight.synthetic import random_batch

    engine = Engine(config, world)
    engine.initialize()
    optimizer, batch = Optimizer(engine), random_batch(config, 1, engine.rows(config.train.global_batch))
    return engine, optimizer, batch


def held_bytes(world, config):
    """Between steps: weights with gradients, and optimizer state. Then the most saved activations."""
    import torch

    engine, optimizer, batch = started(world, config)
    weights = {
        id(storage := p.untyped_storage()): storage
        for unit in engine.units.values()
        for p in unit.parameters()
    }
    state = sum(piece.data.nbytes for piece in optimizer.pieces())
    saved, peak = {}, [0]

    class Kept:
        def __init__(self, tensor):
            self.tensor, storage = tensor.detach(), tensor.untyped_storage()
            if tensor.is_floating_point() and id(storage) not in weights:
                saved[id(self)] = storage.data_ptr(), storage.nbytes()
                peak[0] = max(peak[0], sum(dict(saved.values()).values()))

        def __del__(self):
            saved.pop(id(self), None)

    with torch.autograd.graph.saved_tensors_hooks(Kept, lambda kept: kept.tensor):
        engine.accumulate(batch)
    shards = [
        tensor.untyped_storage() for shard in engine.shards for tensor in (shard.master, shard.gradient)
    ]
    return sum({id(storage): storage.nbytes() for storage in shards}.values()), state, peak[0]


def measure_layout(world, config):
    return (*held_bytes(world, config), *memory.measured_step(world, config))


def memory_table():
    print("\nMB on a rank: measured / formula. Ranks are averaged, except in a pipeline.")
    print(
        "| Axis | Ranks | Weights and gradients | Optimizer | Activations | Peak | Sent in a step |\n"
        + "|---" * 7
        + "|"
    )
    worst = 0.0
    for axis, ranks in [("data", 1), *((axis, ranks) for axis in AXES for ranks in (2, 4))]:
        config = BASE.replace(AXES[axis](ranks))
        results, estimate = run_ranks(ranks, measure_layout, config), Estimate(config, ranks)
        for stage, own in enumerate([[each] for each in results] if axis == "pp" else [results]):
            measured = [statistics.mean(each[column] for each in own) for column in range(4)]
            measured.append(statistics.mean(sum(each[4].values()) for each in own))
            kinds = estimate.memory(stage)
            formula = [kinds["weights"] + kinds["gradients"], kinds["optimizer"], kinds["activations"]]
            formula += [sum(kinds.values()), sum(estimate.sent(stage).values())]
            pairs = list(zip(measured, formula, strict=True))
            worst = max(worst, *(abs(found / expected - 1) for found, expected in pairs if expected))
            cells = " | ".join(f"{found / 1e6:.1f} / {expected / 1e6:.1f}" for found, expected in pairs)
            print(f"| {axis} | {f'{stage + 1} of ' if axis == 'pp' else ''}{ranks} | {cells} |")
    print(f"The largest disagreement is {worst:.1%}.")


def attention_memory():
    print("\nPeak MB of one sequence with document masks, on 2 layers")
    for cp in (1, 2):
        changes = {"parallel.cp": cp, "model.layers": 2, "train.global_batch": 1}
        configs = [BASE.replace(changes | {"data.seq_len": length}) for length in (2048, 4096, 8192, 16384)]
        peaks = [peak for peak, _ in run_ranks(cp, memory.measured_steps, configs)[0]]
        print(f"  cp={cp}, lengths 2k to 16k: " + ", ".join(f"{peak / 1e6:.0f}" for peak in peaks))


def pipeline_memory():
    changes = {"parallel.pp": 2, "model.layers": 4, "train.micro_batch": 1}
    configs = [BASE.replace(changes | {"train.global_batch": count}) for count in (4, 32)]
    for stage, results in enumerate(run_ranks(2, memory.measured_steps, configs)):
        few, many = (peak / 1e6 for peak, _ in results)
        print(f"Stage {stage + 1} of 2 peaks at {few:.1f} MB with 4 micro-batches, and {many:.1f} MB with 32")


def timed(world, step):
    world.host.gather_json(None)
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def delayed_steps(world, shard):
    """Each bucket collective occupies a link for a fixed time, one after another, from its launch."""
    link = {"delay": 0.0, "free": 0.0, "uses": 0}

    class Slow(Group):
        def launch(self, operation):
            pending = super().launch(operation)
            if self.purpose != "shard":
                return pending
            link["uses"] += 1
            done = link["free"] = max(link["free"], time.perf_counter()) + link["delay"]
            return Pending(lambda: (pending.wait(), time.sleep(max(0, done - time.perf_counter()))))

    world.make_group, steps = Slow, {}
    for overlap in (True, False):
        # A tied table of 1,664 rows is as large as a block, so all the big buckets are equal.
        changes = {"parallel.overlap": overlap, "parallel.shard": shard, "optim.name": "adamw"}
        changes |= {"model.vocab_size": 1664, "train.global_batch": 32, "train.micro_batch": 16}
        engine, optimizer, batch = started(world, BASE.replace(changes))
        steps[overlap] = lambda e=engine, o=optimizer, b=batch: o.step(
            1e-3, e.forward_backward(b).grad_norm, 1
        )
        link["uses"] = 0
        steps[overlap]()
    uses = link["uses"]
    total = max(world.host.gather_json(statistics.median(timed(world, steps[True]) for _ in range(3)))) / 3
    seconds = {(overlap, delayed): [] for overlap in (True, False) for delayed in (False, True)}
    for _ in range(25):
        for overlap, delayed in seconds:
            link["delay"] = delayed * total / uses
            seconds[overlap, delayed].append(timed(world, steps[overlap]))
    added = {
        overlap: statistics.median(
            b - a for a, b in zip(seconds[overlap, False], seconds[overlap, True], strict=True)
        )
        for overlap in (True, False)
    }
    return uses, total, added


def overlap():
    print("\nTwo ranks, 14 equal buckets, and an added delay of a third of the step")
    for shard in ("optimizer", "parameters"):
        uses, total, added = run_ranks(2, delayed_steps, shard)[0]
        hidden = ", ".join(f"{1 - added[on] / total:.0%} with overlap={str(on).lower()}" for on in added)
        print(f"  shard={shard}: {total * 1e3:.0f} ms over {uses} collectives; hidden: {hidden}")


def fsdp_step(config, world):
    """transformers' Llama of the same shape, a block to each FSDP2 unit."""
    import torch
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    from pretrain.convert.hf.families import to_transformers

    llama = LlamaForCausalLM(LlamaConfig(**to_transformers(config.model), use_cache=False))
    for module in (*llama.model.layers, llama):
        fully_shard(module)
    adamw = torch.optim.AdamW(llama.parameters(), 1e-3, fused=True)
    tokens = torch.randint(
        config.model.vocabulary, (config.train.global_batch // world.size, config.data.seq_len)
    )

    def step(number):
        llama(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(llama.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
        return {}

    return step


def our_step(config, world):
    from transformers import LlamaForCausalLM  # noqa: F401  so that both sides carry the same libraries

    return speed.ours(config, world)


def fsdp():
    config = speed.S.replace(
        {"parallel.shard": "parameters", "optim.name": "adamw", "train.precision": "fp32"}
    )
    choices = "auto", "reference"
    builds = [functools.partial(our_step, config.replace({"train.kernels": each})) for each in choices]
    *ours, theirs = speed.take_turns([*builds, functools.partial(fsdp_step, config)], rounds=15, ranks=2)
    print("\nShape S on two ranks, in fp32 with AdamW")
    for kernels, own in zip(choices, ours, strict=True):
        ratio = statistics.median(speed.time_ratios(theirs, own))
        peaks = " and ".join(f"{each[-1]['memory'] / 2**20:,.0f}" for each in (own, theirs))
        print(f"  kernels={kernels}: {ratio:.2f}× FSDP2's speed, in {peaks} MiB")


if __name__ == "__main__":
    parts = {
        "memory": memory_table,
        "attention": attention_memory,
        "pipeline": pipeline_memory,
        "overlap": overlap,
        "fsdp": fsdp,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()
