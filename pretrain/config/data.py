"""The `data` keys."""

from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from pretrain.config.methods import FIM_TOKENS, FimConfig
from pretrain.config.migrations import with_data_version
from pretrain.config.roles import Role
from pretrain.config.section import Count, NonNegative, Positive, Section, Size, Text, Texts
from pretrain.errors import suggest

Paths = Text | list[Text]
END_OF_TEXT = "<|endoftext|>"
BYTE_VOCABULARY = 257
LARGEST_TRAINED_VOCABULARY = 2**20
HOW_TO_BRANCH = (
    "This run keeps the rules of the release that began it. For today's, branch from it: "
    "pretrain train --resume RUN run.dir=NEW data.version=2"
)


class Source(Section):
    path: Paths
    """The source's files, in any form that `data.train` takes."""
    weight: NonNegative = 1.0
    """Its share of the tokens. Weights are normalised."""
    text_field: Text | None = None
    """Replaces `data.text_field` for this source."""
    chat_loss: Literal["assistant", "all"] | None = None
    """Replaces `data.chat_loss` for this source."""
    transforms: Texts | None = None
    """Replaces `data.transforms` for this source."""


class FileRule(Section):
    match: Text
    """A name, path or glob. It applies to files whose path ends with it, and to files in such folders."""
    text_field: Text | None = None
    """Replaces `data.text_field` for these files."""
    encoding: Text | None = None
    """Replaces `data.encoding` for these files."""
    quoting: bool | None = None
    """Replaces `data.quoting` for these files."""
    split_on: Text | Literal[False] | None = None
    """Replaces `data.split_on` for these files."""

    @model_validator(mode="after")
    def _values_work(self) -> Self:
        if not PurePath(self.match).parts:
            raise ValueError(f"data.files: match={self.match} names no file. For all of them, write *.")
        _check_encoding("data.files: encoding", self.encoding or "utf-8")
        return self


def _check_encoding(key: str, encoding: str) -> None:
    try:  # as the readers use it, which codecs for host names do not allow
        "a".encode(encoding).decode(encoding, "surrogateescape")
    except (LookupError, ValueError):
        raise ValueError(
            f"{key}={encoding} is not a text encoding. Use {key}=utf-8 or {key}=cp1252, say."
        ) from None


class Stage(Section):
    start: Size
    """The stage's first step."""
    weights: dict[Text, NonNegative] | None = None
    """New weights for the sources of `data.mix`. A source that is left out gets 0."""
    global_batch: Size | None = None
    """A new batch size."""
    seq_len: Size | None = None
    """A new sequence length, which continues with the unread text. Validation keeps `data.seq_len`."""


