"""Names that set a file apart, in a folder or in an archive."""

import re
from collections.abc import Container, Sequence

ABOUT_THE_DATA = re.compile(
    r"(read_?me|licen[cs]e)(?!.*\.(jsonl|parquet|arrow|[ct]sv))([-_. ].*)?"
    r"|(sources|notice|changelog|copying|citation|(md5|sha256)sums)(\.md|\.txt)?"
    r"|(dataset_(infos?|dict)|state|meta|metadata|manifest|tokenizer|tokenizer_config)\.json"
    r"|(licenses|programming-languages|sizes|_info|\d+_stats)\.json",  # The Stack's and WebDataset's
    re.IGNORECASE,
)
# Beside files of records, these are no documents.
ABOUT_RECORDS = re.compile(
    r"(urls?|files?(_?list)?|paths|checksums?|hashes|requirements|merges|vocab|stats|statistics|logs?|todo|info"
    r"|notes|manifest|(data|dataset)_?(card|sheet)|contributing|authors)\.(txt|md|rst)",
    re.IGNORECASE,
)

_WORD = r"(?:^|(?<=[-_. =]))({})(?:[-_ ]?(?:set|data|split))?(?=[-_. \d]|$)"
_HELD_OUT_WORDS = "val|valid|validation|dev|eval|h[oe]ld[-_]?out|test"
TRAINING = re.compile(_WORD.format("train|training"), re.IGNORECASE)
_HELD_OUT = re.compile(_WORD.format(_HELD_OUT_WORDS), re.IGNORECASE)
_ANY_SPLIT = re.compile(_WORD.format(f"train|training|{_HELD_OUT_WORDS}|testing|evaluation"), re.IGNORECASE)
_NUMBERS_AND_SUFFIXES = re.compile(r"([-_. \d]|of)*(\.\w+)*")


def without_split(name: str) -> str:
    """What `train_en-0.txt` and `test_en-1.txt` have in common."""
    return re.sub(r"\d+", "", _ANY_SPLIT.sub("*", name)).lower()


def split_of(names: Sequence[str], twins: Container[str] = (), is_titled: bool = True) -> str | None:
    """`train`, `validation`, `test` or None, by the last of a path's names that tells.

    Folders, and files that are one document each (`is_titled`), may be called `dev-tools` or `test-plan.md`.
    Their word counts only if it comes last, or if `twins` has `without_split` of a training name like it.
    """
    for depth, name in enumerate(reversed(names)):
        word = _ANY_SPLIT.search(name)
        if not word:
            continue
        if TRAINING.search(name):
            return "train"
        is_held_out = without_split(name) in twins
        for held in _HELD_OUT.finditer(name):
            comes_last = _NUMBERS_AND_SUFFIXES.fullmatch(name, held.end())
            is_held_out |= bool(comes_last) or (depth == 0 and not is_titled)
        if is_held_out:
            return "test" if word[1].lower().startswith("test") else "validation"
    return None
