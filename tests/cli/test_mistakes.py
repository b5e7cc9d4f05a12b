"""A mistake on the command line, or in a file that it names, is told once."""

import json

import pytest

from tests.data.readers.test_archives import tar
from tests.support.runs import call, told_once

FILES = {
    "tag.yaml": "train: {steps: !!int x}",
    "merge.yaml": "train: {<<: 3}",
    "conf/experiment/list.yaml": "- 1",
    "conf/experiment/lost.yaml": "# @package _global_\ndefaults: [nowhere]",
    "no-config/model.safetensors": "",
    "empty/config.yaml": "train: {steps: 1}",
    "empty/status.json": "{}",
    "list/config.json": "[]",
    "odd/config.json": json.dumps({"model_type": "llama", "rope_scaling": 3}),
    "binary.tar": tar({"0.txt": "text, with no mark".encode("utf-16-le")}),
    "half.tar": tar({"0.txt": "text".encode("utf-16")[:-1]}),
    "json.tar": tar({"0.json": b"{oops"}),
    "twice.tar": tar({"0.txt": b"a", "0.TXT": b"b"}),
    "unsafe/index.json": json.dumps({"shards": [{"format": "mds", "raw_data": {"basename": "../a.mds"}}]}),
}
PREPARE = "data prepare data.tokenizer=bytes data.cache=cache"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("trian", "Did you mean train?"),
        ("train --multirun optim.lr=interval(0,1)", "no list of values"),
        ("train --multirun train.seed=range(200) train.steps=range(1,200)", "more than 10000 jobs"),
        ("train optim=lion", "A plugin can add others"),
        ("train --config-dir nowhere", "is not a folder"),
        ("train tag.yaml", "not valid YAML"),
        ("train merge.yaml", "no mapping"),
        ("train --config-dir conf +experiment=list", "holds no config keys"),
        ("train --config-dir conf +experiment=lost", "does not exist"),
        ("train checkpoint.mirror=folder", "is no URL"),
        ("train --resume file:///nowhere", "needs a directory"),
        ("train --resume file:///nowhere run.dir=a", "mirrors no run"),
        ("eval file:///nowhere", "no whole checkpoint"),
        ("eval no-config", "config.json"),
        ("eval list", "not a JSON object"),
        ("eval odd", "config.json"),
        ("train --multirun --jobs 0 +experiment=tiny optim.lr=1,2", "--jobs"),
        ("rollback empty --to 0", "has not begun"),
        ("export empty --out a --file-gb 0", "not a size"),
        ("train --json", "belong to a sweep"),
        ("train --multirun --resume empty", "takes one run"),
        ("data show a", "--step N"),
        ("data stats --shard 2/2", "not I/N"),
        (f"{PREPARE} data.train=binary.tar", "no byte-order mark"),
        (f"{PREPARE} data.train=half.tar", "not valid utf-16"),
        (f"{PREPARE} data.train=json.tar", "not valid JSON"),
        (f"{PREPARE} data.train=twice.tar", "two members"),
        (f"{PREPARE} data.train=unsafe", "index.json"),
        (
            "data prepare data.tokenizer=bytes data.train=json.tar data.cache=tag.yaml/x",
            "Give a folder that you can write",
        ),
    ],
)
def test_it_names_its_cause(tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert cause in told_once(call(*command.split(), status=2))


def test_the_tables_of_eval_and_stats_name_every_set(place):
    (other := place.folder / "other.jsonl").write_text(place.text.read_text().partition("\n")[0])
    (third := place.folder / "third.txt").write_text("a text of its own")
    sets = f"data.validation={{one:{other},two:{third}}}"
    place.train("a", sets, "train.stop_at=1")
    shown = call("eval", place.folder / "a", "--by-position").stdout
    assert [line.split()[0] for line in shown.splitlines()[:4]] == ["source", "one", "two", "all"]
    assert "8 to 15" in shown

    place.text.write_text(place.text.read_text() * 2)
    shown = call("data", "stats", *place.words("a", sets)[1:]).stdout
    assert "2 × " in shown and "one: 1 of 1" in shown and "two: 0 of 1" in shown
    assert "the data has changed" in told_once(call("data", "show", place.folder / "a", "--step=1", status=2))
