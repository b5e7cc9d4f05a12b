import resource

import numpy as np
import pytest

from pretrain.data.loader import Loader, Origin
from pretrain.data.prepare import preparer as prepare
from pretrain.data.prepare.preparer import prepare_all
from pretrain.data.tokenizer.loading import load_tokenizer, open_tokenizer
from pretrain.errors import UserError
from tests.samples.make_token_files import (
    END,
    bare,
    datatrove,
    ends_of,
    llmc,
    megatron,
    numpy,
    olmo,
    random_documents,
    separator_first,
    write_all,
)
from tests.support.data import corpus_of, data_config, documents_of, ids_of, write_jsonl


def token_config(folder, train, **keys):
    return data_config(folder, train, **{"tokenizer": None, "model.vocab_size": END + 1} | keys)


def stream_of(folder, train, **keys):
    return corpus_of(token_config(folder, train, **keys)).training["train"]


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
@pytest.mark.parametrize("write", [megatron, datatrove, olmo, llmc, bare, numpy])
def test_each_format_gives_its_ids_and_document_bounds(tmp_path, write, dtype):
    for seed in range(3):
        documents = random_documents(seed)
        if write is llmc:
            documents = separator_first(documents)
        write(tmp_path, documents, dtype)
        (tmp_path / "input.txt").write_text("what the tokens were made from")
        keys = {"separator": END} if write in (bare, numpy) else {}  # the others need none
        stream = stream_of(tmp_path, tmp_path, mask_documents=True, **keys)
        assert documents_of(stream) == documents
        for low in range(0, stream.size - 20):
            assert stream.bounds(low, low + 20) == [at for at in ends_of(documents) if low < at < low + 20]


@pytest.mark.parametrize("write", [megatron, datatrove, llmc, numpy])
def test_a_cut_file_is_refused(tmp_path, write):
    path = write(tmp_path, random_documents(0), "<u2")
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(UserError, match="cut short"):
        stream_of(tmp_path, path)


@pytest.mark.parametrize("write", [megatron, datatrove, olmo, llmc, bare, numpy])
@pytest.mark.parametrize(("dtype", "claimed"), [("<u4", "uint16"), ("<u2", "uint32")])
def test_a_wrong_width_is_explained(tmp_path, write, dtype, claimed):
    with pytest.raises(UserError, match=r"data\.token_dtype"):
        stream_of(tmp_path, write(tmp_path, random_documents(0), dtype), token_dtype=claimed)


def test_an_id_beyond_the_vocabulary_is_caught_at_the_start_or_else_when_read(tmp_path, monkeypatch):
    ids = np.full(40_000, 300)
    ids[10_000] = 60_000
    path = bare(tmp_path, [ids], "<u2")
    with pytest.raises(UserError, match=r"train\.bin: token 10,000 has id 60000, .* 50257 ids"):
        stream_of(tmp_path, path)
    monkeypatch.setattr(prepare, "READ_WHOLE", 100)
    stream = stream_of(tmp_path, path)
    with pytest.raises(UserError, match="token 10,000 has id 60000"):
        stream.read(9_990, np.empty(20, np.int64))


def test_arrays_that_are_not_ids_are_refused(tmp_path):
    for array, message in [
        (np.ones(9), "float64"),
        (np.array([{}]), "object"),
        (np.ones((3, 3), int, order="F"), "by columns"),
        (np.array([1, -100, 2]), "has id -100"),
    ]:
        np.save(tmp_path / "a.npy", array)
        with pytest.raises(UserError, match=message):
            stream_of(tmp_path, tmp_path / "a.npy")


def test_token_files_need_no_tokenizer(tmp_path):
    path = bare(tmp_path, [[5, 64, 0, 7] * 20], "<u2")
    config = data_config(tmp_path, path, tokenizer="bpe:2048", holdout=0.1)
    open_tokenizer(config).save(tmp_path / "saved")
    tokenizer = load_tokenizer(tmp_path / "saved")
    assert (tokenizer.vocab_size, tokenizer.has_text) == (65, False)
    assert tokenizer.encode(tokenizer.decode([64, 0])) == [64, 0]
    assert corpus_of(config).validation["train"].size == 8
    for keys, message in [
        ({"mask_documents": True}, r"Set data\.separator"),
        ({"validation": write_jsonl(tmp_path / "v.jsonl", ["words"])}, "is text"),
        ({"tokenizer": "bpe:300", "train": [path, tmp_path / "v.jsonl"]}, "trains a new tokenizer"),
    ]:
        with pytest.raises(UserError, match=message):
            corpus_of(token_config(tmp_path, **{"train": path} | keys))


def test_more_files_than_may_be_open(tmp_path):
    for index in range(600):
        np.full(8, 1000 + index, "<u2").tofile(tmp_path / f"{index:03}.bin")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, limits[1]))
    try:
        config = token_config(tmp_path, tmp_path, seq_len=8, **{"train.global_batch": 599})
        batch = Loader(config, corpus_of(config), Origin(1, {})).read(1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(batch.tokens.tolist()) == [[index] * 8 + [index + 1] for index in range(1000, 1599)]


DOCUMENTS = random_documents(0, 20)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    write_all(folder := tmp_path_factory.mktemp("samples"), DOCUMENTS)
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "megatron/books_text_document",
        "megatron/books_int32_multiseq.idx",
        "llmc/books_uint16.bin",
        "llmc/books_uint32.bin",
        "datatrove",
        "olmo/books-uint16.npy",
        "olmo/books-uint32.npy",
        "nanogpt",
    ],
)
def test_files_as_the_trainers_lay_out_and_name_them(tmp_path, samples, name):
    expected = separator_first(DOCUMENTS) if name.startswith("llmc") else DOCUMENTS
    config = token_config(tmp_path, samples / name, separator=END if name == "nanogpt" else None)
    assert documents_of(corpus_of(config).training["train"]) == expected
    summary = prepare_all(config, open_tokenizer(config))
    assert (summary["documents"], summary["tokens"]) == (len(expected), sum(map(len, expected)))


def test_olmos_arrays_with_no_table(tmp_path, samples):
    assert ids_of(stream_of(tmp_path, samples / "olmo/with-numpy-header.npy")) == list(range(1, 11))
    path = samples / "olmo/no-table.npy"
    assert ids_of(stream_of(tmp_path, path)) == np.fromfile(path, "<u2").tolist()
