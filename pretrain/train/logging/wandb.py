"""Sends the metrics to wandb. The client runs in a process of its own, which training never waits for."""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain.config import Config
from pretrain.config.private import shareable
from pretrain.console import log
from pretrain.run.directory import RunDirectory
from pretrain.run.records import Record, as_line
from pretrain.run.signals import held_back

_BACKLOG = 100_000  # lines that wait for a client that is stuck; metrics.jsonl has them all
_LOCAL_WORK_S = 60.0  # for a client that only has to write its files


def _command(folder: str, run_id: str, mode: str) -> list[str]:
    # -P, or the `wandb` folder of a working directory could be taken for the package.
    return [sys.executable, "-P", "-m", "pretrain.train.logging.wandb", folder, run_id, mode]


class WandbLogger:
    def __init__(self, config: Config, run_id: str) -> None:
        folder = Path(config.run.dir)
        self._patience = _LOCAL_WORK_S + config.wandb.timeout
        self._lines: queue.Queue[str] = queue.Queue()
        (folder / "wandb").mkdir(exist_ok=True)
        # A signal to the job's group, or from SLURM to all its processes, must leave the client time to
        # finish. So it gets a session of its own, and inherits blocked signals. It ends when its input does.
        with (folder / "wandb" / "client.log").open("ab") as client_log, held_back():
            self._process = subprocess.Popen(
                _command(config.run.dir, run_id, config.wandb.mode),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=client_log,
                text=True,
                start_new_session=True,
                # wandb records every SLURM_ variable with the run, and this one is a credential.
                env={name: value for name, value in os.environ.items() if name != "SLURM_JWT"},
            )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        threading.Thread(target=self._feed, daemon=True).start()

    def send(self, record: Record) -> None:
        if self._lines.qsize() < _BACKLOG:
            self._lines.put(as_line(record))

    def close(self) -> None:
        self._lines.put("")
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(self._patience)
        self._process.kill()
        self._listener.join(1)

    def _feed(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            for line in iter(self._lines.get, ""):
                pipe.write(line)
                pipe.flush()

    def _listen(self) -> None:
        for line in self._process.stdout or ():
            with suppress(ValueError, TypeError):
                log.log(*json.loads(line))


# ---- The client's process


def _serve(folder: str, run_id: str, mode: str) -> None:
    """Lines of metrics come in on standard input, and messages for the user go out on standard output."""
    trainer = os.dup(1)
    os.dup2(2, 1)  # whatever the client prints goes to its log

    def tell(level: int, message: str) -> None:
        with suppress(OSError):
            os.write(trainer, json.dumps([level, f"wandb: {message}"]).encode() + b"\n")

    config = shareable(RunDirectory(folder).config())
    sync = f"Later, send what it kept with `wandb sync --include-online` in {folder}."
    try:
        run = _open(config, run_id, mode)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        if mode == "offline":
            return tell(logging.WARNING, f"the client failed, and training continues without it: {reason}")
        tell(logging.WARNING, f"going on offline, since it could not connect ({reason}). {sync}")
        # A client whose start timed out holds on to the run's id, so a new one must take over.
        os.dup2(trainer, 1)
        os.environ.pop("WANDB_SERVICE", None)
        os.execv(sys.executable, _command(folder, run_id, "offline"))
    if not run.offline:
        tell(logging.INFO, run.url)
    try:
        for line in sys.stdin:
            entries = {key: value for key, value in json.loads(line).items() if value is not None}
            try:
                run.log(entries)
            except ConnectionError:  # wandb's own service ends at SIGTERM, blocked or not
                run = _open(config, run_id, mode)
                run.log(entries)
        ThreadPoolExecutor(1).submit(run.finish).result(
            _LOCAL_WORK_S if run.offline else config.wandb.timeout
        )
    except Exception:
        traceback.print_exc()
        tell(logging.WARNING, f"the server has not taken all the metrics. {sync}")


def _open(config: Config, run_id: str, mode: Any) -> Any:
    import wandb

    with suppress(ConnectionError):
        wandb.teardown()  # forgets a service that has ended
    run = wandb.init(
        id=run_id,  # one run across requeues and rollbacks
        resume="allow",  # offline too: the file keeps it, or each synced part would replace the last
        mode=mode,
        project=config.wandb.project,
        entity=config.wandb.entity,
        name=config.wandb.name or Path(config.run.dir).name,
        dir=config.run.dir,
        config=config.to_dict(),
        settings=wandb.Settings(init_timeout=config.wandb.timeout, console="off", silent=True),
    )
    # wandb drops a line whose own step goes back, so steps that are taken again need an axis of ours.
    run.define_metric("*", step_metric="step")
    return run


if __name__ == "__main__":
    _serve(*sys.argv[1:])
    os._exit(0)  # the client's exit handlers would wait for the server
