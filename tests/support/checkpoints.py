"""Seeded state on any layout, with no engine, and a reader of checkpoints that shares no code with ours."""

import hashlib
import json
import re

import numpy as np
import torch
from safetensors.numpy import load_file

from pretrain.arch.state import state_specs
from pretrain.checkpoint.catalog import checkpoint_dir
from pretrain.checkpoint.save import Saver
from pretrain.comm.world import World
from pretrain.convert.init_from import open_source, resolve_init_from
from pretrain.data.batch import Batch
from pretrain.data.tokenizer.loading import open_tokenizer
from pretrain.engine.pieces import Piece
from pretrain.evaluate.loss import own_rows
from pretrain.evaluate.saved import loaded_engine, starting_config
from pretrain.sharding.boxes import Box
from pretrain.sharding.plan import Plan
from tests.support.ranks import run_cli


def random_state(config, seed=0):
    random, dtype = np.random.default_rng(seed), "f8" if config.train.precision == "fp64" else "f4"
    return {
        name: (random.normal(size=spec.shape) * 0.3 + (spec.kind == "norm")).astype(dtype)
        for name, spec in state_specs(config).items()
    }


def pieces_of(state, config, rank=0, size=1):
    specs = state_specs(config)
    return [
        Piece(name, box, torch.from_numpy(whole[box.within(Box.whole(whole.shape))].copy()), primary)
        for weight, box, primary in Plan(config, size).state(rank)
        for name, whole in state.items()
        if specs[name].name == weight
    ]


def blank(pieces):
    return [piece._replace(data=torch.full_like(piece.data, torch.nan)) for piece in pieces]


def same_pieces(ours, theirs):
    return all(torch.equal(one.data, other.data) for one, other in zip(ours, theirs, strict=True))


def save_steps(world, run_dir, config, steps):
    """Step N holds random_state(config, N)."""
    saver = Saver(world, run_dir, config, open_tokenizer(config))
    for step in steps:
        saver.save(step, pieces_of(random_state(config, step), config, world.rank, world.size), {"at": step})
    saver.close()
    return checkpoint_dir(run_dir, steps[-1])


def saved(run_dir, config, steps=(1,)):
    return save_steps(World.alone(), run_dir, config, steps)


def assemble(path):
    """Whole tensors, through the safetensors library and the boxes in the keys."""
    shapes = json.loads((path / "manifest.json").read_text())["tensors"]
    state = {}
    for file in path.glob("*.safetensors"):
        for key, values in load_file(file).items():
            if match := re.fullmatch(r"([\w.]+)\[(.*)\]", key):
                index = tuple(slice(*map(int, span.split(":"))) for span in match[2].split(","))
                state.setdefault(match[1], np.full(shapes[match[1]]["shape"], np.nan, values.dtype))[
                    index
                ] = values
    return state


def hashes(state):
    return {name: hashlib.sha256(values.tobytes()).hexdigest() for name, values in state.items()}


def file_contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_bit(file, offset=-1, bit=0):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1 << bit
    file.write_bytes(data)


def command(capsys, *words):
    """Run a command in this process, and return its JSON."""
    from pretrain.cli.main import run

    capsys.readouterr()
    status = run([*map(str, words), "--json"])
    output = capsys.readouterr()
    assert status == 0, output.err
    return json.loads(output.out)


def refusal(capsys, *words):
    """Run a command that must exit 2, and return its message."""
    from pretrain.cli.main import run

    capsys.readouterr()
    assert run(list(map(str, words))) == 2
    return capsys.readouterr().err


def inspected(capsys, ckpt):
    return {name: tensor["sha256"] for name, tensor in command(capsys, "inspect", ckpt)["tensors"].items()}


def engine_of(source, world=None, **changes):
    config = starting_config(str(source), open_source(str(source))).replace(changes)
    return loaded_engine(resolve_init_from(config), world or World.alone())


def losses_on(world, source, tokens, changes):
    engine = engine_of(source, world, **changes)
    return engine.score(
        own_rows(engine, Batch(0, len(tokens), 0, tokens, np.zeros(len(tokens), np.int64)))
    ).losses


def training(run_dir, *keys):
    """The command line of a minute run in fp64, with dropout."""
    text = run_dir.parent / "text.txt"
    if not text.exists():
        text.write_text(" ".join(str(number**2) for number in range(200)))
    model = [
        "model.dim=24",
        "model.heads=6",
        "model.kv_heads=2",
        "model.ffn_dim=37",
        "model.layers=2",
        "model.dropout=0.1",
    ]
    data = [f"data.train={text}", "data.tokenizer=bytes", "data.seq_len=13", "train.global_batch=5"]
    return ["train", f"run.dir={run_dir}", *model, *data, "train.precision=fp64", "optim.lr=0.02", *keys]


def trained(run_dir, *keys, ranks=1):
    """Each step's loss."""
    result = run_cli(*training(run_dir, *keys), ranks=ranks)
    assert result.status == 0, result.stderr
    metrics = run_dir / "metrics.jsonl"
    return [
        json.loads(line)["loss"] for line in (metrics.read_text().splitlines() if metrics.exists() else [])
    ]
