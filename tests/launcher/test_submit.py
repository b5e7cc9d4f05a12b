"""`pretrain submit`, `status` and `stop`, as far as they go without SLURM."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.launcher.slurm.jobs import JobRecord, QueueEntry, queue_script
from pretrain.planner.hardware import this_machine
from pretrain.run.directory import RunDirectory
from tests.support.runs import Workplace, call, told_once

ROOT = Path(__file__).parents[2]


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))  # never a real cluster
    return Workplace(tmp_path)


def dry_run(place, *overrides, name="a", status=0):
    return call("submit", "--dry-run", *place.words(name, *overrides)[1:], status=status)


def test_the_script_hands_every_word_on_as_text(place):
    name, image = 'it\'s "a" $(touch x) `id`; *', "my $IMAGE's.sif"
    options = (
        "slurm.nodes=7-8",
        "slurm.time=2:00:00",
        "slurm.sbatch_args=--qos=high --mem=0",
        "train.stop_at=3",
    )
    options += (f"slurm.wrapper=apptainer exec {shlex.quote(image)}", "run.allow_change=[optim.lr]")
    script = dry_run(place, *options, 'slurm.setup=\'exec() { printf "%s\\0" "$@"; }\'', name=name).stdout
    assert not (place.folder / name).exists()
    for option in (
        "--nodes=7-8",
        "--gpus-per-node=8",
        "--time=2:00:00",
        "--signal=B:USR1@300",
        "--qos=high --mem=0",
    ):
        assert f"\n#SBATCH {option}\n" in script

    shell = subprocess.run(
        ["/bin/bash", "-c", script], env={"SLURM_JOB_NUM_NODES": "7"}, capture_output=True, text=True
    )
    words, run = shell.stdout.split("\0")[:-1], str(place.folder / name)
    assert words[3:7] == ["supervise", run, "--", "srun"] and "--ntasks=56" in words
    assert words[words.index("apptainer") :] == [
        *("apptainer", "exec", image, "python3", "-m", "pretrain", "train", "--resume", run),
        *("train.stop_at=3", "run.allow_change=['optim.lr']"),
    ]


@pytest.mark.parametrize(
    ("overrides", "hint"),
    [
        (["slurm.nodes=2-4", "slurm.gpus_per_node=1", "parallel.tp=2"], "Use slurm.nodes=4,"),
        (["slurm.nodes=8-7"], "slurm.nodes=7-8"),
        (["slurm.nodes=0"], "slurm.nodes=8"),
        (["slurm.time=4h"], "4:00:00"),
        (["slurm.time=86400"], '"24:00:00"'),
        (["slurm.time=5", "slurm.save_seconds=300"], "slurm.save_seconds=75"),
        (["slurm.ranks_per_node=9"], "slurm.ranks_per_node=8"),
        (["slurm.account='a\nb'"], "control character"),
        (["slurm.wrapper=env it's"], "quote"),
        (["data.train=/no/such/file.txt"], "/no/such/file.txt does not exist"),
    ],
)
def test_mistakes_are_found_on_the_login_node(place, overrides, hint):
    assert hint in told_once(dry_run(place, *overrides, status=2))


@pytest.mark.parametrize(
    ("time", "seconds"),
    [(90, 5400), ("1:30", 90), ("4:00:01", 14401), ("2-0", 172800), ("1-2:03", 93780), ("1-2:03:04", 93784)],
)
def test_times_are_read_as_sbatch_reads_them(time, seconds):
    assert Config().replace({"slurm.time": time}).slurm.seconds == seconds


def test_a_run_that_goes_on_is_judged_by_its_history_and_left_whole_by_a_failure(place):
    place.train("a", "train.stop_at=2")
    run = place.run("a")
    before = run.config_file.read_text(), run.status_file.read_text()
    assert "optim.lr" in told_once(call("submit", "--resume", run.path, "optim.lr=0.5", status=2))
    assert "sbatch is not on the PATH" in told_once(
        call("submit", "--resume", run.path, "slurm.nodes=2", status=2)
    )
    assert (run.config_file.read_text(), run.status_file.read_text()) == before
    with run.hold():
        assert "in use" in told_once(call("submit", "--resume", run.path, status=2))


def test_status_and_stop_of_a_run_on_this_machine(place):
    def status():
        return json.loads(call("status", "--json", place.folder / "a").stdout)

    assert "does not exist" in told_once(call("status", place.folder / "a", status=2))
    with place.started("a", "train.steps=100000") as process:
        place.await_step("a", 2)
        assert status()["state"] == "running" and status()["seconds_left"] > 0
        call("stop", place.folder / "a")
        stopped = status()
        assert process.wait() == 0
    assert (stopped["state"], stopped["checkpoint"]) == ("stopped", stopped["step"])
    assert stopped["loss"] == place.column("a", "loss")[-1]
    assert "not running" in call("stop", place.folder / "a").stderr
    assert "such as" in told_once(call("stop", place.folder, status=2))

    place.run("a").set_status(state="failed", error="bad \x1b[2J file")
    shown = call("status", place.folder / "a").stdout
    assert "failed" in shown and "bad \\x1b[2J file" in shown and "of 100,000" in shown


def test_the_job_record_of_version_1_opens_and_a_newer_one_is_refused(tmp_path):
    assert JobRecord.read(ROOT / "tests/samples/slurm-job-v1") == JobRecord(4711, "llama", 200)
    (tmp_path / "slurm.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match="Upgrade"):
        JobRecord.read(tmp_path)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ("a b.sif", ["apptainer", "exec", "--nv", "--bind", "/m $x", "a b.sif"]),
        ("a b.sqsh", ["--container-image=a b.sqsh"]),
    ],
)
def test_the_container_script_builds_its_command(image, expected):
    """No test has a container runtime, so this stops at the command line."""
    script = 'exec() { printf "%s\\0" "$@"; }; source "$0"'
    variables = {"IMAGE": image, "MOUNT": "/m $x", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_ON_NODE": "32"}
    command = ["bash", "-c", script, ROOT / "launch/container.sbatch", "my run", "data.train=a $b"]
    shell = subprocess.run(
        command, env=variables | {"SLURM_GPUS_ON_NODE": "8"}, capture_output=True, text=True
    )
    words = shell.stdout.split("\0")[:-1]
    assert words[2] == "my run" and words[8 : 10 + len(expected)] == [
        "--ntasks=16",
        "--cpus-per-task=4",
        *expected,
    ]
    assert words[-2:] == ["data.train=a $b", "run.dir=${oc.env:RUN}"]


@pytest.mark.parametrize("name", ["many_nodes", "container"])
def test_a_script_hands_on_its_environment_and_counts_the_gpus_of_slurm_20(name):
    variables = {"IMAGE": "a", "SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_ON_NODE": "8"}
    command = ["bash", "-c", 'exec() { echo "$@"; }; source "$0"', ROOT / f"launch/{name}.sbatch", "run"]
    words = subprocess.check_output(command, env=variables | {"SLURM_GPUS_PER_NODE": "a100:4"}).split()
    assert b"--ntasks=8" in words and b"--export=ALL" in words


def test_sbatch_variables_do_not_outrank_the_script(place, monkeypatch):
    script, sbatch = place.folder / "job.sbatch", place.folder / "nothing" / "sbatch"
    script.write_text(dry_run(place, "slurm.partition=main", "slurm.time=30").stdout)
    sbatch.parent.mkdir()
    sbatch.write_text('#!/bin/sh\necho "$SBATCH_PARTITION$SBATCH_TIMELIMIT$SBATCH_NO_REQUEUE$SBATCH_ACCOUNT"')
    sbatch.chmod(0o755)
    for digit, name in enumerate(("PARTITION", "TIMELIMIT", "NO_REQUEUE", "ACCOUNT"), 1):
        monkeypatch.setenv(f"SBATCH_{name}", str(digit))
    assert queue_script(script) == 4
    script.write_text(dry_run(place, "slurm.sbatch_args=-pmain -A lab").stdout)
    assert queue_script(script) == 2


def estimated(place, *overrides, sinfo=None, status=0):
    """For Llama 3's 8B. `sinfo` is what that command prints."""
    if sinfo:
        (program := place.folder / "nothing" / "sinfo").parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\necho '{sinfo}'")
        program.chmod(0o755)
    data = (f"data.train={place.text}", "data.tokenizer=bytes", f"data.cache={place.folder / 'cache'}")
    words = ("model=llama3_8b", "data.seq_len=8192", "train.global_batch=64", f"run.dir={place.folder / 'a'}")
    return call("submit", "--dry-run", "--json", *words, *data, *overrides, status=status)


