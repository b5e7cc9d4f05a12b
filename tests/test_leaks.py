"""No secret reaches a file, no local job listens beyond the loopback, and no stored command runs unasked."""

import ipaddress
import shutil
import subprocess
from pathlib import Path

import pytest

import pretrain
from pretrain.errors import UserError
from tests.support.runs import Workplace, call, told_once

SECRET = "MadeUp0123456789abcdefghijklmnopqrstuvwx"
SETUP = "slurm.setup=['export HF_TOKEN=${oc.env:MINE}']"
NO_GPUS = "slurm.gpus_per_node=0"


@pytest.fixture
def place(tmp_path, monkeypatch):
    """Its `sbatch` and `squeue` are stand-ins, and every folder that a library may write to lies inside."""
    for name, answer in (("sbatch", "7"), ("squeue", ""), ("sinfo", "")):
        program = tmp_path / "bin" / name
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\necho {answer}")
        program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("MINE", "HF_TOKEN", "WANDB_API_KEY", "SLURM_JWT", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, SECRET)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("SLURM_JOB_NAME", "leaks")
    monkeypatch.chdir(tmp_path)
    return Workplace(tmp_path)


def holders(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return sorted(str(path.relative_to(folder)) for path in files if SECRET.encode() in path.read_bytes())


def run_every_command(place, *keys):
    """Returns all that they print."""
    results = [place.train("a", *keys, NO_GPUS, "checkpoint.every=1", "train.stop_at=2", "data.holdout=0.2")]
    for command in (
        ["average", "a", "--last", 2, "--out", "mean"],
        ["export", "a", "--out", "export"],
        ["prune", "a", "--method", "magnitude", "--out", "pruned"],
        ["reshard", "a", "--to-world-size", 2],
        ["report", "a"],
        ["inspect", "a", "--json"],
        ["eval", "a", "--json"],
        ["generate", "a", "--max-new-tokens", 1],
        ["data", "show", "a", "--step", 1],
        ["compare", "a", "--json"],
        ["status", "a", "--json"],
        ["rollback", "a", "--to", 1, "--skip", 1],
        ["submit", "--resume", "a"],
    ):
        results.append(call(*command))
    return "".join(result.stdout + result.stderr for result in results)


def test_a_secret_in_the_environment_reaches_no_file_and_still_reaches_the_job(place):
    assert SECRET not in run_every_command(place, SETUP)
    assert holders(place.folder) == []

    script = 'exec() { echo "$HF_TOKEN"; }\n' + (place.folder / "a" / "job.sbatch").read_text()
    variables = {"MINE": SECRET, "SLURM_JOB_NUM_NODES": "1"}
    assert subprocess.check_output(["/bin/bash", "-c", script], env=variables, text=True) == f"{SECRET}\n"


def test_a_secret_that_is_written_out_stays_in_two_files_that_only_its_owner_reads(place):
    keys = (f"slurm.setup=['export HF_TOKEN={SECRET}']", f"slurm.wrapper=env HF_TOKEN={SECRET}")
    assert SECRET not in run_every_command(place, *keys)
    assert holders(place.folder) == ["a/config.yaml", "a/job.sbatch"]
    (place.folder / "bin" / "sbatch").write_text("#!/bin/sh\nexit 1")
    call("submit", "--resume", "a", status=2)  # which puts both files back
    assert [(place.folder / name).stat().st_mode & 0o777 for name in holders(place.folder)] == [0o600] * 2


@pytest.mark.slow
def test_wandb_gets_no_secret(place):
    place.train("a", f"slurm.setup=['export HF_TOKEN={SECRET}']", "wandb.mode=offline", "train.steps=1")
    assert list(place.folder.glob("a/wandb/offline-run-*/*.wandb"))
    assert holders(place.folder) == ["a/config.yaml"]


@pytest.mark.parametrize(
    "key",
    [
        "slurm.srun_args=['--export=ALL,T=${oc.env:HF_TOKEN}']",
        "slurm.wrapper=['env','HF_TOKEN=${oc.env:MINE}']",
        "slurm.wrapper=['login','--api-key=${oc.env:MINE}']",
        "slurm.wrapper=['env','PGPASSWORD=${oc.env:MINE}']",
        "slurm.wrapper=['env','GH_PAT=${oc.env:MINE}']",
        "wandb.name=${oc.env:WANDB_API_KEY}",
        "slurm.setup=['export T=${oc.env:MINE,${oc.env:HF_TOKEN}}']",
    ],
)
def test_a_credential_in_a_key_that_is_saved_is_refused(place, key):
    message = told_once(place.train("a", key, status=2))
    assert key.partition("=")[0] in message and SECRET not in message
    assert not (place.folder / "a").exists()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("echo ${oc.env:TEXT}", "a; b"),
        ('echo "<${oc.env:TEXT}>"', "<a; b>"),
        ("echo '<${oc.env:TEXT}>'", "<a; b>"),
        ("echo ${oc.env:UNSET,other}", "other"),
        ("echo \\${UNSET:-$TEXT}", "a; b"),
    ],
)
def test_the_jobs_shell_gives_a_setup_line_the_variables_value(place, monkeypatch, line, expected):
    monkeypatch.setenv("TEXT", "a; b")
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    Path("job.yaml").write_text(
        f"slurm:\n  setup:\n    - |-\n      {line}\nrun:\n  dir: ${{oc.env:SCRATCH}}/a"
    )
    config = pretrain.load_config("job.yaml")
    assert config.run.dir == "/scratch/me/a"
    assert subprocess.check_output(["/bin/bash", "-c", config.slurm.setup[0]], text=True) == f"{expected}\n"


