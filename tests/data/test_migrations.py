"""Runs and caches that do not record how their files were read."""

import json

import numpy as np
import pytest

from pretrain.data import migrations as first_release
from pretrain.data.cache import Cache, digest
from pretrain.data.tokenizer.loading import open_tokenizer
from pretrain.errors import UserError
from pretrain.preflight.changes import check_files
from tests.support.data import corpus_of, data_config

ARTICLE = '<doc id="1">\nOne.\n</doc>\n'


@pytest.mark.parametrize(
    ("name", "content", "kind", "former", "told"),
    [
        ("a.csv", "text\nOne.\n", "csv", "One.", None),
        ("a.csv", "text\nOne.\n", "csv", None, "may differ"),
        ("wiki_00", ARTICLE, None, ARTICLE, "its tokens differ"),
        ("a.txt", "One.", "plain", None, None),
    ],
)
def test_a_resume_tells_of_a_corrected_reader(tmp_path, said, name, content, kind, former, told):
    (path := tmp_path / name).write_text(content)
    corpus = corpus_of(config := data_config(tmp_path, path))
    cache, files, recorded = Cache(config.data.cache), corpus.fingerprint, config.to_dict()
    if former:
        key = digest(
            [cache.content_hash(path)], [kind], ["text", "utf-8", False], open_tokenizer(config).fingerprint
        )
        np.array([*former.encode(), 256], "<u2").tofile(cache.root / "tokens" / f"{key}.tokens")
        (cache.root / "tokens" / f"{key}.json").write_text("{}")
    assert not first_release.read_differently(recorded, files, corpus.training)
    del recorded["data"]["quoting"]
    causes = first_release.read_differently(recorded, files, corpus.training)
    check_files(files, files, config, 1, causes)
    assert told in said.text if told else not causes
    if told:
        held = "the part of data.train that is held out"
        with pytest.raises(UserError, match=f"{told}.*\n  {held} has moved"):
            check_files(files | {held: "1"}, files | {held: "2"}, config, 1, causes)


def test_a_shard_without_notes_gets_them_from_one_more_reading(tmp_path, said):
    (path := tmp_path / "a.txt").write_text("One.<|endoftext|>Two.")
    corpus_of(config := data_config(tmp_path, path, version=0))
    (record,) = tmp_path.glob(".cache/tokens/*.json")
    record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "notes"}))
    record.with_suffix(".tokens.crc").unlink()
    for _ in range(2):
        said.clear()
        corpus_of(config)
        assert "<|endoftext|> stays text" in said.text and "Tokenizing" not in said.text
