"""`pretrain data prepare`."""

import argparse
import json
import re
from typing import Any

from pretrain.compose.arguments import add_config_arguments, compose_config
from pretrain.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shard", metavar="I/N", help="take part I of N of the files, counting from 0")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_config_arguments(parser)


def shard_of(text: str | None) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text or "0/1")
    if not parts or int(parts[1]) >= int(parts[2]):
        raise UserError(f"--shard {text} is not I/N with I from 0 to N - 1. Four parts are 0/4 to 3/4.")
    return int(parts[1]), int(parts[2])


def run(arguments: argparse.Namespace) -> None:
    shard = shard_of(arguments.shard)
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