def test_submit_needs_the_variables_that_setup_reads(place, monkeypatch):
    place.train("a", SETUP, NO_GPUS, "train.stop_at=1")
    monkeypatch.delenv("MINE")
    assert "MINE, which is not set" in told_once(call("submit", "--resume", "a", status=2))


def test_the_commands_in_somebody_elses_run_need_consent(place):
    place.train("theirs", "slurm.setup=['touch ran']", NO_GPUS, "train.stop_at=1")
    shutil.move("theirs", "a")
    call("train", "--resume", "a", "train.stop_at=2")  # which saves the config anew, but runs no command
    call("train", "--resume", "a", "run.dir=branch", "train.stop_at=3")
    for source in (
        ["--resume", "a"],
        ["--resume", "branch"],
        ["--resume", "a", "run.dir=b"],
        ["a/config.yaml"],
    ):
        assert "--trust-plugins" in told_once(call("submit", "--dry-run", *source, status=2))

    # A checkpoint brings none.
    checkpoint = place.checkpoint("a", 1)
    assert "touch ran" not in call("submit", "--dry-run", "--resume", checkpoint, "run.dir=c").stdout
    assert "touch ran" not in call("submit", "--dry-run", "--resume", "a", "slurm.setup=[]").stdout
    call("submit", "--resume", "a", "--trust-plugins")
    assert "touch ran" in call("submit", "--dry-run", "--resume", "a").stdout


def test_fit_asks_before_it_imports_what_a_stored_task_file_names(place):
    place.train("a", "train.stop_at=1")
    Path("helper.py").write_text("open('ran', 'w').close()\n")
    Path("task.yaml").write_text("task: mine\ndoc_to_text: !function helper.text\n")
    run = place.run("a")
    run.write_config(run.config().replace({"eval.tasks": [str(place.folder / "task.yaml")]}))
    stored = pretrain.read_run("a").config
    with pytest.raises(UserError, match="trust_plugins=True"):
        pretrain.fit(stored)
    assert pretrain.fit(stored.replace({"eval.tasks": []})).status.state == "done"
    assert not Path("ran").exists()


def listening_addresses(pids):
    """Read from /proc: nothing is connected to."""
    links = {str(fd.readlink()) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()}
    for table in ("tcp", "tcp6"):
        for row in map(str.split, Path(f"/proc/net/{table}").read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in links:
                words = bytes.fromhex(row[1].partition(":")[0])  # each of four bytes, little-endian
                packed = b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4))
                address = ipaddress.ip_address(packed)
                yield getattr(address, "ipv4_mapped", None) or address


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/net/tcp6").exists(), reason="reads Linux's tables of sockets")
def test_a_local_job_listens_only_on_the_loopback(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    place = Workplace(tmp_path)
    with place.started("a", "--nproc=2", "train.steps=100000") as launcher:
        place.await_step("a", 1)
        addresses = list(listening_addresses([launcher.pid, place.pid("a", 0), place.pid("a", 1)]))
    assert len(addresses) >= 3  # the store, and gloo on each rank
    assert all(address.is_loopback for address in addresses), addresses
