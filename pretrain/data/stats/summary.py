"""Puts the figures of `pretrain data stats` together. Each file's share of the work is kept in the cache."""

from collections import Counter, defaultdict
from typing import Any

from pretrain.config import Config
from pretrain.console import progress_bar
from pretrain.data.cache import Cache
from pretrain.data.corpus import open_corpus
from pretrain.data.provenance import document_at, documents_in
from pretrain.data.stats.duplicates import Repeated, duplicates_in, length_summary
from pretrain.data.stats.leaks import Search, TrainingFile, validation_parts
from pretrain.data.stats.tables import DocumentTable
from pretrain.data.tokenizer.vocabulary import Tokenizer
from pretrain.data.tokens.stream import Range, Stream

MOST_LEAKS = 1000  # that are listed, for each set
_SHOWN_TOKENS = 32


def data_stats(config: Config, tokenizer: Tokenizer, shard: tuple[int, int] = (0, 1)) -> dict[str, Any]:
    """With `shard` = (I, N), it only does the work on every Nth file, for a later call to use."""
    config = config.derive(
        {"data.seq_len": 1, "train.global_batch": 1, "data.stages": []}
    )  # any size will do
    corpus = open_corpus(config, tokenizer)
    cache = Cache(config.data.cache)
    places = [(name, index) for name, stream in corpus.training.items() for index in range(len(stream.files))]
    places = places[shard[0] :: shard[1]]
    files = [corpus.training[name].files[index] for name, index in places]
    tokens = sum(file.tokens.size for file in files)

    ranges = {name: _trained_ranges(stream) for name, stream in corpus.training.items()}
    by_source = defaultdict(list)
    training = []
    with progress_bar("Hashing documents", tokens) as advance:
        for (name, _), file in zip(places, files, strict=True):
            table = DocumentTable(file, tokenizer, cache)
            by_source[name].append(table)
            training.append(TrainingFile(table, ranges[name][id(file)]))
            advance(file.tokens.size)

    documents: Counter[str] = Counter()
    leaked: Counter[str] = Counter()
    leaks: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for part in validation_parts(corpus.validation, tokenizer):
        documents.update(document.set_name for document in part)
        search = Search(part, tokenizer, cache)
        with progress_bar("Looking for leaks", tokens) as advance:
            for training_file in training:
                search.add(training_file)
                advance(training_file.table.file.tokens.size)
        for document, share, source, position in search.leaked():
            name = document.set_name
            leaked[name] += 1
            if len(leaks[name]) < MOST_LEAKS:
                (held_out,) = documents_in(corpus.validation[name], document.start, document.start + 1)
                origin = document_at(source.table.file, position)
                leaks[name].append(held_out.as_json() | {"share": share, "training": origin.as_json()})

    if shard[1] > 1:
        return {"files": len(files), "tokens": tokens}
    return {
        "sources": {name: _source(tables, tokenizer) for name, tables in by_source.items()},
        "validation": {
            name: {"documents": documents[name], "leaked": leaked[name], "leaks": leaks[name]}
            for name in corpus.validation
        },
    }


def _trained_ranges(stream: Stream) -> dict[int, list[Range]]:
    """By each file's `id`. What is held out is not among them."""
    ranges = defaultdict(list)
    for file, _, low, high in stream.spans(0, stream.size):
        ranges[id(file)].append((low, high))
    return ranges


def _source(tables: list[DocumentTable], tokenizer: Tokenizer) -> dict[str, Any]:
    tokens = sum(table.file.tokens.size for table in tables)
    text_bytes = sum(table.text_bytes for table in tables)
    sizes = {"tokens": tokens, "bytes_per_token": text_bytes / tokens if tokenizer.has_text else None}
    if any(table.file.bounds is None for table in tables):  # nothing says where a document ends
        return {"documents": None, **sizes, "lengths": None, "duplicates": None, "most_repeated": []}
    duplicates, most_repeated = duplicates_in(tables)
    return {
        "documents": sum(table.documents for table in tables),
        **sizes,
        "lengths": length_summary(tables),
        "duplicates": duplicates,
        "most_repeated": [_repeated(document, tokenizer) for document in most_repeated],
    }


def _repeated(document: Repeated, tokenizer: Tokenizer) -> dict[str, Any]:
    file = document.table.file
    ids = file.tokens.read(document.start, document.start + min(document.length, _SHOWN_TOKENS))
    place = document_at(file, document.start).as_json()
    return place | {
        "copies": document.copies,
        "tokens": document.length,
        "text": tokenizer.decode(ids.tolist()),
    }
