"""Signals, and ranks that die, freeze, lag or run out of memory."""

import errno
import functools
import json
import os
import pkgutil
import signal
import time

import pytest

from pretrain.report.goodput import time_spent
from pretrain.train import watchdog
from pretrain.train.logging.stragglers import Stragglers, Work
from tests.support.ranks import run_cli, started_cli
from tests.support.runs import told_once, wait_for

ENDLESS = ("train.steps=100000", "checkpoint.every=2")


def _before_step(rank, step, action):
    from pretrain.engine.engine import Engine

    real = Engine.forward_backward

    def forward_backward(engine, batch):
        if engine.world.rank == rank and batch.step == step:
            action()
        return real(engine, batch)

    Engine.forward_backward = forward_backward


def before_step(rank, step, action, *arguments):
    return functools.partial(_before_step, rank, step, functools.partial(action, *arguments))


def _with_finished_saves(prepare):
    """Or a fault races with the save that is still being written."""
    from pretrain.checkpoint.save import Saver

    real = Saver.save
    Saver.save = lambda saver, *given: (real(saver, *given), saver.wait())[0]
    prepare()


def stuck_on_a_file():
    time.sleep(1000)


def allocate_too_much():
    import torch

    torch.empty(2**50)


@pytest.mark.parametrize(
    ("number", "state"),
    [(signal.SIGUSR1, "preempted"), (signal.SIGTERM, "preempted"), (signal.SIGINT, "stopped")],
)
def test_a_signal_to_one_rank_saves_all_at_one_step(place, number, state):
    result = run_cli(*place.words("a"), ranks=2, prepare=before_step(1, 3, signal.raise_signal, number))
    assert result.status == 0, result.stderr
    assert (place.saved("a"), place.column("a", "step"), place.run("a").status().state) == (
        [3],
        [1, 2, 3],
        state,
    )


def test_a_stop_request_is_obeyed_once(place):
    with started_cli(*place.words("a", "train.steps=100000")) as (_, finish):
        place.await_step("a", 2)
        assert place.run("a").status().state == "running"
        place.run("a").request_stop()
        assert finish().status == 0
    (step,) = place.saved("a")
    assert place.run("a").status().state == "stopped" and place.column("a", "step")[-1] == step
    place.resume("a", f"train.stop_at={step + 3}")
    assert place.saved("a") == [step, step + 3]


def test_a_killed_job_reads_as_failed_and_leaves_no_lock(place):
    assert (
        run_cli(
            *place.words("a", "checkpoint.every=2"), prepare=before_step(0, 6, signal.raise_signal, 9)
        ).status
        == -9
    )
    status = place.run("a").status()
    assert (status.state, status.fault, status.step) == ("failed", "machine", 5)
    place.resume("a")
    place.train("whole")
    assert (
        place.column("a", "loss") == place.column("whole", "loss") and place.run("a").status().restarts == 1
    )


@pytest.mark.parametrize(
    ("rank", "action", "in_stack"),
    [
        (1, (stuck_on_a_file,), "stuck_on_a_file"),
        pytest.param(0, (signal.raise_signal, signal.SIGSTOP), "File ", marks=pytest.mark.slow),
    ],
)
def test_a_frozen_rank_is_named_with_its_host_and_stack(place, rank, action, in_stack):
    words = place.words("a", *ENDLESS, "guard.timeout=3")
    prepare = functools.partial(_with_finished_saves, before_step(rank, 6, *action))
    with started_cli(*words, ranks=2, prepare=prepare) as (processes, finish):
        processes[1 - rank].join(60)
        processes[rank].kill()  # as a launcher does
        message = told_once(finish())
    assert processes[1 - rank].exitcode == 1
    assert f"Rank {rank} on {os.uname().nodename}" in message and "frozen" in message and in_stack in message
    assert place.run("a").status().fault == "machine" and place.saved("a") == [2, 4]


def test_running_out_of_memory_names_the_keys_that_help(place):
    result = run_cli(*place.words("a"), ranks=2, prepare=before_step(1, 2, allocate_too_much))
    message = told_once(result)
    assert result.status == 1 and "Rank 1" in message and "train.micro_batch=2" in message
    assert "parallel.shard=parameters" in message and place.run("a").status().fault == "run"


def _slow_backward():
    import torch

    real = torch.autograd.backward
    if os.environ["RANK"] == "1":
        torch.autograd.backward = lambda *given, **named: (time.sleep(0.3), real(*given, **named))[1]


def test_a_slow_rank_is_named_once(place):
    result = run_cli(*place.words("a", "log.ranks_every=1", "train.steps=6"), ranks=2, prepare=_slow_backward)
    assert result.status == 0 and result.stderr.count("is slow") == 1, result.stderr
    assert "Rank 1 on" in place.run("a").log_file.read_text()


