"""Reading a tokenizer that others have published. Its tokenizer.json decides the ids.

transformers knows what the other files mean, but its classes replace that file's rules with their own.
"""

import importlib.util
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import tokenizers

from pretrain.config.data import END_OF_TEXT
from pretrain.data.sources.hub import explained
from pretrain.data.tokenizer.model_hub import Snapshot
from pretrain.data.tokenizer.vocabulary import PLAIN_CLASS, Tokenizer
from pretrain.errors import UserError, refuse_placeholder_at, retried

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
# transformers would take one of these that it cannot download for one that does not exist.
_SETTINGS_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# The vocabulary in other tools' formats, which an export hands on.
ORIGINAL_FILES = ("tokenizer.model", "spiece.model", "vocab.json", "merges.txt", "vocab.txt", "tekken.json")


def snapshot_of(name: str) -> Snapshot:
    """The commit for which a tokenizer's hub name stands now."""
    if name.startswith(("/", ".", "~")):
        raise UserError(f"data.tokenizer: {name} does not exist. Give a hub name, a folder, bpe:N or bytes.")
    try:
        snapshot = Snapshot.of(name, ("tokenizer_config.json", "tokenizer.json", "config.json"))
    except UserError as error:
        raise type(error)(f"data.tokenizer is not bytes or bpe:N, and {error}") from error
    if not snapshot:
        raise UserError(f"data.tokenizer={name} has no tokenizer.json. Give a tokenizer that has one.")
    return snapshot


@retried
def read_published(source: str) -> Tokenizer:
    """`source` is a hub name, a folder or a tokenizer.json. Slow, since it imports transformers."""
    snapshot = None if Path(source).exists() else snapshot_of(source)
    failure = f"data.tokenizer={source} is not bytes, bpe:N, or a tokenizer in a folder or on the hub"
    with explained(failure), tempfile.TemporaryDirectory() as folder:
        loaded, published = _load_from_hub(snapshot) if snapshot else _load_from_disk(source)
        # Several chat templates would go to a subfolder; this way they go into tokenizer_config.json.
        loaded.save_pretrained(folder, save_jinja_files=not isinstance(loaded.chat_template, dict))
        saved = [file for file in Path(folder).iterdir() if file.suffix in (".json", ".jinja")]
        files = {file.name: file.read_bytes().decode() for file in saved}
        if "tokenizer.json" not in files or len(loaded) <= len(loaded.all_special_ids):
            raise UserError(f"data.tokenizer={source} has no tokenizer.json. Give a tokenizer that has one.")
        backend = tokenizers.Tokenizer.from_file(published or f"{folder}/tokenizer.json")
    _add_tokens(backend, loaded.added_tokens_decoder)
    settings = json.loads(files["tokenizer_config.json"])
    rules = backend.to_str(pretty=True)
    # A class's name would bring its rules back. Qwen's stays where they are the file's: its models expect it.
    is_qwens = settings["tokenizer_class"].startswith("Qwen2")
    if not is_qwens or _splitting(rules) != _splitting(files["tokenizer.json"]):
        settings |= {"tokenizer_class": PLAIN_CLASS, "padding_side": loaded.padding_side}
    files |= {"tokenizer.json": rules, "tokenizer_config.json": json.dumps(settings, indent=2)}
    backend.no_padding()
    probe = backend.encode("a")
    ids = probe.ids
    added = probe.special_tokens_mask
    ends = [
        loaded.eos_token and backend.token_to_id(loaded.eos_token),
        ids[-1] if added[-1:] == [1] else None,
    ]
    ends += map(backend.token_to_id, _USUAL_ENDS)
    eos_id = next((end for end in ends if isinstance(end, int)), None)
    bos_id = ids[0] if added[:1] == [1] else None
    originals = _originals(snapshot or Path(source), backend)
    originals = {name: data for name, data in originals.items() if name not in files}
    return Tokenizer(files, eos_id, bos_id, originals=originals)


def _originals(source: Snapshot | Path, backend: tokenizers.Tokenizer) -> dict[str, bytes]:
    """From the hub, the files that the tokenizer's class has fetched, and SentencePiece's model."""
    if isinstance(source, Path):
        paths: list[Path | None] = [source / name for name in ORIGINAL_FILES]
    else:
        is_unigram = isinstance(backend.model, tokenizers.models.Unigram)
        if is_unigram or getattr(backend.model, "byte_fallback", False):  # it came from SentencePiece
            source.file("tokenizer.model")
        paths = [source.file(name) for name in ORIGINAL_FILES if source.is_downloaded(name)]
    return {path.name: path.read_bytes() for path in paths if path and path.is_file()}


def _load_from_hub(snapshot: Snapshot) -> tuple[Any, str | None]:
    """transformers' tokenizer, and the path of the tokenizer.json if there is one."""
    paths = {name: snapshot.file(name) for name in _SETTINGS_FILES}
    loaded = _auto_tokenizer(snapshot.repository, snapshot.commit)
    return loaded, str(paths["tokenizer.json"]) if paths["tokenizer.json"] else None


def _load_from_disk(source: str) -> tuple[Any, str | None]:
    path = Path(source)
    alone = path if path.is_file() else path / "tokenizer.json"
    refuse_placeholder_at(alone)
    import transformers

    described = any((path / name).is_file() for name in ("tokenizer_config.json", "config.json"))
    if alone.is_file() and not described:
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(alone)), str(alone)
    return _auto_tokenizer(source), str(alone) if alone.is_file() else None


def _auto_tokenizer(source: str, commit: str | None = None) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(source, revision=commit, trust_remote_code=False)
    except AttributeError:
        # transformers opens the model's config first, and trips over those of types that it does not know.
        unknown_model = transformers.PreTrainedConfig()
        return transformers.AutoTokenizer.from_pretrained(
            source, revision=commit, trust_remote_code=False, config=unknown_model
        )
    except (ImportError, ValueError) as error:
        # transformers tries sentencepiece and then tiktoken, and reports only the last.
        may_have_model = commit or any(Path(source).glob("*.model"))
        if may_have_model and re.search("tiktoken|sentencepiece", str(error), re.IGNORECASE):
            _require_sentencepiece(source)
        raise


def _require_sentencepiece(source: str) -> None:
    if not importlib.util.find_spec("sentencepiece"):
        raise UserError(
            f"data.tokenizer={source} has no tokenizer.json. To convert a SentencePiece model: "
            "pip install sentencepiece protobuf. For a tiktoken file, install tiktoken too."
        )


def _add_tokens(backend: tokenizers.Tokenizer, added: dict[int, tokenizers.AddedToken]) -> None:
    """Those that only the other files name, or call special."""
    special = {token.content: token.special for token in backend.get_added_tokens_decoder().values()}
    new = [token for _, token in sorted(added.items()) if token.special > special.get(token.content, -1)]
    backend.add_tokens(new)


def _splitting(serialized: str) -> str:
    """The rules that come before the vocabulary. Offsets do not bear on ids."""
    rules = json.loads(serialized)
    return re.sub(r'"trim_offsets": \w+', "", json.dumps([rules["normalizer"], rules["pre_tokenizer"]]))
