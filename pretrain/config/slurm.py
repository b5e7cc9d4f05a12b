"""The `slurm` keys."""

import re
import shlex
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from pretrain.config.roles import Role
from pretrain.config.section import Count, Section, Size, Text, Texts

MOST_NODES = 2**14
_TIME = re.compile(r"(?:(\d{1,5})-)?(\d{1,7})(?::(\d\d?))?(?::(\d\d?))?", re.ASCII)


def _as_arguments(value: Any) -> Any:
    try:
        return shlex.split(value) if isinstance(value, str) else [] if value is None else value
    except ValueError:
        raise ValueError(f"slurm: {value} has a quote that is never closed. Close it.") from None


Arguments = Annotated[list[Text], BeforeValidator(_as_arguments)]


class SlurmConfig(Section):
    nodes: Text = "1"
    """A count of nodes, or a range such as `7-8`: each start then takes as many as are free."""
    gpus_per_node: Annotated[Count, Field(le=256)] = 8
    """GPUs to ask for on each node. 0 trains on CPUs."""
    ranks_per_node: Annotated[Size, Field(le=256)] | None = None
    """Default: one for each GPU, or one without GPUs."""
    device: Text | None = None
    """The GPU that `submit` estimates for, such as `H100`. Default: the roomiest that `sinfo` names."""
    device_memory: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """GiB for each rank, in that estimate. Default: the GPU's, or a share of a CPU node's."""
    cpus_per_rank: Size | None = None
    """Default: 4 with GPUs, and the cluster's default without."""
    memory_gib: Count | None = None
    """Host memory to ask for on each node. 0 leaves it to the cluster. Default: with GPUs, what the ranks
    and their saves need, if the cluster's default is less."""
    time: Text | None = None
    """The time limit of each start: `MINUTES`, `HH:MM:SS` or `DAYS-HH:MM:SS`.
    Default: the partition's."""
    save_seconds: Annotated[Size, Field(le=65535)] | None = None
    """The job starts to save this long before its time limit. Default: 300, at most a quarter of `time`."""
    partition: Text | None = None
    """Default: the cluster's."""
    account: Text | None = None
    """The account that is charged. Default: the user's."""
    setup: Annotated[Texts, Role.COMMAND] = []
    """Shell lines that run before each start, such as `module load cuda`. The only key that a shell reads.
    `${oc.env:NAME}` is left to that shell, so the value is [saved nowhere](cluster.md#secrets)."""
    sbatch_args: Annotated[Arguments, Role.COMMAND] = []
    """More options for sbatch, such as `[--qos=high, --mem=0]`. They override ours."""
    srun_args: Annotated[Arguments, Role.COMMAND] = []
    """More options for srun, such as pyxis's `--container-image=FILE`."""
    wrapper: Annotated[Arguments, Role.COMMAND] = []
    """A command that runs each rank, such as `apptainer exec --nv FILE`."""
    python: Annotated[Text | None, Role.COMMAND] = None
    """The ranks' interpreter. Default: that of `pretrain submit`; in a wrapper or a container, `python3`."""
    max_requeues: Count = 100
    """The job does not requeue itself once it has been requeued this often."""

    @property
    def node_counts(self) -> range:
        fewest, _, most = self.nodes.partition("-")
        return range(int(fewest), int(most or fewest) + 1)

    @property
    def ranks(self) -> int:
        """On each node."""
        return self.ranks_per_node or self.gpus_per_node or 1

    @property
    def seconds(self) -> int | None:
        """The time limit, read as sbatch reads it."""
        if not (match := _TIME.fullmatch(self.time or "")):
            return None
        days, *parts = match.groups()
        units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
        return 86400 * int(days or 0) + sum(
            int(part or 0) * unit for part, unit in zip(parts, units, strict=True)
        )

    @field_validator("time", mode="before")
    @classmethod
    def _not_misread(cls, time: Any) -> Any:
        if type(time) is int and time >= 3600:
            hours = f"{time // 3600}:{time // 60 % 60:02}:{time % 60:02}"
            raise ValueError(
                f"slurm.time={time} is ambiguous: YAML reads an unquoted {hours} as this number. "
                f'Quote it ("{hours}"), or write {time} minutes as "{time // 60}:{time % 60:02}:00".'
            )
        return time

    @model_validator(mode="after")
    def _values_work(self) -> Self:
        counts = self.node_counts if re.fullmatch(r"\d{1,5}(-\d{1,5})?", self.nodes, re.ASCII) else None
        if not counts or counts[0] < 1 or counts[-1] > MOST_NODES:
            raise ValueError(
                f"slurm.nodes={self.nodes} is not a count or a rising range from 1 to {MOST_NODES}. "
                "Give one such as slurm.nodes=8 or slurm.nodes=7-8."
            )
        if self.time and not self.seconds:
            raise ValueError(
                f"slurm.time={self.time} is not a time limit. "
                "Give minutes (90), hours (4:00:00) or days (2-00:00:00)."
            )
        if self.seconds and (self.save_seconds or 0) >= self.seconds:
            raise ValueError(
                f"slurm.save_seconds={self.save_seconds} takes all of slurm.time={self.time}. "
                f"Use slurm.save_seconds={max(1, self.seconds // 4)}, or a longer time."
            )
        if 0 < self.gpus_per_node < self.ranks:
            raise ValueError(
                f"slurm.ranks_per_node={self.ranks} need a GPU each, and slurm.gpus_per_node is "
                f"{self.gpus_per_node}. Use slurm.ranks_per_node={self.gpus_per_node}, or no GPUs."
            )
        return self
