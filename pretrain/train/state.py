"""A run as one rank holds it: the weights, the optimizer, the place in the data, and the way back to disk."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch

from pretrain.checkpoint import retention
from pretrain.checkpoint.catalog import candidates, checkpoint_dir, first_valid, is_ours, list_checkpoints
from pretrain.checkpoint.load import agreed_paths, from_leader, frozen_in, load, load_newest
from pretrain.checkpoint.manifest import Manifest, read_manifest
from pretrain.checkpoint.save import Saver
from pretrain.comm.world import World
from pretrain.config.private import shareable
from pretrain.console import log
from pretrain.convert.init_from import inheritance, load_weights
from pretrain.convert.teacher import load_teacher
from pretrain.data.batch import Batch
from pretrain.data.length import flops_per_token, global_batch, sequence_length
from pretrain.data.loader import Loader, Origin
from pretrain.engine.engine import Engine
from pretrain.engine.pieces import Piece
from pretrain.errors import Failure
from pretrain.optim.optimizer import Optimizer
from pretrain.preflight.resolve import Job
from pretrain.run import records
from pretrain.run.directory import remembered
from pretrain.run.epochs import Place, shuffles_of
from pretrain.run.history import Cause, Continuation, History, Progress, Segment
from pretrain.run.rollback import rewind
from pretrain.run.start import Start, check_checkpoints, decide_start, recorded_source
from pretrain.train.garbage import scheduled_collection
from pretrain.train.watchdog import Watchdog

T = TypeVar("T")


class Diverged(Failure):
    def __init__(self, cause: str) -> None:
        advice = (
            " The run has diverged, and its checkpoints are intact. Lower optim.lr or lengthen "
            "schedule.warmup, or pass over batches with `pretrain rollback RUN --to STEP --skip N`."
        )
        super().__init__(cause.removesuffix(advice) + advice)  # `agree` raises it anew from its text


class Run:
    """Every rank makes the same calls, and holds the same progress and history. The leader writes them."""

    progress: Progress
    history: History
    total_steps: int
    total_tokens: int
    last_step: int
    _saved_step: int | None

    def __init__(self, job: Job, world: World, watchdog: Watchdog) -> None:
        self.config = shareable(remembered(job.config))
        self.tokenizer = job.tokenizer
        self.corpus = job.corpus
        self.world = world
        self.watchdog = watchdog
        self.is_leader = world.rank == 0
        self.directory = watchdog.directory
        self._stop_at = job.config.train.stop_at
        self.flops_per_token = flops_per_token(self.config)
        self.last_step_time = self.directory.last_step_time() if self.is_leader else None  # of an earlier job
        self.engine = Engine(self.config, world)
        if self.engine.teacher:
            load_teacher(self.config, self.engine.teacher, world)
        self.optimizer = Optimizer(self.engine)
        self.saver = Saver(
            world,
            self.directory.path,
            self.config,
            self.tokenizer,
            self.directory.check_claim,
            self._note_save,
            lambda: retention.recorded_spikes(self.directory.events()),
            lambda: inheritance(self.config, self.directory.path),
        )
        self._reading: tuple[Segment, Loader] | None = None
        with ThreadPoolExecutor(1) as aside:  # pinning gigabytes takes seconds, as does loading or drawing
            reserving = aside.submit(self.saver.reserve, self._pieces())
            self._start(lambda: job.start, world.host.agree(self.directory.history))
        reserving.result()

    def remaining_steps(self) -> Iterator[int]:
        """After a rollback, the steps go back too."""
        with scheduled_collection() as after_step:
            while self.progress.step < self.last_step:
                yield self.progress.step + 1
                self.watchdog.progress(self.progress.step)
                after_step(self.progress.step)

    def batch(self, step: int) -> Batch:
        batch = self._loader(step).batch(step)
        self.watchdog.batches += 1
        return batch

    def read_batch(self, step: int) -> Batch:
        """Once more, and with no effect on what is read ahead."""
        return Loader(self.config, self.corpus, self.origin_at(step), self.engine.rows).read(step)

    def origin_at(self, step: int) -> Origin:
        segment = self.history.segment_at(step)
        return Origin(segment.step, segment.cursors)

    def peek_batch(self, step: int) -> Batch | None:
        """The batch that the loader has read ahead. It changes nothing."""
        if self._reading is None or step > self.last_step:
            return None
        return self._reading[1].peek(step)

    def advance(self, step: int, updated: bool) -> None:
        self.progress.step = step
        self.progress.updates += updated
        rows = global_batch(self.config, step)
        length = sequence_length(self.config, step)
        self.progress.tokens += rows * length
        self.progress.flops += rows * length * self.flops_per_token(length, step)
        if not updated and step not in self.history.skipped_updates:
            self.history.skipped_updates = sorted([*self.history.skipped_updates, step])
            self._write_history()

    def save(self) -> None:
        """Returns once the state is copied; `self.saver.wait()` waits for the disk."""
        step = self.progress.step
        if step == self._saved_step:
            return
        with self.watchdog.patient():
            self.world.host.agree(self._check_weights)
            if self.is_leader:
                with self.directory.writing():  # or a crash could leave a saved step without its line
                    records.flush(self.directory.metrics_file)
            if self._reading:
                self.progress.cursors = self._reading[1].cursors(step + 1)
            self.progress.expert_loads = self.engine.placement.loads
            self.saver.save(step, self._pieces(), asdict(self.progress) | {"history": self.history.to_dict()})
        self._saved_step = step

    def roll_back(self, spike: int, cause: str, **details: Any) -> None:
        """Return to a checkpoint before the spike, and pass over every batch from there to it."""
        guard = self.config.guard
        with self.watchdog.patient():
            self.saver.wait()
            from_leader(self.world, lambda: check_checkpoints(self.directory, self.history))
            saved = from_leader(
                self.world, lambda: [step for step, _ in list_checkpoints(self.directory.path)]
            )
            saved = saved or [self.history.beginning]
            target = max((step for step in saved if step < spike - guard.rewind), default=saved[0])
            tries = self.history.segments[-guard.max_rollbacks :]
            if (
                sum(segment.cause == "spike" and segment.step > target for segment in tries)
                == guard.max_rollbacks
            ):
                raise Diverged(f"{cause} It came back after {len(tries)} rollbacks (guard.max_rollbacks).")
            place = Place(self._loader(spike).cursors(spike + 1), self.history.segment_at(spike).shuffles)
            self.history.add(self._segment(target + 1, "spike", place, skipped=spike - target))
            message = (
                f"{cause} Rolling back to step {target}, and skipping the {spike - target} batches since."
            )
            log.warning("%s", message)
            if self.is_leader:
                with self.directory.writing():
                    self.directory.add_event("spike", spike, cause, **details)
                rewind(self.directory, self.history, target, message)
            self._start(lambda: decide_start(self.config, self.history), self.history)

    def note(self, kind: str, step: int, message: str, warn: bool = False, **details: Any) -> None:
        """Log an event, and keep it for reports."""
        (log.warning if warn else log.info)("%s", message)
        if self.is_leader:
            with self.directory.writing():
                self.directory.add_event(kind, step, message, **details)

    def close(self) -> None:
        if self._reading:
            self._reading[1].close()
            self._reading = None

    def _note_save(self, step: int) -> None:
        """So that a later job misses the checkpoints, if they are taken away."""
        with suppress(OSError):
            self.directory.add_event("save", step, "")

    def _pieces(self) -> list[Piece]:
        return [*self.engine.pieces(), *self.optimizer.pieces()]

    def _check_weights(self) -> None:
        """Finite gradients can still overflow the weights, and saving them would push out a valid state."""
        sums = [piece.data.sum().to(self.world.device) for piece in self.engine.pieces() if piece.primary]
        if sums and not torch.stack(sums).isfinite().all():
            raise Diverged(f"The weights are not finite after step {self.progress.step}.")

    def _loader(self, step: int) -> Loader:
        segment = self.history.segment_at(step)
        if not self._reading or self._reading[0] is not segment:
            self.close()
            self._reading = (
                segment,
                Loader(self.config, self.corpus, self.origin_at(step), self.engine.rows),
            )
        return self._reading[1]

    def _segment(self, step: int, cause: Cause, place: Place | None, skipped: int = 0) -> Segment:
        cursors, shuffles = place or ({}, shuffles_of(self.config, self.corpus))
        return Segment(
            step, cause, self.config.to_dict(), cursors, self.corpus.fingerprint, skipped, shuffles
        )

    def _write_history(self) -> None:
        if self.is_leader:
            with self.directory.writing():
                self.directory.write_history(self.history)

    def _start(self, decide: Callable[[], Start], recorded: History | None) -> None:
        """Carry out the leader's decision, and bring the history and the metrics in line with it."""
        self.close()
        start = Start(*from_leader(self.world, decide))
        if start.kind in ("resume", "branch"):
            self._place_experts(start.source)
        if start.kind == "resume":
            self.progress, self.history = self._resume(start, recorded)
        elif start.kind == "branch":
            self.progress, self.history = self._branch(start, recorded)
        else:
            self.progress, self.history = self._initialize(start, recorded)
        self._saved_step = self.progress.step if start.kind == "resume" else None
        self.engine.copy_master_to_params()
        self.engine.placement.restore(self.progress.expert_loads)
        self.history.id = self.world.host.broadcast_json(self.history.id)
        step = self.progress.step
        self.total_steps = total = self.progress.total_steps(self.config)
        self.total_tokens = self.progress.total_tokens(self.config)
        self.last_step = total if self._stop_at is None else min(self._stop_at, total)
        place = self.history.place_after(self.progress, self.config, self.corpus)
        if differences := self.history.follow(self.progress, self.config, self.corpus.fingerprint, place):
            self.note("change", step + 1, f"From step {step + 1} on:\n  " + "\n  ".join(differences))
        self._write_history()
        if self.is_leader:
            with self.directory.writing():
                records.copy_after(self.directory.metrics_file, step, self.directory.replaced_file)
                records.cut_after(self.directory.metrics_file, step)
                retention.keep_requested(self.directory.path, self.config.checkpoint)
                if start.kind == "resume" and step >= total:  # it may have been shortened to end here
                    retention.keep(checkpoint_dir(self.directory.path, step), retention.FINISHED)

    def _place_experts(self, source: str) -> None:
        """Any placement gives the same result, so these loads need not be of the checkpoint that loads."""
        if not self.config.parallel.place_experts or self.config.parallel.ep == 1:
            return
        loads = from_leader(
            self.world, lambda: Progress.of(first_valid(candidates(source), read_manifest, True)).expert_loads
        )
        before, after = self.engine.placement.place(loads)
        if any(map(any, loads.values())):
            log.info(
                "Placed the experts: the busiest rank's load is %.2f even shares, from %.2f.", after, before
            )
        else:
            log.info("The experts stay in order, since the checkpoint records no loads.")

    def _resume(self, start: Start, recorded: History | None) -> tuple[Progress, History]:
        manifest = load_newest(start.source, self._pieces(), self.world)
        if not manifest:
            raise Failure(f"The checkpoints of {start.source} were removed while the job was starting.")
        continuation = Continuation.of_resume(manifest, recorded)
        self._note_thawed(continuation.progress, manifest)
        return continuation.progress, continuation.history

    def _initialize(self, start: Start, recorded: History | None) -> tuple[Progress, History]:
        self._zero_optimizer()
        # Upcycling keeps the seeded routers and shared experts.
        self.engine.initialize(
            lambda spec: start.kind == "fresh" or (spec.layer == "moe" and "expert" not in spec.axes)
        )
        history = recorded or History([self._segment(1, "start", None)])
        if start.kind == "init_from":
            self._load_weights(start.source, history)
        return Progress(), history

    def _load_weights(self, source: str, history: History) -> None:
        """From a transformers model, or from one of our checkpoints, which the history then records."""
        if history.source:
            source = from_leader(self.world, lambda: recorded_source(history))
        if from_leader(self.world, lambda: is_ours(Path(source).expanduser())):
            path, _ = self._begin_from(
                source,
                lambda path: load_weights(str(path), self.config.model, self.engine.pieces(), self.world),
            )
            history.source = history.source or str(path)
            history.source_checksum = from_leader(self.world, lambda: read_manifest(path).checksum)
        else:
            load_weights(source, self.config.model, self.engine.pieces(), self.world)

    def _begin_from(self, source: str, load: Callable[[Path], T]) -> tuple[Path, T]:
        """Load a checkpoint, or another run's newest valid one. That run will no longer delete it."""

        def keep_and_load(path: Path) -> tuple[Path, T]:
            if self.is_leader:
                retention.keep(path, retention.STARTING_POINT)
            return path, load(path)

        return first_valid(agreed_paths(self.world, lambda: candidates(source)), keep_and_load)

    def _branch(self, start: Start, recorded: History | None) -> tuple[Progress, History]:
        self._zero_optimizer()
        reset = self.config.checkpoint.reset
        pieces = self.engine.pieces() if "optimizer" in reset else self._pieces()
        source, manifest = self._begin_from(start.source, lambda path: load(path, pieces, self.world))
        log.info("Branching from %s.", source)
        continuation = Continuation.of_branch(manifest, reset)
        progress = continuation.progress
        self._note_thawed(progress, manifest)
        history = History([], source=str(source), source_checksum=manifest.checksum)
        if progress.step:
            history.segments = continuation.history.segments
            history.skipped_updates = continuation.history.skipped_updates
        place = continuation.place(self.config, self.corpus)
        history.add(self._segment(progress.step + 1, "branch", place))
        return progress, recorded or history

    def _note_thawed(self, progress: Progress, manifest: Manifest) -> None:
        """Their optimizer state starts here, so AdamW's bias correction must count from here too."""
        thawed = [name for name in frozen_in(manifest) if not self.engine.plan.specs[name].frozen]
        if progress.updates:
            progress.missed_updates = progress.missed_updates | dict.fromkeys(thawed, progress.updates)

    def _zero_optimizer(self) -> None:
        for piece in self.optimizer.pieces():
            piece.data.zero_()
