"""`pretrain data prepare` and `pretrain data show`."""

import argparse
import json
import re
from typing import Any

from pretrain.cli.main import PLUGIN_KEYS
from pretrain.compose.arguments import add_config_arguments, compose_config, load_named_plugins
from pretrain.config.stored import with_plugins
from pretrain.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "pretrain data prepare [--shard I/N] [--json] [key=value ...]\n       pretrain data show RUN --step N"
    )
    parser.add_argument("action", choices=["prepare", "show"], help="tokenize ahead, or print a batch")
    parser.add_argument("--shard", metavar="I/N", help="prepare: take part I of N, counting from 0")
    parser.add_argument("--step", type=int, metavar="N", help="show: the step whose batch to print")
    parser.add_argument("--json", action="store_true", help="prepare: print JSON (show always does)")
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    (_prepare if arguments.action == "prepare" else _show)(arguments)


def _shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not parts or int(parts[1]) >= int(parts[2]):
        raise UserError(f"--shard {text} is not I/N with I from 0 to N - 1. Four parts are 0/4 to 3/4.")
    return int(parts[1]), int(parts[2])


def _prepare(arguments: argparse.Namespace) -> None:
    if arguments.step is not None:
        raise UserError("--step belongs to `pretrain data show`. Leave it out.")
    shard = _shard(arguments.shard or "0/1")
    config = compose_config(arguments.overrides, arguments.config_dir)

    from pretrain.data.cache import Cache
    from pretrain.data.prepare.preparer import prepare_all
    from pretrain.data.sources.find import training_sources, validation_sources
    from pretrain.preflight.resolve import resolve_without_run

    config, tokenizer = resolve_without_run(config)
    summary = prepare_all(config, tokenizer, shard)
    files = {}
    for part, find in {"sources": training_sources, "validation": validation_sources}.items():
        for source in find(config.data, Cache(config.data.cache)):
            if shard[1] == 1:  # one part of several may well be empty
                source.check_size(summary[part][source.name]["tokens"])
            left_out = {str(path): reason for reason, paths in source.left_out.items() for path in paths}
            files[source.key] = {"read": [file.name for file in source.files], "left_out": left_out}
    if arguments.json:
        print(json.dumps(summary | {"files": files}))
        return
    for name, counts in summary["sources"].items():
        print(f"{name}: {_described(counts)}")
    for name, counts in summary["validation"].items():
        print(f"validation{'' if name == 'validation' else f' ({name})'}: {_described(counts)}")


def _described(counts: dict[str, Any]) -> str:
    documents = "" if counts["documents"] is None else f" in {counts['documents']:,} documents"
    return f"{counts['tokens']:,} tokens{documents}"


def _show(arguments: argparse.Namespace) -> None:
    step = arguments.step
    keys = [override for override in arguments.overrides if override.startswith(PLUGIN_KEYS)]
    runs = [override for override in arguments.overrides if override not in keys]
    if len(runs) != 1 or step is None or step < 1 or arguments.shard:
        raise UserError("Write: pretrain data show RUN --step N, where steps count from 1.")

    from pretrain.data.corpus import open_corpus
    from pretrain.data.loader import Loader
    from pretrain.data.tokenizer.loading import open_tokenizer
    from pretrain.run.directory import RunDirectory
    from pretrain.run.history import changed_files

    run = RunDirectory(runs[0])
    load_named_plugins(keys)
    config, origin = run.segment_at(step)
    config = with_plugins(config, run.path)
    tokenizer = open_tokenizer(config, run.tokenizer_dir if run.tokenizer_dir.is_dir() else None)
    corpus = open_corpus(config, tokenizer)
    history = run.history()
    if history and (changes := changed_files(history.segment_at(step).files, corpus.fingerprint)):
        raise UserError(
            f"The batch of step {step} cannot be made again, since the data has changed:\n  "
            + "\n  ".join(changes)
            + "\nPut the files back as they were."
        )
    batch = Loader(config, corpus, origin).read(step)
    names = config.data.source_names
    for source, tokens in zip(batch.sources, batch.tokens.tolist(), strict=True):
        sample = {"source": names[source], "tokens": tokens, "text": tokenizer.decode(tokens)}
        print(json.dumps(sample))
