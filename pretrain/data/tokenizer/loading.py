"""Where a tokenizer comes from: a hub name, a folder, `bytes`, `bpe:N`, or just a count of ids."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from pretrain.config import Config
from pretrain.config.data import END_OF_TEXT
from pretrain.console import log
from pretrain.data.cache import Cache, digest
from pretrain.data.order import Permutation
from pretrain.data.prepare.records import Contents
from pretrain.data.readers import Documents, ReadOptions, options_key, reader_key
from pretrain.data.sources.find import training_sources, validation_sources
from pretrain.data.sources.paths import DataFile
from pretrain.data.tokenizer.model_hub import HubUnreachable
from pretrain.data.tokenizer.published import ORIGINAL_FILES, read_published, snapshot_of
from pretrain.data.tokenizer.vocabulary import EXTRA_FILES, Tokenizer
from pretrain.data.tokens.files import largest_id
from pretrain.errors import UserError
from pretrain.files import DamagedFile, publish, sync

__all__ = ["Tokenizer", "load_tokenizer", "open_tokenizer"]

BPE_SAMPLE = 32 * 2**20  # characters
_BPE_PIECE = 4096  # bounds the trainer's memory, and its time on text with no spaces
_READING = 3  # in the key of a cached copy: raise it when `read_published` comes to keep more
_OLDEST_SOUND_READING = 2  # the first lost rules of tokenizer.json
_TOKENIZER_FILES = ("*token*", "vocab*", "*.model", "config.json", *ORIGINAL_FILES, *EXTRA_FILES)


def open_tokenizer(config: Config, saved: Path | None = None) -> Tokenizer:
    """`saved`, a folder that `Tokenizer.save` wrote, overrides `data.tokenizer`."""
    tokenizer = load_tokenizer(saved) if saved else _configured(config)
    tokenizer = tokenizer.with_special_tokens(config.data.special_tokens)
    return tokenizer.with_eos(config.data.separator, config.model.vocab_size)


def check_rows(config: Config, tokenizer: Tokenizer) -> None:
    """Added tokens may lie beyond the embedding, and are refused only where they occur."""
    rows = config.model.vocabulary
    source = config.model.init_from
    if tokenizer.ordinary_size > rows:
        problem = f"the {tokenizer.vocab_size} ids of data.tokenizer={config.data.tokenizer}"
        advice = f"Give a data.tokenizer of at most {rows} ids."
    elif (tokenizer.eos_id or 0) >= rows:
        problem = f"the {(tokenizer.eos_id or 0) + 1} ids up to the one that ends a document"
        advice = f"Set data.separator to an id below {rows}."
    elif any((tokenizer.id_of(token) or 0) >= rows for token in config.data.special_tokens):
        problem = f"the {tokenizer.vocab_size} ids that the tokenizer has with data.special_tokens"
        advice = "Leave that key out."
    else:
        return
    size = max(tokenizer.vocab_size, (tokenizer.eos_id or 0) + 1)
    if source:
        grow = f"To train, you may also add rows with model.vocab_size={size}."
        raise UserError(f"{source} has {rows} ids, fewer than {problem}. {advice} {grow}")
    raise UserError(
        f"model.vocab_size={rows} is smaller than {problem}. "
        f"Use model.vocab_size={size} or more, or null for the tokenizer's size."
    )


def load_tokenizer(source: str | Path) -> Tokenizer:
    if source == "bytes":
        return _bytes()
    return Tokenizer.saved_in(Path(source)) or read_published(str(source))


def _configured(config: Config) -> Tokenizer:
    name = config.data.tokenizer
    cache = Cache(config.data.cache)
    special = config.data.own_special_tokens
    if name is None or name.startswith("bpe:"):
        sources = training_sources(config.data, cache)
        texts = []
        tokens = []
        for source in sources:
            contents = Contents(source.options, cache)
            texts += [(file, source.options) for file in source.files if contents.of(file) != "ids"]
            tokens += [file for file in source.files if contents.of(file) == "ids"]
        if not texts and not config.model.vocab_size and not all(file.holds_tokens for file in tokens):
            raise UserError(
                f"{tokens[0].name} holds ids. Set data.tokenizer to the one that wrote them, "
                "or model.vocab_size to its number of ids."
            )
        if not texts:
            files = [
                file for source in sources + validation_sources(config.data, cache) for file in source.files
            ]
            return _numbers(config, [file.local() for file in files if file.holds_tokens])
        if name is None:
            raise UserError(
                f"{texts[0][0].name} is text, and data.tokenizer is not set. "
                "Give a hub name, a folder, bpe:8192 to train one, or bytes."
            )
        if tokens:
            raise UserError(
                f"data.tokenizer={name} trains a new tokenizer, whose ids would not be those of "
                f"{tokens[0].name}. Give the tokenizer that wrote that file."
            )
        size = int(name.removeprefix("bpe:")) - len(special)
        inputs = [
            (file.content_hash(cache), reader_key(file.name), options_key(how, [file.name]))
            for file, how in texts
        ]
        trained = _cached(cache, digest(size, inputs), lambda: _train_bpe(size, texts))
        return trained.with_special_tokens(special)
    if name == "bytes":
        return _bytes().with_special_tokens(special)
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if not path.exists():
        return _from_hub(name, cache)
    parts = sorted({file for pattern in _TOKENIZER_FILES for file in path.glob(pattern)}) or [path]
    key = digest([(part.name, cache.content_hash(part)) for part in parts if part.is_file()], _READING)
    return Tokenizer.saved_in(path) or _cached(cache, key, lambda: read_published(str(path)))


def _from_hub(name: str, cache: Cache) -> Tokenizer:
    """A copy is kept for each commit, so a name follows its branch. With no network, the newest serves."""
    prefix = digest(name, _OLDEST_SOUND_READING)
    try:
        pinned = str(snapshot_of(name))
        return _cached(cache, f"{prefix}-{digest(pinned, _READING)}", lambda: read_published(pinned))
    except HubUnreachable:
        copies = sorted(cache.root.glob(f"tokenizers/{prefix}*"), key=os.path.getmtime)
        if copies and (tokenizer := Tokenizer.saved_in(copies[-1])):
            log.info("The hub cannot be reached, so data.tokenizer=%s is the copy in data.cache.", name)
            return tokenizer
        raise


def _cached(cache: Cache, key: str, make: Callable[[], Tokenizer]) -> Tokenizer:
    def write(folder: Path) -> None:
        draft = folder.with_suffix(".partial")
        shutil.rmtree(draft, ignore_errors=True)
        make().save(draft)
        for path in draft.iterdir():
            sync(path)
        publish(draft, folder)

    for _ in range(2):
        folder = cache.once(f"tokenizers/{key}", write)
        with suppress(DamagedFile):
            if tokenizer := Tokenizer.saved_in(folder):
                return tokenizer
        log.warning("%s is damaged, so it is made again", folder)
        shutil.rmtree(folder, ignore_errors=True)
    raise UserError(f"{folder} is damaged. Delete it, and it will be made again.")


def _byte_level(model: models.BPE, split_words: bool) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split_words)
    backend.decoder = decoders.ByteLevel()
    return backend


def _bytes() -> Tokenizer:
    """Each id is a byte's value, and 256 ends a document."""
    # Byte-level vocabularies spell a visible byte as itself, and the others with letters from 256 up.
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in letters if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in letters else next(stand_ins): byte for byte in range(256)}
    backend = _byte_level(models.BPE(vocabulary, []), split_words=False)
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer.of(backend, "bytes")


