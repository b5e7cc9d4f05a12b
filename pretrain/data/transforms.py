"""`data.transforms`: they rewrite each training sample, under checks that keep a run repeatable."""

import inspect
import itertools
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import xxhash

from pretrain.config import Config
from pretrain.data.corpus import Corpus
from pretrain.data.tokenizer.vocabulary import Tokenizer
from pretrain.data.tokens.stream import Stream
from pretrain.errors import Failure, UserError, is_transient
from pretrain.plugins.blame import PluginError, blame
from pretrain.registry import TRANSFORMS

TRIAL_SAMPLES = 16  # of each source, before a run starts


class Transform:
    """A registered function of (ids, rng), or a class that makes one from (config, tokenizer)."""

    def __init__(self, name: str, config: Config, tokenizer: Tokenizer) -> None:
        self.name = name
        self.vocab_size = config.model.vocab_size or tokenizer.vocab_size
        self.registered = TRANSFORMS.find("data.transforms", name)
        self.function = self.registered
        if isinstance(self.registered, type):
            self.function = self._call(self.registered, config, tokenizer, usage="(config, tokenizer)")

    def __call__(self, ids: np.ndarray, seed: int) -> np.ndarray:
        result = self._call(self.function, ids.copy(), np.random.default_rng(seed), usage="(ids, rng)")
        new = _as_array(result)
        if new is None:
            self._refuse(f"returned {result!r:.60}. Return the new ids, as one array or list.")
        if len(new) != len(ids):
            self._refuse(
                f"returned {len(new)} ids for a sample of {len(ids)}. Return as many as it is given: "
                "cut what is too long, and replace tokens instead of dropping them."
            )
        if new.dtype.kind not in "iu":
            self._refuse(f"returned ids of type {new.dtype}. Return integers.")
        if new.min() < 0:
            self._refuse(f"returned the id {new.min()}. Return ids from 0 to {self.vocab_size - 1}.")
        if new.max() >= self.vocab_size:
            self._refuse(
                f"returned the id {new.max()}. Return ids from 0 to {self.vocab_size - 1}, or add ids with "
                "data.special_tokens or model.vocab_size."
            )
        return new.astype(np.int64)

    def check_repeats(self, ids: np.ndarray, seed: int, result: np.ndarray) -> None:
        if not np.array_equal(self(ids, seed), result):
            self._refuse(
                "gave two results for one sample and one seed, so resumes and layouts would disagree. "
                "Draw every random number from its argument `rng`, and keep no state between calls."
            )

    def check_own_randomness(self, ids: np.ndarray, seed: int) -> None:
        """Finds a draw from a global generator even where it seldom changes the result."""

        def drawn_from() -> set[str]:
            before = _global_states()
            self(ids, seed)
            after = _global_states()
            return {name for name in before if before[name] != after[name]}

        if names := drawn_from() & drawn_from():  # twice, since an import or another thread may draw once
            self._refuse(
                f"draws from the global generator of `{min(names)}`, so resumes and layouts would disagree. "
                "Draw from its argument `rng`, as in rng.random() or rng.integers(n)."
            )

    def _call(self, function: Callable[..., Any], *arguments: object, usage: str) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            if isinstance(error, Failure) or is_transient(error):
                raise
            if blamed := blame(error, [Path(self._definition()[0])]):
                raise PluginError(
                    f"{blamed}\nMend it, or take {self.name} out of data.transforms."
                ) from error
            self._refuse(f"cannot be called: {error!s:.300}. It must take {usage}.")

    def _refuse(self, mistake: str) -> NoReturn:
        file, line = self._definition()
        raise PluginError(f"The transform {self.name} ({file}, line {line}) {mistake}")

    def _definition(self) -> tuple[str, int]:
        """The file and the line of the code that it runs."""
        function = inspect.unwrap(getattr(self.registered, "func", self.registered))  # a partial has `func`
        if not inspect.isroutine(function):  # a class, or an object that can be called
            function = inspect.getattr_static(function, "__call__", None)
        code = getattr(function, "__code__", None)
        return (code.co_filename, code.co_firstlineno) if code else (repr(self.registered), 1)


