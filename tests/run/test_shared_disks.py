"""Runs on file systems with weak locks, late writes, remembered absences and transient faults."""

import errno
import functools
import json
import os
import random
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from pretrain import errors
from pretrain.run import lock
from tests.support import filesystem
from tests.support.ranks import forkserver, run_cli, started_cli
from tests.support.runs import Workplace, call, told_once, wait_for, write_text


def _mount(folder, locks, node=None):
    filesystem.on_node(node or f"node{os.environ.get('RANK', 0)}", locks, folder / "locks")
    filesystem.delay_writes(folder)
    filesystem.cache_absences(folder)
    lock.RENEW_S = 0.1


def mounted(place, locks, node=None):
    (place.folder / "locks").mkdir(exist_ok=True)
    return functools.partial(_mount, place.folder, locks, node)


def many_files(folder, count):
    (folder / "texts").mkdir()
    for seed in range(count):
        write_text(folder / "texts" / f"{seed}.jsonl", seed=seed)
    return f"data.train={folder}/texts/*.jsonl"


@pytest.mark.parametrize("locks", ["node", pytest.param("nothing", marks=pytest.mark.slow)])
def test_another_node_sees_a_job_is_refused_and_stops_it(place, locks):
    elsewhere = functools.partial(run_cli, prepare=mounted(place, locks, "login"))
    with started_cli(*place.words("a", "train.steps=100000"), prepare=mounted(place, locks)) as (_, finish):
        place.await_step("a", 2)
        assert json.loads(elsewhere("status", "--json", place.folder / "a").stdout)["state"] == "running"
        second = elsewhere(*place.words("a", "train.steps=100000"))
        assert second.status == 2 and "in use" in told_once(second) and "on node0" in second.stderr
        assert "It is stopped" in elsewhere("stop", place.folder / "a").stderr
        assert finish().status == 0
    assert place.saved("a") == place.column("a", "step")[-1:] and not place.run("a").is_live()


def test_a_lease_ends_with_its_process_or_its_time(tmp_path, monkeypatch):
    process = forkserver.Process(target=int)
    process.start()
    process.join()
    path, note = tmp_path / "lock", {"host": os.uname().nodename, "pid": process.pid, "claim": "old"}
    path.write_text(json.dumps(note))
    assert not lock.is_held(path)
    path.write_text(json.dumps(note | {"host": "elsewhere", "slurm_job": "7"}) + "\n")
    lock.end_lease_of(path, 8)
    assert lock.is_held(path)
    lock.end_lease_of(path, 7)
    assert not lock.is_held(path)

    path.write_text(json.dumps(note | {"host": "elsewhere"}))
    os.utime(path, (time.time() + 999,) * 2)  # its clock is ahead
    monkeypatch.setattr(lock, "LEASE_S", 0.3)
    with lock.hold(path) as claim:
        assert lock.is_lost(path, "old") and not lock.is_lost(path, claim)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_copy_has_no_lease_nor_a_later_process_of_the_same_number(tmp_path):
    path, copy = tmp_path / "lock", tmp_path / "copy"
    with lock.hold(path):
        copy.write_text(note := path.read_text())
        assert not lock.is_held(copy)
    path.write_text(note)
    assert lock.is_held(path)
    path.write_text(json.dumps(json.loads(note) | {"born": "1"}))
    assert not lock.is_held(path)


def _race_for(folder, node, start, results):
    _mount(folder, "missing", node)
    start.wait(60)
    try:
        with lock.hold(folder / "lock"):
            results.put(node)
            start.wait(60)
    except errors.UserError:
        results.put(None)
        start.wait(60)


def test_of_jobs_that_start_together_with_no_locks_one_wins(tmp_path):
    start, results = forkserver.Barrier(4), forkserver.Queue()
    jobs = [forkserver.Process(target=_race_for, args=(tmp_path, node, start, results)) for node in "abcd"]
    for job in jobs:
        job.start()
    winners = [winner for _ in jobs if (winner := results.get(timeout=60))]
    for job in jobs:
        job.join(60)
    assert winners == [json.loads((tmp_path / "lock").read_text().splitlines()[0])["host"]]


def _mount_and_commit_often(*arguments):
    from pretrain.data.prepare import shards

    _mount(*arguments)
    shards._BATCH, shards.COMMIT_SECONDS = 300, 0


@pytest.mark.parametrize("locks", ["nothing", pytest.param("node", marks=pytest.mark.slow)])
def test_racing_jobs_make_a_right_cache_and_none_refuses_itself(place, locks):
    keys = (many_files(place.folder, 5), "data.tokenizer=bpe:280", "train.steps=6", "checkpoint.every=2")
    prepare = functools.partial(_mount_and_commit_often, *mounted(place, locks).args)
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(started_cli(*place.words(name, *keys), ranks=ranks, prepare=prepare))
            for name, ranks in (("a", 2), ("b", 1))
        ]
        for _, finish in jobs:
            result = finish()
            assert result.status == 0 and "damaged" not in result.stderr, result.stderr
    place.train("whole", *keys, f"data.cache={place.folder}/own")
    for name in "ab":
        assert place.column(name, "loss") == pytest.approx(place.column("whole", "loss"), abs=1e-9)
    ours, theirs = (
        {path.name: path.read_bytes() for path in (place.folder / cache / "tokens").iterdir()}
        for cache in ("cache", "own")
    )
    assert ours == theirs and len(ours) == 5 * 7


def _note_operations(folder):
    """Of the second rank, until it meets the first."""
    from pretrain.comm.world import World

    touched, real = [], World.join

    def join(*arguments):
        (folder / "touched").write_text("\n".join(touched))
        return real(*arguments)

    if os.environ["RANK"] == "1":
        filesystem.before_each_operation(folder, lambda _, path: touched.append(path))
        World.join = join


