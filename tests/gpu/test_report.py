"""`make gpu-check`'s order, verdicts and report, with commands that stand in for the checks."""

import signal
import time

import pytest

from benchmarks.gpu import RACES
from tests.gpu import parts, report
from tests.gpu.parts import Part
from tests.gpu.runner import FAILED, MISSED, NOT_RUN, PASSED, SKIPPED, Check, run_checks
from tests.support.runs import is_alive, wait_for

MACHINE = {
    "gpu": "a GPU",
    "gpus": 1,
    "gib": 80,
    "cores": 16,
    "is_null": False,
    "kernel_checks": ["add, torch.float32", "add, torch.bfloat16", "add past 2**31 elements"],
    "versions": {"torch": "2"},
}


@pytest.fixture(autouse=True)
def restored_signals():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def shell(title, script):
    return Check(title, ["sh", "-c", script])


def report_of(path, *checks):
    return report.Report(path, MACHINE, [Part("kernels", "About it", list(checks), jobs=1, share=1)])


def test_a_check_finds_the_earlier_ones_in_the_report_and_a_failure_stops_nothing(tmp_path):
    path = tmp_path / "new" / "report.md"
    checks = [
        shell("sound", "true"),
        shell("crashing", "echo an illegal address; kill -KILL $$"),
        shell("reading", f"cp {path} {tmp_path}/seen.md"),
        shell("last", "true"),
    ]
    assert report.run_and_report(report_of(path, *checks), 60) == 1
    seen = (tmp_path / "seen.md").read_text()
    assert "1 passed, 1 FAILED" in seen and "      an illegal address" in seen and "not run: `last`" in seen
    assert "| kernels | 3 | 1 | 0 | 0 | 0 | 0 |" in path.read_text()


def test_a_terminated_run_ends_its_ranks_and_keeps_what_they_printed(tmp_path):
    script = f"sleep 60 & echo $! > {tmp_path}/rank; echo half way; sleep 0.2; kill -TERM $PPID; wait"
    checks = [shell("sound", "true"), shell("slow", script), shell("last", "true")]
    assert report.run_and_report(report_of(tmp_path / "report.md", *checks), 60) == 130
    text = (tmp_path / "report.md").read_text()
    assert "1 passed, 1 unfinished, 1 not run" in text and "      half way" in text
    wait_for(lambda: not is_alive(int((tmp_path / "rank").read_text())), 10)


def test_a_check_that_hangs_fails():
    checks = [shell("hanging", "sleep 60")]
    run_checks(checks, 1, time.monotonic() + 60, lambda check: None, timeout_s=0.2)
    assert checks[0].verdict == FAILED and "Stopped after" in checks[0].output


@pytest.mark.parametrize(("seconds", "order"), [(40, "aabb"), (70, "aaaabbb"), (200, 10 * "a" + "bbbaa")])
def test_each_part_has_its_share_of_the_time_and_the_rest_goes_to_what_remains(monkeypatch, seconds, order):
    """Each check takes ten seconds of this clock."""
    started = []
    monkeypatch.setattr(time, "monotonic", lambda: 10 * len(started))
    monkeypatch.setattr("tests.gpu.runner.POLL_S", 0.001)

    def on_change(check):
        if check.verdict == PASSED:
            started.append(check.title)

    sizes = {"a": 12, "b": 3}
    both = [Part(name, "", [shell(name, "true") for _ in range(size)], 1, 1) for name, size in sizes.items()]
    report.run_parts(both, seconds, on_change)
    assert "".join(started) == order
    assert sum(check.verdict == NOT_RUN for part in both for check in part.checks) == 15 - len(order)


def test_a_part_that_overruns_does_not_take_the_next_ones_turn():
    slow = Part("slow", "", [shell("slow", "sleep 0.2")], jobs=1, share=1)
    following = Part("following", "", [shell("following", "true")], jobs=1, share=1)
    last = Part("last", "", [shell("last", "true")], jobs=1, share=998)
    titles = []
    report.run_parts([slow, following, last], 60, lambda check: titles.append(check.title))
    assert titles[::2] == ["slow", "following", "last"]


def test_a_skip_or_a_missed_target_is_no_pass():
    assert parts.judge_test(0, "1 passed in 9s") == PASSED
    assert parts.judge_test(0, "1 skipped in 9s") == SKIPPED
    assert parts.judge_test(1, "1 failed in 9s") == FAILED
    assert parts.judge_kernels(0, "ok       a\nskipped  b: too little GPU memory\n0 failed") == SKIPPED
    large, small = (parts.race_checks(gib)[0].judge for gib in (80, 24))
    assert large(0, "replayed as graphs [target 1.05×: met]") == PASSED
    assert large(0, "replayed as graphs [target 1.05×: MISSED]") == MISSED
    assert large(0, "NOT replayed as graphs [target 1.05×: met]") == FAILED
    assert large(1, "torch.OutOfMemoryError") == FAILED
    assert small(1, "torch.OutOfMemoryError") == SKIPPED


@pytest.mark.slow
def test_every_gpu_test_and_race_has_a_place(monkeypatch):
    node_ids = parts.collect_tests()
    monkeypatch.setattr(parts, "collect_tests", lambda: node_ids)
    by_name = {part.name: part.checks for part in parts.all_parts(MACHINE)}
    assert list(by_name) == report.PART_NAMES
    tests = [check.command[-1] for name in ("replays", "layouts", "steps") for check in by_name[name]]
    assert sorted(tests) == sorted(node_ids)
    assert by_name["replays"][0].title == "test_the_default_path_is_replayed[1-bf16]"
    assert by_name["kernels"][0].command[2:] == ["add, torch.bfloat16", "add, torch.float32"]
    assert {check.title for check in by_name["race"]} == set(RACES)


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_leaves_the_last_report(tmp_path, capfd):
    (tmp_path / "report.md").write_text("earlier")
    assert report.main(["--out", str(tmp_path / "report.md")]) == 2
    assert "sees no GPU" in capfd.readouterr().err
    assert (tmp_path / "report.md").read_text() == "earlier"
