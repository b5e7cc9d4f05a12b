"""Saving, loading and resharding, beside torch.distributed.checkpoint and a plain file copy.

python benchmarks/checkpoint.py [--size 1GB] [--dir FOLDER] [--trained CKPT]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from pretrain.arch.state import state_specs
from pretrain.checkpoint.catalog import checkpoint_dir, find_checkpoint
from pretrain.checkpoint.compress import compress
from pretrain.checkpoint.load import load
from pretrain.checkpoint.reader import CheckpointReader
from pretrain.checkpoint.rewrite import reshard
from pretrain.checkpoint.save import Saver
from pretrain.checkpoint.shard import CHUNK_BYTES
from pretrain.comm.world import World
from pretrain.config import Config
from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.engine.pieces import Piece
from pretrain.files import sync
from pretrain.sharding.boxes import Box

MODELS = {
    "0.1GB": {"dim": 384, "layers": 5, "heads": 6, "kv_heads": 2, "ffn_dim": 1024, "vocab_size": 8192},
    "1GB": {"dim": 1024, "layers": 9, "heads": 16, "kv_heads": 4, "ffn_dim": 2816, "vocab_size": 16384},
}
# A child's ru_maxrss starts from its parent's, so the command reports its own peak.
COMMAND = """
import sys
from pretrain.cli.main import run
assert run(sys.argv[1:]) == 0
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def files_in(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if file.is_file()]


def evict(folder: Path) -> None:
    for file in files_in(folder):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(size: str, folder: Path, rounds: int) -> None:
    config = Config.from_dict({"model": MODELS[size] | {"tie_embeddings": True}, "checkpoint": {"keep": 0}})
    state = {name: torch.randn(spec.shape) * 0.02 for name, spec in state_specs(config).items()}
    other = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    pieces, targets = (
        [Piece(name, Box.whole(tensor.shape), tensor, True) for name, tensor in tensors.items()]
        for tensors in (state, other)
    )
    world, seconds, peaks = World.alone(), defaultdict(list), []
    saver = Saver(world, folder, config, load_tokenizer("bytes"))
    ours, theirs, scratch = checkpoint_dir(folder, 1), folder / "torch", folder / "scratch"

    @contextmanager
    def timed(name: str):
        start = time.perf_counter()
        yield
        seconds[name].append(time.perf_counter() - start)

    def remove(*paths: Path) -> None:
        for path in paths:
            shutil.rmtree(path)
        os.sync()

    for turn in range(rounds + 1):
        with timed("one memory copy"):
            for name, tensor in state.items():
                other[name].copy_(tensor)
        with timed("save"):
            with timed("stall of a save" if turn else "stall of the first save"):
                saver.save(1, pieces, {})
            saver.wait()
        with timed("torch: save"):
            dcp.save(state, checkpoint_id=theirs)
        with timed("torch: stall of async_save"):
            pending = dcp.async_save(state, checkpoint_id=scratch)
        pending.result()
        remove(scratch)
        evict(folder)
        for cache in ("from the disk", "from the page cache"):
            with timed(f"load {cache}"):
                load(ours, targets, world)
            with timed(f"torch: load {cache}"):
                dcp.load(other, checkpoint_id=theirs)
        with timed("file copy, flushed"):
            with timed("file copy, not flushed"):
                shutil.copytree(ours, scratch)
            for file in files_in(scratch):
                sync(file)
        remove(scratch)
        for name, parallel in (("8 ranks", {}), ("8 ranks, tp 2, pp 2", {"tp": 2, "pp": 2})):
            with timed(f"reshard to {name}"):
                reshard(ours, 8, parallel, scratch)
            remove(scratch)
        with timed("`pretrain reshard` to 8 ranks, with start-up"):
            words = ["reshard", ours, "--to-world-size", "8", "--out", scratch]
            output = subprocess.check_output([sys.executable, "-c", COMMAND, *words])
        peaks.append(int(output.split()[-1]) * 1024)
        remove(scratch, ours, theirs)

    sizes = [tensor.nbytes for tensor in state.values()]
    print(f"\n{sum(sizes) / 1e6:,.0f} MB of state; the largest tensor has {max(sizes) / 1e6:.0f} MB")
    for name, times in seconds.items():
        times = times[-rounds:]  # the first round warms up
        print(f"{name:<46}{statistics.median(times):>8.3f} s   ({min(times):.3f} to {max(times):.3f})")
    print(f"{'peak memory of `pretrain reshard`':<46}{max(peaks) / 1e6:>8.0f} MB")


def measure_compression(checkpoint: Path) -> None:
    reader, plain, packed, seconds = CheckpointReader(checkpoint), 0, 0, 0.0
    for name, shape in reader.shapes.items():
        for window in reader.stream(name, Box.whole(shape), reader.dtype):
            step, start = CHUNK_BYTES // window.itemsize, time.perf_counter()
            packed += sum(len(compress(window[at : at + step])) for at in range(0, window.size, step))
            plain, seconds = plain + window.nbytes, seconds + time.perf_counter() - start
    print(
        f"\nCompression saves {1 - packed / plain:.1%} of {plain / 1e6:,.1f} MB, "
        f"at {plain / seconds / 1e6:.0f} MB/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", nargs="*", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", help="a folder on the disk to measure")
    parser.add_argument("--trained", metavar="CKPT", help="a trained state, to measure compression on")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    for size in arguments.size:
        with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
            measure(size, Path(folder), arguments.rounds)
    if arguments.trained:
        measure_compression(find_checkpoint(arguments.trained))


if __name__ == "__main__":
    main()
