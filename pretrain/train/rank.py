"""One rank's life around the loop: joining the others, and ending with a true status and one message."""

import math
import shlex
import socket
import time
import traceback
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import torch

from pretrain.arch.model import parameter_count
from pretrain.arch.mup import describe_groups
from pretrain.comm import environment
from pretrain.comm.world import World
from pretrain.config import Config
from pretrain.console import log
from pretrain.engine.fp8 import announce
from pretrain.errors import BadHost, Failure, MachineFault, UserError, classified, is_supervised, is_transient
from pretrain.optim.peak import peak_rate
from pretrain.plugins.blame import is_lost_peer
from pretrain.plugins.loading import plugin_error
from pretrain.preflight.host_memory import check_host_memory
from pretrain.preflight.layout import NEXT_LAYOUT, with_layout
from pretrain.preflight.resolve import Job
from pretrain.run.advice import resume_advice
from pretrain.run.directory import Fault, RunDirectory, State
from pretrain.run.memory import is_out_of_memory, memory_advice
from pretrain.run.mirror import Mirror
from pretrain.run.signals import Signals, Stop
from pretrain.run.versions import versions
from pretrain.train.callbacks import Callbacks
from pretrain.train.guard import Guard
from pretrain.train.logging.metrics import Metrics
from pretrain.train.loop import train
from pretrain.train.state import Diverged, Run
from pretrain.train.watchdog import Watchdog


def train_rank(job: Job, signals: Signals) -> None:
    config = job.config
    rank = environment.launched_rank()
    size = environment.launched_size()
    may_exit = size > 1 or not signals.is_guest  # other ranks would wait for ever
    directory = RunDirectory(config.run.dir, job.claim)
    directory.check_claim()
    is_limited = size > 1 or is_supervised() or config.guard.start_timeout
    patience = config.guard.start_seconds if is_limited else math.inf
    watchdog = Watchdog(directory, rank, size, config.guard.timeout, may_exit, patience)
    mirror = None
    with closing(watchdog), ExitStack() as later:
        try:
            watchdog.start()
            world = World.join(config.guard.meeting_seconds)
            rank = watchdog.rank = world.rank  # by SLURM's topology
            directory.claim = world.host.broadcast_json(directory.claim)
            watchdog.meet()
            job = replace(job, config=with_layout(config, world, directory))
            if job.config.parallel.offload != "none":
                world.host.agree(
                    lambda: check_host_memory(job.config, size, world.local_size, world.device.type)
                )
            run = later.enter_context(closing(Run(job, world, watchdog)))
            later.callback(run.engine.graphs.close)
            later.callback(_let_save_finish, run)
            if run.is_leader and run.config.checkpoint.mirror:
                mirror = Mirror(run.config.checkpoint.mirror, directory, run.history.id)
                later.push(mirror.end_on_failure)
            guard = Guard(run, signals)
            first = run.progress.step
            callbacks = Callbacks(run.config, run.is_leader and first < run.last_step)
            if first < run.last_step:
                _announce(run)
                callbacks.start(first)
                train(run, guard, later.enter_context(closing(Metrics(run))), callbacks)
            with watchdog.patient():
                run.save()  # the last step, whatever ended the loop
                run.saver.close()
                callbacks.last_saved(run.progress.step)
                callbacks.end(_conclude(run, guard, trained=first < run.last_step))
        except BadHost as error:
            raise watchdog.fail(str(error), "machine", bad_host=error.host) from error
        except Exception as error:
            if job.config is not config and is_out_of_memory(error):  # in a layout that we chose
                message = f"Rank {rank} on {socket.gethostname()} ran out of memory. {NEXT_LAYOUT}"
                raise watchdog.fail(message, "memory", kind="memory") from error
            if size > 1 and _has_timed_out(error):
                raise watchdog.fail(watchdog.diagnosis, "machine", kind="frozen") from error
            raise watchdog.fail(*_explain(error, config, rank, size)) from error
        finally:
            watchdog.part()
        later.close()
        world.leave()
    if mirror:
        mirror.finish()


def _announce(run: Run) -> None:
    config = run.config
    step = run.progress.step
    mesh = run.engine.plan.mesh
    axes = [f"{axis} {getattr(mesh, axis)}" for axis in ("pp", "dp", "cp", "tp") if getattr(mesh, axis) > 1]
    ranks = f"{mesh.size} ranks ({', '.join(axes)})" if axes else "1 rank"
    message = (
        f"Training steps {step + 1:,} to {run.last_step:,} in {run.directory.path}\n"
        f"{parameter_count(config.model):,} parameters, {config.optim.name}, "
        f"{run.engine.dtype_name}, {run.world.device.type}, {ranks}"
    )
    log.info("%s", message)
    model = config.model
    transfer = config.optim.transfer
    if model.base_dim or model.base_layers or transfer.base_batch or transfer.base_tokens:
        log.info("%s", describe_groups(config, peak_rate(config, run.total_steps, run.total_tokens)))
    if config.train.precision == "fp8":
        announce(config, run.world.device)
    if run.is_leader:
        code = versions(config, str(torch.__version__))
        for choice in code["unlisted"]:
            log.warning("%s, which `plugins` does not list. The run cannot record that code.", choice)
        with run.directory.writing():
            status = run.directory.recorded_status()
            times = {"began": status.began, "last_step_time": run.last_step_time}
            scored = run.corpus.validation_hash
            run.directory.add_event("start", step, message, versions=code, validation=scored, **times)
            run.directory.set_status(step=step, starts=status.starts + 1)


def _conclude(run: Run, guard: Guard, trained: bool) -> State:
    step = run.progress.step
    path = shlex.quote(str(run.directory.path))
    state: State = "preempted" if guard.stop == Stop.PREEMPTED else "stopped"
    message = f"{state.capitalize()} and saved after step {step}. "
    message += resume_advice("train", run.directory.path, run.config)
    if step >= run.total_steps:
        state = "done"
        message = f"Done: {step:,} steps are trained, and saved in {path}"
        if not trained:
            message = f"{path} is already done, at step {step}. For a new run, choose another run.dir."
    run.note("end", step, message)
    if run.is_leader:
        with run.directory.writing():
            error = guard.alarm or run.directory.recorded_status().error
            run.directory.set_status(state=state, step=step, fault=None, error=error)
    return state


def _let_save_finish(run: Run) -> None:
    """A failure should not take with it the checkpoint that is being written. A lost rank ends the wait."""
    with suppress(Exception):
        run.saver.wait()


def _has_timed_out(error: Exception) -> bool:
    """In a wait for other ranks: the store's, or gloo's."""
    signs = ("timed out after", "timed out waiting", "wait timeout")
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)


def _explain(error: Exception, config: Config, rank: int, size: int) -> tuple[str, Fault]:
    if isinstance(error, Failure):
        if isinstance(classified(error), MachineFault):
            return str(error), "machine"
        return str(error), "user" if isinstance(error, UserError) else "run"
    who = f"Rank {rank} on {socket.gethostname()}"
    text = str(error).lower()
    if is_transient(error):
        return f"{who} met a fault of a file system, or of the hub: {error}", "machine"
    if is_out_of_memory(error):
        return f"{who} ran out of memory. {memory_advice(config, size)}", "run"
    if "without overflow" in text:  # torch refuses a rate that is beyond float32
        return str(Diverged("The update overflows.")), "run"
    if size > 1 and is_lost_peer(error):
        time.sleep(2)  # the other rank, or its launcher, knows more
        return f"{who} lost contact with another rank: {str(error).splitlines()[0]}", "machine"
    if mistake := plugin_error(error):
        return str(mistake), "user"
    return f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}", "machine"
