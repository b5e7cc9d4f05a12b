import csv
import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from pretrain.data.handover import from_outline, outline
from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.errors import UserError
from tests.support.data import corpus_of, data_config, documents_of, ids_of

IDS = [5, 6, 256, 7, 8, 256]  # a question and its answer, each with an EOS
MASK = [0, 0, 0, 1, 1, 1]
LABELS = [-100, -100, -100, 7, 8, 256]


def config_of(path, **keys):
    return data_config(path.parent, train=path, text_field="input_ids", tokenizer="bytes", **keys)


def scored_ids(corpus):
    stream = corpus.training["train"]
    stream.unscore(0, scored := np.ones(stream.size, bool))
    return np.array(ids_of(stream))[scored].tolist()


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": IDS, "labels": LABELS},
        {"input_ids": IDS, "labels": [*LABELS[1:], -100]},
        {"input_ids": IDS, "labels": [*IDS[1:], 0], "loss_mask": [0.0, 0.0, 1.0, 1.0, 1.0, 0.0]},
        {"input_ids": IDS, "completion_mask": list(map(bool, MASK)), "labels": 3},
        {"Input_IDs": [0, *IDS], "Attention_Mask": [0, *[1] * 6], "Assistant_Masks": [0, *MASK]},
        {"input_ids": [*IDS, 256, 256], "labels": [*LABELS, -100, -100]},
    ],
)
def test_one_record_gives_the_same_ids_and_mask_in_every_format(tmp_path, record):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    parquet.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([record, record.values()])
    for name in ("a.jsonl", "a.parquet", "a.csv"):
        corpus = corpus_of(config_of(tmp_path / name))
        assert documents_of(corpus.training["train"]) == [IDS], name
        assert scored_ids(corpus) == [7, 8, 256], name


def test_a_late_mask_counts_and_none_leaves_no_file(tmp_path):
    plain = json.dumps({"input_ids": IDS, "labels": IDS}) + "\n"
    (path := tmp_path / "a.jsonl").write_text(plain)
    assert not corpus_of(config_of(path)).training["train"].is_masked
    assert not list(tmp_path.rglob("*.mask*"))
    path.write_text(plain * 9 + json.dumps({"input_ids": IDS, "labels": LABELS}))
    assert scored_ids(corpus_of(config_of(path))) == IDS * 9 + [7, 8, 256]
    assert scored_ids(corpus_of(config_of(path, version=1))) == IDS * 10


@pytest.mark.parametrize("mask", [{"labels": [1] * 6}, {"loss_mask": [2] * 6}])
def test_a_mask_that_cannot_be_honoured_is_refused_until_it_is_waived(tmp_path, mask):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": IDS} | mask))
    with pytest.raises(UserError, match=r"data\.chat_loss=all"):
        corpus_of(config_of(path))
    assert scored_ids(corpus_of(config_of(path, chat_loss="all"))) == IDS


@pytest.mark.parametrize(
    ("tokens", "mask"),
    [("a.ds", "a.ds.loss"), ("token_ids_0.npy", "labels_mask_0.npy"), ("train.bin", "train_mask.bin")],
)
def test_a_mask_beside_a_token_file(tmp_path, tokens, mask):
    np.array(IDS * 4, "<u2").tofile(tmp_path / tokens)
    np.array(MASK * 4, bool).tofile(tmp_path / mask)
    config = config_of(tmp_path / tokens, token_dtype="uint16")
    corpus = corpus_of(config)
    assert scored_ids(corpus) == [7, 8, 256] * 4
    handed_over = from_outline(json.loads(json.dumps(outline(corpus))), config, load_tokenizer("bytes"))
    assert scored_ids(handed_over) == [7, 8, 256] * 4
    assert scored_ids(corpus_of(config.replace({"data.version": 1}))) == IDS * 4

    np.array(MASK[::-1] * 4, bool).tofile(tmp_path / mask)
    assert corpus_of(config).fingerprint != corpus.fingerprint
    np.array(MASK, bool).tofile(tmp_path / mask)
    with pytest.raises(UserError, match=r"data\.chat_loss=all"):
        corpus_of(config)
    assert scored_ids(corpus_of(config.replace({"data.chat_loss": "all"}))) == IDS * 4


def test_one_document_that_looks_like_ids_is_still_text(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": t}) + "\n" for t in ["[1]", "a", "b"])
    )
    assert ids_of(corpus_of(data_config(tmp_path, train=path)).training["train"])[:3] == list(b"[1]")