def _train_bpe(size: int, texts: list[tuple[DataFile, ReadOptions]]) -> Tokenizer:
    log.info("Training a tokenizer of %d ids", size)
    backend = _byte_level(models.BPE(), split_words=True)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size - 1, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(list(_bpe_sample(texts)), trainer)
    backend.add_special_tokens([END_OF_TEXT])
    if backend.get_vocab_size() < size:
        log.info("The text is too short for more than %d ids", backend.get_vocab_size())
    return Tokenizer.of(backend, "text")


def _bpe_sample(texts: list[tuple[DataFile, ReadOptions]]) -> Iterator[str]:
    """The start of each file, or of a random choice among many files."""
    order = Permutation(len(texts), "bpe")
    left = BPE_SAMPLE
    for file, options in (texts[order[place]] for place in range(len(texts))):
        floor = max(0, left - max(BPE_SAMPLE // len(texts), 2**20))
        for text, _ in Documents(file.local(), file.name, options):
            text = text[: left - floor]
            left -= len(text)
            yield from (text[at : at + _BPE_PIECE] for at in range(0, len(text), _BPE_PIECE))
            if left <= floor:
                break
        if left <= 0:
            return


def _numbers(config: Config, paths: list[Path]) -> Tokenizer:
    """For token files whose tokenizer is not at hand: its text is the ids themselves."""
    size = config.model.vocab_size
    if size is None:
        separator = config.data.separator if isinstance(config.data.separator, int) else 0
        size = max(largest_id(paths, config.data.token_dtype), separator) + 1
    log.info(
        "The data is already tokens, so text is shown as ids, of which there are %d (%s). "
        "To see words, set data.tokenizer to the one that wrote the files.",
        size,
        "model.vocab_size" if config.model.vocab_size else "up to the largest in the files",
    )
    backend = tokenizers.Tokenizer(models.WordLevel({str(index): index for index in range(size)}, "0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Tokenizer.of(backend, "numbers")
