"""Python runs this first in every process on the null GPU, so the ranks that a command starts obey too."""

import atexit
import json
import os
from pathlib import Path

from tests.null_gpu import counters, fast_triton


def append_counters():
    with Path(os.environ["NULL_COUNTS"]).open("a") as file:
        print(json.dumps(counters.totals()), file=file)


if os.environ.get("NULL_FAST"):
    fast_triton.install()
if os.environ.get("NULL_COUNTS"):
    atexit.register(append_counters)
