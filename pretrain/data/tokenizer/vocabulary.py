"""A tokenizer, kept as the files that transformers loads, and run without importing transformers."""

import array
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from pretrain.config.data import END_OF_TEXT
from pretrain.data.cache import digest, read_record, write_record
from pretrain.errors import UserError, is_transient, retried

RECORD = "pretrain_tokenizer.json"
PLAIN_CLASS = "PreTrainedTokenizerFast"  # transformers 4 and 5 know it, and it has no rules of its own
# transformers reads these too, if somebody puts them beside a tokenizer.
EXTRA_FILES = (
    "chat_template*",
    "additional_chat_templates/*",
    "added_tokens.json",
    "special_tokens_map.json",
)


@dataclass(frozen=True)
class Tokenizer:
    files: dict[str, str]  # name -> text
    eos_id: int | None  # ends each document
    bos_id: int | None = None  # opens each document, if the tokenizer has that habit
    kind: str = "text"  # or "bytes", or "numbers" where only the count of ids is known
    # name -> bytes: the vocabulary as it was published for other tools, such as llama.cpp. We never read it.
    originals: dict[str, bytes] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Tokenizer({self.kind}, {self.vocab_size} ids)"

    @staticmethod
    def of(backend: tokenizers.Tokenizer, kind: str) -> "Tokenizer":
        """One of our own making."""
        eos_id = backend.token_to_id(END_OF_TEXT)
        settings = {"tokenizer_class": PLAIN_CLASS, "clean_up_tokenization_spaces": False}
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        if eos_id is not None:
            settings["eos_token"] = END_OF_TEXT
        files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(settings, indent=2)}
        return Tokenizer(files, eos_id, kind=kind)

    @staticmethod
    def saved_in(folder: Path) -> "Tokenizer | None":
        """None unless `save` wrote the folder, and nobody has changed the tokenizer since."""
        if not (folder / RECORD).is_file() or not (record := read_record(folder / RECORD)):
            return None
        try:
            files = {name: (folder / Path(name).name).read_bytes().decode() for name in record["files"]}
            extras = {path.name for pattern in EXTRA_FILES for path in folder.glob(pattern)}
            intact = digest(sorted(files.items())) == record["hash"] and extras <= set(files)
            hashes = record.get("originals", {})
            originals = {name: (folder / Path(name).name).read_bytes() for name in hashes}
            if not intact or _hashes(originals) != hashes:
                return None
            return Tokenizer(files, record["separator"], record["start"], record["kind"], originals)
        except (OSError, ValueError, KeyError, TypeError) as error:
            if is_transient(error):
                raise
            return None

    @retried
    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in self.files.items():
            (folder / name).write_bytes(text.encode())
        for name, data in self.originals.items():
            (folder / name).write_bytes(data)
        record: dict[str, Any] = {"separator": self.eos_id, "start": self.bos_id, "kind": self.kind}
        if self.originals:
            record["originals"] = _hashes(self.originals)
        contents = {"files": sorted(self.files), "hash": digest(sorted(self.files.items()))}
        write_record(folder / RECORD, record | contents)

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.files["tokenizer.json"])
        if isinstance(backend.model, tokenizers.models.Unigram):
            backend = tokenizers.Tokenizer.from_str(_without_special_pieces(self.files["tokenizer.json"]))
        if isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None  # it takes time, and we add the special tokens ourselves
        backend.encode_special_tokens = True  # text that spells a special token stays text
        return backend

    @cached_property
    def _complete(self) -> tokenizers.Tokenizer:
        if isinstance(self.backend.model, tokenizers.models.Unigram):
            return tokenizers.Tokenizer.from_str(self.files["tokenizer.json"])
        return self.backend

    @cached_property
    def vocab_size(self) -> int:
        return max(self._complete.get_vocab().values()) + 1

    @cached_property
    def ordinary_size(self) -> int:
        """Without the added tokens at the end, for which a published model may have no rows."""
        added = self._complete.get_added_tokens_decoder()
        ids = [index for index in self._complete.get_vocab().values() if index not in added]
        return max([*ids, self.bos_id or 0]) + 1

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever a document's ids might."""
        rules = self.kind if self.kind == "bytes" else self.files["tokenizer.json"]
        return digest(rules, self.eos_id, self.bos_id)

    @property
    def has_text(self) -> bool:
        return self.kind != "numbers"

    def id_of(self, token: str) -> int | None:
        """The id of one whole token, such as a special one."""
        return self._complete.token_to_id(token)

    def with_special_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """Those that it lacks follow its last id. No text is ever tokenized as one of them."""
        if not tokens:
            return self
        if not self.has_text:
            raise UserError(
                "data.special_tokens needs a tokenizer, and the data is token files with none. Set "
                "data.tokenizer to the one that wrote them, or add bare ids with model.vocab_size."
            )
        added = self._complete.get_added_tokens_decoder()
        for token in tokens:
            if (index := self.id_of(token)) is not None and index not in added:
                raise UserError(
                    f"data.special_tokens: {token} is an ordinary token of the tokenizer. "
                    f"Give it another name, such as <|{token}|>."
                )
        new = [token for token in dict.fromkeys(tokens) if self.id_of(token) is None]
        if not new:
            return self
        backend = tokenizers.Tokenizer.from_str(self.files["tokenizer.json"])
        backend.add_special_tokens(new)
        settings = json.loads(self.files["tokenizer_config.json"])
        is_version_5 = isinstance(settings.get("extra_special_tokens"), list)
        key = "extra_special_tokens" if is_version_5 else "additional_special_tokens"
        settings[key] = [*(settings.get(key) or []), *new]
        files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(settings, indent=2)}
        return replace(self, files=self.files | files)

    def with_eos(self, token: int | str | None, model_ids: int | None) -> "Tokenizer":
        if token is None:
            return self
        eos_id = self.id_of(token) if isinstance(token, str) else token
        size = max(self.vocab_size, model_ids or 0)
        if eos_id is None or eos_id >= size:
            raise UserError(
                f"data.separator={token} is not in the tokenizer. "
                f"Give one of its tokens, or an id below {size}."
            )
        return replace(self, eos_id=eos_id)

    def encode(self, text: str) -> list[int]:
        if not self.has_text and not all(word in self._numbers for word in text.split()):
            raise UserError(
                f"This model has no tokenizer, so its text is ids below {self.vocab_size}, such as '1 0 2'."
            )
        return self.backend.encode(text, add_special_tokens=False).ids

    def encode_prompt(self, text: str) -> list[int]:
        """Unlike a document, a prompt may spell special tokens, as a chat template does."""
        return (
            self._literal.encode(text, add_special_tokens=False).ids if self.has_text else self.encode(text)
        )

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        return self.whole_texts()

    def whole_texts(self) -> tokenizers.Tokenizer:
        """A new copy of tokenizer.json that neither cuts, pads nor draws at random."""
        backend = tokenizers.Tokenizer.from_str(self.files["tokenizer.json"])
        if isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return self.backend.get_vocab()

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        """Uses all cores, and lets other threads run."""
        if self.kind == "bytes":
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.frombuffer(array.array("I", encoding.ids), np.uint32) for encoding in encodings]

    def decode(self, ids: Sequence[int] | np.ndarray, skip_special_tokens: bool = False) -> str:
        return self._complete.decode([int(token) for token in ids], skip_special_tokens=skip_special_tokens)

    def within_rows(self, tokens: list[int], rows: int) -> list[int]:
        """A tokenizer may have added tokens for which its model's embedding has no row."""
        if (largest := max(tokens, default=0)) >= rows:
            raise UserError(
                f"A prompt spells {self.decode([largest])}, whose id {largest} is beyond the model's "
                f"{rows} ids. Leave it out."
            )
        return tokens

    def token_bytes(self) -> np.ndarray:
        """The UTF-8 bytes of text that each id stands for; 0 for special tokens."""
        sizes = np.zeros(self.vocab_size, np.int64)
        if self.has_text:
            rules = json.loads(self.files["tokenizer.json"])
            byte_level = '"ByteLevel"' in json.dumps([rules["pre_tokenizer"], rules["decoder"]])
            for token, index in self._complete.get_vocab(with_added_tokens=False).items():
                sizes[index] = len(token) if byte_level else _piece_bytes(token, rules["model"])
            for index, added in self._complete.get_added_tokens_decoder().items():
                sizes[index] = 0 if added.special else len(added.content.encode())
        return sizes


def _hashes(files: dict[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


def _piece_bytes(token: str, model: dict[str, Any]) -> int:
    if model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        return 1
    if prefix := model.get("continuing_subword_prefix"):  # WordPiece: other pieces follow a space
        return len(token.removeprefix(prefix).encode()) + (not token.startswith(prefix))
    return len(token.replace("▁", " ").replace(model.get("end_of_word_suffix") or "▁", " ").encode())


def _without_special_pieces(serialized: str) -> str:
    """A unigram model would find `</s>` in text as an ordinary piece, so rename it beyond reach."""
    rules = json.loads(serialized)
    special = {token["content"] for token in rules["added_tokens"] if token["special"]}
    pieces = rules["model"]["vocab"]
    for piece in pieces:
        if piece[0] in special:
            piece[0] = f"\U0010ffff{piece[0]}"
    for token in rules["added_tokens"]:
        if token["special"]:
            token["content"] = f"\U0010ffff{token['content']}"
    return json.dumps(rules)
