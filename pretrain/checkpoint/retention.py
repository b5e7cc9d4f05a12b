"""The one rule by which checkpoints are deleted.

A checkpoint goes only if it is not among the newest `checkpoint.keep`, and nothing gives a reason to keep it:

- the user asked for it, by `keep=0` or `keep_every`, at any time while it existed;
- it was a finished model, though the run was lengthened later;
- it is the last state before a recorded spike, or the one that a rollback from that spike takes;
- another run started from it.

A reason never lapses. It is written into the checkpoint's folder, in a file named `keep`.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain.checkpoint.catalog import draft_of, list_checkpoints, remove_drafts
from pretrain.checkpoint.manifest import MANIFEST
from pretrain.config import Config
from pretrain.config.checkpoint import CheckpointConfig
from pretrain.data.length import total_steps
from pretrain.errors import UserError, is_transient, retried
from pretrain.files import read_json

KEEP_FILE = "keep"
FINISHED = "It is a finished model."
STARTING_POINT = "Another run starts from it."


def keep(checkpoint: Path, reason: str) -> None:
    """Exempt a checkpoint from deletion. Another user's may be read-only, and is then left as it is."""
    with suppress(OSError), (checkpoint / KEEP_FILE).open("x", encoding="utf-8") as file:
        file.write(f"{reason}\n")


def keep_requested(run_dir: Path, config: CheckpointConfig) -> None:
    """When a run resumes: its keys also cover the checkpoints that were saved under other ones."""
    for step, path in list_checkpoints(run_dir):
        if reason := _requested(config, step):
            keep(path, reason)


@retried
def apply_retention(run_dir: Path, config: Config, newest: int, spikes: Collection[int] = ()) -> None:
    """Delete what the rule lets go, now that step `newest` is safe on the disk."""
    checkpoints = {step: path for step, path in list_checkpoints(run_dir) if step <= newest}
    before_spikes = _before_spikes(list(checkpoints), spikes, config.guard.rewind)
    for step in list(checkpoints)[: -config.checkpoint.keep]:  # with keep=0, none
        path = checkpoints[step]
        if _is_kept(path):
            continue
        if reason := before_spikes.get(step) or _requested(config.checkpoint, step) or _saved_reason(path):
            keep(path, reason)
        else:
            path.rename(draft_of(path))  # a half-deleted folder must not look like a checkpoint
    remove_drafts(run_dir)


def recorded_spikes(events: Iterable[Mapping[str, Any]]) -> set[int]:
    """The steps of a run's spikes. One that was rolled back counts as lying just after the rollback."""
    spikes: set[int] = set()
    for event in events:
        if event.get("kind") in ("spike", "skip"):
            spikes.add(event["step"])
        elif event.get("kind") == "rollback":
            spikes = {min(spike, event["step"] + 1) for spike in spikes}
    return spikes


def _is_kept(checkpoint: Path) -> bool:
    return (checkpoint / KEEP_FILE).exists()


def _requested(config: CheckpointConfig, step: int) -> str | None:
    if not config.keep:
        return "checkpoint.keep=0 asked for it."
    if config.keep_every and step % config.keep_every == 0:
        return f"checkpoint.keep_every={config.keep_every} asked for it."
    return None


def _before_spikes(steps: list[int], spikes: Collection[int], rewind: int) -> dict[int, str]:
    reasons = {}
    for spike in spikes:
        # The loss of step N comes from the weights after N - 1, so the harm was done by then at the latest.
        for latest in (spike - 1, spike - 2, spike - 1 - rewind):
            if earlier := [step for step in steps if step <= latest]:
                reasons[earlier[-1]] = f"It is a last state before the spike at step {spike}."
    return reasons


def _saved_reason(checkpoint: Path) -> str | None:
    """What follows from the checkpoint's own manifest, whichever release wrote it."""
    try:
        manifest = read_json(checkpoint / MANIFEST)
        config = Config.from_dict(manifest["config"])
        step = manifest["step"]
        progress = manifest["progress"]
        if step >= total_steps(config, step, progress.get("tokens", 0), progress.get("flops", 0)):
            return FINISHED
        return _requested(config.checkpoint, step)
    except (OSError, ValueError, KeyError, UserError) as error:
        if is_transient(error):
            raise
        return "Its manifest could not be read, so it may be one to keep."
