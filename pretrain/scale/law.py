"""The scaling law L = E + A / N^α + B / D^β (arXiv 2203.15556), for N parameters and D tokens."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, stats

from pretrain.errors import UserError

CONFIDENCE = 0.9
CONSTANTS = 5
EXPONENTS = (0.01, 3.0)  # the range of α and β


@dataclass(frozen=True)
class Law:
    """Sizes are in units of the runs' geometric means, which keeps the five constants apart."""

    units: np.ndarray  # of N and D
    constants: np.ndarray  # E, A, B, α, β
    covariance: np.ndarray  # of the constants
    residuals: np.ndarray  # each run's log loss, less the law's

    @property
    def scatter(self) -> float:
        """The standard deviation of a run about the law, as a share of its loss."""
        return float(np.sqrt(np.square(self.residuals).sum() / (len(self.residuals) - CONSTANTS)))

    def named(self) -> dict[str, float]:
        """The constants for N and D as plain counts."""
        floor, a, b, alpha, beta = self.constants.tolist()
        a, b = (self.units ** [alpha, beta] * [a, b]).tolist()
        return {"E": floor, "A": a, "B": b, "alpha": alpha, "beta": beta}

    def loss(self, parameters: ArrayLike, tokens: ArrayLike) -> np.ndarray:
        return _loss(self.constants, np.stack([parameters, tokens], -1) / self.units)

    def interval(self, parameters: float, tokens: float) -> tuple[float, float]:
        """For the law's loss there, by the delta method and Student's t."""
        gradient = _gradient(self.constants, np.array([[parameters, tokens]]) / self.units)[0]
        error = np.sqrt(max(0.0, gradient @ self.covariance @ gradient))
        reach = min(error * stats.t.ppf((1 + CONFIDENCE) / 2, len(self.residuals) - CONSTANTS), 50)
        low, high = self.loss(parameters, tokens) * np.exp([-reach, reach])
        return float(low), float(high)


def _loss(constants: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return constants[0] + sizes ** -constants[3:] @ constants[1:3]


def _gradient(constants: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Of the log loss: [runs, constants]."""
    powers = sizes ** -constants[3:]
    columns = [np.ones(len(sizes)), powers, -powers * constants[1:3] * np.log(sizes)]
    return np.column_stack(columns) / _loss(constants, sizes)[:, None]


def fit_law(parameters: ArrayLike, tokens: ArrayLike, losses: ArrayLike) -> Law:
    """Least squares on the log loss. E, A and B are linear, so a grid of exponents gives the best start."""
    counts = np.stack([parameters, tokens], -1).astype(float)
    observed = np.asarray(losses, float)
    _check_spread(counts)
    units = np.exp(np.log(counts).mean(0))
    sizes = counts / units

    def start(exponents: tuple[float, float]) -> tuple[float, list[float]]:
        terms = np.column_stack([np.ones(len(sizes)), sizes ** -np.array(exponents)])
        linear, error = optimize.nnls(terms / observed[:, None], np.ones(len(sizes)))
        return error, [*linear, *exponents]

    grid = np.geomspace(0.05, 2, 12)
    solution = optimize.least_squares(
        lambda constants: np.log(_loss(constants, sizes) / observed),
        min(map(start, itertools.product(grid, grid)))[1],
        lambda constants: _gradient(constants, sizes),
        bounds=([0, 0, 0, EXPONENTS[0], EXPONENTS[0]], [np.inf] * 3 + [EXPONENTS[1]] * 2),
    )
    inverse = np.linalg.pinv(solution.jac)
    variance = 2 * solution.cost / (len(sizes) - CONSTANTS)
    return Law(units, solution.x, variance * inverse @ inverse.T, -solution.fun)


def _check_spread(counts: np.ndarray) -> None:
    advice = "Train three sizes at three budgets, with `pretrain scale ladder`."
    points = len(np.unique(counts, axis=0))
    if points <= CONSTANTS:
        raise UserError(
            f"Too few runs: the law has {CONSTANTS} constants, so it needs at least {CONSTANTS + 1} finished "
            f"runs that differ in size or length, and there are {points}. {advice}"
        )
    for name, column in zip(("model sizes", "lengths"), counts.T, strict=True):
        if (distinct := len(set(column))) < 3:
            raise UserError(
                f"Too few {name}: the law needs at least 3, and the runs have {distinct}. {advice}"
            )
    if abs(np.corrcoef(np.log(counts).T)[0, 1]) > 0.995:
        raise UserError(
            "In these runs the size decides the length, as at one budget or one count of tokens a parameter, "
            f"so the law cannot tell their effects apart. {advice}"
        )
