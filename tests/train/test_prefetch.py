"""The next batch goes to the device while a step is running, and never takes the place of another."""

import threading

import pytest

from pretrain.data.loader import Loader
from pretrain.engine.metrics import StepMetrics
from pretrain.engine.micro_batches import Splitter
from pretrain.errors import UserError
from pretrain.train.state import Run


@pytest.fixture
def events(monkeypatch):
    """Each training batch's upload, by its step, and each read of a loss."""
    monkeypatch.setattr("pretrain.data.loader.PEEK_SECONDS", 60)  # whatever the machine's load
    upload, read = Splitter.upload, StepMetrics.read
    seen = []

    def noting_upload(splitter, batch, training):
        if training:
            seen.append(batch.step)
        return upload(splitter, batch, training)

    monkeypatch.setattr(Splitter, "upload", noting_upload)
    monkeypatch.setattr(StepMetrics, "read", lambda metrics: seen.append("read") or read(metrics))
    return seen


def test_each_batch_is_uploaded_once_and_before_the_previous_loss_is_read(place, events):
    place.train("a", "train.stop_at=3")
    assert events == [1, 2, "read", 3, "read", "read"]


def test_prefetching_changes_no_result_where_the_next_step_differs(place, events, monkeypatch):
    changing = [
        "data.stages=[{start: 3, seq_len: 24}]",
        "model.sparse_attention={block: 4, top_k: 1, start: 5}",
        *("model.dropout=0.1", "model.dropout_start=7"),
        *("data.holdout=2", "eval.every=1"),
    ]
    place.train("ahead", *changing)
    monkeypatch.setattr(Run, "peek_batch", lambda run, step: None)
    place.train("plain", *changing)
    for key in "loss", "val_loss":
        assert place.column("ahead", key) == place.column("plain", key)


def test_a_slow_read_does_not_hold_up_the_step_before_it(place, monkeypatch):
    read_batch, read_loss = Loader.read, StepMetrics.read
    loss_was_read = threading.Event()

    def slow_read(loader, step):
        assert step != 2 or loss_was_read.wait(60)
        return read_batch(loader, step)

    monkeypatch.setattr(Loader, "read", slow_read)
    monkeypatch.setattr(StepMetrics, "read", lambda metrics: loss_was_read.set() or read_loss(metrics))
    place.train("a", "train.stop_at=2")
    assert place.column("a", "step") == [1, 2]


def test_a_batch_that_cannot_be_read_fails_its_own_step(place, events, monkeypatch):
    read = Loader.read

    def failing_read(loader, step):
        if step == 3:
            raise UserError("The data is damaged.")
        return read(loader, step)

    monkeypatch.setattr(Loader, "read", failing_read)
    assert "The data is damaged." in place.train("a", status=2).stderr
    assert place.column("a", "step") == [1, 2]
