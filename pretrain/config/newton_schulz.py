"""Newton-Schulz coefficients (a, b, c), and the check that they converge.

An iteration maps each singular value s to a·s + b·s³ + c·s⁵. `simple` is Keller Jordan's,
`polar_express` is from arXiv 2505.16932, and the others are those of PaddlePaddle's Muon.
"""

from typing import Literal

Coefficients = tuple[float, float, float]
Preset = Literal["simple", "quintic", "polar_express", "deepseekv4"]

MOST_ITERATIONS = 16
_SIMPLE = (3.4445, -4.7750, 2.0315)
PRESETS: dict[str, list[Coefficients]] = {
    "simple": [_SIMPLE] * 5,
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ],
    "deepseekv4": [_SIMPLE] * 8 + [(2.0, -1.5, 0.5)] * 2,
}


def coefficients(preset: str, iterations: int | None) -> list[Coefficients]:
    """Beyond a preset's own length its last triple repeats; starting over would diverge."""
    preset_coefficients = PRESETS[preset]
    return (preset_coefficients + preset_coefficients[-1:] * MOST_ITERATIONS)[
        : iterations or len(preset_coefficients)
    ]


def singular_value_range(steps: list[Coefficients]) -> tuple[float, float]:
    """Where normalised singular values between 0.01 and 1 end up."""
    values = [0.01 ** (index / 500) for index in range(501)]
    for a, b, c in steps:
        values = [s * (a + s * s * (b + c * s * s)) for s in values]
    return min(values), max(values)


def converges(preset: str, iterations: int | None) -> bool:
    low, high = singular_value_range(coefficients(preset, iterations))
    return low >= 0.6 and high <= 1.4
