"""Speed and memory of the data path: python benchmarks/data.py {speed,memory,stats,loader,open} [options]

Every figure is the wall time or peak memory of a fresh process, start-up included, unless it says otherwise.
"""

import argparse
import gzip
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

BARE = """
import json, sys, time, tokenizers
texts = [json.loads(line)["text"] for line in open(sys.argv[1])]
tokenizer, start = tokenizers.Tokenizer.from_pretrained(sys.argv[2]), time.perf_counter()
tokens = 0
for at in range(0, len(texts), 1000):
    tokens += sum(map(len, tokenizer.encode_batch_fast(texts[at : at + 1000], add_special_tokens=False)))
print(json.dumps({"tokens": tokens + len(texts), "seconds": time.perf_counter() - start}))
"""
DATASETS_MAP = """
import json, sys, time, datasets, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
rows = datasets.Dataset.from_json(sys.argv[1], cache_dir=sys.argv[3])
start = time.perf_counter()
rows.map(
    lambda batch: tokenizer(batch["text"], return_attention_mask=False),
    batched=True, remove_columns=rows.column_names, num_proc=int(sys.argv[4]) or None,
)
print(json.dumps({"seconds": time.perf_counter() - start}))
"""


def timed(*words: object) -> dict:
    """What the Python process prints, with its seconds (unless it times itself) and peak megabytes."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, *map(str, words)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as process:
            assert process.stdout
            output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
        errors.seek(0)
        assert status == 0, errors.read()
    return {"seconds": time.perf_counter() - start, "megabytes": usage.ru_maxrss / 1000} | json.loads(output)


def texts(options: argparse.Namespace, megabytes: int) -> Iterator[str]:
    """The given documents, over and over."""
    left = megabytes * 10**6
    for path in itertools.cycle(options.text):
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as lines:
            for line in lines:
                yield (text := json.loads(line)["text"])
                if (left := left - len(text.encode())) <= 0:
                    return


def corpus(options: argparse.Namespace, megabytes: int, suffix: str = ".jsonl") -> Path:
    path = options.folder / f"{megabytes}MB{suffix}"
    with path.open("w", encoding="utf-8") as file:
        for text in texts(options, megabytes):
            file.write(json.dumps({"text": text}) + "\n" if suffix == ".jsonl" else text)
    return path


def prepare(options: argparse.Namespace, path: Path) -> dict:
    """With the tokenizer already downloaded, and no tokens in the cache."""
    cache, small = options.folder / "cache", options.folder / "small.txt"
    words = ["-m", "pretrain", "data", "prepare", "--json", f"data.cache={cache}"]
    small.write_text("Fetch the tokenizer.")
    timed(*words, f"data.tokenizer={options.tokenizer}", f"data.train={small}")
    shutil.rmtree(cache / "tokens")
    return timed(*words, f"data.tokenizer={options.tokenizer}", f"data.train={path}")


def speed(options: argparse.Namespace) -> None:
    """Only we are charged for start-up, reading and parsing. We and the bare tokenizer take turns."""
    path = corpus(options, options.megabytes)
    turns = [
        (prepare(options, path), timed("-c", BARE, path, options.tokenizer)) for _ in range(options.turns)
    ]
    print("seconds, ours / bare:", ", ".join(f"{a['seconds']:.1f} / {b['seconds']:.1f}" for a, b in turns))
    ours, bare = sorted(turns, key=lambda turn: turn[0]["seconds"] / turn[1]["seconds"])[len(turns) // 2]
    assert ours["tokens"] == bare["tokens"]
    results = {"bare tokenizer": bare, "data prepare": ours}
    for processes in options.map_processes:
        cache = options.folder / f"datasets-{processes}"
        results[f"datasets.map, num_proc={processes or None}"] = timed(
            "-c", DATASETS_MAP, path, options.tokenizer, cache, processes
        )
    for name, result in results.items():
        rate, share = ours["tokens"] / result["seconds"] / 1e6, bare["seconds"] / result["seconds"]
        print(f"{name:<30}{result['seconds']:6.1f} s{rate:6.2f} M tokens/s{share:6.0%} of bare", end="")
        print(f"{result['megabytes']:6.0f} MB")


def memory(options: argparse.Namespace) -> None:
    for name in map(Path, options.files):
        result = prepare(options, path := corpus(options, int(name.stem), name.suffix))
        print(f"{path.name:<12}{result['megabytes']:5.0f} MB peak{result['seconds']:6.1f} s", flush=True)


def stats(options: argparse.Namespace) -> None:
    """A hundredth is held out. The text repeats, so all of that has leaked, which is the slowest case."""
    path = corpus(options, options.megabytes)
    prepared = prepare(options, path)
    keys = [f"data.train={path}", f"data.tokenizer={options.tokenizer}", f"data.cache={options.folder}/cache"]
    measured = timed("-m", "pretrain", "data", "stats", "--json", *keys, "data.holdout=0.01")
    for name, result in {"data prepare": prepared, "data stats": measured}.items():
        print(f"{name:<14}{result['seconds']:6.1f} s{result['megabytes']:6.0f} MB")


def one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def loader(options: argparse.Namespace) -> None:
    from pretrain.config import Config
    from pretrain.data.corpus import open_corpus
    from pretrain.data.loader import Loader, Origin
    from pretrain.data.tokenizer.loading import open_tokenizer

    one_core()
    path = str(corpus(options, 30))
    mix = {name: {"path": path, "weight": weight} for name, weight in {"a": 5, "b": 3, "c": 1}.items()}
    for seq_len, rows, masks in [(256, 16, False), (256, 16, True), (2048, 64, False), (2048, 64, True)]:
        data = {"mix": mix, "tokenizer": "bytes", "cache": str(options.folder / "cache")}
        data |= {"seq_len": seq_len, "mask_documents": masks}
        config = Config.from_dict({"data": data, "train": {"global_batch": rows}})
        batches = Loader(config, open_corpus(config, open_tokenizer(config)), Origin(1, {}))
        start, steps = time.perf_counter(), 10**7 // (seq_len * rows)
        tokens = sum(batches.batch(step).tokens[:, 1:].size for step in range(1, steps + 1))
        rate = tokens / (time.perf_counter() - start) / 1e6
        print(f"{rows} x {seq_len}, masks {masks}: {rate:.1f} M tokens/s")
        batches.close()


def open_large(options: argparse.Namespace) -> None:
    """10,000 sparse llm.c files of 100 million tokens each, timed within this process."""
    import numpy as np

    from pretrain.config import Config
    from pretrain.data.corpus import open_corpus
    from pretrain.data.loader import Loader, Origin
    from pretrain.data.tokenizer.loading import open_tokenizer

    for index in range(10_000):
        with (options.folder / f"train_{index:06}.bin").open("wb") as file:
            file.write(np.array([20240520, 1, 10**8], "<i4").tobytes())
            file.truncate(1024 + 2 * 10**8)
    one_core()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    data = {"train": str(options.folder), "seq_len": 2048, "cache": str(options.folder / ".cache")}
    config = Config.from_dict({"data": data, "model": {"vocab_size": 50257}, "train": {"global_batch": 512}})
    start = time.perf_counter()
    opened = open_corpus(config, open_tokenizer(config))
    print(f"{opened.training['train'].size:,} tokens opened in {time.perf_counter() - start:.1f} s")
    batches = Loader(config, opened, Origin(1, {}))
    for step in (1, 900_000, 2, 900_001):
        start = time.perf_counter()
        batches.read(step)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"step {step:,}: {seconds * 1000:.0f} ms for 512 x 2048, {peak / 1000:.0f} MB at the peak")


def main() -> None:
    parts = {"speed": speed, "memory": memory, "stats": stats, "loader": loader, "open": open_large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--text", type=Path, nargs="+", help="JSON Lines files; default: builtin:python-docs")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a hub name")
    parser.add_argument("--megabytes", type=int, default=100, help="for speed and stats")
    parser.add_argument(
        "--map-processes", type=int, nargs="*", default=[0, os.cpu_count()], help="0: threads"
    )
    parser.add_argument("--turns", type=int, default=3, help="for speed; the median ratio counts")
    parser.add_argument("--files", nargs="+", default=["30.jsonl", "300.jsonl", "100.txt"], help="for memory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.folder = Path(folder)
        if not options.text:
            from pretrain.data.cache import Cache
            from pretrain.data.sources.builtin import NAME, builtin_file

            options.text = [builtin_file(NAME, Cache(None))]
        parts[options.part](options)


if __name__ == "__main__":
    main()
