"""What each comparison looks for in its finished runs, as a table and a plot."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.arch.model import parameter_count
from pretrain.run.directory import RunDirectory

Arms = dict[str, list[Path]]  # each arm's runs, one a seed
Series = dict[Any, float]
Panel = tuple[str, str, dict[str, list[Series]]]  # the labels of y and x, and each line's seeds

CUTS = {
    "whole": (None, None, None),
    "2 layers": (2, None, None),
    "4 experts": (None, 4, None),
    "top 1": (None, None, 1),
    "all three": (2, 4, 1),
}


def each(arms: Arms, measure: Callable[[Path], Series]) -> dict[str, list[Series]]:
    return {arm: [measure(run) for run in runs] for arm, runs in arms.items()}


def curve(key: str) -> Callable[[Path], Series]:
    return lambda run: {line["step"]: line[key] for line in RunDirectory(run).metrics() if key in line}


def validation(arms: Arms) -> Panel:
    return "validation loss", "step", each(arms, curve("val_loss"))


def by_layer(pattern: str) -> Callable[[Path], Series]:
    """A block's statistic, as the mean of the last 50 steps."""

    def measure(run: Path) -> Series:
        last = list(RunDirectory(run).metrics())[-50:]
        keys = {layer + 1: pattern.format(layer) for layer in range(RunDirectory(run).config().model.layers)}
        return {
            depth: np.mean([line[key] for line in last]) for depth, key in keys.items() if key in last[-1]
        }

    return measure


def loaded(run: Path, cut: tuple = (None, None, None)) -> tuple:
    from pretrain.comm.world import World
    from pretrain.convert.cut import cut_out
    from pretrain.convert.init_from import open_source
    from pretrain.data.corpus import open_corpus
    from pretrain.evaluate.saved import fitting_tokenizer, loaded_engine, starting_config

    config = cut_out(starting_config(str(run), open_source(str(run))), *cut)
    tokenizer = fitting_tokenizer(config)
    return (
        loaded_engine(config, World.alone()),
        open_corpus(config, tokenizer, training=False),
        tokenizer,
        config,
    )


def routing(run: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """On the validation text, at the last sparse layer: tokens, first choices and drops, each [rows, seq]."""
    engine, corpus, _, config = loaded(run)
    seen = []

    def note(router: object, given: tuple, routed: Any) -> None:
        tokens, dropped = given[1].tokens, 1 - routed.kept.double().mean(-1)
        seen.append([each.view_as(tokens).numpy() for each in (tokens, routed.experts[:, 0], dropped)])

    engine.units[config.model.layers].mlp.router.register_forward_hook(note)
    for batch in corpus.validation_batches(config.eval.tokens, 16, range):
        engine.score(batch)
    return tuple(map(np.concatenate, zip(*seen[:-1], strict=True)))


def predictability(run: Path) -> Series:
    """How often a table from one feature to the expert, fitted on half the rows, is right on the others."""
    tokens, experts, _ = routing(run)
    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    features = {
        "nothing": 0 * tokens,
        "position": positions,
        "previous token": np.roll(tokens, 1, 1),
        "token": tokens,
    }
    accuracy = {}
    for name, feature in features.items():
        counts = np.zeros((feature.max() + 1, experts.max() + 1))
        np.add.at(counts, (feature[::2], experts[::2]), 1)
        accuracy[name] = np.mean(counts.argmax(1)[feature[1::2]] == experts[1::2])
    return accuracy


def drops(run: Path) -> Series:
    quarters = np.array_split(routing(run)[2].mean(0), 4)
    return {f"quarter {index + 1}": quarter.mean() for index, quarter in enumerate(quarters)}


def tape_lengths(run: Path) -> Series:
    from pretrain.preflight.synthetic import random_batch

    engine, _, _, config = loaded(run)
    tape, seen = engine.units[1], []
    tape.block.register_forward_hook(
        lambda _, given, output: seen.append((given[1].tokens, tape.read(output)[1]))
    )
    for step in range(1, 21):
        engine.score(
            random_batch(config.replace({"train.seed": 1000}), step, range(config.train.global_batch))
        )
    tokens = np.concatenate([tokens.flatten() for tokens, _ in seen])
    lengths = np.concatenate([active.sum(0) for _, active in seen])
    return {name: lengths[tokens == token].mean() for token, name in enumerate(("-1", "0", "+1"))}


def smoothed_loss(run: Path) -> Series:
    losses = list(curve("loss")(run).values())
    return {
        min(start + 50, len(losses)): np.mean(losses[start : start + 50])
        for start in range(0, len(losses), 50)
    }


def cut_losses(run: Path) -> Series:
    from pretrain.evaluate.loss import evaluate

    return {name: evaluate(*loaded(run, cut))["loss"] for name, cut in CUTS.items()}


def panels(name: str, arms: Arms) -> Iterator[Panel]:
    if name == "adatape":
        yield "loss on new problems (guessing: 0.693)", "step", each(arms, smoothed_loss)
        yield "tape length", "input token", each({"tape": arms["tape"]}, tape_lengths)
    elif name == "openmoe":
        yield "share of first choices predicted", "from", each(arms, predictability)
        yield "share of choices dropped", "position", each(arms, drops)
    elif name == "elastic":
        yield "validation loss", "cut", each(arms, cut_losses)
    else:
        yield validation(arms)
    if name == "experts":
        yield "busiest expert's load, in even shares", "layer", each(arms, by_layer("moe/{}/max_load"))
    if name == "deep_narrow":
        yield "mean cosine between tokens", "layer", each(arms, by_layer("smoothing/{}/cosine"))


def present(name: str, arms: Arms, plot: Path) -> None:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": name}
    import matplotlib.pyplot as plt

    print(f"\n{name}: the mean, and the range over seeds")
    for arm, runs in arms.items():
        model = RunDirectory(runs[0]).config().model
        print(
            f"  {arm}: {parameter_count(model):,} parameters, {parameter_count(model, active=True):,} active"
        )
    found = list(panels(name, arms))
    figure, axes = plt.subplots(
        1, len(found), figsize=(5.5 * len(found), 3.6), squeeze=False, layout="constrained"
    )
    for axis, (y_label, x_label, lines) in zip(axes[0], found, strict=True):
        for arm, seeds in lines.items():
            xs, values = list(seeds[0]), np.array([list(series.values()) for series in seeds])
            if not xs:
                continue
            mean, low, high = values.mean(0), values.min(0), values.max(0)
            style = "o" if isinstance(xs[0], str) else "--" if arm.startswith("adamw") else "-"
            axis.errorbar(xs, mean, np.abs([mean - low, high - mean]), fmt=style, label=arm, capsize=2)
            for index in [-1] if x_label == "step" else range(len(xs)):
                where = f"{arm}, {x_label} {xs[index]}"
                print(f"  {y_label}, {where}: {mean[index]:.3f} ({low[index]:.3f} to {high[index]:.3f})")
        axis.set(xlabel=x_label, ylabel=y_label)
        axis.legend(frameon=False)
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot, metadata={"Date": None})
