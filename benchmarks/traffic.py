"""Bubbles, coded gathers and placed experts: `python -m benchmarks.traffic [PART…]`."""

import argparse
import tempfile
import time
from collections import Counter
from unittest import mock

import numpy as np

from benchmarks.layouts import BASE, started
from pretrain.checkpoint.load import load
from pretrain.checkpoint.save import Saver
from pretrain.comm.group import Group
from pretrain.data.batch import Batch
from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.engine.engine import Engine
from pretrain.kernels.ops.linear import Linear
from pretrain.model.moe import MixtureOfExperts
from pretrain.optim.optimizer import Optimizer
from pretrain.preflight.synthetic import random_batch
from tests.support import memory
from tests.support.checkpoints import engine_of
from tests.support.ranks import run_ranks

SCHEDULES = "1f1b", "zero_bubble", "zbv"
PRODUCT_S = 0.03  # far longer than the real work, so that four ranks need no four cores
TRAINED = "HuggingFaceTB/SmolLM2-135M"


def sleeping(product):
    return lambda *arguments: (time.sleep(PRODUCT_S), product(*arguments))[1]


def timed_stages(world):
    """For each schedule: the median step, this rank's median wait in it, and its peak tensor bytes."""
    changes = {"model.dim": 64, "model.ffn_dim": 192, "model.layers": 8, "model.vocab_size": 64}
    changes |= {"data.seq_len": 128, "train.micro_batch": 1, "parallel.pp": world.size}
    configs = [BASE.replace(changes | {"parallel.pp_schedule": name}) for name in SCHEDULES]
    runs, seconds = [started(world, config) for config in configs], [[] for _ in configs]
    for engine, _, batch in runs:
        engine.accumulate(batch)
    slowed = {
        name: sleeping(getattr(Linear, name)) for name in ("forward", "input_gradient", "weight_gradient_")
    }
    with mock.patch.multiple(Linear, **slowed), mock.patch.object(world.timer, "enabled", True):
        for _ in range(3):
            for (engine, _, batch), own in zip(runs, seconds, strict=True):
                world.host.gather_json(None)
                world.timer.seconds.clear()
                start = time.perf_counter()
                engine.accumulate(batch)  # it ends in an all-reduce, so an early finish counts as a wait
                own.append((time.perf_counter() - start, world.timer.seconds["communication"]))
    peaks = [memory.measured_step(world, config)[0] for config in configs]
    return [(*np.median(own, 0), peak) for own, peak in zip(seconds, peaks, strict=True)]


def bubbles():
    print(f"\n4 ranks, 8 blocks, 8 micro-batches. Each product sleeps {PRODUCT_S * 1e3:.0f} ms.")
    results = np.array(run_ranks(4, timed_stages))  # [rank, schedule, measure]
    steps, waits, peaks = results[..., 0].max(0), results[..., 1].mean(0), results[..., 2].max(0)
    for name, step, wait, peak in zip(SCHEDULES, steps, waits, peaks, strict=True):
        print(
            f"  {name}: {step * 1e3:.0f} ms, idle for {wait * 1e3:.0f} ({wait / waits[0]:.2f}× 1F1B); "
            f"the fullest rank peaks at {peak / 1e6:.2f} MB ({peak / peaks[0]:.2f}×)"
        )


def gathered(world, coded):
    """The losses of a few tokens, and the bytes that this rank gave to the gathers for them."""
    sent = []

    class Counting(Group):
        def launch(self, operation):
            sent.append(operation.inputs[0].nbytes * (operation.kind == "all_gather"))
            return super().launch(operation)

    world.make_group = Counting
    changes = {"train.precision": "bf16", "train.global_batch": world.size, "data.seq_len": 4}
    engine = engine_of(
        TRAINED, world, **changes | {"parallel.shard": "parameters", "parallel.compress_gathers": coded}
    )
    return engine.score(random_batch(engine.config, 1, engine.rows(world.size))).losses.tolist(), sum(sent)


def gathers():
    print(f"\n{TRAINED} in bf16")
    for ranks in (2, 4):
        (plain, whole), (coded, sent) = (run_ranks(ranks, gathered, coded)[0] for coded in (False, True))
        print(f"  {ranks} ranks send {sent / whole:.2%} of the bytes; equal losses: {plain == coded}")


def rows_by_rank(world, folder, balance_loss, lr):
    """After 30 steps, in order and then placed: 10 more losses, and the rows of this rank by layer."""
    changes = {"model.dim": 32, "model.layers": 4, "data.seq_len": 64, "parallel.ep": world.size}
    changes |= {
        "model.moe": {"experts": 32, "ffn_dim": 16, "balance_loss": balance_loss},
        "train.precision": "fp64",
    }
    config, rows = BASE.replace(changes | {"data.mask_documents": False}), Counter()

    def train(engine, optimizer, steps):
        for step in steps:
            ids = np.random.default_rng(step).zipf(1.2, (8, 65)) % config.model.vocabulary
            own = engine.rows(8)
            batch = Batch(step, 8, own.start, ids[own.start : own.stop], np.zeros(len(own), np.int64))
            result = engine.forward_backward(batch)
            optimizer.step(lr, result.grad_norm, step)
            yield result.loss

    def counted(layer, x, counts, routed=MixtureOfExperts._routed):
        rows[layer.prefix] += len(x)
        return routed(layer, x, counts)

    first, optimizer, _ = started(world, config)
    list(train(first, optimizer, range(1, 31)))
    saver, results = Saver(world, folder, config, load_tokenizer("bytes")), []
    saver.save(30, first.pieces() + optimizer.pieces(), {})
    saver.wait()
    for loads in {}, first.placement.loads:
        engine = Engine(config, world)
        optimizer = Optimizer(engine)
        engine.placement.place(loads)
        load(f"{folder}/checkpoints/step-00000030", engine.pieces() + optimizer.pieces(), world)
        engine.copy_master_to_params()
        rows.clear()
        with mock.patch.object(MixtureOfExperts, "_routed", counted):
            results.append((list(train(engine, optimizer, range(31, 41))), list(rows.values())))
    return results


def experts():
    print("\n32 experts on 4 ranks, and Zipf's tokens. The busiest rank's rows in even shares, by layer:")
    for balance_loss, lr in (0.0, 1e-5), (0.0, 1e-3), (0.01, 1e-3):
        with tempfile.TemporaryDirectory() as folder:
            results = run_ranks(4, rows_by_rank, folder, balance_loss, lr)
        difference = np.abs(np.subtract(results[0][0][0], results[0][1][0])).max()
        print(f"  With balance_loss={balance_loss} and a rate of {lr}, losses differ by {difference:.1e}.")
        for index, name in enumerate(("in order", "placed")):
            rows = np.array([own[index][1] for own in results])
            shares = rows.max(0) / rows.mean(0)
            print(f"    {name}: {shares.round(2)}, on average {shares.mean():.2f}")


if __name__ == "__main__":
    parts = {"bubbles": bubbles, "gathers": gathers, "experts": experts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()
