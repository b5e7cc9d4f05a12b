"""`data.transforms`: what a transform is given, what becomes of its result, and its mistakes."""

import json

import numpy as np
import pytest

import pretrain
from pretrain.data.loader import Loader, Origin
from pretrain.errors import UserError
from pretrain.registry import TRANSFORMS
from pretrain.train import spikes
from tests.support.data import corpus_of, data_config, prose, write_jsonl
from tests.support.plugins import EXAMPLES, forget_plugins, place, write_plugin
from tests.support.runs import call, told_once

__all__ = ["place"]

END = 256
REVERSE = """
    import pretrain

    @pretrain.register_transform("reverse")
    def reverse(ids, rng):
        return ids[::-1]
"""
NOISE = (f"plugins={EXAMPLES / 'token_noise.py'}", "data.transforms=[token_noise,fim]")


def stamp(ids, rng):
    ids[0] = rng.integers(END)
    return ids.tolist()


@pytest.fixture(autouse=True)
def registered():
    functions = {"backwards": lambda ids, rng: ids[::-1], "stamp": stamp}
    for name, function in functions.items():
        pretrain.register_transform(name)(function)
    yield
    for name, function in functions.items():
        TRANSFORMS.unregister(name, function)


def config_of(folder, **keys):
    text = write_jsonl(folder / "a.jsonl", [prose(seed, seed % 5) for seed in range(40)])
    return data_config(folder, text, **{"seq_len": 31, "train.global_batch": 6} | keys)


def batch_of(config, step=1, rows_of=range):
    return Loader(config, corpus_of(config), Origin(1, {}), rows_of).read(step)


def test_transforms_apply_in_order_and_never_to_validation(tmp_path):
    plain = config_of(tmp_path, holdout=0.2)
    config = plain.replace({"data.transforms": ["stamp", "backwards"]})
    before, after = batch_of(plain).tokens, batch_of(config).tokens
    assert np.array_equal(after[:, :-1], before[:, :0:-1]) and (after[:, -1] != before[:, 0]).any()
    ours, theirs = (next(corpus_of(each).validation_batches(None, 4, range)) for each in (config, plain))
    assert np.array_equal(ours.tokens, theirs.tokens)


def test_a_samples_draws_follow_the_seed_and_not_its_step_or_rank(tmp_path):
    config = config_of(tmp_path, transforms=["stamp"])
    whole = np.concatenate([batch_of(config, step).tokens for step in (1, 2)])
    smaller = config.replace({"train.global_batch": 4})
    halves = (lambda rows: range(1), lambda rows: range(1, rows))
    parts = [batch_of(smaller, step, rows_of).tokens for step in (1, 2, 3) for rows_of in halves]
    assert np.array_equal(np.concatenate(parts), whole)
    assert len(set(whole[:, 0])) > 8
    assert (batch_of(config.replace({"train.seed": 1})).tokens[:, 0] != whole[:6, 0]).any()


def test_each_epoch_draws_anew(tmp_path):
    config = config_of(tmp_path, transforms=["stamp"], unique_tokens=32, **{"train.global_batch": 1})
    rows = np.concatenate([batch_of(config, step).tokens for step in (1, 2, 3)])
    assert (rows[:, 1:] == rows[0, 1:]).all() and len(set(rows[:, 0])) == 3


@pytest.mark.parametrize("name", ["backwards", "fim", "stamp"])
def test_document_masks_follow_the_new_separators(tmp_path, name):
    batch = batch_of(config_of(tmp_path, transforms=[name], mask_documents=True))
    assert batch.document_starts.any()
    for tokens, starts in zip(batch.tokens.tolist(), batch.document_starts.tolist(), strict=True):
        assert starts == [max([0] + [at + 1 for at in range(end) if tokens[at] == END]) for end in range(31)]


def test_document_masks_refuse_documents_that_end_with_no_separator(tmp_path):
    np.arange(200, dtype="<u2").tofile(tmp_path / "a.ds")
    np.array([50, 200], "<u8").tofile(tmp_path / "a.ds.index")
    config = data_config(
        tmp_path, tmp_path / "a.ds", seq_len=31, transforms=["backwards"], token_dtype="uint16"
    )
    assert (np.diff(batch_of(config).tokens) == -1).all()
    with pytest.raises(UserError, match=r"a\.ds end with none"):
        batch_of(config.replace({"data.mask_documents": True}))


def test_a_source_with_a_loss_mask_is_refused_until_it_is_left_out(tmp_path):
    record = {"input_ids": [5, 6, 7, 8, END], "loss_mask": [0, 0, 1, 1, 1]}
    (tmp_path / "chat.jsonl").write_text((json.dumps(record) + "\n") * 30)
    mix = {"chat": {"path": tmp_path / "chat.jsonl", "text_field": "input_ids"}}
    plain = config_of(tmp_path, mix=mix | {"text": {"path": tmp_path / "a.jsonl"}})
    config = plain.replace({"data.transforms": ["backwards"]})
    with pytest.raises(UserError, match=r"'data.mix.chat.transforms=\[\]'"):
        batch_of(config)
    before, after = batch_of(plain), batch_of(config.replace({"data.mix.chat.transforms": []}))
    is_chat = before.sources == 0
    assert is_chat.sum() == 3 and np.array_equal(after.scored, before.scored)
    assert np.array_equal(after.tokens, np.where(is_chat[:, None], before.tokens, before.tokens[:, ::-1]))
    with pytest.raises(UserError, match="backward is not a valid value"):
        plain.replace({"data.mix.text.transforms": ["backward"]})


