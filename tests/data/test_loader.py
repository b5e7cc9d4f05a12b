import random

import numpy as np
import pytest

from pretrain.data.loader import Loader, Origin
from pretrain.errors import UserError
from tests.support.data import corpus_of, data_config, prose, write_jsonl

SEQ = 4


def counting_mix(folder, samples, weights, **keys):
    """Source k counts up from 1000 (k + 1), over two files, so that a sample's first id names it."""
    mix = {}
    for index, (count, weight) in enumerate(zip(samples, weights, strict=True)):
        ids = np.arange(count * SEQ + 2, dtype="<u2") + 1000 * (index + 1)
        for part, half in enumerate(np.array_split(ids, 2)):
            np.save(folder / f"{index}-{part}.npy", half)
        mix[f"s{index}"] = {"path": folder / f"{index}-*.npy", "weight": weight}
    return data_config(folder, "overridden", mix=mix, tokenizer=None, seq_len=SEQ, **keys)


def whole_batch(config, corpus, origin, step, ranks):
    def rows_of(rank):
        return lambda rows: range(rows * rank // ranks, rows * (rank + 1) // ranks)

    parts = [Loader(config, corpus, origin, rows_of(rank)).read(step) for rank in range(ranks)]
    assert [part.first_row for part in parts] == [
        rows_of(r)(parts[0].global_rows).start for r in range(ranks)
    ]
    return np.concatenate([part.tokens for part in parts]), np.concatenate([part.sources for part in parts])


@pytest.mark.parametrize("seed", range(12))
def test_each_sample_once_an_epoch_over_rank_counts_stages_and_resumes(tmp_path, seed):
    chance = random.Random(seed)
    samples = [chance.randint(7, 20) for _ in range(chance.randint(1, 4))]
    stages = [{"start": 9, "weights": {"s0": 1}}, {"start": 15, "global_batch": chance.randint(1, 7)}]
    keys = {"stages": stages, "train.global_batch": chance.randint(4, 7), "train.seed": seed}
    config = counting_mix(tmp_path, samples, [chance.random() + 0.3 for _ in samples], **keys)
    corpus, origin, seen = corpus_of(config), Origin(1, {}), [[] for _ in samples]
    unbroken = Loader(config, corpus, origin)
    for step in range(1, 30):
        if chance.random() < 0.3:
            origin = Origin(step, Loader(config, corpus, origin).cursors(step))
            assert list(origin.cursors.values()) == list(map(len, seen))
        tokens, sources = whole_batch(config, corpus, origin, step, ranks=chance.randint(1, 9))
        assert np.array_equal(tokens, unbroken.batch(step).tokens)
        assert (np.diff(tokens) == 1).all() and (tokens[:, 0] // 1000 == sources + 1).all()
        assert step < 9 or not sources.any()
        for source, first in zip(sources, tokens[:, 0], strict=True):
            seen[source].append(first % 1000 // SEQ)
    unbroken.close()
    for order, count in zip(seen, samples, strict=True):
        epochs = [tuple(order[at : at + count]) for at in range(0, len(order), count)]
        assert all(len(set(epoch)) == len(epoch) and max(epoch) < count for epoch in epochs)
        assert len(set(epochs)) == len(epochs)  # each is shuffled anew


def test_a_rare_source_is_never_read_past_its_end(tmp_path):
    config = counting_mix(tmp_path, [3, 2], [0.999, 0.001], **{"train.global_batch": 5})
    loader = Loader(config, corpus_of(config), Origin(1, {}))
    tokens = np.concatenate([loader.read(step).tokens for step in range(1, 1201)])
    assert (np.diff(tokens) == 1).all()
    assert sorted(tokens[tokens[:, 0] >= 2000, 0]) == [2000] * 3 + [2004] * 3


def test_skipped_batches_and_seeds(tmp_path):
    stages = [
        {"start": 3, "weights": {"s0": 0.7, "s1": 0.2, "s2": 0.07}},
        {"start": 40, "weights": {"s1": 1, "s2": 2}},
    ]
    config = counting_mix(tmp_path, [50, 9, 3], [1, 0.3, 0.04], **{"train.global_batch": 4}, stages=stages)
    corpus = corpus_of(config)
    loader = Loader(config, corpus, Origin(1, {}))
    skipping = Loader(config, corpus, Origin(5, loader.cursors(5, skip=3)))
    assert all(
        np.array_equal(skipping.read(step).tokens, loader.read(step + 3).tokens) for step in range(5, 37)
    )
    for step in (30, 45):
        resumed = Loader(config, corpus, Origin(step, skipping.cursors(step)))
        assert np.array_equal(resumed.read(50).tokens, skipping.read(50).tokens)
    restarted = Loader(config, corpus, Origin(5, {}))  # checkpoint.reset=data
    firsts = np.concatenate([restarted.read(step).tokens[:, 0] for step in range(5, 23)])
    assert len(set(firsts[firsts < 2000][:50])) == 50
    reseeded = Loader(config.replace({"train.seed": 2**40}), corpus, Origin(1, {}))
    assert not np.array_equal(reseeded.read(1).tokens, loader.read(1).tokens)
    assert loader.read(10**15).tokens.shape == (4, SEQ + 1)


def test_document_starts_follow_the_separators(tmp_path):
    for part in range(3):
        write_jsonl(tmp_path / f"{part}.jsonl", [prose(part + seed, seed % 5) for seed in range(20)])
    config = data_config(tmp_path, tmp_path, seq_len=31, mask_documents=True, **{"train.global_batch": 30})
    batch = Loader(config, corpus_of(config), Origin(1, {})).read(1)
    for tokens, starts in zip(batch.tokens, batch.document_starts, strict=True):
        ends = [at + 1 for at in range(31) if tokens[at] == 256]
        assert starts.tolist() == [max([0] + [end for end in ends if end <= at]) for at in range(31)]


@pytest.mark.parametrize(
    ("most", "from_start", "expected"),
    [
        (None, False, ["bcdefghij|", "123456789" + "0123456789" * 3 + "vwxyz|"]),
        (22, False, ["bcdefghij|", "5678" + "1234" + "789v"]),
        (13, False, ["bcdefg", "9012" + "345"]),
        (13, True, ["bcdefg", "1234567"]),
    ],
)
def test_validation_scores_each_token_once_on_any_ranks(tmp_path, most, from_start, expected):
    texts = {"short": "abcdefghij", "tall": "0123456789" * 4 + "vwxyz"}
    sets = {name: write_jsonl(tmp_path / f"{name}.jsonl", [text]) for name, text in texts.items()}
    corpus = corpus_of(
        data_config(
            tmp_path,
            write_jsonl(tmp_path / "a.jsonl", ["other"]),
            validation=sets,
            seq_len=4,
            mask_documents=True,
        )
    )
    ranks = [
        corpus.validation_batches(
            most, 4, lambda rows, rank=rank: range(rows * rank // 5, rows * (rank + 1) // 5), from_start
        )
        for rank in range(5)
    ]
    scored = [[], []]
    for parts in zip(*ranks, strict=True):
        assert sum(len(part.tokens) for part in parts) == parts[0].global_rows
        for part in parts:
            assert part.scored.shape == part.document_starts.shape == (len(part.tokens), 4)
            for tokens, source, mask in zip(part.tokens, part.sources, part.scored, strict=True):
                scored[source] += tokens[1:][mask].tolist()
    assert ["".join(map(chr, ids)).replace(chr(256), "|") for ids in scored] == expected


def test_the_table_of_sources_and_the_limit_on_epochs(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("pretrain.console.log.propagate", True)
    config = counting_mix(tmp_path, [100, 5], [3, 1], **{"train.global_batch": 4})
    corpus = corpus_of(config)
    assert [line.split() for line in corpus.describe(config, 50).splitlines()[1:]] == [
        ["s0", "402", "75.0%", "1.50", "0"],
        ["s1", "22", "25.0%", "10.00", "0"],
    ]
    assert "s1 is repeated 10.0 times" in caplog.text and "s0 is" not in caplog.text
    limited = config.replace({"data.max_epochs": 2})
    corpus.describe(limited, 10)
    with pytest.raises(UserError, match=r"read s1 2\.2 times.*train\.steps=10,"):
        corpus.describe(limited, 11)


def test_a_corpus_too_small_for_one_batch(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a" * 40])
    with pytest.raises(UserError, match=r"too small for one batch.*data\.seq_len=40"):
        corpus_of(data_config(tmp_path, path, seq_len=41))
    with pytest.raises(UserError, match=r"too small for one batch.*train\.global_batch=5"):
        corpus_of(data_config(tmp_path, path, seq_len=8, **{"train.global_batch": 6}))
    with pytest.raises(UserError, match=r"Raise data\.unique_tokens=5"):
        corpus_of(data_config(tmp_path, path, seq_len=8, unique_tokens=5))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cache": "s3://bucket"}, "is a URL"),
        ({"tokenizer": "bpe:100"}, "needs a size from 257"),
        ({"holdout": 1.5}, "not a fraction"),
        ({"encoding": "rot13"}, "not a text encoding"),
        ({"mix": {"a": {"path": "a", "weight": 0}}}, "Every weight"),
        (
            {"mix": {"web": {"path": "a"}}, "stages": [{"start": 2, "weights": {"wed": 1}}]},
            "Did you mean web",
        ),
        ({"stages": [{"start": 2}, {"start": 2}]}, "given twice"),
    ],
)
def test_impossible_keys(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        data_config(tmp_path, **keys)


def stage_config(folder, samples, stages, **keys):
    np.save(folder / "ids.npy", np.arange(samples * SEQ + 2, dtype="<u2"))
    return data_config(folder, folder / "ids.npy", tokenizer=None, seq_len=SEQ, stages=stages, **keys)


@pytest.mark.parametrize("seed", range(16))
def test_no_token_comes_twice_before_the_others_whatever_the_lengths_batches_and_resumes(tmp_path, seed):
    chance = random.Random(seed)
    samples = chance.choice([300, 3000])  # the larger has windows of several blocks
    lengths = {1: SEQ, 5: chance.choice([2, 3, 7, 8, 16]), 12: chance.choice([SEQ, 8])}
    stages = [{"start": start, "seq_len": length} for start, length in lengths.items() if start > 1]
    config = stage_config(tmp_path, samples, stages, **{"train.global_batch": 5, "train.seed": seed})
    corpus = corpus_of(config)
    loader = Loader(config, corpus, Origin(1, {}))
    seen, step = set(), 0
    while True:
        step += 1
        if chance.random() < 0.3:
            resumed = Loader(config, corpus, Origin(step, loader.cursors(step)))
            assert np.array_equal(resumed.read(step + 9).tokens, loader.read(step + 9).tokens)
            config = config.replace({"train.global_batch": chance.randint(1, samples // 40)})
            loader = Loader(config, corpus, Origin(step, loader.cursors(step)))
        rows = loader.read(step).tokens
        assert rows.shape[1] == lengths[max(start for start in lengths if start <= step)] + 1
        assert (np.diff(rows) == 1).all()
        targets = set(rows[:, 1:].ravel().tolist())
        has_repeat = bool(targets & seen) or len(targets) < rows[:, 1:].size
        seen |= targets
        if has_repeat:
            break
    assert len(seen) >= 0.98 * samples * SEQ


def test_skipping_within_a_stage_of_another_length(tmp_path):
    config = stage_config(tmp_path, 90, [{"start": 5, "seq_len": 8}], **{"train.global_batch": 3})
    corpus = corpus_of(config)
    unbroken = Loader(config, corpus, Origin(1, {}))
    skipping = Loader(config, corpus, Origin(11, unbroken.cursors(11, skip=2)))
    assert np.array_equal(skipping.read(11).tokens, unbroken.read(13).tokens)


def test_a_length_that_was_not_planned_begins_an_epoch_and_says_so(tmp_path, said):
    config = stage_config(tmp_path, 90, [])
    corpus = corpus_of(config)
    origin = Origin(5, Loader(config, corpus, Origin(1, {})).cursors(5))
    longer = config.replace({"data.stages": [{"start": 7, "seq_len": 8}]})
    corpus.describe(longer, 10)
    assert "WARNING" not in said.text
    corpus.describe(longer, 10, origin)
    assert "The seq_len at step 7 was not in data.stages" in said.text


def test_a_run_of_an_earlier_release_keeps_its_order(tmp_path, said):
    keys = {"version": 1, "train.global_batch": 3}
    config = stage_config(tmp_path, 90, [{"start": 2, "seq_len": 8}], **keys)
    corpus = corpus_of(config)
    loader = Loader(config, corpus, Origin(1, {}))
    # As release c038ff1 read them
    assert [loader.read(step).tokens[:, 0].tolist() for step in (1, 2)] == [
        [280, 68, 124],
        [24, 64, 168],
    ]
    corpus.describe(config, 2)
    assert "may be read again" in said.text and "data.version=2" in said.text