def test_only_the_leader_checks_the_data_and_the_checkpoint(place):
    keys = many_files(place.folder, 8), "data.holdout=3", "data.mask_documents=true", "eval.every=4"
    place.train("a", *keys, "train.stop_at=2")
    result = run_cli(
        *place.words("a", *keys), ranks=2, prepare=functools.partial(_note_operations, place.folder)
    )
    assert result.status == 0, result.stderr
    touched = (place.folder / "touched").read_text().split()
    assert not [path for path in touched if path.endswith((".jsonl", ".safetensors", "manifest.json"))]
    assert len([path for path in touched if "/cache/" in path]) < 8
    place.train("whole", *keys)
    for key in ("loss", "val_loss", "val_bits_per_byte"):
        assert place.column("a", key) == pytest.approx(place.column("whole", key), abs=1e-9)


def _own_cache(folder):
    os.environ["XDG_CACHE_HOME"] = str(folder / f"home{os.environ['RANK']}")
    if os.environ["RANK"] == "1":  # as if that name meant another disk here
        from pretrain.data import handover

        handover.stamp = lambda path: (str(path), 0, 0, 0)


@pytest.mark.slow
def test_a_node_with_a_cache_of_its_own_fills_it(place):
    words = place.words("a", "data.cache=null")
    result = run_cli(*words, ranks=2, prepare=functools.partial(_own_cache, place.folder))
    assert result.status == 0 and list(place.folder.glob("home1/pretrain/tokens/*.tokens")), result.stderr


def _hang_in_checks():
    from pretrain.preflight import resolve

    resolve.review = lambda *_: signal.pause()


@pytest.mark.slow
def test_a_leader_that_hangs_in_its_checks_is_given_up(place):
    words = place.words("a", "guard.start_timeout=1")
    with started_cli(*words, ranks=2, prepare=_hang_in_checks) as (processes, finish):
        wait_for(lambda: processes[1].exitcode == 1, 60)
        processes[0].kill()  # as a launcher does
        assert "Rank 0 is frozen" in told_once(finish())


# ---- A transient fault at each operation


def _site(operation):
    """An operation, and the lines of ours that led to it."""
    frames, frame = [], sys._getframe()
    while frame := frame.f_back:
        if "/pretrain/" in (name := frame.f_code.co_filename) and "/tests/" not in name:
            frames.append(f"{name.rpartition('/pretrain/')[2]}:{frame.f_lineno}")
    return " ".join([operation, *frames])


def _train_through_faults(folder, number, chosen, pipe):
    """Starts, stops and resumes. Each chosen site fails once; None chooses all."""
    place, sites, is_on = Workplace(folder), {}, False
    keys = many_files(folder, 2), "data.tokenizer=bpe:270", "checkpoint.every=1", "checkpoint.keep=1"
    keys += ("train.steps=3", "schedule.warmup=1", "schedule.decay=1", "data.holdout=3", "eval.every=3")
    errors.RETRY_PAUSES_S = (0,) * (1000 if chosen is None else 1)

    def act(operation, _path):
        if is_on and (site := _site(operation)) not in sites:
            sites[site] = True
            if chosen is None or site in chosen:
                raise OSError(number, os.strerror(number))

    filesystem.before_each_operation(folder, act)
    for words in (place.words("a", *keys, "train.stop_at=1"), ["train", "--resume", str(folder / "a")]):
        is_on = True
        call(*words)
        is_on = False
    lines = [(line["step"], line["loss"], line.get("val_loss")) for line in place.run("a").metrics()]
    pipe.send((list(sites), (place.run("a").status().state, lines, place.state("a"))))


def through_faults(folder, number, chosen):
    """The sites that it came by, and how the run ended."""
    folder.mkdir()
    ours, theirs = forkserver.Pipe()
    process = forkserver.Process(target=_train_through_faults, args=(folder, number, chosen, theirs))
    process.start()
    theirs.close()
    try:
        assert ours.poll(240)
        return ours.recv()
    finally:
        process.kill()


@pytest.mark.slow
def test_a_transient_fault_at_each_file_operation_loses_no_run(tmp_path):
    """All in one run, and then some alone: a later retry could hide that a fault was swallowed.

    PLANTED_ALONE=9999 tries every one alone.
    """
    sites, undisturbed = through_faults(tmp_path / "calm", 0, [])
    assert len(sites) > 300 and undisturbed[0] == "done"
    assert through_faults(tmp_path / "all", errno.EIO, None)[1] == undisturbed
    count = min(len(sites), int(os.environ.get("PLANTED_ALONE", 4)))
    for index, site in enumerate(random.Random(0).sample(sites, count)):
        number = (errno.ESTALE, errno.EIO)[index % 2]
        assert through_faults(tmp_path / str(index), number, [site])[1] == undisturbed, site


def test_a_fault_that_lasts_is_the_machines_and_is_not_retried_at_each_level(place, monkeypatch):
    place.train("a", "train.stop_at=1")
    tries, real = [], Path.read_bytes

    def read_bytes(path):
        if path.name == "history.json":
            tries.append(path)
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(path)

    monkeypatch.setattr(errors, "RETRY_PAUSES_S", (0, 0))
    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    monkeypatch.setenv(errors.REFUSAL_FILE, str(place.folder / "word"))
    message = told_once(call(*place.words("a"), status=1))
    assert "Stale" in message and "damaged" not in message and len(tries) == 3
    assert [path.name for path in place.folder.glob("word*")] == [f"word{errors.FAULT_SUFFIX}"]