def test_the_estimate_is_that_of_plan_for_the_gpus_that_slurm_names(place):
    nodes = "(null) (null)\ngpu:a100:8(S:0-1) ib\ngpu:8 h200,ib"
    result = estimated(place, "parallel.auto=true", "slurm.nodes=1-2", sinfo=nodes)
    few, many = json.loads(result.stdout)["jobs"][0]["estimates"]
    words = ("model=llama3_8b", "data.seq_len=8192", "train.global_batch=64")
    planned = json.loads(call("plan", "--json", "--world-size=16", "--device=H200", *words).stdout)
    assert planned["layouts"][0].items() <= many.items() and (few["nodes"], many["device"]) == (1, "H200")
    assert "Estimate for 8 × H200" in result.stderr and "Estimate for 16 × H200" in result.stderr


def test_a_job_that_cannot_fit_is_refused(place):
    assert "parallel.auto=true" in told_once(estimated(place, status=2))  # on no GPU that we know
    unsure = estimated(place, "train.micro_batch=1").stderr
    assert "assumes H100" in unsure and "may run out of memory" in unsure
    assert "does not fit 8 × H100" in told_once(
        estimated(place, "train.micro_batch=1", "slurm.device=h100", status=2)
    )
    assert "warning" not in estimated(place, "slurm.device_memory=1000").stderr
    assert "Did you mean H100?" in told_once(estimated(place, "slurm.device=H1000", status=2))
    on_cpus = ("parallel.auto=true", "slurm.gpus_per_node=0")
    assert "No layout fits 1 × cpu" in told_once(estimated(place, *on_cpus, sinfo="64000", status=2))
    assert "of 1,000.0 GiB" in estimated(place, *on_cpus, sinfo="1024000").stderr
    assert not (place.folder / "a").exists()


