"""Against moto's S3 server on the loopback interface."""

import json
import secrets
import shutil
import threading
from unittest.mock import Mock

import numpy as np
import pytest

from pretrain.data.stores import Folder
from pretrain.errors import MachineFault, UserError
from pretrain.run import mirror
from tests.support.runs import call, told_once, wait_for

pytestmark = pytest.mark.slow
SECRET = "made-up-secret-0123456789"


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("s3fs")
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(server, tmp_path, monkeypatch):
    import s3fs

    names = {"AWS_ENDPOINT_URL": server, "AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": SECRET}
    for name, value in (names | {"XDG_CACHE_HOME": str(tmp_path / "home")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(mirror, "POLL_S", 0.01)
    monkeypatch.setattr(mirror, "PAUSES_S", (0.01,) * 4)
    s3fs.S3FileSystem.clear_instance_cache()
    return s3fs.S3FileSystem(use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := f"bucket-{secrets.token_hex(4)}")
    return f"s3://{name}"


def prepared(place, url, *keys):
    words = ("data", "prepare", "--json", "data.tokenizer=bytes", f"data.cache={place.folder}/cache")
    return json.loads(call(*words, f"data.train={url}", *keys).stdout)


def test_data_follows_the_rules_of_folders(place, s3, bucket):
    for name in ("train-0.jsonl", "more/train-1.jsonl", "test-0.jsonl", "README.md"):
        s3.pipe(f"{bucket}/c/{name}", json.dumps({"text": name}).encode())
    both = ["more/train-1.jsonl", "train-0.jsonl"]
    for suffix, names in {
        "": both,
        "**/*.jsonl": both,
        "train-?.jsonl": both[1:],
        "test-0.jsonl": ["test-0.jsonl"],
    }.items():
        files = prepared(place, f"{bucket}/c/{suffix}")["files"]["data.train"]["read"]
        assert files == [f"{bucket}/c/{name}" for name in names]
    s3.pipe(f"{bucket}/c/train-0.jsonl", b'"a"\n"b"')
    assert prepared(place, f"{bucket}/c")["documents"] == 3
    assert "nothing at" in told_once(place.train("a", f"data.train={bucket}/d", status=2))


def test_a_token_file_brings_its_mask(place, s3, bucket):
    s3.pipe(f"{bucket}/train.bin", np.arange(200, dtype="<u2").tobytes())
    s3.pipe(f"{bucket}/train_mask.bin", bytes(200))
    place.train("a", f"data.train={bucket}/train.bin", "train.stop_at=1")
    assert place.column("a", "loss") == [None]


def test_a_listing_of_over_a_thousand_objects_is_whole(s3, bucket):
    s3.pipe({f"{bucket}/c/{index}.txt": b"a" for index in range(1010)})
    assert len(Folder(f"{bucket}/c").objects()) == 1010


def test_a_run_whose_disk_is_gone_resumes_bit_for_bit(place, s3, bucket):
    s3.put(str(place.text), f"{bucket}/text.jsonl")
    keys = (f"data.train={bucket}/text.jsonl", "checkpoint.every=2")
    place.train("whole", *keys)
    keys += (f"checkpoint.mirror={bucket}/run",)
    place.train("a", *keys, "train.stop_at=3")
    assert "step 3" in call("status", place.folder / "a").stdout.partition("mirror")[2].splitlines()[0]
    shutil.rmtree(place.folder / "a")
    assert "another checkpoint.mirror" in told_once(place.train("a", *keys, "optim.lr=1", status=2))
    place.train("a", *keys, "train.stop_at=5", f"data.cache={place.folder}/other")
    call("train", "--resume", f"{bucket}/run", f"run.dir={place.folder}/b")
    assert place.state("b") == place.state("whole")
    assert place.column("b", "loss") == place.column("whole", "loss")
    assert not any(SECRET.encode() in path.read_bytes() for path in place.folder.rglob("*") if path.is_file())


def test_an_upload_that_ends_at_any_file_loses_nothing(place, s3, bucket, monkeypatch):
    url = f"checkpoint.mirror={bucket}/run"
    place.train("a", url, "train.stop_at=2")
    upload = Folder.upload
    sizes = []

    def cut_short(self, files):
        sizes.append(len(files))
        upload(self, dict(list(files.items())[:sent]))
        raise MachineFault("The line is dead.")

    monkeypatch.setattr(Folder, "upload", cut_short)
    monkeypatch.setattr(mirror, "LAST_ATTEMPTS", 1)
    sent = 0
    while not sizes or sent < sizes[0]:
        assert "not mirrored" in place.train("a", url, "train.stop_at=4", status=1).stderr
        assert "failing: The line is dead" in call("status", place.folder / "a").stdout
        place.train(f"from-{sent}", f"checkpoint.load={bucket}/run", "train.stop_at=0")
        assert place.state(f"from-{sent}") == place.state("a", 2)
        sent += 1
    monkeypatch.setattr(Folder, "upload", upload)
    place.train("a", url, "train.stop_at=4")
    assert json.loads(call("status", place.folder / "a", "--json").stdout)["mirror"]["step"] == 4


def test_a_store_that_hangs_stalls_no_step(place, s3, bucket, monkeypatch):
    upload = Folder.upload

    def after_training(self, files):
        assert threading.current_thread().name == "mirror"
        wait_for(lambda: place.run("a").recorded_status().state == "done")
        upload(self, files)

    monkeypatch.setattr(Folder, "upload", after_training)
    place.train("a", f"checkpoint.mirror={bucket}/run", "checkpoint.every=1", "checkpoint.keep=1")
    assert s3.exists(f"{bucket}/run/checkpoints/step-00000008/manifest.json")


def test_a_rolled_back_step_is_not_resumed_from(place, s3, bucket):
    keys = (f"checkpoint.mirror={bucket}/run", "checkpoint.every=2")
    place.train("a", *keys, "train.stop_at=6")
    call("rollback", place.folder / "a", "--to", 2, "--skip", 3)
    place.train("a", *keys, "train.stop_at=4")
    place.train("b", *keys, "train.stop_at=4")
    assert place.saved("b") == [4] and place.state("b") == place.state("a", 4)


@pytest.mark.parametrize("name", ["manifest.json", "rank-00000.safetensors"])
def test_a_damaged_copy_gives_way_to_the_one_before(place, name):
    keys = (f"checkpoint.mirror=file://{place.folder}/copy", "checkpoint.every=4")
    place.train("a", *keys)
    file = place.folder / "copy/checkpoints/step-00000008" / name
    file.write_bytes(file.read_bytes()[:-9] + bytes(9))
    assert (
        "step 8 in"
        in call("train", "--resume", f"file://{place.folder}/copy", f"run.dir={place.folder}/b").stderr
    )
    assert place.state("b") == place.state("a")


def test_a_mirror_serves_one_run_and_is_never_started_over(place):
    url = f"checkpoint.mirror=file://{place.folder}/copy"
    place.train("a", url, "train.stop_at=1")
    place.train("b", "train.stop_at=1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mirror, "LAST_ATTEMPTS", 2)
        patch.setattr(mirror, "PAUSES_S", (0.01, 0.01))
        assert "holds another run" in place.train("b", url, status=1).stderr
    (place.folder / "copy/checkpoints/step-00000001/manifest.json").write_text("[")
    assert "are damaged" in told_once(place.train("c", url, status=2))


def test_a_stores_refusal_is_the_users_and_its_silence_the_machines(tmp_path, monkeypatch):
    store = Folder(f"file://{tmp_path}")
    with pytest.raises(UserError, match="Cannot read a of"):
        store.read("a")
    monkeypatch.setattr(store._store, "find", Mock(side_effect=TimeoutError))
    with pytest.raises(MachineFault, match="TimeoutError"):
        store.objects()
    monkeypatch.setattr("fsspec.url_to_fs", Mock(side_effect=ImportError))
    with pytest.raises(UserError, match=r"pretrain\[gcs\]"):
        Folder("gs://bucket")


def test_a_model_goes_out_and_comes_back(place, s3, bucket):
    place.train("a", "train.precision=fp32")
    call("export", place.folder / "a", "--out", f"{bucket}/model")
    assert "already exists" in told_once(
        call("export", place.folder / "a", "--out", f"{bucket}/model", status=2)
    )
    place.train("b", f"model.init_from={bucket}/model", "train.precision=fp32", "train.stop_at=0")
    assert place.state("b")["model.head"] == place.state("a")["model.head"]
    assert place.run("b").config().model.init_from == f"{bucket}/model"
    place.resume("b")


@pytest.mark.parametrize("key", ["data.train", "model.init_from", "checkpoint.mirror"])
@pytest.mark.parametrize("url", [f"s3://me:{SECRET}@bucket/a", f"'s3://bucket/a?Signature={SECRET}'"])
def test_a_url_with_a_credential_is_refused(place, key, url):
    message = told_once(place.train("a", f"{key}={url}", status=2))
    assert key in message and SECRET not in message and not (place.folder / "a").exists()
