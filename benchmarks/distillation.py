"""A distilled student beside the same one trained alone, for equal tokens and for equal FLOPs.

    python -m benchmarks.distillation --train TRAIN --validation VALIDATION

The FLOPs count the teacher's forward passes, but not its training. Arms are paired by their seed, which
decides the data order and the initial weights. No rate is tuned. Finished runs are not trained again.
"""

import argparse
import statistics
from pathlib import Path

import pretrain
from pretrain.report.groups import mean_of

COMMON = (
    "+experiment=micro model.dim=96 model.ffn_dim=256 train.precision=fp32 optim.lr=0.01 "
    "eval.every=100000 eval.tokens=65536 checkpoint.every=0 log.every=500"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True)
    parser.add_argument("--validation", required=True)
    parser.add_argument("--runs", type=Path, default=Path("runs/distillation"))
    parser.add_argument("--teacher-steps", type=int, default=1500)
    parser.add_argument("--steps", type=int, default=400, help="of the student")
    parser.add_argument("--seeds", type=int, default=3, help="two or more")
    arguments = parser.parse_args()

    def train(name: str, *words: str) -> dict:
        """The run's last line of metrics."""
        data = f"data.train={arguments.train}", f"data.validation={arguments.validation}"
        config = pretrain.load_config(*COMMON.split(), *data, f"run.dir={arguments.runs / name}", *words)
        return pretrain.fit(config).metrics[-1]

    teacher = train("teacher", "model.layers=6", f"train.steps={arguments.teacher_steps}")
    taught = f"train.distill.teacher={arguments.runs / 'teacher'}"
    length = f"train.steps={arguments.steps}"
    cut = f"model.init_from={arguments.runs / 'teacher'}", "model.init_layers=[0,1]"
    arms: dict[str, list[dict]] = {}
    for seed in range(1, arguments.seeds + 1):  # 0 is the teacher's order of the data
        student = "model.layers=2", f"train.seed={seed}"
        distilled = train(f"distilled-{seed}", *student, length, taught)
        lines = {
            "alone": train(f"alone-{seed}", *student, length),
            "distilled": distilled,
            "alone, for equal FLOPs": train(f"longer-{seed}", *student, f"train.flops={distilled['flops']}"),
            "from its layers, alone": train(f"cut-{seed}", *student, length, *cut),
            "from its layers, distilled": train(f"cut-distilled-{seed}", *student, length, *cut, taught),
        }
        for arm, line in lines.items():
            arms.setdefault(arm, []).append(line)

    print(f"teacher: {size_of(teacher)}, val_loss {teacher['val_loss']:.3f}")
    for arm, runs in arms.items():
        losses = [line["val_loss"] for line in runs]
        differences = [loss - line["val_loss"] for loss, line in zip(losses, arms["distilled"], strict=True)]
        print(
            f"{arm}: {size_of(runs[0])}, val_loss {' '.join(f'{loss:.3f}' for loss in losses)}, mean "
            f"{statistics.mean(losses):.3f}, minus distilled {interval(differences)}"
        )


def size_of(line: dict) -> str:
    return f"{line['parameters']:,} parameters, {line['tokens']:,} tokens, {line['flops']:.3g} FLOPs"


def interval(values: list[float]) -> str:
    """The mean, and its 95% interval."""
    estimate = mean_of(values)
    return f"{estimate.mean:+.3f} ({estimate.low:+.3f} to {estimate.high:+.3f})"


if __name__ == "__main__":
    main()
