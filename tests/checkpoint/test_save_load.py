import errno
import os
import shutil
import threading
import weakref

import pytest

from pretrain.checkpoint import save
from pretrain.checkpoint.catalog import checkpoint_dir, find_checkpoint, list_checkpoints, set_aside
from pretrain.checkpoint.damage import DamagedCheckpoint
from pretrain.checkpoint.load import load, load_newest
from pretrain.checkpoint.manifest import read_manifest
from pretrain.comm.world import World
from pretrain.data.tokenizer.loading import open_tokenizer
from pretrain.errors import Failure, UserError
from tests.support.checkpoints import (
    assemble,
    blank,
    command,
    file_contents,
    flip_bit,
    hashes,
    pieces_of,
    random_state,
    refusal,
    same_pieces,
    save_steps,
    saved,
)
from tests.support.configs import small_config
from tests.support.ranks import run_ranks

SHARD = "rank-00000.safetensors"


def steps_in(run_dir):
    return [step for step, _ in list_checkpoints(run_dir)]


def newest_step(world, run_dir, config):
    """The step that loads, once every piece is seen to hold that step's values."""
    pieces = blank(pieces_of(random_state(config), config, world.rank, world.size))
    manifest = load_newest(run_dir, pieces, world)
    assert same_pieces(pieces, pieces_of(random_state(config, manifest.step), config, world.rank, world.size))
    assert manifest.progress == {"at": manifest.step}
    return manifest.step


def test_saved_on_one_layout_and_loaded_on_another_past_damage_that_one_rank_sees(tmp_path):
    config = small_config(**{"model.tie_embeddings": True, "model.moe.experts": 4})
    layout = {"tp": 2, "shard_size": 1}
    path, *_ = run_ranks(4, save_steps, tmp_path, config.replace({"parallel": layout}), [1, 2])
    assert hashes(assemble(path)) == hashes(random_state(config, 2))
    assert newest_step(World.alone(), tmp_path, config) == 2
    flip_bit(path / "rank-00001.safetensors")
    assert run_ranks(3, newest_step, tmp_path, config.replace({"parallel.pp": 3})) == [1, 1, 1]


def test_the_hosts_copy_lies_in_blocks_that_tensors_may_span(tmp_path, monkeypatch):
    config, made, allocate = (
        small_config(**{"model.vocab_size": 20011, "model.dim": 24}),
        [],
        save._host_buffer,
    )
    monkeypatch.setattr(save, "BLOCK_BYTES", 2**21)
    monkeypatch.setattr(save, "_host_buffer", lambda *given: made.append(allocate(*given)) or made[-1])
    saved(tmp_path, config, [1, 2])
    assert newest_step(World.alone(), tmp_path, config) == 2
    assert {block.nbytes for block in made[:-1]} == {2**21} and made[-1].nbytes <= 2**21
    assert sum(block.nbytes for block in made) < 2 * sum(
        each.nbytes for each in random_state(config).values()
    )


def test_the_host_never_holds_two_copies_when_the_pieces_change(tmp_path, monkeypatch):
    """Placing experts cuts their stacks into other pieces, after the buffers were made."""
    config, made, allocate = small_config(), [], save._host_windows

    def watched(*given):
        assert not any(window() is not None for window in made)
        windows = allocate(*given)
        made.extend(weakref.ref(window) for own in windows for window in own)
        return windows

    monkeypatch.setattr(save, "_host_windows", watched)
    pieces = pieces_of(random_state(config), config)
    saver = save.Saver(World.alone(), tmp_path, config, open_tokenizer(config))
    saver.reserve(pieces[1:])
    saver.save(1, pieces, {})
    saver.close()
    assert hashes(assemble(checkpoint_dir(tmp_path, 1))) == hashes(random_state(config))


def test_a_save_holds_the_state_of_its_own_step(tmp_path, monkeypatch):
    config, go_on, write_shard = small_config(), threading.Event(), save.write_shard
    monkeypatch.setattr(save, "write_shard", lambda *arguments: go_on.wait() and write_shard(*arguments))
    pieces, progress = pieces_of(random_state(config), config), {"cursors": [1]}
    saver = save.Saver(World.alone(), tmp_path, config, open_tokenizer(config))
    saver.save(1, pieces, progress)
    for piece in pieces:
        piece.data.add_(1)
    progress["cursors"].append(2)
    assert steps_in(tmp_path) == []
    go_on.set()
    saver.close()
    assert hashes(assemble(checkpoint_dir(tmp_path, 1))) == hashes(random_state(config))
    assert read_manifest(checkpoint_dir(tmp_path, 1)).progress == {"cursors": [1]}