def _as_array(result: object) -> np.ndarray | None:
    with suppress(ValueError, TypeError, RuntimeError):  # a ragged list, or a tensor on a device
        if (array := np.asarray(result)).ndim == 1:
            return array
    return None


def _global_states() -> dict[str, object]:
    states: dict[str, object] = {"random": random.getstate()}
    _, key, *rest = np.random.get_state()
    states["numpy.random"] = np.asarray(key).tobytes(), rest
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def built_transforms(config: Config, tokenizer: Tokenizer) -> dict[str, Transform]:
    """All that the run uses, by name. One that does not fit the tokenizer says so here."""
    return {name: Transform(name, config, tokenizer) for name in config.data.transform_names}


class Transforms:
    """Each source's transforms, in order."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        assert corpus.tokenizer
        self.config = config
        self.streams = corpus.training
        self.separator = corpus.tokenizer.eos_id
        built = built_transforms(config, corpus.tokenizer)
        self.by_source = {
            source: [built[name] for name in config.data.transforms_of(source)] for source in self.streams
        }
        for source, transforms in self.by_source.items():
            if transforms:
                self._check_source(source)

    def apply(
        self, source: str, number: int, ids: np.ndarray, starts: np.ndarray | None, twice: bool = False
    ) -> None:
        """Rewrites a sample's ids and its documents' starts, in place.

        The source has given `number` samples before it. With `twice`, each result must also repeat.
        """
        new = ids
        for transform, seed in self._seeded(source, number):
            given = new
            new = transform(given, seed)
            if twice:
                transform.check_repeats(given, seed, new)
        ends = new == self.separator
        if starts is not None and not np.array_equal(ends, ids == self.separator):
            after_ends = np.flatnonzero(ends[: len(starts) - 1]) + 1
            opening = np.zeros(len(starts), starts.dtype)
            opening[after_ends] = after_ends
            starts[:] = np.maximum.accumulate(opening)
        ids[:] = new

    def try_out(self) -> None:
        """On samples from all over each source, so that most mistakes show before any rank starts."""
        seq_len = self.config.data.seq_len
        for source, stream in self.streams.items():
            samples = stream.samples(seq_len) if self.by_source[source] else 0
            for number in range(0, samples, max(1, samples // TRIAL_SAMPLES)):
                position, targets = stream.sample(number, seq_len)
                ids = np.empty(targets + 1, np.int64)
                stream.read(position, ids)
                for transform, seed in self._seeded(source, number):
                    transform.check_own_randomness(ids, seed)
                    new = transform(ids, seed)
                    transform.check_repeats(ids, seed, new)
                    ids = new

    def _seeded(self, source: str, number: int) -> list[tuple[Transform, int]]:
        key = f"{self.config.train.seed}/{source}/{number}"
        return [
            (transform, xxhash.xxh3_128_intdigest(f"{key}/{place}".encode()))
            for place, transform in enumerate(self.by_source[source])
        ]

    def _check_source(self, source: str) -> None:
        data = self.config.data
        stream = self.streams[source]
        key = f"data.mix.{source}" if data.mix else "data"
        without = f"'{key}.transforms=[]'"
        if masked := [file.name for file in stream.files if file.scored is not None]:
            raise UserError(
                f"data.transforms may move tokens, and the loss mask of {masked[0]} would not follow them. "
                f"Leave that source as it is with {without}, or count every token with {key}.chat_loss=all."
            )
        if data.mask_documents and (unmarked := _without_separators(stream, self.separator)):
            raise UserError(
                "After data.transforms, data.mask_documents finds the documents by their separators, and "
                f"those of {unmarked} end with none. "
                f"Set data.separator to the id that ends them, or use {without}."
            )


def _without_separators(stream: Stream, separator: int | None) -> str | None:
    """A file of several documents, of which the first does not end with the separator."""
    indexed = (file for file in stream.files if file.ends_by in ("index", "table") or ".ends" in file.columns)
    for file in itertools.islice(indexed, TRIAL_SAMPLES):
        assert file.bounds
        size = file.tokens.size
        ends = [end for end in file.bounds(1, min(size, 2**16)) if end < size]
        if ends and file.tokens.read(ends[0] - 1, ends[0])[0] != separator:
            return file.name
    return None
