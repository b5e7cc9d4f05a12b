"""`pretrain prune`, its format, and all that reads it."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pretrain
from pretrain.checkpoint.manifest import _checksum_of
from pretrain.checkpoint.reader import CheckpointReader
from pretrain.sharding.boxes import Box
from tests.support import plain
from tests.support.checkpoints import command, flip_bit, inspected, random_state, refusal, saved
from tests.support.configs import random_batch, slow_but, small_config
from tests.support.ranks import run_cli
from tests.support.runs import Workplace, call

SAMPLE = Path(__file__).parents[1] / "samples" / "pruned-v1"


def weights(path):
    return dict(pretrain.load_model(path).state_dict())


def pruned(source, out, *words):
    return json.loads(call("prune", source, "--out", out, "--json", *words).stdout)


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """With the run `dense`, and `pruned` of it."""
    place = Workplace(tmp_path_factory.mktemp("prune"))
    place.train("dense", "model.layers=2", "data.holdout=2")
    place.report = pruned(place.folder / "dense", place.folder / "pruned", "--method", "sparsegpt")
    return place


def decoded(entries, key, rows, columns):
    """As the docs describe it, a bit at a time."""
    masks, offsets = (entries[f"{key}.{part}"].numpy().tolist() for part in ("masks", "offsets"))
    matrix, values, used = np.zeros((rows, columns), "f4"), entries[f"{key}.values"].tolist(), 0
    for top, left in itertools.product(range(0, rows, 64), range(0, columns, 64)):
        assert offsets.pop(0) == used
        tiles = range(top, min(rows, top + 64), 8), range(left, min(columns, left + 64), 8)
        for row, column in itertools.product(*tiles):
            mask = masks.pop(0)
            for bit in (bit for bit in range(64) if mask >> bit & 1):
                matrix[row + bit // 8, column + bit % 8], used = values[used], used + 1
    assert offsets == [len(values)] and not masks
    return matrix


def test_any_box_of_the_bitmaps_is_the_largest_weights_in_bf16(tmp_path):
    config = small_config(
        **{"model.dim": 75, "model.ffn_dim": 139, "model.layers": 1, "model.moe.experts": 2}
    )
    report = pruned(saved(tmp_path / "a", config), tmp_path / "b", "--method", "magnitude", "--sparsity", 0.7)
    reader, random = CheckpointReader(tmp_path / "b"), np.random.default_rng(0)
    entries = load_file(tmp_path / "b" / "bitmaps.safetensors")
    assert report["loss_before"] is None and report["sparsity"] == pytest.approx(0.7, abs=1e-3)
    for name, shape in reader.shapes.items():
        expected = random_state(config, 1)[name]
        if name in reader.manifest.bitmaps.tensors:
            sizes = np.abs(expected).reshape(-1, shape[-2] * shape[-1])
            kept = sizes.argsort().argsort().reshape(shape) >= round(0.7 * sizes.shape[1])
            expected = torch.tensor(expected * kept).bfloat16().double().numpy()
        if len(shape) == 3:
            key = f"{name}[1:2,0:{shape[1]},0:{shape[2]}]"
            assert np.array_equal(decoded(entries, key, *shape[1:]), expected[1])
        for _ in range(8):
            ends = [sorted(random.choice(size + 1, 2, replace=False).tolist()) for size in shape]
            box = Box(*zip(*ends, strict=True))
            reader.fill(name, [(box, found := np.full(box.shape, np.nan))])
            assert np.array_equal(found, expected[box.within(Box.whole(shape))])


def test_at_half_the_bitmaps_take_under_60_percent_of_bf16(tmp_path):
    config = small_config(**{"model.dim": 192, "model.head_dim": 32, "model.ffn_dim": 520, "model.layers": 1})
    report = pruned(saved(tmp_path / "a", config), tmp_path / "b", "--method", "magnitude")
    dense = 2 * 192 * (2 * 192 + 2 * 64 + 3 * 520)
    assert report["bytes"] == (tmp_path / "b" / "bitmaps.safetensors").stat().st_size <= 0.6 * dense
    assert report["dense_bytes"] == dense


def test_every_command_reads_the_same_pruned_model(place, tmp_path, capsys):
    dense, sparse = place.folder / "dense", place.folder / "pruned"
    losses = [command(capsys, "eval", each)["loss"] for each in (dense, sparse)]
    assert losses == pytest.approx([place.report["loss_before"], place.report["loss_after"]], rel=1e-12)
    model, ids = pretrain.load_model(sparse), [97, 98]
    for _ in range(5):
        ids.append(model(torch.tensor([ids]))[0, -1].argmax().item())
    words = ["--prompt", "ab", "--temperature", 0, "--max-new-tokens", 5]
    assert command(capsys, "generate", sparse, *words)["samples"][0]["tokens"] == ids[2:]
    command(capsys, "export", sparse, "--out", tmp_path / "hf")
    exported = load_file(tmp_path / "hf" / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    assert torch.equal(exported.double(), model.state_dict()["model.layers.1.mlp.up"])
    assert (exported == 0).float().mean() == 0.5
    command(capsys, "reshard", sparse, "--to-world-size", 2, "--out", tmp_path / "two")
    assert inspected(capsys, tmp_path / "two") == inspected(capsys, sparse)


def test_calibration_is_not_compiled(place, tmp_path):
    with torch.compiler.set_stance("fail_on_recompile"):
        report = pruned(place.folder / "dense", tmp_path / "a", "--method", "sparsegpt", "train.compile=true")
    assert report["loss_after"] == place.report["loss_after"]


def test_version_1_still_opens():
    entries, found = load_file(SAMPLE / "bitmaps.safetensors"), weights(SAMPLE)["model.layers.0.mlp.up"]
    assert np.array_equal(found, decoded(entries, "model.layers.0.mlp.up[0:70,0:4]", 70, 4))
    assert ((found == 0).sum(1) == 2).all()


def _edit(path, **changes):
    fields = json.loads((path / "manifest.json").read_text())
    fields["bitmaps"] |= changes
    (path / "manifest.json").write_text(json.dumps(fields | {"checksum": _checksum_of(fields)}))


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda file: flip_bit(file), "do not match their checksum"),
        (lambda file: flip_bit(file, 40), "header does not match its checksum"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "bytes instead of"),
        (lambda file: file.unlink(), "bitmaps.safetensors is missing"),
        (lambda file: _edit(file.parent, version=2), "is from a newer pretrain"),
        (lambda file: _edit(file.parent, tensors=["model.embedding"]), "none of its matrices"),
        (
            lambda file: _edit(file.parent, file={"name": "../a", "size": 1, "checksum": ""}),
            "not a file inside",
        ),
    ],
)
def test_damage_is_refused(tmp_path, capsys, damage, message):
    damage(shutil.copytree(SAMPLE, tmp_path / "a") / "bitmaps.safetensors")
    for name in ("inspect", "generate"):
        assert message in refusal(capsys, name, tmp_path / "a")


@pytest.mark.parametrize(
    "words, message",
    [
        (["--sparsity", 50], "--sparsity 50 is not valid"),
        (["--sparsity", "1:4"], "--sparsity 1:4 is not valid"),
        (["--sparsity", "nan"], "--sparsity nan is not valid"),
        (["--calibration-tokens", 0], "Give 1 or more"),
        ([], "no text to calibrate on"),
        (["data.train=nowhere.txt"], "nowhere.txt"),
        (["--out", SAMPLE], "already exists"),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(tmp_path, capsys, words, message):
    assert message in refusal(capsys, "prune", SAMPLE, "--out", tmp_path / "a", *words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("optim", [{"name": "adamw"}, {}, {"normuon": True, "hyperball": True}], ids=str)
def test_a_step_takes_the_masked_gradient_and_moves_only_what_is_kept(optim):
    config = small_config(
        **{"model.hold_zeros": True} | {f"optim.{key}": each for key, each in optim.items()}
    )
    (engine, optimizer), batch = plain.started(config), random_batch(config, 1, range(7))
    for shard in (shard for shard in engine.shards if shard.spec.kind == "matrix"):
        shard.master[::3] = 0
    engine.copy_master_to_params()
    before = plain.leaves(engine)
    masked = {name: each * (each != 0) for name, each in before.items()}
    expected = plain.gradients(before, plain.objective(masked, config, batch)[1])
    result = engine.forward_backward(batch)
    plain.assert_close(plain.tensors(engine, "gradient"), expected, 1e-9)
    assert result.grad_norm == pytest.approx(sum(each.square().sum() for each in expected.values()) ** 0.5)
    optimizer.step(0.02, result.grad_norm, 1)
    for name, after in plain.tensors(engine).items():
        assert torch.equal(after == 0, before[name] == 0) and not torch.equal(after, before[name])


def test_a_kept_weight_that_lands_on_zero_goes_on_training():
    config = small_config(**{"model.hold_zeros": True, "optim.name": "adamw", "optim.weight_decay": 1.0})
    engine, optimizer = plain.started(config)
    optimizer.step(1.0, 0.0, 1)  # no gradient, and all of each weight decays
    assert 0 < plain.tensors(engine)["layers.0.mlp.up"].abs().min() < 1e-20


LAYOUTS = {"tp": ["parallel.tp=2"], "pp": ["parallel.pp=2"], "sharded": ["parallel.shard=parameters"]}


@pytest.mark.parametrize("layout", slow_but(LAYOUTS, "tp"))
def test_training_goes_on_with_the_mask_on_any_layout_and_across_a_resume(place, layout):
    start = [
        "model.layers=2",
        "train.steps=4",
        "schedule.decay=1",
        f"model.init_from={place.folder / 'pruned'}",
    ]
    place.train("alone", *start)
    result = run_cli(*place.words(layout, *start, "train.stop_at=2", *LAYOUTS[layout]), ranks=2)
    assert result.status == 0, result.stderr
    place.resume(layout, "parallel.tp=1", "parallel.pp=1")
    first, alone, last = (weights(place.folder / name) for name in ("pruned", "alone", layout))
    torch.testing.assert_close(last, alone, rtol=0, atol=1e-9)
    for name, values in last.items():
        assert torch.equal(values == 0, first[name] == 0) and not torch.equal(values, first[name])


def test_a_branch_holds_the_mask_too_unless_it_is_let_go(place):
    branch = [f"checkpoint.load={place.folder / 'pruned'}", "checkpoint.reset=[optimizer]"]
    starts = {
        "held": branch,
        "free": [f"model.init_from={place.folder / 'pruned'}", "model.hold_zeros=false"],
    }
    for name, zeros in (("held", 0.5), ("free", 0)):
        place.train(name, "model.layers=2", "train.steps=10", "data.holdout=2", *starts[name])
        assert (weights(place.folder / name)["model.layers.0.mlp.up"] == 0).float().mean() == zeros
