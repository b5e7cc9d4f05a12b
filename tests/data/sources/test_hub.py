"""The real `datasets` and hub clients, against a small server of our own that speaks the hub's protocol."""

import hashlib
import http.server
import io
import json
import os
import subprocess
import sys
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pytest
from pyarrow import parquet

from pretrain.data.sources.paths import absolute

CARD = """---
configs:
- config_name: small
  default: true
  data_files: [{split: train, path: small/train-*}, {split: validation, path: small/dev.jsonl}]
- config_name: large
  data_files: [{split: train, path: large/*}]
---
"""
MAIN, OLD = "a" * 40, "b" * 40
COUNTS = {"small/train-0.jsonl": 2, "small/train-1.jsonl": 3, "small/dev.jsonl": 1, "large/a.jsonl": 7}


def two_languages():
    table = io.BytesIO()
    parquet.write_table(pa.table({"text": ["yes", "oui", "non"], "language": ["en", "fr", "fr"]}), table)
    return table.getvalue()


# Commit -> its only file, its card's options, and the documents and tokens that it makes
WITH_OPTIONS = {
    "1" * 40: ("a.txt", b"a\nb\n\nc", "", [3, 6]),
    "2" * 40: ("a.txt", b"a\nb\n\nc", "sample_by: paragraph", [2, 6]),
    "3" * 40: ("a.csv", b"1,one\n2,two\n", "column_names: [id, text]", [2, 8]),
    "4" * 40: ("a.json", b'{"text": "about", "rows": [{"text": "a"}, {"text": "b"}]}', "field: rows", [2, 4]),
    "5" * 40: ("a.parquet", two_languages(), 'filters: [[[language, "==", en]]]', [1, 4]),
}


def files_at(commit):
    if commit in WITH_OPTIONS:
        name, content, options, _ = WITH_OPTIONS[commit]
        card = f"---\nconfigs:\n- {{config_name: default, data_files: {name}, {options}}}\n---\n"
        return {"README.md": card.encode(), name: content}
    line = b'{"text": "new"}\n' if commit == MAIN else b'{"text": "older"}\n'
    return {"README.md": CARD.encode()} | {name: line * count for name, count in COUNTS.items()}


class Hub(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self):
        url = urlsplit(self.path)
        path = unquote(url.path).removeprefix("/api")
        if not (path + "/").startswith("/datasets/us/notes/"):
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        verb, revision, *rest = [*path.split("/")[4:], "", ""]
        if verb in self.server.busy:  # the clients do not ask these again by themselves
            return self.reply(self.server.busy.pop(verb), b"{}", {})
        commit, name = OLD if revision in ("v1", OLD) else MAIN, "/".join(filter(None, rest))
        commit = revision if revision in WITH_OPTIONS else commit
        files = files_at(commit)
        entries = [
            {"type": "file", "path": key, "size": len(data), "oid": "0"} for key, data in files.items()
        ]
        entries += [{"type": "directory", "path": folder, "oid": "0"} for folder in ("small", "large")]
        if verb == "resolve" and name in files:
            tag = hashlib.sha1(files[name]).hexdigest()
            return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{tag}"'})
        if verb in ("", "revision"):
            body = {"id": "us/notes", "sha": commit, "siblings": [{"rfilename": key} for key in files]}
        elif verb == "tree" and name in ("", "small", "large"):
            deep = "recursive=true" in url.query.lower()
            below = [entry for entry in entries if entry["path"].startswith(name and f"{name}/")]
            body = [entry for entry in below if deep or entry["path"].rpartition("/")[0] == name]
        elif verb == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            body = [entry for entry in entries if entry["path"] in asked]
        else:
            return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.reply(200, json.dumps(body).encode(), {})

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = answer


PREPARE = """
import json, pathlib, sys
from pretrain.data.corpus import fetch_from_hub
from pretrain.data.prepare.preparer import prepare_all
from pretrain.data.tokenizer.loading import open_tokenizer
from pretrain.errors import UserError
from tests.support.data import data_config
for keys in json.loads(sys.argv[2]):
    config = data_config(pathlib.Path(sys.argv[1]), **keys)
    try:
        fetch_from_hub(config)
        summary = prepare_all(config, open_tokenizer(config))
        print(json.dumps([summary["documents"], summary["tokens"], summary["validation"]]))
    except UserError as error:
        print(json.dumps(str(error)))
"""


@pytest.mark.slow
def test_name_split_and_revision_and_then_no_network(tmp_path, pytestconfig):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.busy = {"tree": 429, "revision": 503}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hub"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }

    def prepare(*cases):
        arguments = [sys.executable, "-c", PREPARE, tmp_path, json.dumps(cases)]
        result = subprocess.run(arguments, env=environment, cwd=pytestconfig.rootpath, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return [json.loads(line) for line in result.stdout.splitlines()]

    cases = [
        {"train": "us/notes", "validation": "us/notes"},
        {"train": "hf:us/notes:large"},
        {"train": "hf:us/notes::validation@v1"},
    ]
    expected = [[5, 20, {"validation": {"documents": 1, "tokens": 4}}], [7, 28, {}], [1, 6, {}]]
    for commit, (*_, counts) in WITH_OPTIONS.items():
        cases.append({"train": f"hf:us/notes@{commit}"})
        expected.append([*counts, {}])
    cases.append(cases[-1] | {"version": 1})  # a run of an earlier release has every row
    expected.append([3, 12, {}])
    try:
        *results, split, missing = prepare(*cases, {"train": "hf:us/notes::trian"}, {"train": "us/nothing"})
    finally:
        server.shutdown()
        server.server_close()
    assert results == expected and not server.busy
    assert "Did you mean train?" in split and "neither a local path nor a data set" in missing
    assert prepare(*cases) == expected


@pytest.mark.parametrize(
    "entry", ["notes", "us/notes.jsonl.gz", "here/notes", "./notes", "us/notes/", "a/b/c"]
)
def test_what_looks_like_a_path_is_not_asked_of_the_hub(tmp_path, monkeypatch, entry):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    assert absolute(entry) == str(tmp_path / entry)
