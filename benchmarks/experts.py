"""How often expert parallelism redoes a step: python -m benchmarks.experts TRAIN VALIDATION [key=value ...]

Trains a small sparse model from its first step, on CPU ranks with the buffers of a GPU.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from pretrain.arch.dispatch import GPU_BUFFER
from pretrain.run.directory import RunDirectory

RUN = "+experiment=micro train.steps=1000 eval.every=1000 log.every=200 checkpoint.every=0"
SHAPE = "model.layers=2 model.moe.experts=16 model.moe.top_k=2 model.moe.ffn_dim=44"
TARGET = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("train")
    parser.add_argument("validation")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        words = [*RUN.split(), *SHAPE.split(), f"run.dir={folder}/run"]
        words += [f"data.train={arguments.train}", f"data.validation={arguments.validation}"]
        words += [f"parallel.ep={arguments.ranks}", f"parallel.expert_buffer={GPU_BUFFER}"]
        command = [sys.executable, "-m", "pretrain", "train", "--nproc", str(arguments.ranks)]
        log = subprocess.run([*command, *words, *arguments.overrides], stderr=subprocess.PIPE, text=True)
        if log.returncode:
            sys.exit(log.stderr)
        lines = list(RunDirectory(Path(folder) / "run").metrics())

    changes = [line for line in log.stderr.splitlines() if "experts' buffers" in line]
    redone = [line["step"] for line in lines if line.get("redone")]
    share = len(redone) / len(lines)
    print(*changes, sep="\n")
    print(f"{len(changes)} changes of size, each of which would capture the graphs anew")
    verdict = "met" if share < TARGET else "MISSED"
    print(f"Redone: steps {redone}, {share:.2%} of {len(lines)} [target 1%: {verdict}]")


if __name__ == "__main__":
    main()
