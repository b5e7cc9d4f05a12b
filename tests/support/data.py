"""Small corpora, and short ways to open them."""

import itertools
import json
import random

import numpy as np

from pretrain.config import Config
from pretrain.data.corpus import open_corpus
from pretrain.data.tokenizer.loading import open_tokenizer

WORDS = [
    "the",
    "of",
    "river",
    "naïve",
    "東京",
    "it's",
    "1984",
    "“quoted”",
    "a,",
    "b;",
    "end.",
    "\n",
    "\n\n",
    "café",
    "🙂",
    "x=y+1",
]


def prose(seed, words):
    chance = random.Random(seed)
    return "Once " + " ".join(chance.choices(WORDS, k=words)) + " done"


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def data_config(folder, train=None, **keys):
    """Keys with no dot belong to `data`."""
    values = {"train": train, "tokenizer": "bytes", "seq_len": 1, "cache": folder / ".cache"} | keys
    plain = json.loads(json.dumps(values, default=str))
    changes = {key if "." in key else f"data.{key}": value for key, value in plain.items()}
    return Config().replace({"train.global_batch": 1} | changes)


def corpus_of(config):
    return open_corpus(config, open_tokenizer(config))


def ids_of(stream):
    ids = np.empty(stream.size, np.int64)
    stream.read(0, ids)
    return ids.tolist()


def documents_of(stream):
    """Lists of ids."""
    ids, edges = ids_of(stream), [0, *stream.bounds(0, stream.size), stream.size]
    return [ids[low:high] for low, high in itertools.pairwise(edges)]


def texts_of(stream):
    """Under the `bytes` tokenizer."""
    documents = documents_of(stream)
    assert all(ids[-1] == 256 for ids in documents)
    return [bytes(ids[:-1]).decode() for ids in documents]


def read_texts(folder, train, **keys):
    return texts_of(corpus_of(data_config(folder, train, **keys)).training["train"])
