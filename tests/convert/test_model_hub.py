"""Models and tokenizers by hub name: the real clients, against a hub that lives in this process."""

import hashlib
import json
import shutil
from urllib.parse import unquote

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import _http, httpx

from pretrain import load_model
from pretrain.convert.init_from import open_source
from pretrain.data.tokenizer.loading import load_tokenizer, open_tokenizer
from pretrain.errors import UserError
from tests.support.checkpoints import command, refusal
from tests.support.configs import small_config
from tests.support.pretrained import tiny_model

NAME = "us/model"
NEW = "a" * 40
OLD = "b" * 40


class Hub:
    def __init__(self, commits):
        self.commits = commits
        self.branches = {"main": NEW, "step1000": OLD}
        self.is_down = False
        self.is_gated = False
        self.is_mirror = False  # which sends no error codes

    def answer(self, request):
        if self.is_down:
            raise httpx.ConnectError("no route")
        _, is_ours, rest = unquote(request.url.path).partition(f"/{NAME}")
        if not is_ours:
            return httpx.Response(401, headers={"X-Error-Code": "RepoNotFound"})
        if self.is_gated and "Authorization" not in request.headers:
            return httpx.Response(401, headers={"X-Error-Code": "GatedRepo"})
        _, verb, revision, name = [*rest.split("/", 3), "", "", ""][:4]
        commit = self.branches.get(revision or "main", revision)
        if commit not in self.commits:
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        if verb in ("", "revision"):
            siblings = [{"rfilename": name} for name in files]
            return httpx.Response(200, json={"id": NAME, "sha": commit, "siblings": siblings})
        if verb == "tree" and not name:
            entries = [{"type": "file", "path": n, "size": len(d), "oid": tag(d)} for n, d in files.items()]
            return httpx.Response(200, json=entries)
        if verb == "resolve" and name in files:
            headers = {"X-Repo-Commit": commit, "ETag": f'"{tag(files[name])}"'}
            return httpx.Response(200, headers=headers, content=files[name])
        codes = {} if self.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        return httpx.Response(404, headers=codes)


def tag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    """The old one has another RoPE, end token and number of files."""
    files = {}
    for commit, theta, shard in (NEW, 123.0, "1GB"), (OLD, 7.0, "30KB"):
        folder = tmp_path_factory.mktemp("published")
        tiny_model("llama", rope_theta=theta).save_pretrained(folder, max_shard_size=shard)
        for name, text in load_tokenizer("bytes").files.items():
            (folder / name).write_text(text if commit == NEW else text.replace("<|endoftext|>", "</s>"))
        (folder / "generation_config.json").write_text('{"eos_token_id": [256, 33]}')
        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
        files[commit] = {file.name: file.read_bytes() for file in folder.iterdir()}
    return files


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    hub = Hub({commit: dict(files) for commit, files in commits.items()})
    hub.cache = tmp_path / "hub"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub.answer)))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def exported(capsys, name, out):
    shutil.rmtree(out, ignore_errors=True)
    command(capsys, "export", name, "--out", out)
    return {file.name: file.read_bytes() for file in out.iterdir()}


def tokenizer_named(name, cache):
    return open_tokenizer(small_config(**{"data.tokenizer": name, "data.cache": str(cache)}))


@pytest.mark.parametrize(("revision", "theta"), [("", 123.0), ("@step1000", 7.0), (f"@{OLD}", 7.0)])
def test_a_revision_gives_its_own_config_weights_and_tokenizer(hub, tmp_path, revision, theta):
    ids = torch.arange(20)[None]
    with torch.no_grad():
        expected = tiny_model("llama", rope_theta=theta)(ids).logits
        torch.testing.assert_close(load_model(NAME + revision)(ids), expected, atol=1e-4, rtol=0)
    for name in NAME + revision, open_source(NAME + revision).tokenizer:
        assert tokenizer_named(name, tmp_path).decode([256]) == ("</s>" if revision else "<|endoftext|>")


def test_a_tokenizers_name_follows_its_branch_and_needs_no_network_the_second_time(hub, tmp_path):
    assert tokenizer_named(NAME, tmp_path).decode([256]) == "<|endoftext|>"
    hub.branches["main"] = OLD
    assert tokenizer_named(NAME, tmp_path).decode([256]) == "</s>"
    hub.is_down = True
    assert tokenizer_named(NAME, tmp_path).decode([256]) == "</s>"
    shutil.rmtree(hub.cache)  # as on a node that sees only data.cache
    assert tokenizer_named(NAME, tmp_path).decode([256]) == "</s>"


@pytest.mark.parametrize("name", [NAME, f"{NAME}@step1000"])
def test_a_file_that_cannot_be_fetched_is_never_taken_for_absent(hub, tmp_path, capsys, name):
    whole = exported(capsys, name, tmp_path / "whole")
    assert json.loads(whole["generation_config.json"])["eos_token_id"] == [256, 33]
    hub.is_down = True
    assert exported(capsys, name, tmp_path / "again") == whole
    for file in sorted(hub.cache.glob("*/snapshots/*/*")):
        aside = file.rename(tmp_path / "aside")
        assert "`hf download us/model" in refusal(capsys, "export", name, "--out", tmp_path / "out"), file
        aside.rename(file)


@pytest.mark.parametrize("fetched_by", ["pretrain", "a mirror", "hf download", "an older hf download"])
def test_a_model_that_lacks_a_file_opens_without_a_network(hub, tmp_path, capsys, fetched_by):
    del hub.commits[NEW]["generation_config.json"]
    hub.is_mirror = fetched_by == "a mirror"
    if fetched_by == "an older hf download":  # it kept no listing
        hub.commits[NEW][".gitattributes"] = b"*.safetensors filter=lfs"
        for file in hub.commits[NEW]:
            huggingface_hub.hf_hub_download(NAME, file)
    elif fetched_by == "hf download":
        huggingface_hub.snapshot_download(NAME, revision="main")
    else:
        exported(capsys, NAME, tmp_path / "online")
    hub.is_down = True
    files = exported(capsys, NAME, tmp_path / "offline")
    assert json.loads(files["generation_config.json"])["eos_token_id"] == 256
    assert "chat_template.jinja" in files


def test_a_gated_model_says_how_to_log_in(hub, tmp_path, monkeypatch):
    hub.is_gated = True
    for opening in open_source, lambda name: tokenizer_named(name, tmp_path):
        with pytest.raises(UserError, match=r"us/model is gated.*HF_TOKEN"):
            opening(NAME)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert open_source(NAME).all_blocks and tokenizer_named(NAME, tmp_path).eos_id == 256


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"{NAME}@step7", "has no branch, tag or commit step7"),
        ("us/other", "neither a path here nor a repository"),
        ("runs/tiny/checkpoints", "does not exist"),
    ],
)
def test_a_name_that_leads_nowhere_is_explained(hub, tmp_path, name, cause):
    for opening in open_source, lambda name: tokenizer_named(name, tmp_path):
        with pytest.raises(UserError, match=cause):
            opening(name)
