"""OpenAI's own files, which differ from those that transformers saves today."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import command, losses_on

NAME = "openai-community/gpt2"
TEXT = "The river ran under the old bridge, and in 1984 nobody in the town could"


@pytest.mark.slow
def test_the_loss_and_the_greedy_text_are_transformers(capsys):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    inputs = tokenizer(TEXT, return_tensors="pt")
    ids = inputs["input_ids"]
    with torch.no_grad():
        loss = model(ids, labels=ids).loss.item()
    assert losses_on(None, NAME, ids.numpy(), {}).mean() == pytest.approx(loss, abs=1e-4)
    expected = tokenizer.decode(model.generate(**inputs, do_sample=False, max_new_tokens=8)[0])
    report = command(capsys, "generate", NAME, "--prompt", TEXT, "--temperature", 0, "--max-new-tokens", 8)
    assert TEXT + report["samples"][0]["text"] == expected
