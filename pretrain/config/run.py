"""The `run`, `guard`, `log`, `profile` and `wandb` keys."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from pretrain.config.roles import Role
from pretrain.config.section import Count, NonNegative, Positive, Section, Size, Text, Texts

Steps = Annotated[list[Size], BeforeValidator(lambda value: [value] if type(value) is int else value)]


class RunConfig(Section):
    dir: Annotated[Text, Role.ONLY_TRAINING_READS] = "runs/default"
    """The run directory, on a file system that all ranks share. If it holds a checkpoint, the run resumes."""
    allow_change: Texts = []
    """Keys, or groups such as `optim`, that may differ from the run so far. Name `data.train` or `data.mix`
    to accept changed data files. Not saved."""

    @field_validator("dir")
    @classmethod
    def _is_a_path(cls, path: str) -> str:
        if "://" in path:
            raise ValueError(
                f"run.dir={path} is a URL. Give a folder that all ranks share, such as run.dir=runs/first."
            )
        return path


class GuardConfig(Section):
    on_spike: Annotated[Literal["warn", "skip", "rollback", "stop"], Role.LASTING] = "warn"
    """What a loss spike leads to: a warning, a skipped update, a return to an earlier checkpoint that
    passes over the batches since, or a save and a stop. A non-finite gradient is never applied."""
    spike_sigmas: Annotated[Positive, Role.LASTING] = 8.0
    """A spike lies this many standard deviations above the median of the last 100 losses."""
    spike_rise: Annotated[NonNegative, Role.LASTING] = 0.2
    """A spike also lies this share of the median above it."""
    max_skips: Annotated[Size, Role.LASTING] = 10
    """The run counts as diverged when more updates than this are skipped in a row."""
    rewind: Annotated[Count, Role.LASTING] = 10
    """A rollback takes the newest checkpoint that has at least this many steps between it and the spike."""
    max_rollbacks: Annotated[Size, Role.LASTING] = 3
    """The run counts as diverged when it would return to one checkpoint more often than this."""
    replay: bool = False
    """Compute a step again if its loss or gradient norm spikes or is not finite. Another answer is
    [traced to its rank](runs.md#bad-hardware), and the job continues without that host."""
    timeout: Positive = 600.0
    """Seconds without progress before a rank counts as frozen, and the job ends."""
    start_timeout: Positive | None = None
    """The same before the first step has ended, and in a save, an evaluation or a profiled step. null: two
    hours or twice `guard.timeout`, whichever is longer, and no limit for a lone process outside SLURM."""
    max_restarts: Count = 3
    """How often the ranks start again after one has died or frozen, under `--nproc` or within one SLURM
    allocation."""

    @property
    def start_seconds(self) -> float:
        return self.start_timeout or max(7200, 2 * self.timeout)

    @property
    def meeting_seconds(self) -> float:
        """For the ranks to meet, and for each collective, which counts nanoseconds in 63 bits."""
        return min(max(1800, 2 * self.timeout, self.start_timeout or 0), 1e9)


class LogConfig(Section):
    every: Size = 10
    """Steps between progress lines in `train.log`, and on standard error where that is no terminal."""
    rms_every: Count = 100
    """Steps between measurements of each tensor's weight, gradient and update RMS. 0: never."""
    ranks_every: Count = 10
    """Steps between timings of each rank's own work, which find slow ranks. 0: never. Such a step cannot be
    replayed, so with CUDA graphs only every tenth is timed."""
    smoothing: bool = False
    """Measure, at every step and after every block, how alike a sequence's tokens are."""
    tensorboard: bool = False
    """Also write the metrics as TensorBoard's event files, into `tensorboard/` in the run directory."""


class ProfileConfig(Section):
    steps: Steps = []
    """Steps to trace with torch's profiler, into `profiles/` in the run directory."""
    ranks: list[Count] = [0]
    """The ranks that are traced."""


class WandbConfig(Section):
    mode: Literal["disabled", "offline", "online"] = "disabled"
    """Send the metrics to Weights & Biases. `online` turns to `offline` when the server does not answer."""
    project: Text = "pretrain"
    """The project that holds the run. `WANDB_PROJECT` replaces the default."""
    entity: Text | None = None
    """The team or user. Default: that of the API key."""
    name: Text | None = None
    """The name that is shown. Default: `WANDB_NAME`, or else the run directory's."""
    timeout: Annotated[float, Field(gt=0, le=3600)] = 15.0
    """Seconds that the server gets to answer at the start, and to take the last metrics at the end."""
