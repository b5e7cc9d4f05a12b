"""What defines each step of a run, beyond its present config: accepted changes and whatever was skipped."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from pretrain.checkpoint.manifest import Manifest
from pretrain.config import Config
from pretrain.config.changes import changes, covers, describe
from pretrain.data.length import tokens_through, total_steps
from pretrain.run.epochs import Place, Shuffle, remap_cursors
from pretrain.run.migrations import progress_in, unrecorded_shuffles

if TYPE_CHECKING:
    from pretrain.data.corpus import Corpus

Cause = Literal["start", "branch", "change", "rollback", "spike"]


@dataclass
class Progress:
    """Where a run stands after `step`. With the history, this is a checkpoint's `progress`."""

    step: int = 0
    updates: int = 0  # that the optimizer's state has seen
    tokens: int = 0
    cursors: dict[str, int] = field(default_factory=dict)  # samples that each source has given
    losses: list[float] = field(default_factory=list)  # the latest, by which spikes are judged
    flops: int = 0
    expert_loads: dict[str, list[float]] = field(default_factory=dict)  # by layer, a moving average
    missed_updates: dict[str, int] = field(default_factory=dict)  # by tensor: those from before it thawed

    @staticmethod
    def of(manifest: Manifest) -> "Progress":
        stored = progress_in(manifest)
        saved = {key.name: stored[key.name] for key in fields(Progress) if key.name in stored}
        return replace(Progress(**saved), step=manifest.step)

    def total_steps(self, config: Config) -> int:
        """The run's length, if it goes on from here under this config."""
        return total_steps(config, self.step, self.tokens, self.flops)

    def total_tokens(self, config: Config) -> int:
        ahead = tokens_through(config, self.total_steps(config)) - tokens_through(config, self.step)
        return self.tokens + ahead

    def reset(self, parts: Collection[str]) -> "Progress":
        """As `checkpoint.reset` asks, for a branch."""
        afresh: dict[str, Any] = {}
        if "progress" in parts:
            afresh |= {"step": 0, "tokens": 0, "flops": 0, "losses": []}
        if "data" in parts:
            afresh |= {"cursors": {}}
        if "optimizer" in parts:
            afresh |= {"updates": 0, "missed_updates": {}}
        return replace(self, **afresh)


@dataclass(frozen=True)
class Segment:
    """From `step` on, the run follows `config`, and reads on from `cursors`."""

    step: int
    cause: Cause
    config: dict[str, Any]
    cursors: dict[str, int]  # samples that each source has given before `step`, skipped ones included
    files: dict[str, str]  # data file -> hash of its content
    skipped_batches: int = 0
    shuffles: dict[str, Shuffle] = field(default_factory=dict)  # whose samples `cursors` count

    @property
    def settings(self) -> Config:
        return Config.from_dict(self.config)

    def reads_other_data(self, other: "Segment") -> bool:
        keys = changes(other.settings, self.settings)
        return any(covers(["data"], key) for key in keys) or bool(changed_files(other.files, self.files))


