"""`data stats` and `data show` against what was planted."""

import gzip
import json
import random
import shutil

import numpy as np
import pytest

from pretrain.data.stats import duplicates, leaks, tables
from tests.support.runs import call


def noise(seed, length=60):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz ", k=length)).strip()


def jsonl(path, texts):
    """None is a blank line."""
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join("\n" if text is None else json.dumps({"text": text}) + "\n" for text in texts))
    return path


def stats(folder, *keys):
    words = ["data", "stats", "--json", "data.tokenizer=bytes", f"data.cache={folder}/cache"]
    return json.loads(call(*words, f"data.train={folder}/data", *keys).stdout)


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """Small limits, so that documents cross windows, and everything takes several passes."""
    monkeypatch.setattr(tables, "WINDOW", 50)
    monkeypatch.setattr(tables, "ROWS_AT_ONCE", 7)
    monkeypatch.setattr(duplicates, "HASHES_AT_ONCE", 16)
    monkeypatch.setattr(leaks, "WINDOWS_AT_ONCE", 100)
    monkeypatch.setattr(leaks, "_CHUNK", 29)
    first = [None, "", *map(noise, range(20)), "é", noise(3), noise(3)]
    second = [noise(3), noise(50, 400), noise(5), *map(noise, range(60, 70))]
    jsonl(tmp_path / "data/a.jsonl", first)
    jsonl(tmp_path / "data/b.jsonl", second)
    held_out = [
        noise(100),
        noise(7),
        noise(50, 400)[100:300] + noise(101),
        noise(8)[:30] + noise(102),
        "é",
        "ü",
    ]
    return [text for text in first + second if text], jsonl(tmp_path / "held.jsonl", held_out)


def test_planted_duplicates_and_leaks_are_found_by_file_and_record(tmp_path, planted):
    texts, held_out = planted
    report = stats(tmp_path, f"data.validation={held_out}")
    source = report["sources"]["train"]
    lengths = [len(text.encode()) + 1 for text in texts]
    assert (source["documents"], source["tokens"], source["duplicates"]) == (len(texts), sum(lengths), 4)
    assert list(source["lengths"].values()) == pytest.approx(
        np.percentile(lengths, [0, 50, 99, 100]), abs=0.01
    )
    assert source["bytes_per_token"] == pytest.approx(1 - len(texts) / sum(lengths))
    assert [(entry["record"], entry["copies"]) for entry in source["most_repeated"]] == [(6, 4), (8, 2)]

    validation = report["validation"]["validation"]
    assert (validation["documents"], validation["leaked"]) == (6, 3)
    origins = {
        leak["record"]: (leak["training"]["file"][-7:], leak["training"]["record"])
        for leak in validation["leaks"]
    }
    assert origins == {2: ("a.jsonl", 10), 3: ("b.jsonl", 2), 5: ("a.jsonl", 23)}

    shutil.rmtree(tmp_path / "cache/origins")  # as in a cache of an earlier release
    assert stats(tmp_path, f"data.validation={held_out}") == report


def test_shards_do_the_work_of_the_whole(tmp_path, planted, monkeypatch):
    keys = f"data.validation={planted[1]}"
    assert [stats(tmp_path, keys, f"--shard={index}/2")["files"] for index in (0, 1)] == [1, 1]
    monkeypatch.setattr(tables.DocumentTable, "_write", None)
    monkeypatch.setattr(leaks.Search, "_write_hits", None)
    assert stats(tmp_path, keys)["validation"]["validation"]["leaked"] == 3


@pytest.mark.parametrize("copies", [1, 2])
def test_a_holdout_leaks_only_through_duplicates(tmp_path, copies):
    jsonl(tmp_path / "data/a.jsonl", [*map(noise, range(40)), *"abcdefgh"] * copies)
    report = stats(tmp_path, "data.holdout=1")
    assert report["validation"]["train"]["leaked"] == copies - 1
    assert report["sources"]["train"]["duplicates"] == 48 * (copies - 1)


def test_token_files_are_counted_by_their_separators(tmp_path):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/a.npy", np.array([1, 2, 256, 3, 256, 3, 256, 4], "<u2"))
    source = stats(tmp_path)["sources"]["train"]
    assert (source["documents"], source["duplicates"], source["most_repeated"][0]["record"]) == (4, 1, 2)


@pytest.mark.parametrize("files", [2, 300])
def test_each_row_names_the_records_that_hold_its_text(place, files):
    texts = {}
    for file in range(files):
        lines = [None, f"日本語{file} " + noise(file, 9), "", noise(-file - 1, 30)] * (40 // files + 1)
        texts[str(jsonl(place.folder / f"data/{file}.jsonl", lines))] = lines
    place.train("a", f"data.train={place.folder}/data", "checkpoint.every=1", "train.steps=5")
    shown = call("data", "show", place.folder / "a", "--step", 3, "--losses").stdout
    rows = list(map(json.loads, shown.splitlines()))
    for row in rows:
        documents = [texts[entry["file"]][entry["record"] - 1].encode() for entry in row["documents"]]
        assert bytes(token % 256 for token in row["tokens"]) in b"\0".join([*documents, b""])
    assert np.mean([row["loss"] for row in rows]) == pytest.approx(place.column("a", "loss")[2], abs=1e-9)
    assert "\\u65e5" not in shown


def test_eval_breaks_its_loss_down(place):
    held_out = jsonl(
        place.folder / "held.jsonl", ["muon takes every matrix " * 2, None, "ZQXJ" * 9, "once muon"]
    )
    place.train("a", f"data.validation={held_out}")
    report = json.loads(call("eval", place.folder / "a", "--by-document", "--by-position", "--json").stdout)
    for parts in (report["documents"], report["positions"]):
        assert sum(part["tokens"] for part in parts) == report["tokens"]
        assert sum(part["loss"] * part["tokens"] for part in parts) == pytest.approx(
            report["loss"] * report["tokens"]
        )
    assert [(entry["record"], entry["tokens"]) for entry in report["documents"]] == [
        (1, 48),
        (3, 37),
        (4, 10),
    ]
    assert (
        "held.jsonl, record 3"
        in call("eval", place.folder / "a", "--by-document").stdout.split("worst")[1].split("\n")[1]
    )


def test_a_shared_prompt_is_no_leak(tmp_path):
    def write(path, answers):
        prompt = list(range(100, 160))
        records = ({"input_ids": prompt + ids, "labels": [-100] * 60 + ids} for ids in answers)
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(map(json.dumps, records)))
        return path

    write(tmp_path / "data/a.jsonl", [list(range(20)), [7, 8]])
    held_out = write(tmp_path / "held.jsonl", [list(range(30, 50)), [9], list(range(19)), [7, 8]])
    report = stats(tmp_path, f"data.validation={held_out}", "data.text_field=input_ids")
    assert [leak["record"] for leak in report["validation"]["validation"]["leaks"]] == [3, 4]


def test_new_boundaries_give_new_figures(tmp_path):
    (tmp_path / "data").mkdir()
    np.arange(8, dtype="<u2").tofile(tmp_path / "data/a.npy")
    for ends in ([2, 4, 8], [3, 8]):
        rows = "".join(f"0,{end},id,file,0\n" for end in ends)
        (tmp_path / "data/a.csv.gz").write_bytes(gzip.compress(rows.encode()))
        assert stats(tmp_path)["sources"]["train"]["documents"] == len(ends)
