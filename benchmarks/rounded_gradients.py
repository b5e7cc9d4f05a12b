"""What bf16 reduction costs in loss: python -m benchmarks.rounded_gradients TRAIN VALIDATION [key=value ...]

Trains a small model on two ranks for 300 steps, on three seeds, with each `parallel.reduce_dtype`.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed_quality import RUN, SHAPE
from pretrain.run.directory import RunDirectory


def validation_loss(words: list[str], reduce_dtype: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        own = f"parallel.reduce_dtype={reduce_dtype}", f"train.seed={seed}", f"run.dir={folder}/run"
        quiet = "log.every=300", "checkpoint.every=0"
        command = [sys.executable, "-m", "pretrain", "train", "--nproc", "2", *words, *own, *quiet]
        subprocess.run(command, check=True)
        return list(RunDirectory(Path(folder) / "run").metrics())[-1]["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("validation")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    data = f"data.train={arguments.train}", f"data.validation={arguments.validation}"
    words = [*RUN.split(), *SHAPE.split(), *data, *arguments.overrides]
    losses = {name: [validation_loss(words, name, seed) for seed in range(3)] for name in ("fp32", "bf16")}
    for name, values in losses.items():
        print(f"{name}: {', '.join(f'{x:.4f}' for x in values)}; mean {statistics.mean(values):.4f}")
    excess = statistics.mean(losses["bf16"]) / statistics.mean(losses["fp32"]) - 1
    print(f"bf16 differs by {excess:+.3%} [target 0.5%: {'met' if excess <= 0.005 else 'MISSED'}]")


if __name__ == "__main__":
    main()
