"""What guard.replay adds to a step: torchrun --nproc-per-node 2 -m benchmarks.replay [key=value ...]

Forward and backward, with and without the digests in turn.
"""

import statistics
import sys
import time

import pretrain
from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.preflight.synthetic import random_batch

SHAPE = "model.dim=256 model.layers=4 model.heads=4 model.kv_heads=2 model.ffn_dim=704 model.vocab_size=2048"
BATCH, ROUNDS = "data.seq_len=256 train.global_batch=4", 40


def main() -> None:
    world, config = World.join(), pretrain.load_config(*SHAPE.split(), *BATCH.split(), *sys.argv[1:])
    engines = [Engine(config.replace({"guard.replay": is_on}), world) for is_on in (False, True)]
    seconds: list[list[float]] = [[], []]
    for engine in engines:
        engine.initialize()
    for step in range(1, ROUNDS + 1):
        for engine, own in zip(engines, seconds, strict=True):
            batch = random_batch(config, step, engine.rows(config.train.global_batch))
            start = time.perf_counter()
            engine.forward_backward(batch)
            own.append(time.perf_counter() - start)
    plain, traced = map(statistics.median, seconds)
    if world.rank == 0:
        print(f"{1e3 * plain:.1f} ms, and {traced / plain - 1:+.1%} with guard.replay")
    world.leave()


if __name__ == "__main__":
    main()
