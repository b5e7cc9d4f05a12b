"""The last line of a batch script: runs the ranks, and decides what follows when they end."""

import itertools
import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NoReturn

from pretrain.checkpoint.catalog import list_checkpoints
from pretrain.comm.environment import first_node_variable
from pretrain.config import Config
from pretrain.console import log
from pretrain.errors import FAULT_SUFFIX, REFUSAL_FILE, Failure, UserError, is_transient, retried
from pretrain.files import refresh
from pretrain.launcher.silence import Silence
from pretrain.launcher.slurm import jobs as slurm
from pretrain.run import lock
from pretrain.run.advice import resume_advice
from pretrain.run.directory import RunDirectory, Status
from pretrain.run.signals import held_back

Fate = Literal["ours", "requeued", "evicted", "cancelled"]
RESEND_S = 3.0  # a rank that was still starting has missed the signal before
LOCK_LEASE_S = 180  # a file server takes this long to free the lock of a node that went down
SLURM_PATIENCE_S = 600
KILL_WAIT_S = 60
MOST_BAD_HOSTS = 3  # between two checkpoints; beyond that, the fault is not in the hosts


class Supervisor:
    def __init__(self, directory: RunDirectory, command: list[str]) -> None:
        if "SLURM_JOB_ID" not in os.environ:
            raise UserError("`pretrain supervise` belongs in an sbatch script. Use `pretrain submit`.")
        self.directory = directory
        self.command = command
        self.requeues = int(os.environ.get("SLURM_RESTART_COUNT", "0"))
        self.job = slurm.JobRecord(int(os.environ["SLURM_JOB_ID"]), os.environ["SLURM_JOB_NAME"])
        self.signals: set[int] = set()
        self.fate: Fate = "ours"
        self.is_preempted = False  # by SLURM, for another job
        self.saved_before: int | None = None  # the newest checkpoint when this allocation began
        self.has_worked = self.requeues > 0  # a command that has never started a run is not tried again
        self.refusal_file = directory.path.absolute() / f".refusal-{self.job.id}-{self.requeues}"

    def run(self) -> None:
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _frame: self.signals.add(number))
        try:
            self._supervise()
        except Exception as error:
            if not is_transient(error) or self.fate != "ours":
                raise
            log.error("%s", error)
            self._requeue()

    def _supervise(self) -> None:
        self._claim()
        os.environ.update(first_node_variable())
        self.saved_before = self._newest_checkpoint()
        for restart in itertools.count():
            if self.directory.stop_requested():
                return self.directory.set_status(state="stopped")
            status = self._start()
            while (status.state, status.fault) == ("failed", "memory"):
                if self.signals or self.directory.stop_requested():
                    break
                status = self._start()  # in a smaller layout, of which there are only so many
            if status.state in ("done", "stopped"):
                return None
            if status.state == "failed" and status.fault not in ("machine", "memory"):
                raise UserError("") if status.fault == "user" else Failure("")
            self._follow_slurm()
            if self.directory.stop_requested():
                return self.directory.set_status(state="stopped")
            if self.fate != "ours":
                return None
            if status.state == "failed" and status.bad_host:
                return self._leave_failing_nodes(status.bad_host)
            if status.state == "preempted" or self.signals:
                return self._go_on_later()
            if restart == self._config().guard.max_restarts:
                return self._leave_failing_nodes()
            log.info("Starting the ranks again, from the last checkpoint.")

    def _config(self) -> Config:
        try:
            return self.directory.config() if self.directory.config_file.exists() else Config()
        except (OSError, Failure) as error:
            if is_transient(error):
                return Config()
            raise

    @retried
    def _newest_checkpoint(self) -> int:
        refresh(self.directory.path / "checkpoints")
        return max((step for step, _ in list_checkpoints(self.directory.path)), default=0)

    @retried
    def _claim(self) -> None:
        directory = self.directory
        refresh(directory.path)
        lock.end_lease_of(directory.lock_file, self.job.id)
        record = slurm.JobRecord.read(directory.path)
        deadline = time.monotonic() + (LOCK_LEASE_S if record and record.id == self.job.id else lock.LEASE_S)
        while directory.is_live():
            if time.monotonic() > deadline:
                raise lock.in_use(directory.path)
            time.sleep(1)
        with directory.writing():
            if record and record.id == self.job.id:
                self.job = record
            else:
                directory.path.mkdir(parents=True, exist_ok=True)
                directory.stop_file.unlink(missing_ok=True)  # it was meant for an earlier job
                self.job.write(directory.path)
        nodes = os.environ.get("SLURM_JOB_NODELIST")
        log.info("SLURM job %d runs on %s, after %d requeues.", self.job.id, nodes, self.requeues)

    def _start(self) -> Status:
        """Run the ranks once. Records why they ended, where they could not."""
        directory = self.directory
        before = directory.recorded_status()
        launched = time.time()
        code, hang = self._run_command()
        refresh(directory.path)
        lock.end_lease_of(directory.lock_file, self.job.id)
        status = directory.recorded_status()
        refusal = _take(self.refusal_file)
        fault = _take(Path(f"{self.refusal_file}{FAULT_SUFFIX}"))
        began = status != before
        self.has_worked |= began or bool(hang or fault)
        if (began and status.state != "running") or (code == 0 and status.state in ("done", "stopped")):
            return status
        status = replace(status, bad_host=None)
        if refusal:
            status = replace(status, state="failed", fault="user", error=refusal)
        elif self.signals or code == 128 + signal.SIGUSR1 or self._is_leaving():
            status = replace(status, state="preempted")
        elif self.has_worked:
            error = f"A rank was killed, or its node went down: {self.command[0]} exited with status {code}."
            status = replace(status, state="failed", fault="machine", error=hang or fault or error)
        else:
            error = f"{self.command[0]} exited with status {code} before any training."
            status = replace(status, state="failed", fault="user", error=error)
        if status.state == "failed" and not refusal:
            log.error("%s", status.error)
        if not directory.is_live():
            with directory.writing():
                directory.set_status(state=status.state, fault=status.fault, error=status.error)
                if status.fault == "machine" and status.state == "failed":
                    directory.remove_partial_files()
                    directory.add_event("error", directory.status().step, status.error or "", began=launched)
        return status

    def _is_leaving(self) -> bool:
        entry = self._entry()
        return not entry or entry.preempted or entry.state != "RUNNING"

    def _run_command(self) -> tuple[int, str | None]:
        """Its exit status, and why we ended it, if we did."""
        silence = Silence(self.directory)
        try:
            step = subprocess.Popen(self.command, env=os.environ | {REFUSAL_FILE: str(self.refusal_file)})
        except OSError as error:
            log.error("Cannot run %s: %s.", self.command[0], error.strerror)
            return UserError.exit_status, None
        sent = -RESEND_S
        while (code := step.poll()) is None:
            if self.signals and self.fate == "ours" and time.monotonic() > sent + RESEND_S:
                if signal.SIGINT in self.signals:
                    self.directory.request_stop()
                if signal.SIGTERM in self.signals:
                    self._follow_slurm()  # now: SIGKILL may come before the ranks have saved
                step.send_signal(signal.SIGUSR1)
                sent = time.monotonic()
            if hang := silence.tick(0.1):
                for end in (step.terminate, step.kill):  # srun passes on the first, as SIGKILL
                    end()
                    with suppress(subprocess.TimeoutExpired):
                        step.wait(KILL_WAIT_S)
                return Failure.exit_status, hang
            time.sleep(0.1)
        return code, None

    def _follow_slurm(self) -> None:
        """Preemption, the time limit and scancel all send SIGTERM. Only the queue tells them apart."""
        if self.fate != "ours":
            return
        entry = self._entry()
        self.is_preempted = bool(entry and entry.preempted)
        if entry and entry.requeues > self.requeues:
            self.fate = "requeued"
        elif entry and entry.state == "RUNNING":
            self.fate = "ours"
        elif entry and (entry.preempted or entry.reason == "TimeLimit"):
            self.fate = "evicted"
            try:
                if not self.directory.stop_requested():
                    self._go_on_later()
            except Failure as failure:  # the ranks may still be saving
                log.error("%s", failure)
        else:
            self.fate = "cancelled"
            self.directory.request_stop()

    def _entry(self) -> slurm.QueueEntry | None:
        deadline = time.monotonic() + SLURM_PATIENCE_S
        while True:
            try:
                return slurm.look_up(self.job.id)
            except slurm.Refused:
                if time.monotonic() > deadline:
                    raise
                time.sleep(10)

    def _go_on_later(self) -> None:
        """A time limit that has brought no checkpoint may never bring one."""
        if self.is_preempted or self._newest_checkpoint() != self.saved_before:
            return self._requeue()
        return self._leave_failing_nodes(
            advice=" Raise slurm.time, or tokenize ahead with `pretrain data prepare`."
        )

    def _leave_failing_nodes(self, bad_host: str | None = None, advice: str = "") -> None:
        """Other nodes may do better. If they too bring no new checkpoint, the fault is not in the nodes."""
        newest = self._newest_checkpoint()
        failures = 1 + (self.job.failures if self.job.failed_after == newest else 0)
        if failures > (MOST_BAD_HOSTS if bad_host else 1):
            self._give_up(f"{failures} allocations have brought no checkpoint after step {newest}.{advice}")
        replace(self.job, failed_after=newest, failures=failures).write(self.directory.path)
        with held_back():  # a requeue sends SIGTERM to all our processes
            self._requeue()
            if bad_host:
                self._exclude(bad_host)

    def _exclude(self, host: str) -> None:
        """SLURM takes this only of a pending job, which cannot start again before this script has ended."""
        job = self.job.id
        try:
            before = slurm.call("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%x")
            hosts = ",".join([*before.replace("(null)", "").split(), host])
            slurm.call("scontrol", "update", f"JobId={job}", f"ExcNodeList={hosts}")
        except slurm.Refused as refusal:
            log.warning("SLURM will not keep job %d off %s: %s", job, host, refusal)
        else:
            log.info("SLURM job %d continues without %s.", job, host)

    def _requeue(self) -> None:
        most = self._config().slurm.max_requeues
        try:
            if self.requeues >= most:
                raise Failure(f"slurm.max_requeues={most} is used up.")
            log.info("Requeueing SLURM job %d (%d of at most %d).", self.job.id, self.requeues + 1, most)
            slurm.call("scontrol", "requeue", str(self.job.id))
        except Failure as failure:
            self._give_up(str(failure))

    def _give_up(self, reason: str) -> NoReturn:
        error = f"{reason} {resume_advice('submit', self.directory.path, self._config())}"
        if self.directory.recorded_status().state != "failed":
            self.directory.set_status(error=error)
        raise Failure(error) from None


@retried
def _take(file: Path) -> str | None:
    """srun and torchrun blur the ranks' exit statuses, so a rank leaves word of why it could not start."""
    if not file.exists():
        return None
    word = file.read_text(encoding="utf-8", errors="replace")
    file.unlink()
    return word
