"""The command line on a GPU, from training to sampling."""

import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.runs import Workplace, call, write_text

pytestmark = pytest.mark.gpu

KEYS = [
    *("model.dim=128", "model.layers=2", "model.heads=4", "model.kv_heads=2", "model.head_dim=64"),
    *("model.ffn_dim=176", "model.dropout=0.1", "data.seq_len=160", "data.mask_documents=true"),
    *("train.precision=bf16", "train.kernels=auto", "train.deterministic=true", "train.steps=20"),
    "optim.lr=0.005",
]
PROMPTS = ["muon takes every matrix", "sharded"]


def train_twice_and_sample(folder):
    place = Workplace(folder)
    write_text(place.text, documents=300)
    held_out = write_text(folder / "held-out.jsonl", documents=30, seed=1)
    place.train("whole", *KEYS)
    place.train("resumed", *KEYS, "train.stop_at=9")
    place.resume("resumed")
    assert place.state("resumed") == place.state("whole")
    losses = place.column("whole", "loss")
    assert losses[-1] < losses[0] / 2

    scores = call("eval", folder / "whole", f"data.validation={held_out}", "--json").stdout
    assert json.loads(scores)["loss"] < math.log(256) / 2

    prompts = [word for prompt in PROMPTS for word in ("--prompt", prompt)]
    text = call("generate", folder / "whole", *prompts, "--max-new-tokens", 8).stdout
    assert all(prompt in text for prompt in PROMPTS)


def test_a_resumed_run_has_every_bit_of_an_unbroken_one_and_can_be_sampled(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # CUDA stays out of pytest
        pool.submit(train_twice_and_sample, tmp_path).result()
