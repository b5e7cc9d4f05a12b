"""A real model from the hub."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import command, losses_on
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The river ran under the old bridge, and in 1984 nobody in the town could remember who had built it. "


@pytest.fixture(scope="module")
def reference():
    """Some ids, and transformers' loss on them."""
    ids = AutoTokenizer.from_pretrained(NAME)(3 * TEXT, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        loss = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)(ids, labels=ids).loss
    return ids.numpy(), loss.item()


@pytest.mark.parametrize("tp", [1, 3])
def test_the_imported_loss_is_transformers(reference, tp):
    ids, loss = reference
    losses = run_ranks(tp, losses_on, NAME, ids, {"parallel.tp": tp})[0]
    assert losses.mean() == pytest.approx(loss, abs=1e-4)


def test_export_gives_back_the_tensors_and_the_chat_template_and_generation_matches(tmp_path, capsys):
    command(capsys, "export", NAME, "--out", tmp_path, "--dtype", "bfloat16")
    original = load_file(hf_hub_download(NAME, "model.safetensors"))
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), original, atol=0, rtol=0)
    chat, tokenizer = [{"role": "user", "content": "Name a colour."}], AutoTokenizer.from_pretrained(NAME)
    prompt = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )
    assert prompt == tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    inputs = tokenizer(prompt, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=24)[0, inputs["input_ids"].shape[1] :]
    report = command(capsys, "generate", NAME, "--prompt", prompt, "--temperature", 0, "--max-new-tokens", 24)
    assert report["samples"][0]["tokens"] == expected.tolist()