def test_a_hiccup_or_a_larger_share_is_not_slowness():
    stragglers = Stragglers()
    for step in range(20):
        work = [
            Work("a", "2 rows", 2.0),
            Work("a", "1 row", 1.0),
            Work("b", "1 row", 9.0 if step % 3 else 1.0),
        ]
        assert stragglers.newly_slow(work) == []


@pytest.mark.parametrize(("code", "fault"), [(errno.ENOSPC, "run"), (errno.ESTALE, "machine")])
def test_a_failing_disk_is_told_once_and_only_a_transient_fault_is_the_machines(
    place, monkeypatch, code, fault
):
    place.train("a", "train.stop_at=2")
    monkeypatch.setattr("pretrain.errors.RETRY_PAUSES_S", (0,))

    def full(*_):
        raise OSError(code, os.strerror(code))

    for target in ("pretrain.checkpoint.save.write_shard", "pretrain.run.records.as_line"):
        with monkeypatch.context() as patch:
            patch.setattr(target, full)
            assert os.strerror(code) in told_once(place.resume("a", "checkpoint.every=1", status=1))
        assert place.saved("a") == [2] and place.run("a").status().fault == fault


def _hang_in(target):
    owner, _, name = target.rpartition(".")
    if os.environ["RANK"] == "1":
        setattr(pkgutil.resolve_name(owner), name, lambda *_: stuck_on_a_file())


def frozen(place, *keys, ranks, prepare):
    """The message, once the first rank to give up has exited, and the launcher has ended the others."""
    with started_cli(*place.words("a", *keys), ranks=ranks, prepare=prepare) as (processes, finish):
        wait_for(lambda: any(process.exitcode == 1 for process in processes), 60)
        for process in processes:
            process.kill()
        message = told_once(finish())
    assert place.run("a").status().fault == "machine"
    return message


@pytest.mark.parametrize(
    ("target", "sign"),
    [
        ("pretrain.launcher.leader.after_preflight", "no heartbeat"),
        pytest.param("pretrain.comm.world.World.join", "stuck_on_a_file", marks=pytest.mark.slow),
        pytest.param("pretrain.engine.engine.Engine.initialize", "stuck_on_a_file", marks=pytest.mark.slow),
    ],
)
def test_a_hang_in_start_up_ends_within_its_limit(place, target, sign):
    message = frozen(place, "guard.start_timeout=3", ranks=2, prepare=functools.partial(_hang_in, target))
    assert message.startswith("Rank 1 ") and "guard.start_timeout=3" in message and sign in message
    assert time_spent(place.run("a"))["start_up"] >= 3


def _as_on_gpus():
    """From step 3 no wait blocks, and the hosts stop where they read the step's sums. One stops earlier."""
    from pretrain.comm.group import Pending
    from pretrain.engine.engine import Engine
    from pretrain.engine.metrics import StepMetrics

    real, held = Engine.forward_backward, []

    def forward_backward(engine, batch):
        if batch.step == 3:
            Pending.wait = lambda pending: held.append(pending)
            StepMetrics.read = lambda *_: time.sleep(1000)
            if engine.world.rank == 2:
                stuck_on_a_file()
        return real(engine, batch)

    Engine.forward_backward = forward_backward


def test_with_collectives_that_return_at_once_the_rank_that_hung_is_named(place):
    message = frozen(place, "guard.timeout=3", ranks=4, prepare=_as_on_gpus)
    assert message.startswith("Rank 2 on") and "stuck_on_a_file" in message and "So are" not in message
    assert json.loads((place.folder / "a" / "collectives" / "rank-00000.json").read_text())["entries"]


def test_a_rank_that_only_waits_its_turn_is_not_blamed():
    def blamed(*counts):
        return watchdog._waited_for([{"launched": own, "waiting": False} for own in counts])

    assert blamed({"0-1": 5}, {"0-1": 4, "1-2": 5}, {"1-2": 4}) == [2]  # a pipeline
    assert blamed({"all": 3}, {"all": 3}) == []


def _slow_disk():
    from pretrain.checkpoint import save

    real = save.write_shard
    save.write_shard = lambda *given: (time.sleep(10), real(*given))[1]
    _before_step(0, 3, lambda: signal.raise_signal(signal.SIGTERM))


@pytest.mark.slow
def test_a_preemption_save_may_take_longer_than_the_timeout(place):
    result = run_cli(*place.words("a", "guard.timeout=5"), ranks=2, prepare=_slow_disk)
    assert result.status == 0 and place.saved("a") == [3], result.stderr
