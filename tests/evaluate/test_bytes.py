"""The divisor of bits per byte is a measure of the text, whatever the tokenizer makes of it."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

from pretrain.data.corpus import open_corpus
from pretrain.data.tokenizer.vocabulary import END_OF_TEXT, Tokenizer
from pretrain.evaluate.loss import evaluate
from tests.support.data import data_config, prose, write_jsonl

ONE_BIT_A_TOKEN = SimpleNamespace(
    rows=range, score=lambda batch: SimpleNamespace(losses=np.full(batch.scored.shape, math.log(2)))
)


def report(tmp_path, validation, **keys):
    """With a tokenizer that drops white space, and knows two words."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "Once": 2}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([END_OF_TEXT])
    tokenizer = Tokenizer.of(backend, "text")
    keys = {"model.vocab_size": 4, "eval.tokens": None} | keys
    config = data_config(tmp_path, validation=validation, seq_len=512, **keys)
    return evaluate(ONE_BIT_A_TOKEN, open_corpus(config, tokenizer, training=False), tokenizer, config)


@pytest.mark.parametrize("texts", [["the  river\n\tflows"] * 300, [prose(0, 30_000), "the end"]])
def test_the_bytes_are_those_of_the_text(tmp_path, texts):
    path, size = write_jsonl(tmp_path / "a.jsonl", texts), len("".join(texts).encode())
    whole = report(tmp_path, path)
    assert whole["tokens"] / whole["bits_per_byte"] == pytest.approx(size, abs=12)  # but for the first token
    half = report(tmp_path, path, **{"eval.tokens": whole["tokens"] // 2})
    assert half["tokens"] / half["bits_per_byte"] == pytest.approx(size / 2, rel=0.02)


def test_there_is_no_figure_where_the_text_cannot_be_known(tmp_path):
    np.save(tmp_path / "a.npy", np.array([2, 1, 0, 3] * 9))
    assert report(tmp_path, tmp_path / "a.npy")["bits_per_byte"] is None
