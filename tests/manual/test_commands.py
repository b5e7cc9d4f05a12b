"""Runs each page's `pretrain` commands in order, as a reader would, at a hundredth of their steps.

Lines that start with `make`, `srun` or `sbatch` have tests of their own. scaling.md's first section is run
in tests/scale, and the walkthrough is for 64 GPUs.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from pretrain.compose import arguments
from tests.support.runs import call, write_text

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STEPS = re.compile(
    r"(\bsteps[=:] ?|stop_at=|\bevery: |schedule\.decay=|schedule\.warmup=|--step |--to |--skip )(\d+)00\b"
)
SMALLER = {
    r"(global|micro)_batch: \d+": r"\1_batch: 2",
    r"seq_len: \d+": "seq_len: 32",
    r"  tokens: \d+": "  tokens: 256",
    r"bpe:\d+": "bpe:300",
    r"builtin:python-docs": "my-corpus/",
    r"holdout: 0\.\d+": "holdout: 0.1",
    r"HuggingFaceTB/SmolLM2-135M-Instruct": "published",
    r"step-(\d{6})00\b": r"step-00\1",
}


def toy(text):
    text = STEPS.sub(r"\1\2", text)
    for pattern, replacement in SMALLER.items():
        text = re.sub(pattern, replacement, text)
    return text


def blocks(page, language):
    text = re.sub(r"## From a corpus to a size.*?(?=\n## )", "", page.read_text(), flags=re.DOTALL)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(page):
    script = "".join(blocks(page, "sh")).replace("\\\n", "")
    return re.findall(r"^ *pretrain (.*)", script, re.MULTILINE)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """A folder with the files that the manual speaks of, and with toy presets in place of ours."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(arguments.PRESETS, "conf")
    for preset in Path("conf/experiment").iterdir():
        preset.write_text(toy(preset.read_text()))
    monkeypatch.setattr(arguments, "PRESETS", tmp_path / "conf")

    Path("my-corpus").mkdir()
    write_text(Path("my-corpus/text.jsonl"), documents=2000)
    write_text(Path("books.jsonl"), seed=1)
    Path("questions.jsonl").write_text(json.dumps({"prompt": "every matrix"}) + "\n")
    Path("continue.yaml").write_text(toy(blocks(ROOT / "docs/recipes.md", "yaml")[0]))
    Path("gru.py").write_text("\n".join(blocks(ROOT / "docs/plugins.md", "python")[:2]))
    Path("mine.py").write_text("\n".join(blocks(ROOT / "docs/python.md", "python")[1:]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if commands(page) and page.stem != "walkthrough"],
    ids=lambda page: page.name,
)
def test_the_commands_of_a_page_work(page, reader):
    script = toy("\n".join(commands(page))) + Path("continue.yaml").read_text() * (page.stem == "recipes")
    if page.stem != "README" and ("runs/demo" in script or "published" in script):
        call("train", "+experiment=tiny", "run.dir=runs/demo")
        call("export", "runs/demo", "--out", "published")
    for command in commands(page):
        call(*shlex.split(toy(command), comments=True))


@pytest.mark.slow
def test_datatroves_output_is_read(reader):
    pytest.importorskip("datatrove")
    Path("my-corpus/text.jsonl").write_text(
        "".join(json.dumps({"text": "a" * size}) + "\n" for size in (9, 300, 400))
    )
    exec(blocks(ROOT / "docs/data.md", "python")[0], {})
    stats = json.loads(call("data", "stats", "--json", "data.train=clean/", "data.tokenizer=bytes").stdout)
    assert stats["sources"]["train"]["tokens"] == 301 + 401