def test_all_is_flushed_before_the_rename_and_the_rename_before_any_deletion(tmp_path, monkeypatch):
    config = small_config(**{"checkpoint.keep": 1})
    saved(tmp_path, config)
    flushes, fsync = [], os.fsync

    def recorded(descriptor):
        flushes.append((os.fstat(descriptor).st_ino, steps_in(tmp_path)))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recorded)
    path = saved(tmp_path, config, [2])
    assert all((file.stat().st_ino, [1]) in flushes for file in [path, *path.rglob("*")])
    assert (path.parent.stat().st_ino, [1, 2]) in flushes
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("keep", "every", "left"), [(2, 0, [9, 10]), (1, 3, [3, 9, 10]), (0, 0, [1, 3, 4, 9, 10])]
)
def test_retention(tmp_path, keep, every, left):
    saved(
        tmp_path, small_config(**{"checkpoint.keep": keep, "checkpoint.keep_every": every}), [1, 3, 4, 9, 10]
    )
    assert steps_in(tmp_path) == left


def save_while_one_disk_is_full(world, run_dir, config):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save_steps(world, run_dir, config, [1])
    if world.rank == 1:
        save.write_shard = no_space
    with pytest.raises(Failure, match="No space left"):
        save_steps(world, run_dir, config, [2])


def test_one_ranks_full_disk_fails_the_save_on_all_and_loses_nothing(tmp_path):
    run_ranks(2, save_while_one_disk_is_full, tmp_path, small_config(**{"checkpoint.keep": 1}))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000001"]


DAMAGE = {
    "flipped": lambda path: flip_bit(path / SHARD),
    "truncated": lambda path: os.truncate(path / SHARD, 1000),
    "missing": lambda path: (path / SHARD).unlink(),
    "no manifest": lambda path: (path / "manifest.json").unlink(),
    "half a manifest": lambda path: os.truncate(path / "manifest.json", 1000),
    "no tokenizer": lambda path: shutil.rmtree(path / "tokenizer"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_newest_is_passed_over_and_set_aside(tmp_path, capsys, kind):
    config = small_config(**{"model.layers": 1})
    DAMAGE[kind](saved(tmp_path, config, [1, 2, 3]))
    os.utime(checkpoint_dir(tmp_path, 2), (0, 0))
    before = file_contents(tmp_path)
    assert command(capsys, "inspect", tmp_path)["step"] == 2
    assert kind == "flipped" or find_checkpoint(tmp_path) == checkpoint_dir(tmp_path, 2)
    assert file_contents(tmp_path) == before

    assert newest_step(World.alone(), tmp_path, config) == 2
    assert "step-00000003" in capsys.readouterr().err
    assert steps_in(tmp_path) == [1, 2] and (tmp_path / "checkpoints/damaged-step-00000003").is_dir()


def test_with_no_valid_checkpoint_every_start_is_refused(tmp_path):
    config = small_config()
    pieces = pieces_of(random_state(config), config)
    assert load_newest(tmp_path, pieces, World.alone()) is None
    saved(tmp_path, config, [1, 2])
    for _, path in list_checkpoints(tmp_path):
        flip_bit(path / SHARD)
    for _ in range(2):
        with pytest.raises(DamagedCheckpoint, match="will not start afresh"):
            load_newest(tmp_path, pieces, World.alone())


def test_a_file_system_that_fails_is_not_damage(tmp_path, monkeypatch):
    def failing(*_):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    saved(tmp_path, small_config(), [1, 2])
    monkeypatch.setattr(os, "preadv", failing)
    monkeypatch.setattr("pretrain.errors.RETRY_PAUSES_S", (0,))
    with pytest.raises(Failure, match="Cannot read"):
        newest_step(World.alone(), tmp_path, small_config())
    assert steps_in(tmp_path) == [1, 2]


def test_setting_aside_never_overwrites(tmp_path):
    names = [set_aside(saved(tmp_path, small_config()), "rollback").name for _ in range(2)]
    assert names == ["rollback-step-00000001", "rollback-step-00000001.2"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.ffn_dim": 36}, "weights"),
        ({"model.layers": 4}, "weights"),
        ({"optim.name": "adamw"}, "reset"),
    ],
)
def test_another_models_checkpoint_is_refused(tmp_path, changes, message):
    path, other = saved(tmp_path, small_config()), small_config(**changes)
    with pytest.raises(UserError, match=message):
        load(path, pieces_of(random_state(other), other), World.alone())


def test_what_is_not_a_checkpoint_is_named(tmp_path, capsys):
    assert "does not exist" in refusal(capsys, "inspect", tmp_path / "absent")
    assert "is not a checkpoint" in refusal(capsys, "inspect", tmp_path)
    (tmp_path / "checkpoints").mkdir()
    assert "no checkpoint yet" in refusal(capsys, "inspect", tmp_path)