@dataclass
class History:
    segments: list[Segment]  # in order of steps; of several at one step, the last holds
    skipped_updates: list[int] = field(default_factory=list)
    source: str | None = None  # the checkpoint that the run branched from, or took its weights from
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    source_checksum: str | None = None  # of that checkpoint's manifest; earlier releases did not record it

    @property
    def beginning(self) -> int:
        """The step after which this directory's own steps start: 0, or that of a branch's source."""
        return max(segment.step for segment in self.segments if segment.cause in ("start", "branch")) - 1

    def segment_at(self, step: int) -> Segment:
        return next(
            (segment for segment in reversed(self.segments) if segment.step <= step), self.segments[0]
        )

    def add(self, segment: Segment) -> None:
        """Drops what was recorded for later steps, which will be trained again under this segment."""
        self.segments = [*(earlier for earlier in self.segments if earlier.step <= segment.step), segment]
        self.skipped_updates = [step for step in self.skipped_updates if step < segment.step]

    def cursors_after(self, progress: Progress) -> dict[str, int]:
        """A skip may have been recorded since the checkpoint was written."""
        segment = self.segment_at(progress.step + 1)
        return segment.cursors if segment.step == progress.step + 1 else progress.cursors

    def place_after(self, progress: Progress, config: Config, corpus: "Corpus") -> Place:
        """Where the next step reads, if it takes this config and this data."""
        segment = self.segment_at(progress.step + 1)
        shuffles = segment.shuffles or unrecorded_shuffles(segment.settings, segment.files, corpus)
        return remap_cursors(Place(self.cursors_after(progress), shuffles), segment.files, config, corpus)

    def follow(
        self, progress: Progress, config: Config, files: dict[str, str], place: Place | None = None
    ) -> list[str]:
        """Record that the steps after `progress` take this config and these files. Returns what changes."""
        step = progress.step + 1
        segment = self.segment_at(step)
        differences = describe(changes(segment.settings, config)) + changed_files(segment.files, files)
        before = self.cursors_after(progress)
        cursors, shuffles = place or (before, segment.shuffles)
        differences += [
            f"the source {name} begins an epoch"
            for name in config.data.source_names
            if cursors.get(name, 0) != before.get(name, 0)
        ]
        if differences:
            self.add(Segment(step, "change", config.to_dict(), cursors, files, 0, shuffles))
        return differences

    def to_dict(self) -> dict[str, Any]:
        values = asdict(self)
        return {"turns": values.pop("segments"), **values}  # the stored name

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "History":
        first, *later = (Segment(**segment) for segment in values["turns"])
        return History(
            segments=[first, *later],
            skipped_updates=list(values["skipped_updates"]),
            source=values["source"],
            id=values["id"],
            source_checksum=values.get("source_checksum"),
        )

    @staticmethod
    def of(manifest: Manifest, recorded: "History | None" = None) -> "History":
        """A checkpoint's history. The run directory's record of the same run reaches further, so it wins."""
        if "history" not in manifest.progress:  # an average, say
            return recorded or History(
                [Segment(manifest.step + 1, "start", manifest.config.to_dict(), {}, {})]
            )
        stored = History.from_dict(manifest.progress["history"])
        return recorded if recorded and recorded.id == stored.id else stored


@dataclass(frozen=True)
class Continuation:
    """What a resume or a branch takes from its checkpoint. Preflight and the ranks both work it out here."""

    history: History  # of the run that saved it
    saved: Progress
    progress: Progress  # from which the next step goes on
    keeps_data_place: bool = True

    @staticmethod
    def of_resume(manifest: Manifest, recorded: History | None) -> "Continuation":
        return Continuation(History.of(manifest, recorded), Progress.of(manifest), Progress.of(manifest))

    @staticmethod
    def of_branch(manifest: Manifest, reset: Collection[str]) -> "Continuation":
        progress = Progress.of(manifest).reset(reset)
        if manifest.bitmaps:  # the recorded losses are those of the model before it was pruned
            progress.losses = []
        return Continuation(History.of(manifest), Progress.of(manifest), progress, "data" not in reset)

    def place(self, config: Config, corpus: "Corpus") -> Place | None:
        """Where the next step reads. None: at the start of the data."""
        return self.history.place_after(self.saved, config, corpus) if self.keeps_data_place else None


def changed_files(old: Mapping[str, str], new: Mapping[str, str], most: int = 10) -> list[str]:
    """Content counts, and so does its order; a file that only moved is the same."""
    if list(old.values()) == list(new.values()):
        return []
    lines = [f"data file {name}: removed" for name in old if name not in new]
    lines += [f"data file {name}: added" for name in new if name not in old]
    lines += [
        f"{name} has moved"
        if name.endswith(" that is held out")
        else f"data file {name}: its content changed"
        for name in new
        if old.get(name, new[name]) != new[name]
    ]
    return lines[:most] + [f"and {len(lines) - most} more data files"] * (len(lines) > most)