def test_a_range_of_nodes_is_refused_for_a_count_within_it(place):
    """Three nodes cannot halve the experts, as two can."""
    words = ("model.layers=1", "model.moe.experts=64", "parallel.auto=true", "parallel.tp=1", "parallel.cp=1")
    words += ("parallel.shard=optimizer", "slurm.gpus_per_node=1", "slurm.device_memory=110")
    assert "may give 3" in told_once(estimated(place, *words, "slurm.nodes=2-4", status=2))


def test_the_estimate_is_for_the_partition_that_sbatch_will_take(place, monkeypatch):
    def answer(*words):
        return "gpu:a100:8 ib" if "--partition=old" in words else "gpu:h200:8 ib"

    monkeypatch.setattr("pretrain.launcher.slurm.jobs.call", answer)
    small = ("model.layers=1", "train.micro_batch=1")
    assert "8 × A100" in estimated(place, *small, "slurm.partition=new", "slurm.sbatch_args=-p old").stderr
    monkeypatch.setenv("SBATCH_PARTITION", "old")
    assert "8 × A100" in estimated(place, *small).stderr


def test_no_job_is_refused_for_nodes_that_it_does_not_ask_for(place, monkeypatch):
    laptop = this_machine(1)._replace(memory=2**33)
    monkeypatch.setattr("pretrain.launcher.slurm.estimate.this_machine", lambda ranks: laptop)
    on_cpus = ("slurm.gpus_per_node=0", "train.micro_batch=1", "train.recompute=full")
    assert "assumes this machine's" in estimated(place, *on_cpus).stderr
    assert "does not fit 1 × cpu" in told_once(estimated(place, *on_cpus, "model.layers=320", status=2))
    assert "no estimate: --nodes=64" in estimated(place, "slurm.sbatch_args=--nodes=64").stderr
    for own in ("--gres=gpu:b200:1", "--gres gpu:1", "--gpus-per-task=1"):
        told = estimated(place, *on_cpus, f"slurm.sbatch_args={own}", sinfo="gpu:b200:8 ib").stderr
        assert "Estimate for 1 × B200" in told
    fp8 = ("train.precision=fp8", "model.layers=1", "train.micro_batch=1")
    assert "8 × H100" in estimated(place, *fp8, sinfo="gpu:a100:8 ib\ngpu:h100:8 ib").stderr
    assert "on the A100" in told_once(estimated(place, *fp8, sinfo="gpu:a100:8 ib", status=2))


