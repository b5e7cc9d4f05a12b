import os
import re
import subprocess
import sys

import pytest

from pretrain.comm.openmp import SPIN_COUNT

# The runtime prints its settings when torch loads it, which a command does after `main` has begun.
COMMAND = """
import sys
from pretrain.cli import main
main.run = lambda words: __import__("torch") and 0
main.main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's torch has GNU OpenMP")
@pytest.mark.parametrize(("users", "spins"), [({}, SPIN_COUNT), ({"OMP_WAIT_POLICY": "passive"}, 0)])
def test_openmp_spins_briefly_unless_the_user_chose_a_policy(users, spins):
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment = inherited | {"OMP_DISPLAY_ENV": "verbose"} | users
    shown = subprocess.run([sys.executable, "-c", COMMAND], env=environment, capture_output=True, text=True)
    assert re.search(r"GOMP_SPINCOUNT = '(\d+)'", shown.stderr)[1] == str(spins)
