"""The corpus that a rank builds from its leader's outline."""

import json
import os
from unittest import mock

import numpy as np
import pytest

from pretrain.data import handover
from pretrain.data.tokenizer.loading import open_tokenizer
from pretrain.errors import UserError
from pretrain.preflight.job import after_preflight, preflight
from pretrain.run.directory import RunDirectory
from tests.samples.make_token_files import END, bare, datatrove, llmc, megatron, numpy, olmo, random_documents
from tests.support.data import corpus_of, data_config, documents_of, ids_of, write_jsonl


def handed_over(folder, write, files=1, **keys):
    """The leader's stream, and a function that gives a follower's."""
    for seed in range(files):
        (part := folder / "tokens" / str(seed)).mkdir(parents=True)
        write(part, random_documents(seed), "<u2")
    keys = {"tokenizer": None, "model.vocab_size": END + 1, "separator": END} | keys
    config = data_config(folder, folder / "tokens", **keys)
    corpus, tokenizer = corpus_of(config), open_tokenizer(config)
    outline = json.loads(json.dumps(handover.outline(corpus)))
    return corpus.training["train"], lambda: handover.from_outline(outline, config, tokenizer).training[
        "train"
    ]


@pytest.mark.parametrize("write", [megatron, datatrove, olmo, llmc, bare, numpy])
def test_a_follower_opens_no_token_file_until_it_reads_it(tmp_path, write):
    leaders, follow = handed_over(tmp_path, write, files=5)
    with mock.patch("os.open", wraps=os.open) as opens, mock.patch("os.stat", wraps=os.stat) as looks:
        stream = follow()
    counts = [
        sum(f"{tmp_path}/tokens" in str(call) for call in seen.call_args_list) for seen in (opens, looks)
    ]
    assert counts == [0, 1]
    assert documents_of(stream) == documents_of(leaders)


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_follower_notices_what_was_written_since_the_leader_looked(tmp_path, suffix):
    stream = handed_over(tmp_path, megatron)[1]()
    (path,) = tmp_path.glob(f"tokens/0/*{suffix}")
    data = bytearray(path.read_bytes())
    data[-16] ^= 1
    path.write_bytes(data)
    with pytest.raises(UserError, match="has changed while in use"):
        documents_of(stream)


@pytest.mark.parametrize(("write", "suffix"), [(megatron, ".idx"), (olmo, ".csv.gz"), (datatrove, ".index")])
def test_a_follower_notices_an_index_that_has_gone(tmp_path, write, suffix):
    stream = handed_over(tmp_path, write)[1]()
    next(tmp_path.glob(f"tokens/0/*{suffix}")).unlink()
    with pytest.raises(UserError, match="has come or gone"):
        documents_of(stream)


def test_cached_text_and_token_files_are_handed_over_together(tmp_path):
    text = write_jsonl(tmp_path / "held.jsonl", ["some text", "and more"])
    tokens = numpy(tmp_path, [[1, 2, 3, 256], [4, 256]], "<u2")
    config = data_config(tmp_path, tokens, validation=text)
    corpus, tokenizer = corpus_of(config), open_tokenizer(config)
    outline = json.loads(json.dumps(handover.outline(corpus)))
    found = handover.from_outline(outline, config, tokenizer)
    assert documents_of(found.training["train"]) == [[1, 2, 3, 256], [4, 256]]
    assert [ids_of(each) for each in found.validation.values()] == [[*b"some text", 256, *b"and more", 256]]
    assert found.validation_hash == corpus.validation_hash
    tokens.touch()  # as on a node with a copy of its own
    assert handover.from_outline(outline, config, tokenizer) is None


@pytest.mark.parametrize("key", ["train", "validation"])
def test_a_rank_that_finds_other_data_than_its_leader_refuses_it(tmp_path, key):
    """As after a restart within the job, or on a node with a copy of its own."""
    files = {name: tmp_path / f"{name}.npy" for name in ("train", "validation")}
    for path in files.values():
        np.save(path, np.arange(200, dtype="u2") + len(path.name))
    config = data_config(tmp_path, **files, **{"run.dir": tmp_path / "run", "train.global_batch": 2})
    with preflight(config, 2) as job:
        files[key].touch()
        assert (
            after_preflight(RunDirectory(config.run.dir), None).corpus.fingerprint == job.corpus.fingerprint
        )
        np.save(files[key], np.ones(200, dtype="u2"))
        with pytest.raises(UserError, match=f"(?s)not what rank 0 found.*{key}.*content changed"):
            after_preflight(RunDirectory(config.run.dir), None)
