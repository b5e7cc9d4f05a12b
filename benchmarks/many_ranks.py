"""One rank of a simulated job of thousands: python -m benchmarks.many_ranks [start|counts]

`start` times a new process from its first line until it could launch its first step's first collective. It
imports torch and pretrain, composes the config, forms the groups on torch's fake backend, and builds the
engine and the optimizer on the meta device. It reads no data, draws no weights and checks no GPU kernel.
`counts` runs `pretrain train` as such a rank. tests/support/simulated.py says what is real there.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BEGAN = time.perf_counter()
RUN = "data.seq_len=4096 train.global_batch=16384 train.micro_batch=1 train.precision=bf16"
DENSE, SPARSE = "model=llama3_70b", "model=deepseek_v3 model.layers=60 model.moe.dense_layers=0"
JOBS = [
    (16384, DENSE, "parallel.tp=8 parallel.pp=4"),
    (16384, DENSE, "parallel.shard=parameters"),
    (16384, DENSE, "parallel.shard=parameters parallel.shard_size=64"),
    (4096, SPARSE, "parallel.ep=64 parallel.pp=4"),
    (4096, SPARSE, "parallel.ep=256"),
    (4096, SPARSE, "parallel.shard=parameters"),
]
SIZES = (64, 512, 4096)


def peak_megabytes():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def start_one(size, words):
    """Seconds and peak MB: after importing torch, and at the first collective."""
    import torch
    import torch.distributed as dist

    imported = time.process_time(), peak_megabytes()
    from torch.testing._internal.distributed.fake_pg import FakeStore

    import pretrain.train.rank  # noqa: F401 (all that a rank imports)
    from pretrain.comm.world import World
    from pretrain.compose.arguments import compose_config
    from pretrain.engine.engine import Engine
    from pretrain.optim.optimizer import Optimizer
    from pretrain.sharding.checks import check_layout

    # On the meta device alone this op is written in Python, and imports sympy: 40 MB that no real start has.
    torch.zeros_like = lambda x, dtype=None: torch.zeros(x.shape, dtype=dtype or x.dtype, device=x.device)
    config = compose_config(words)
    check_layout(config, size)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    Optimizer(Engine(config, World(0, size, torch.device("meta"))))
    print(
        json.dumps([*imported, time.perf_counter() - BEGAN, time.process_time(), peak_megabytes()]),
        flush=True,
    )
    os._exit(0)


def start(rounds=3):
    print("| Ranks | Model | Layout | Wall s | CPU s (torch's import) | MB (torch's import) |")
    for size, model, layout in JOBS:
        command = [sys.executable, "-m", "benchmarks.many_ranks", "one", str(size), f"{RUN} {model} {layout}"]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(int(rounds))]
        torch_s, torch_mb, wall, cpu, megabytes = map(statistics.median, zip(*runs, strict=True))
        figures = f"{wall:.1f} | {cpu:.1f} ({torch_s:.1f}) | {megabytes:.0f} ({torch_mb:.0f})"
        print(f"| {size:,} | {model.split()[0]} | {layout} | {figures} |", flush=True)


def counts():
    from tests.support.simulated import simulate

    print("| Ranks | Rank | Sockets | File operations: start, step | Host messages: start, step |")
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            for rank, own in simulate(size, Path(folder)).items():
                files, messages = (f"{each[0]}, {max(each[2:])}" for each in (own.files, own.messages))
                print(f"| {size:,} | {rank} | {own.sockets} | {files} | {messages} |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["one", size, words]:
            start_one(int(size), words.split())
        case ["start", *rounds]:
            start(*rounds)
        case ["counts"]:
            counts()
        case _:
            start()
            counts()
