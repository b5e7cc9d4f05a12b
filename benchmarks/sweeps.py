"""Many short runs in one process, on one thread. A file keeps the results, so a sweep can go on later."""

import argparse
import json
import math
import time
from collections.abc import Callable
from pathlib import Path

import torch

from pretrain.comm.world import World
from pretrain.compose.arguments import compose_config
from pretrain.data.corpus import open_corpus
from pretrain.data.loader import Loader, Origin
from pretrain.engine.engine import Engine
from pretrain.evaluate.loss import evaluate
from pretrain.optim.optimizer import Optimizer
from pretrain.optim.schedules import learning_rate
from pretrain.preflight.resolve import resolve_without_run


def parser_of(description: str, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--train", required=True, help="the corpus")
    parser.add_argument("--validation", required=True)
    parser.add_argument("--results", type=Path, default=Path(f"runs/{name}.jsonl"))
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="overrides for every run")
    return parser


class Runs:
    def __init__(self, arguments: argparse.Namespace) -> None:
        torch.set_num_threads(1)
        self.file, self.last_words = arguments.results, arguments.set
        self.last_words += [f"data.train={arguments.train}", f"data.validation={arguments.validation}"]
        self.file.parent.mkdir(parents=True, exist_ok=True)
        lines = self.file.read_text().splitlines() if self.file.exists() else []
        self.known = {line["words"]: line for line in map(json.loads, lines)}

    def result(self, words: str) -> dict:
        """The last validation loss, and the processor's seconds in the steps."""
        every = [*words.split(), *self.last_words]
        if (key := " ".join(every)) not in self.known:
            self.known[key] = {"words": key} | train(every)
            with self.file.open("a") as file:
                print(json.dumps(self.known[key]), file=file)
        return self.known[key]


def train(words: list[str]) -> dict:
    config, tokenizer = resolve_without_run(compose_config(words))
    corpus, engine = open_corpus(config, tokenizer), Engine(config, World.alone())
    engine.initialize()
    optimizer, loader, seconds = Optimizer(engine), Loader(config, corpus, Origin(1, {})), 0.0
    for step in range(1, config.train.steps + 1):
        batch, start = loader.read(step), time.process_time()
        optimizer.step(learning_rate(config, step), engine.forward_backward(batch).grad_norm, step)
        seconds += (time.process_time() - start) * (step > 1)  # the first checks the kernels
    loss = evaluate(engine, corpus, tokenizer, config)["loss"]
    return {"loss": loss if math.isfinite(loss) else math.inf, "seconds": seconds}


def bracketed(loss_at: Callable[[float], float], start: float) -> dict[float, float]:
    """Losses on a factor-2 grid of rates, which grows from `start` until the best lies inside it."""
    losses = {rate: loss_at(rate) for rate in (start, start / 2)}
    while (best := min(losses, key=losses.get)) in (min(losses), max(losses)):
        rate = best / 2 if best == min(losses) else best * 2
        losses[rate] = loss_at(rate)
    return dict(sorted(losses.items()))


def vertex(losses: dict[float, float]) -> float:
    """The best rate by a parabola through the best loss and its neighbours."""
    best = min(losses, key=losses.get)
    below, middle, above = (losses[best * factor] for factor in (0.5, 1, 2))
    return best * 2 ** ((below - above) / (2 * (below - 2 * middle + above)))