def test_the_objective_rewrites_what_the_transforms_give(tmp_path):
    plain = config_of(tmp_path, **{"model.vocab_size": 289, "train.global_batch": 12})
    denoising = batch_of(plain.replace({"data.transforms": ["backwards"], "train.objective.name": "ul2"}))
    is_prefix_row = (denoising.tokens <= END).all(1)
    assert 0 < is_prefix_row.sum() < 12
    assert np.array_equal(denoising.tokens[is_prefix_row], batch_of(plain).tokens[is_prefix_row, ::-1])


def test_a_spike_blames_no_document_of_a_row_whose_tokens_may_have_moved(tmp_path):
    plain = config_of(tmp_path)
    row = int((batch_of(plain).tokens[:, 1:-1] == END).any(1).argmax())
    for config, is_named in (plain, True), (plain.replace({"data.transforms": ["backwards"]}), False):
        loader = Loader(config, corpus_of(config), Origin(1, {}))
        assert bool(spikes._documents(loader, 1, row, np.ones(31), 0.5)) == is_named


def test_a_run_trains_on_what_data_show_prints(place):
    place.train("plain", "train.steps=1")
    place.train(
        "a", f"plugins={write_plugin(place.folder / 'mine.py', REVERSE)}", "data.transforms=[reverse]"
    )
    assert place.batch("a", 1) == [row[::-1] for row in place.batch("plain", 1)]
    assert place.column("a", "loss")[0] != place.column("plain", "loss")[0]
    forget_plugins()
    assert "--trust-plugins" in told_once(call("data", "show", "a", "--step", 1, status=2))


def test_the_example_is_short_and_resumes_bit_for_bit(place):
    assert len((EXAMPLES / "token_noise.py").read_text().splitlines()) < 30
    place.train("whole", *NOISE)
    place.train("parts", *NOISE, "train.stop_at=3")
    assert "data.transforms" in told_once(place.resume("parts", "data.transforms=[fim]", status=2))
    place.resume("parts")
    assert place.state("whole") == place.state("parts")


@pytest.mark.slow
def test_the_example_trains_alike_on_every_axis(place):
    keys = (*NOISE, "model.layers=2", "data.mask_documents=true")
    place.train("whole", *keys)
    place.train("parts", *keys, "--nproc", "2", "train.stop_at=2")
    for stop, layout in ((4, "tp=2 cp=1 pp=1"), (6, "tp=1 cp=2 pp=1"), (8, "tp=1 cp=1 pp=2")):
        place.resume(
            "parts", "--nproc", 2, f"train.stop_at={stop}", *(f"parallel.{key}" for key in layout.split())
        )
    assert place.column("parts", "loss") == pytest.approx(place.column("whole", "loss"), rel=1e-9)


MISTAKES = {
    "return ids[1:]": "line 3) returned 16 ids for a sample of 17. Return as many",
    "ids[0] = 1": "line 3) returned None. Return the new ids",
    "return [ids, ids[1:]]": "Return the new ids, as one array",
    "return ids / 1": "of type float64. Return integers",
    "return ids * 0 + 257": "returned the id 257. Return ids from 0 to 256, or add",
    "return ids * 0 - 100": "returned the id -100",
    "return ids[::-1] if random.random() < 1e-9 else ids": "global generator of `random`",
    "return np.random.permutation(ids)": "global generator of `numpy.random`",
    "return ids + int(torch.rand(()))": "global generator of `torch`",
    "return np.random.default_rng().permutation(ids)": "gave two results",
    "return ids[17]": "line 5, raised IndexError",
    "raise pretrain.UserError('In its own words.')": "In its own words.",
}
MISTAKEN = """
import itertools, random, numpy as np, pretrain, torch
calls = itertools.count()
@pretrain.register_transform("mine")
def mine({arguments}):
    {body}
"""


def refused(place, body, arguments="ids, rng"):
    plugin = write_plugin(place.folder / "mine.py", MISTAKEN.format(body=body, arguments=arguments))
    return told_once(place.train("a", f"plugins={plugin}", "data.transforms=[mine]", status=2))


@pytest.mark.parametrize("body", MISTAKES)
def test_a_mistake_is_told_before_the_run_starts(place, body):
    message = refused(place, body)
    assert MISTAKES[body] in message and ("mine.py, line" in message or "raise" in body)
    assert not (place.folder / "a").exists()


def test_a_function_of_other_arguments_is_told_which_it_needs(place):
    assert "mine.py, line 3) cannot be called" in (message := refused(place, "return ids", "ids"))
    assert "It must take (ids, rng)." in message


def test_state_that_shows_only_later_stops_the_run(place):
    assert "gave two results" in refused(place, "return np.roll(ids, max(0, next(calls) - 100))")
    assert place.column("a", "loss")
