import random
from collections import Counter

import numpy as np
import pytest

from pretrain.errors import UserError
from tests.support.data import corpus_of, data_config, ids_of, texts_of, write_jsonl


def three_kinds(folder, seed):
    """Files of 600, 300 and 100 documents, each of which starts with its file's letter."""
    chance, texts = random.Random(seed), []
    for letter, count in {"a": 600, "b": 300, "c": 100}.items():
        some = [f"{letter}{index} " + "x" * chance.randint(1, 80) for index in range(count)]
        write_jsonl(folder / "data" / f"{letter}.jsonl", some)
        texts += some
    return texts


@pytest.mark.parametrize("holdout", [1, 40, 500, 999, 0.03, 0.1, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_whole_documents_are_held_out_of_every_file_in_proportion(tmp_path, seed, holdout):
    texts = three_kinds(tmp_path, seed)
    corpus = corpus_of(data_config(tmp_path, tmp_path / "data", holdout=holdout))
    trained, held = corpus.training["train"], corpus.validation["train"]
    assert sorted(texts_of(trained) + texts_of(held)) == sorted(texts)
    if isinstance(holdout, int):
        assert len(texts_of(held)) == holdout
    else:
        assert held.size == pytest.approx(holdout * (held.size + trained.size), abs=100)
    kinds = Counter(text[0] for text in texts_of(held))
    if kinds.total() > 1:
        assert [kinds[letter] / kinds.total() for letter in "abc"] == pytest.approx(
            [0.6, 0.3, 0.1], abs=0.04 + 2 / kinds.total()
        )


def test_tokens_with_no_documents_are_held_out_in_long_pieces(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(60_000, dtype="<u2"))
    corpus = corpus_of(data_config(tmp_path, tmp_path / "ids.npy", tokenizer=None, holdout=0.1))
    held = ids_of(corpus.validation["train"])
    assert sorted(held + ids_of(corpus.training["train"])) == list(range(60_000))
    assert np.bincount(np.array(held) // 20_000) == pytest.approx([2000] * 3, abs=450)
    assert min(high - low for low, high in corpus.validation["train"].ranges) >= 6000 // 16


def test_what_one_source_holds_out_no_other_trains_on(tmp_path):
    three_kinds(tmp_path, 0)
    mix = {"all": {"path": tmp_path / "data"}, "more_b": {"path": tmp_path / "data" / "b.jsonl"}}
    corpus = corpus_of(data_config(tmp_path, mix=mix, holdout=20))
    held = {text for stream in corpus.validation.values() for text in texts_of(stream)}
    trained = {text for stream in corpus.training.values() for text in texts_of(stream)}
    assert len(held) >= 30 and not held & trained and len(held | trained) == 1000


def test_too_many_documents_and_a_validation_set_that_overrides(tmp_path):
    texts = three_kinds(tmp_path, 0)
    with pytest.raises(UserError, match="no more than 1000 documents"):
        corpus_of(data_config(tmp_path, tmp_path / "data", holdout=1000))
    keys = {"holdout": 5, "validation": tmp_path / "data" / "c.jsonl"}
    corpus = corpus_of(data_config(tmp_path, tmp_path / "data", **keys))
    assert (texts_of(corpus.training["train"]), corpus.validation_names) == (texts[:900], ["validation"])


@pytest.mark.parametrize(("holdout", "held"), [(1, 1), (99, 99), (0.052, 5)])
def test_a_run_of_an_earlier_release_holds_out_the_end(tmp_path, holdout, held):
    texts = [f"document {index:03}" for index in range(100)]
    corpus = corpus_of(
        data_config(tmp_path, write_jsonl(tmp_path / "a.jsonl", texts), holdout=holdout, version=1)
    )
    assert texts_of(corpus.training["train"]) == texts[:-held]
    assert texts_of(corpus.validation["train"]) == texts[-held:]
