"""Checks a run on the login node, freezes its config, and queues it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pretrain.checkpoint.catalog import list_checkpoints
from pretrain.config import Config, unchosen
from pretrain.config.plugins import refuse_unlisted, reloaded
from pretrain.config.private import may_hold_credential
from pretrain.convert.init_from import fetch_weights
from pretrain.convert.teacher import secure_teacher
from pretrain.data.cache import Cache
from pretrain.data.corpus import fetch_from_hub
from pretrain.data.length import total_steps
from pretrain.data.sources.find import training_sources
from pretrain.errors import UserError
from pretrain.files import write_atomically
from pretrain.launcher.slurm import jobs as slurm
from pretrain.launcher.slurm.script import SCRIPT, batch_script
from pretrain.launcher.slurm.status import refuse_if_taken
from pretrain.preflight.resolve import review
from pretrain.preflight.stored_commands import check_stored_commands
from pretrain.run import records
from pretrain.run.directory import RunDirectory
from pretrain.run.start import decide_start, keep_source
from pretrain.sharding.checks import check_layout, layout_problem

_HINTS = {
    "generic resource": "On a cluster without GPUs, use slurm.gpus_per_node=0.",
    "partition": "`sinfo` lists the values for slurm.partition.",
    "time limit": "`sinfo` shows the most that slurm.time may be.",
    "account": "Check slurm.account.",
    "memory": "slurm.memory_gib sets the host memory, and 0 leaves it to the cluster.",
}
_OTHERWISE = (
    "Check slurm.nodes, slurm.gpus_per_node, slurm.cpus_per_rank and slurm.sbatch_args against `sinfo -Nl`."
)


def check(config: Config) -> Config:
    """The resolved config, if it can run on every count of nodes that it may get."""
    refuse_if_taken(RunDirectory(config.run.dir))
    check_stored_commands(config)
    config = reloaded(config)
    counts = config.slurm.node_counts
    ranks = config.slurm.ranks
    reviewed = review(config, counts[-1] * ranks)
    reviewed.warn()
    config = reviewed.config
    refuse_unlisted(config)
    for nodes in reversed(counts):
        if layout_problem(config, nodes * ranks):
            working = f"{nodes + 1}-{counts[-1]}" if nodes + 1 < counts[-1] else counts[-1]
            try:
                check_layout(config, nodes * ranks)
            except UserError as error:
                raise UserError(
                    f"slurm.nodes={config.slurm.nodes} may give {nodes}, where this layout does not work. "
                    f"Use slurm.nodes={working}, or another layout.\n{error}"
                ) from None
    training_sources(config.data, Cache(config.data.cache))  # finds missing files, validation files too
    batch_script(config)
    return config


def submit(config: Config, after: int | None = None) -> int:
    """Queue a checked config, and return the job's id. It starts once the job `after` has ended well."""
    directory = RunDirectory(config.run.dir)
    fetch_from_hub(config)
    if config.model.init_from and not list_checkpoints(directory.path):
        fetch_weights(config.model.init_from)
    secure_teacher(config)
    script = directory.path / SCRIPT
    written = [directory.config_file, directory.path / unchosen.FILE_NAME, directory.status_file, script]
    with _undone_on_failure(directory.path, written):
        last = records.last(directory.metrics_file) or {}
        steps = total_steps(config, last.get("step", 0), last.get("tokens", 0), last.get("flops", 0))
        directory.set_status(state="queued", fault=None, total_steps=steps)
        directory.write_config(config)
        directory.stop_file.unlink(missing_ok=True)
        write_atomically(script, batch_script(config), private=may_hold_credential(config))
        try:
            job = slurm.queue_script(script, after)
        except slurm.Refused as refusal:
            hints = (hint for cause, hint in _HINTS.items() if cause in str(refusal).lower())
            hint = "--dry-run prints the script." if "PATH" in str(refusal) else next(hints, _OTHERWISE)
            raise UserError(f"{refusal}\n{hint}") from None
    directory.untrusted_file.unlink(missing_ok=True)  # `check` has had the user's consent
    keep_source(decide_start(config, None))
    entry = slurm.look_up(job)  # the user's options, or the site's, may have named it
    slurm.JobRecord(job, entry.name if entry else "").write(directory.path)
    return job


@contextmanager
def _undone_on_failure(folder: Path, files: list[Path]) -> Iterator[None]:
    before = {file: file.read_text(encoding="utf-8") for file in files if file.exists()}
    private = {file for file in before if not file.stat().st_mode & 0o077}
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException as error:
        with suppress(OSError):
            for file in files:
                if file in before:
                    write_atomically(file, before[file], private=file in private)
                else:
                    file.unlink(missing_ok=True)
            if is_new:
                folder.rmdir()
        if isinstance(error, OSError):
            raise UserError(f"Cannot use run.dir={folder}: {error.strerror}. Choose another.") from None
        raise
