"""Fill in the middle (Bavarian et al., arXiv 2207.14255), on the documents within a sample."""

import json
import shlex

import numpy as np

from pretrain.config import Config
from pretrain.config.methods import FIM_TOKENS
from pretrain.data.tokenizer.vocabulary import Tokenizer
from pretrain.errors import UserError
from pretrain.registry import TRANSFORMS

# The prefix's, the suffix's and the middle's: ours and Qwen's, StarCoder's, DeepSeek's and Code Llama's.
PUBLISHED_TOKENS = (
    FIM_TOKENS,
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
)


@TRANSFORMS.register("fim")
class FillInTheMiddle:
    """A document's text P M S becomes <prefix> P <suffix> S <middle> M, or <prefix> <suffix> S <middle> P M.

    The sentinels push the sample's last tokens out. A document that they, or the sample's end, cut short is
    cut before it is rearranged. So the separator follows every middle, and the model learns to end one.
    """

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self.options = config.data.fim
        self.prefix, self.suffix, self.middle = _sentinels(config, tokenizer)
        self.start = tokenizer.bos_id
        if tokenizer.eos_id is None:
            raise UserError(
                "data.transforms=[fim] ends each middle with the separator, and the tokenizer has none. "
                "Set data.separator to the id that ends a document."
            )
        self.separator = tokenizer.eos_id

    def __call__(self, ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        documents = []
        room = len(ids)
        for document in np.split(ids, np.flatnonzero(ids[:-1] == self.separator) + 1):
            if rng.random() < self.options.rate:
                document = self._rearranged(document, room, rng)
            documents.append(document)
            room -= len(document)
            if room <= 0:
                break
        return np.concatenate(documents)[: len(ids)]

    def _rearranged(self, document: np.ndarray, room: int, rng: np.random.Generator) -> np.ndarray:
        """In at most `room` tokens. A document with no text, or no room for any, stays as it is."""
        opening = document[: int(document[0] == self.start)]
        text = document[len(opening) : len(document) - int(document[-1] == self.separator)]
        text = text[: max(0, room - len(opening) - 4)]  # three sentinels and the separator
        if not len(text):
            return document
        prefix, middle, suffix = np.split(text, np.sort(rng.integers(len(text) + 1, size=2)))
        if rng.random() < self.options.suffix_first:
            parts = [[self.prefix, self.suffix], suffix, [self.middle], prefix, middle]
        else:
            parts = [[self.prefix], prefix, [self.suffix], suffix, [self.middle], middle]
        return np.concatenate([opening, *parts, [self.separator]])


def _sentinels(config: Config, tokenizer: Tokenizer) -> list[int]:
    named = config.data.fim.tokens
    rows = config.model.vocab_size or tokenizer.vocab_size
    for tokens in [named] if named else PUBLISHED_TOKENS:
        ids = [tokenizer.id_of(token) if isinstance(token, str) else token for token in tokens]
        known = [index for index in ids if index is not None]
        if len(known) < 3:
            continue
        if max(known) >= rows:
            raise UserError(
                f"data.transforms=[fim] needs the id {max(known)}, and the model has {rows} ids. "
                f"Use model.vocab_size={max(known) + 1}."
            )
        if len(set(known) - {tokenizer.eos_id, tokenizer.bos_id}) < 3:
            raise UserError("data.fim.tokens must be three tokens that neither open nor end a document.")
        return known
    if not tokenizer.has_text:
        raise UserError(
            "data.transforms=[fim] needs three sentinels, and no tokenizer names any. Give three unused ids: "
            f"'data.fim.tokens=[{rows},{rows + 1},{rows + 2}]' model.vocab_size={rows + 3}"
        )
    missing = [
        token for token in named or FIM_TOKENS if isinstance(token, str) and tokenizer.id_of(token) is None
    ]
    listed = json.dumps([*config.data.special_tokens, *missing], ensure_ascii=False, separators=(",", ":"))
    needed = tokenizer.vocab_size + len(missing) + config.train.objective.extra_ids
    is_sized = config.model.init_from or config.checkpoint.load or rows > tokenizer.vocab_size
    more_rows = f" model.vocab_size={needed}" if is_sized and needed > rows else ""
    raise UserError(
        f"data.transforms=[fim] needs three sentinels, and the tokenizer has no {missing[0]}. Name three of "
        "its own in data.fim.tokens, or add new ones, from scratch or under model.init_from, with: "
        f"{shlex.quote(f'data.special_tokens={listed}')}{more_rows}"
    )