class DataConfig(Section):
    train: Annotated[Paths | None, Role.IN_PRESETS] = None
    """The training data: a file, folder, glob, `@list.txt`, token-file prefix, `builtin:python-docs`,
    `hf:OWNER/NAME[:CONFIG[:SPLIT]][@REVISION]`, or a list of these."""
    validation: Annotated[Paths | dict[Text, Paths] | None, Role.FREE | Role.LASTING] = None
    """The validation data, in the same forms, or several sets by name. Overrides `holdout`."""
    holdout: Annotated[Count | NonNegative | None, Role.IN_PRESETS] = None
    """Without `validation`, set aside parts from all over each source: an integer counts documents, and a
    float is a fraction of the tokens."""
    mix: dict[Text, Source] | None = None
    """Several sources by name, each with a `path` and a `weight`. Overrides `train`."""
    stages: Annotated[list[Stage], Role.ONLY_TRAINING_READS] = []
    """Changes of weights, batch size and sequence length at given steps."""
    max_epochs: Annotated[Positive | None, Role.FREE | Role.LASTING | Role.ONLY_TRAINING_READS] = None
    """Refuse a run that would read any source more times than this."""
    unique_tokens: Size | None = None
    """Train on only this many tokens from the start of each source, and repeat them. Default: all."""
    text_field: Annotated[Text, Role.GENERATE_READS | Role.TOKENS] = "text"
    """The field or column that holds a document's text, its token ids (as `input_ids` does) or a conversation
    (as `messages` does). `a.b` reaches into a nested record."""
    chat_loss: Annotated[Literal["assistant", "all"], Role.TOKENS] = "assistant"
    """The tokens of a conversation that count in the loss. `all` also ignores the loss masks of token ids."""
    encoding: Annotated[Text, Role.GENERATE_READS] = "utf-8"
    """The encoding of every text file that has no byte-order mark."""
    quoting: bool | None = None
    """Whether double quotes around a cell of a CSV or TSV file are quoting, or text. Default: quoting in CSV,
    and one choice for each TSV file."""
    split_on: Annotated[Text | Literal[False] | None, Role.TOKENS] = None
    """The text that ends a document in plain-text files. `\\n` is a line break, and `false` makes each file
    one document. Default: an end token such as `<|endoftext|>`, if the file has it between documents."""
    files: list[FileRule] = []
    """Reading keys for some files only, as `[{match:old/*.txt,encoding:cp1252}]`. A later entry overrides an
    earlier one."""
    skip_bad_lines: bool = False
    """Skip and count records that cannot be read, instead of stopping at the first."""
    tokenizer: Annotated[Text | None, Role.GENERATE_READS] = None
    """A hub name, a folder, `bpe:N` to train one with N ids, or `bytes`. Token files need none."""
    special_tokens: Annotated[Texts, Role.GENERATE_READS] = []
    """Special tokens to add after the tokenizer's last id, unless it has them. `bpe:N` counts them in N."""
    token_dtype: Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"] | None = None
    """The type of the ids in token files that do not record it. Default: told from their contents."""
    separator: Annotated[Count | Text | None, Role.GENERATE_READS | Role.TOKENS] = None
    """The id, or the token, that ends a document. Default: the tokenizer's end token."""
    seq_len: Size = 256
    """Tokens in a sequence."""
    mask_documents: bool = False
    """Keep attention within each document."""
    transforms: Texts = []
    """Rewrite each training sample, in this order: `fim` (fill in the middle), or a plugin's."""
    fim: FimConfig = FimConfig()
    cache: Annotated[Text | None, Role.FREE | Role.GENERATE_READS] = None
    """Where tokenized text is kept; all ranks must see it. Default: `pretrain` in `$XDG_CACHE_HOME` or
    `~/.cache`. Only you can read it, unless it is a folder that your group can write."""
    version: Literal[0, 1, 2] = 2
    """The rules that choose the files, the held-out part and the order. A run keeps those that it began
    with, and runs of earlier releases have 0 or 1."""

    @model_validator(mode="before")
    @classmethod
    def _version_of_stored_config(cls, values: Any) -> Any:
        return with_data_version(values)

    @property
    def has_old_rules(self) -> bool:
        """Whether this is a run of an earlier release, whose tokens must stay what they were."""
        return self.version < 2

    @property
    def sources(self) -> dict[str, Source]:
        """In order of name, so that the order of keys in a file does not change the run."""
        if self.mix:
            return dict(sorted(self.mix.items()))
        return {"train": Source(path=self.train or [])}

    @property
    def source_names(self) -> list[str]:
        return list(self.sources)

    def transforms_of(self, source: str) -> list[str]:
        own = self.mix[source].transforms if self.mix else None
        return self.transforms if own is None else own

    @property
    def transform_names(self) -> list[str]:
        """Those that some source takes, each once."""
        sources = self.mix or ["train"]
        return list(dict.fromkeys(name for source in sources for name in self.transforms_of(source)))

    @property
    def own_special_tokens(self) -> list[str]:
        """What `bpe:N` and `bytes` add after their end token."""
        sentinels = (self.fim.tokens or FIM_TOKENS) if "fim" in self.transform_names else ()
        tokens = [token for token in (*self.special_tokens, *sentinels) if isinstance(token, str)]
        return [token for token in dict.fromkeys(tokens) if token != END_OF_TEXT]

    @property
    def length_stages(self) -> dict[int, int]:
        """First step -> sequence length, wherever that changes, in order of steps."""
        lengths = {1: self.seq_len}
        for stage in sorted(self.stages, key=lambda stage: stage.start):
            if stage.seq_len and stage.seq_len != lengths[max(lengths)]:
                lengths[stage.start] = stage.seq_len
        return lengths

    @property
    def seq_lens(self) -> set[int]:
        """Every length that training or validation takes."""
        return {self.seq_len, *self.length_stages.values()}

    @model_validator(mode="after")
    def _values_work(self) -> Self:
        if isinstance(self.holdout, float) and self.holdout >= 1:
            raise ValueError(
                f"data.holdout={self.holdout} is not a fraction below 1. Give one such as 0.02, or count "
                f"documents with an integer: data.holdout={int(self.holdout)}."
            )
        if self.cache and "://" in self.cache:
            raise ValueError(f"data.cache={self.cache} is a URL. Give a folder that all ranks share.")
        if self.tokenizer and self.tokenizer.startswith("bpe:"):
            size = self.tokenizer.removeprefix("bpe:")
            least = BYTE_VOCABULARY + len(self.own_special_tokens)
            if not (size.isdecimal() and least <= float(size) <= LARGEST_TRAINED_VOCABULARY):
                raise ValueError(
                    f"data.tokenizer={self.tokenizer} needs a size from {least} to "
                    f"{LARGEST_TRAINED_VOCABULARY}. Use data.tokenizer=bpe:8192, say."
                )
        _check_encoding("data.encoding", self.encoding)
        return self

    @model_validator(mode="after")
    def _weights_work(self) -> Self:
        if self.mix and not any(source.weight for source in self.mix.values()):
            raise ValueError("Every weight in data.mix is 0. Give at least one source a weight such as 1.")
        starts = [stage.start for stage in self.stages]
        for stage in self.stages:
            where = f"data.stages: the stage that starts at step {stage.start}"
            if starts.count(stage.start) > 1:
                raise ValueError(f"{where} is given twice. Merge the two, or give one another start.")
            for name in stage.weights or {}:
                if name not in self.source_names:
                    raise ValueError(
                        f"{where} weights {name}, which is not in data.mix. "
                        f"{suggest(name, self.source_names)}"
                    )
            if stage.weights is not None and not any(stage.weights.values()):
                raise ValueError(f"{where} has no weight above 0. Give at least one source a weight of 1.")
        return self