def test_a_job_on_gpus_asks_for_the_memory_that_its_saves_need(place, monkeypatch):
    def asked(*overrides):
        lines = dry_run(place, *overrides).stdout.splitlines()
        return [line.removeprefix("#SBATCH --mem=") for line in lines if line.startswith("#SBATCH --mem=")]

    large = ("model.dim=4096", "model.layers=32", "model.ffn_dim=14336", "train.precision=bf16")
    large += ("slurm.device_memory=1000",)
    assert asked() == ["97G"] and asked("slurm.memory_gib=300") == ["300G"]
    (one,), (two,) = (asked(*large, f"slurm.nodes={nodes}") for nodes in ("1", "2-4"))
    assert int(one[:-1]) - 96 == pytest.approx(2 * (int(two[:-1]) - 96), abs=2) and int(one[:-1]) > 96 + 50
    # With 512 replicas, each of the first node's 8 ranks saves a whole layer, with Muon's momentum.
    (replicated,) = asked(*large, "slurm.nodes=64", "parallel.shard_size=1", "train.global_batch=512")
    layer_gib = (3 * 4096 * 14336 + 3 * 4096 * 4096) * 2 * 4 / 2**30
    assert int(replicated[:-1]) == pytest.approx(96 + 8 * layer_gib + 1, abs=1)
    # Offloaded, the state lies in the host's memory a third time.
    (offloaded,) = asked(*large, "parallel.offload=optimizer")
    assert int(offloaded[:-1]) - 96 == pytest.approx(1.5 * (int(one[:-1]) - 96), abs=2)
    assert asked(*large, "parallel.auto=true") == [offloaded]  # any start may turn to it
    for leaving in ("slurm.memory_gib=0", "slurm.gpus_per_node=0", "slurm.sbatch_args=--mem-per-gpu=9G"):
        assert asked(leaving) == []

    def on(partition, cluster="DefMemPerNode = UNLIMITED", *overrides, nodes="900000 gpu:8"):
        partitions = f"PartitionName=a Default=NO DefMemPerCPU=9000\nPartitionName=b Default=YES {partition}"
        answers = {"partition": partitions, "config": cluster, "--format=%m %G": nodes}
        monkeypatch.setattr("pretrain.launcher.slurm.jobs.call", lambda *words: answers.get(words[-1], ""))
        return asked(*overrides)

    assert on("DefMemPerCPU=1000") == on("DefMemPerNode=UNLIMITED", "DefMemPerCPU  = 1000") == ["97G"]
    assert on("DefMemPerNode=UNLIMITED") == on("JobDefaults=DefMemPerGPU=64000 DefMemPerCPU=1000") == []
    assert on("DefMemPerCPU=1000", "", "slurm.sbatch_args=-p a") == []
    assert on("DefMemPerCPU=1000 MaxMemPerNode=50000") == ["50000M"]
    assert on("DefMemPerCPU=1000 MaxMemPerCPU=1000") == []
    assert on("DefMemPerCPU=1000", nodes="64000 gpu:8\n4000000 (null)") == ["0"]
    assert on("DefMemPerCPU=1000 OverSubscribe=EXCLUSIVE") == ["0"]
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "8G")
    assert on("DefMemPerCPU=1000") == []


