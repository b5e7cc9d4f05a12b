"""The manual's links lead somewhere, and the keys that it names exist."""

import re
from pathlib import Path

import pytest

from pretrain.compose.preset_list import preset_list
from pretrain.config.schema import all_keys

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SECTIONS = {key.partition(".")[0] for key in all_keys() if "." in key}
NOT_KEYS = re.compile(r".*\.(log|json|md|py|bin)|model\.(layers\.\d|options).*|data\.mix\..*")


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_key_exists(page):
    text = page.read_text()
    if page.name == "torchtitan.md":
        text = re.sub(r"^\|[^|]*\|", "", text, flags=re.MULTILINE)  # its keys, in the first column
    named = set(re.findall(rf"`'?((?:{'|'.join(SECTIONS)})(?:\.[a-z_0-9]+)+)[`=]", text))
    assert not {key for key in named - set(all_keys()) if not NOT_KEYS.fullmatch(key)}


def test_the_list_of_presets_is_current():
    assert (ROOT / "docs/presets.md").read_text() == preset_list(), "run `make docs`"
