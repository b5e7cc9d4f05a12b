"""How long OpenMP's threads spin while they wait for work."""

import os

# GNU OpenMP's default of 300,000 holds a core for milliseconds after each parallel region. Beside another
# busy process, that takes the core from the very thread that is being waited for. This many spins bridge
# the gap between two kernels, and then the thread sleeps.
SPIN_COUNT = 3000


def limit_spinning() -> None:
    """OpenMP reads this once, when torch is imported. A wait policy of the user's own is left alone."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))
