"""From finished runs to a law, and from the law to the best size for a budget."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pretrain.arch.model import parameter_count
from pretrain.config.changes import changes, covers, describe, validation_changes
from pretrain.console import log
from pretrain.errors import UserError
from pretrain.report.results import Result, edited_files, edited_validation, ranked
from pretrain.scale.check_sizes import at_width
from pretrain.scale.law import CONFIDENCE, Law, fit_law

POOR_FIT = 0.02  # a scatter above this is no seed's doing
WIDEST_SHAPE = 4  # a suggested model's width for each layer, as a multiple of the runs' largest


def comparable(results: dict[str, Result]) -> list[Result]:
    """The finished runs. Of those with one size, length and seed, as in a sweep of rates, the best."""
    finished = {name: run for name, run in results.items() if is_usable(run)}
    names = list(finished)
    for name in names[1:]:
        if differences := _data_differences(finished[names[0]], finished[name]):
            raise UserError(
                f"{names[0]} and {name} are on different data, so their losses follow different laws:\n  "
                + "\n  ".join(differences)
                + "\nFit only runs with the same data, tokenizer and validation."
            )
    continued = [name for name, run in finished.items() if _began_from_weights(run)]
    if continued and len(continued) < len(finished):
        raise UserError(
            f"{continued[0]} began from trained weights, whose tokens the law does not count, and other runs "
            "from scratch. Fit only runs of one kind."
        )
    if continued:
        log.warning("The runs began from trained weights, so the law counts only the tokens since.")
    worst_first = reversed(ranked(list(finished.values())))
    best = {(run.parameters, run.tokens, run.config.train.seed): run for run in worst_first}
    return [best[key] for key in sorted(best)]


def _began_from_weights(run: Result) -> bool:
    return bool(run.config.model.init_from) or "progress" in run.config.checkpoint.reset


def is_usable(run: Result) -> bool:
    return run.is_finished and all((run.val_loss, run.parameters, run.tokens, run.flops))


def _data_differences(one: Result, other: Result) -> list[str]:
    changed = changes(one.config, other.config)
    changed = {key: pair for key, pair in changed.items() if covers(["data", "train.objective"], key)}
    lines = describe(changed | validation_changes(one.config, other.config))
    return lines or edited_files(one, other) or edited_validation(one, other)


def fit_runs(runs: Sequence[Result], budget: float | None) -> dict[str, Any]:
    """What `pretrain scale fit --json` prints. The default budget is the largest run's."""
    table = np.array([(run.parameters, run.tokens, run.val_loss, run.flops) for run in runs], float)
    parameters, tokens, losses, flops = table.reshape(-1, 4).T
    law = fit_law(parameters, tokens, losses)
    budget = budget or float(flops.max())
    size, length, edge = _best_size(law, budget, parameters, tokens, flops)
    low, high = law.interval(size, length)
    prediction = {"flops": budget, "loss": float(law.loss(size, length)), "low": low, "high": high}
    prediction |= {"confidence": CONFIDENCE, "parameters": round(size), "tokens": round(length)}
    fields = ("parameters", "tokens", "flops", "val_loss")
    return {
        "prediction": prediction | {"edge": edge} | _shape(runs, size),
        "law": law.named() | {"scatter": law.scatter},
        "runs": [
            {"run": str(run.path), **{field: getattr(run, field) for field in fields}, "fitted": fitted}
            for run, fitted in zip(runs, law.loss(parameters, tokens).tolist(), strict=True)
        ],
        "warnings": list(_doubts(law, edge, length / size)),
    }


def _best_size(
    law: Law, budget: float, parameters: np.ndarray, tokens: np.ndarray, flops: np.ndarray
) -> tuple[float, float, str | None]:
    """Parameters and tokens, within the tokens a parameter that the runs tried: the law knows no others.

    The third value is `smaller` or `larger` if the loss still falls beyond that edge.
    """
    # A token costs what it did in the runs, since embeddings and attention bend 6N.
    order = np.argsort(parameters)
    known = np.append(0, parameters[order])
    costs = np.append(0, (flops / tokens)[order])
    slope = max(0.0, np.polyfit(known[1:], costs[1:], 1)[0])
    sizes = np.geomspace(1, max(budget, 2), 2**16)
    lengths = budget / (np.interp(sizes, known, costs) + slope * np.maximum(0, sizes - known[-1]))
    losses = law.loss(sizes, lengths)
    tried = tokens / parameters
    ratios = lengths / sizes  # falls as the size grows
    smallest = np.argmax(ratios <= tried.max())
    largest = max(smallest, np.count_nonzero(ratios >= tried.min()) - 1)
    unbounded = np.argmin(losses)
    best = np.clip(unbounded, smallest, largest)
    edge = "smaller" if unbounded < best else "larger" if unbounded > best else None
    return float(sizes[best]), float(lengths[best]), edge


def _shape(runs: Sequence[Result], size: float) -> dict[str, int | None]:
    """The largest run's model at the nearest size. Its depth grows as it does among the runs.

    None where that gives a shape unlike any that was tried, as when all runs have one depth.
    """
    config = runs[-1].config
    logs = np.log(np.array([(run.parameters, run.config.model.layers) for run in runs], float))
    depth = float(np.exp(np.polyval(np.polyfit(logs[:, 0], logs[:, 1], 1), np.log(size))))
    layers = round(min(max(depth, 1), 1024))
    unit = config.model.dim // np.gcd(config.model.dim, config.model.heads).item()
    widths = range(unit, 2**17, unit)

    def count(dim: int) -> int:
        return parameter_count(config.replace(at_width(config.model, dim) | {"model.layers": layers}).model)

    with suppress(UserError):  # the layers of a plugin, which is not imported
        if config.model.vocab_size:
            above = bisect.bisect_left(widths, size, key=count)
            nearest = min(
                widths[max(0, above - 1) : above + 1], key=lambda dim: abs(np.log(count(dim) / size))
            )
            widest = max(run.config.model.dim / run.config.model.layers for run in runs)
            if above < len(widths) and nearest / layers <= WIDEST_SHAPE * widest:
                return {"dim": nearest, "layers": layers}
    return {"dim": None, "layers": None}


def _doubts(law: Law, edge: str | None, ratio: float) -> Iterator[str]:
    if law.scatter > POOR_FIT:
        yield (
            f"The runs lie {law.scatter:.1%} from the law. Leave out those that are very short or have "
            "diverged, or tune the rate again."
        )
    if edge:
        yield (
            f"The best size lies at the ladder's edge, of {ratio:.3g} tokens a parameter, and a {edge} model "
            f"may do better. Add {edge} sizes to find out."
        )