def test_a_job_that_slurm_has_killed_holds_its_run_no_longer(place, monkeypatch):
    place.train("a", "train.stop_at=1")
    run, state = place.run("a"), "RUNNING"
    JobRecord(7, "a").write(run.path)
    run.lock_file.write_text(json.dumps({"host": "node3", "pid": 1, "slurm_job": "7", "claim": "c"}) + "\n")
    monkeypatch.setattr(
        "pretrain.launcher.slurm.jobs.look_up", lambda *_: QueueEntry(state, 0, False, "", "a")
    )
    assert "in use" in told_once(call("submit", "--dry-run", "--resume", run.path, status=2))
    state = "TIMEOUT"
    call("submit", "--dry-run", "--resume", run.path)


def test_a_run_that_waits_for_a_smaller_layout_is_queued(tmp_path, monkeypatch):
    RunDirectory(tmp_path).set_status(state="failed", fault="memory")
    JobRecord(7, "a").write(tmp_path)
    entry = QueueEntry("PENDING", 1, False, "Priority", "a")
    monkeypatch.setattr("pretrain.launcher.slurm.jobs.look_up", lambda *_: entry)
    assert json.loads(call("status", "--json", tmp_path).stdout)["state"] == "queued"


@pytest.mark.parametrize(
    ("arguments", "variables", "asked"),
    [
        ("", {}, "--gpus-per-node=8"),
        ("--gres=gpu:8", {}, "--gres=gpu:8"),
        ("--gres nvme:1,gpu:h100:8", {"SBATCH_GPUS_PER_NODE": "4"}, "--gres nvme:1,gpu:h100:8"),
        ("--gres=nvme:1", {"SBATCH_GRES": "gpu:1"}, "--gpus-per-node=8 --gres=nvme:1"),
        ("", {"SBATCH_GRES": "gpu:1"}, "--gpus-per-node=8"),
        ("", {"SBATCH_GRES": "gpu:h100:1,nvme:1"}, "--gpus-per-node=h100:8 nvme:1"),
    ],
)
def test_sbatch_is_asked_for_gpus_in_only_one_way(place, monkeypatch, arguments, variables, asked):
    script, sbatch = place.folder / "job.sbatch", place.folder / "nothing" / "sbatch"
    sbatch.parent.mkdir()
    sbatch.write_text('#!/bin/sh\necho "$SBATCH_GRES $SBATCH_GPUS_PER_NODE" > "$0.seen"\necho 1')
    sbatch.chmod(0o755)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    script.write_text(dry_run(place, f"slurm.sbatch_args='{arguments}'").stdout)
    queue_script(script)
    directives = [line for line in script.read_text().splitlines() if line.startswith("#SBATCH --g")]
    seen = " ".join([*directives, sbatch.with_suffix(".seen").read_text()]).replace("#SBATCH", "")
    assert seen.split() == asked.split()


def test_gres_with_fewer_gpus_than_ranks_is_refused(place):
    gres = "slurm.sbatch_args=--gres=gpu:4"
    assert "Use slurm.gpus_per_node=4." in told_once(dry_run(place, gres, status=2))
    assert "--ntasks-per-node=4" in dry_run(place, gres, "slurm.gpus_per_node=4").stdout
