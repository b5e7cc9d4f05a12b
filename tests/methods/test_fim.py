"""Fill in the middle, and the special tokens that it needs."""

import random
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoTokenizer

from pretrain.config import Config
from pretrain.config.methods import FIM_TOKENS
from pretrain.data.tokenizer.loading import load_tokenizer, open_tokenizer
from pretrain.errors import UserError
from pretrain.methods.fim import FillInTheMiddle
from pretrain.preflight.synthetic import without_data
from tests.support.data import data_config, prose, write_jsonl
from tests.support.runs import Workplace, call, told_once

END, PREFIX, SUFFIX, MIDDLE = range(256, 260)
START = 255
BYTES = load_tokenizer("bytes")


def fim(tokenizer=None, **options):
    config = Config().replace({"data.transforms": ["fim"], "data.tokenizer": "bytes", "data.fim": options})
    return FillInTheMiddle(config, tokenizer or open_tokenizer(config))


def documents_of(ids):
    return [part.tolist() for part in np.split(ids, np.flatnonzero(ids[:-1] == END) + 1)]


def restored(document):
    """Its text in the natural order, with no separator."""
    if PREFIX not in document:
        return [token for token in document if token != END]
    first, second, third = (document.index(token) for token in (PREFIX, SUFFIX, MIDDLE))
    assert first < second < third and document[-1] == END
    return (
        document[:first]
        + document[first + 1 : second]
        + document[third + 1 : -1]
        + document[second + 1 : third]
    )


@pytest.mark.parametrize("opening", [[], [START]])
def test_every_document_can_be_put_back_and_only_the_last_is_cut(opening):
    tokenizer = replace(BYTES.with_special_tokens(FIM_TOKENS), bos_id=START if opening else None)
    transform, chance = fim(tokenizer, rate=0.8), random.Random(0)
    for seed in range(300):
        texts = [
            [*opening, *chance.choices(range(200), k=chance.choice([0, 1, 5, 60])), END] for _ in range(60)
        ]
        ids = np.concatenate(texts)[chance.randrange(4) :][: chance.randint(2, 50)]
        new = transform(ids.copy(), np.random.default_rng(seed))
        assert len(new) == len(ids)
        *whole, last = map(restored, documents_of(new))
        originals = list(map(restored, documents_of(ids)))
        assert whole == originals[: len(whole)] and last == originals[len(whole)][: len(last)]
        assert all(document[0] == START for document in documents_of(new) if START in document)


def test_the_rates_and_the_cuts_are_the_papers():
    transform = fim(rate=0.7, suffix_first=0.25)
    rows = [transform(np.arange(124), np.random.default_rng(seed)).tolist() for seed in range(2000)]
    moved = [row for row in rows if PREFIX in row]
    in_order = [row for row in moved if row[1] != SUFFIX]
    assert len(moved) / len(rows) == pytest.approx(0.7, abs=0.03)
    assert len(in_order) / len(moved) == pytest.approx(0.75, abs=0.04)
    cuts = np.mean([(row.index(SUFFIX) - 1, row.index(MIDDLE) - 2) for row in in_order], 0)
    assert cuts == pytest.approx([40, 80], abs=3)  # a third of the 120 tokens each


def test_published_sentinels_are_found_and_others_can_be_named():
    starcoder = BYTES.with_special_tokens(["<fim_prefix>", "<fim_middle>", "<fim_suffix>"])
    assert (fim(starcoder).suffix, fim(starcoder).middle) == (259, 258)
    assert fim(starcoder, tokens=[1, 2, "<fim_prefix>"]).middle == 257
    for tokens, message in (
        ([1, 2, 2], "three tokens"),
        ([1, 2, END], "three tokens"),
        ([1, 2, 300], "size=301"),
    ):
        with pytest.raises(UserError, match=message):
            fim(starcoder, tokens=tokens)
    with pytest.raises(UserError, match=r"Set data\.separator"):
        fim(replace(starcoder, eos_id=None))


def test_bpe_counts_its_special_tokens_and_never_finds_them_in_text(tmp_path):
    text = write_jsonl(tmp_path / "a.jsonl", [prose(seed, 50) + "<|mask|>" for seed in range(20)])
    config = data_config(tmp_path, text, tokenizer="bpe:300", special_tokens=["<|mask|>"], transforms=["fim"])
    tokenizer = open_tokenizer(config)
    assert [tokenizer.id_of(token) for token in ("<|endoftext|>", "<|mask|>", *FIM_TOKENS)] == [
        *range(295, 300)
    ]
    assert max(tokenizer.encode("a<|mask|>")) < 295 and tokenizer.encode_prompt("<|mask|>") == [296]
    assert without_data(config.replace({"data.tokenizer": "bytes"})).model.vocab_size == 261
    for keys, message in {
        "is an ordinary token": {"data.special_tokens": ["a"]},
        "a size from 261": {"data.tokenizer": "bpe:260"},
    }.items():
        with pytest.raises(UserError, match=keys):
            open_tokenizer(config.replace(message))


def test_an_export_knows_the_sentinels(tmp_path):
    place = Workplace(tmp_path)
    place.train("a", "data.transforms=[fim]", "data.tokenizer=bpe:270", "data.fim.rate=1", "train.steps=2")
    assert all(267 in row for row in place.batch("a", 2))
    call("export", tmp_path / "a", "--out", tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer("".join(FIM_TOKENS)).input_ids == [267, 268, 269]
    assert {266, 267, 268, 269} == set(tokenizer.all_special_ids) and tokenizer.eos_token_id == 266


def test_trained_weights_get_the_sentinels_by_the_advice(tmp_path):
    place = Workplace(tmp_path)
    place.train("a", "data.tokenizer=bpe:270", "train.steps=1")
    keys = (
        f"model.init_from={tmp_path / 'a'}",
        "data.tokenizer=null",
        "data.transforms=[fim]",
        "train.steps=2",
    )
    tokens, rows = shlex.split(told_once(place.train("b", *keys, status=2)).partition("with: ")[2])
    assert rows in told_once(place.train("b", *keys, tokens, status=2))
    place.train("b", *keys, tokens, rows, "train.stop_at=1")
    place.train("b", *keys, tokens, rows)
    assert any(272 in row for row in place.batch("b", 2))


def test_token_files_with_no_tokenizer_take_bare_ids(tmp_path):
    place = Workplace(tmp_path)
    np.save(tmp_path / "ids.npy", np.arange(400, dtype=np.uint16) % 10)
    keys = (f"data.train={tmp_path / 'ids.npy'}", "data.tokenizer=null", "data.separator=9", "train.steps=1")
    assert "needs a tokenizer" in told_once(place.train("a", *keys, "data.special_tokens=[x]", status=2))
    message = told_once(place.train("a", *keys, "data.transforms=[fim]", status=2))
    place.train("a", *keys, "data.transforms=[fim]", *shlex.split(re.search("ids: (.*)", message)[1]))
    assert any(12 in row for row in place.batch("a", 1))
