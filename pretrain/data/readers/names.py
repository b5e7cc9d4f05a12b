"""Names that set a file apart, in a folder or in an archive."""

import re
from collections.abc import Iterable, Sequence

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
_HELD_OUT_WORDS = "val|valid|validation|dev|devtest|eval|h[oe]ld[-_]?out|test|tst"
_DOUBTFUL_WORDS = "testing|evaluation|tests|evals"  # also names of topics and of source code
TRAINING = re.compile(_WORD.format("train|training"), re.IGNORECASE)
_HELD_OUT = re.compile(_WORD.format(_HELD_OUT_WORDS), re.IGNORECASE)
_ANY_SPLIT = re.compile(_WORD.format(f"train|training|{_HELD_OUT_WORDS}|{_DOUBTFUL_WORDS}"), re.IGNORECASE)
_NUMBERS_AND_SUFFIXES = re.compile(r"([-_. \d]|of)*(\.\w+)*")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")


def _in_words(name: str) -> str:
    return _CAMEL_CASE.sub("_", name)


def _without_split(name: str) -> str:
    """What `train_en-0.txt` and `test_en-1.txt` have in common."""
    return re.sub(r"\d+", "", _ANY_SPLIT.sub("*", name)).lower()


class Splits:
    """Tells `train`, `validation` and `test` by a path's names, in the light of all the names beside them."""

    def __init__(self, all_names: Iterable[str] = ()) -> None:
        training = [name for name in map(_in_words, all_names) if TRAINING.search(name)]
        self._twins = set(map(_without_split, training))
        self._has_training_split = any(map(TRAINING.match, training))

    def of(self, names: Sequence[str], is_titled: bool = True, last_decides: bool = False) -> str | None:
        """A held-out name anywhere overrides `train`: `datasets` calls a lone split that, as in val/train-0.

        `is_titled`: the file is one document, so its name may be a title such as `test-plan.md`.
        """
        verdicts = [self._of_name(name, is_titled or depth > 0) for depth, name in enumerate(reversed(names))]
        verdicts = [verdict for verdict in verdicts if verdict]
        held_out = [verdict for verdict in verdicts if verdict != "train"]
        return next(iter(verdicts if last_decides else held_out + verdicts), None)

    def _of_name(self, name: str, may_be_title: bool) -> str | None:
        if not may_be_title or _without_split(_in_words(name)) in self._twins:
            name = _in_words(name)  # wikiTest.jsonl, but not MyTest.md
        words = [word for word in _ANY_SPLIT.finditer(name) if not TRAINING.fullmatch(word[0])]
        is_training = bool(TRAINING.search(name))
        for word in words:
            comes_last = bool(_NUMBERS_AND_SUFFIXES.fullmatch(name, word.end()))
            is_sure = bool(_HELD_OUT.fullmatch(word[0]))
            if is_training:
                counts = is_sure and comes_last  # train_holdout.jsonl
            elif _without_split(name) in self._twins or (
                self._has_training_split and word.start() == 0 and is_sure
            ):
                counts = True  # test_matched/ beside train/
            elif may_be_title:
                counts = (
                    is_sure and comes_last and not name[: word.start()].endswith(" ")
                )  # not "Turing test"
            else:
                counts = is_sure or (word.start() == 0 and comes_last)
            if counts:
                return "test" if word[1].lower().startswith(("test", "tst")) else "validation"
        return "train" if is_training else None
