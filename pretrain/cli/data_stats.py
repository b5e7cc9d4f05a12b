"""`pretrain data stats`."""

import argparse
import json
from typing import Any

from pretrain.cli.data_prepare import add_arguments as add_arguments
from pretrain.cli.data_prepare import shard_of
from pretrain.compose.arguments import compose_config
from pretrain.console import log, printable, readable_json, table

MOST_SHOWN = 5


def run(arguments: argparse.Namespace) -> None:
    shard = shard_of(arguments.shard)
    config = compose_config(arguments.overrides, arguments.config_dir)

    from pretrain.data.stats.summary import data_stats
    from pretrain.preflight.resolve import resolve_without_run

    stats = data_stats(*resolve_without_run(config), shard)
    if arguments.json:
        print(readable_json(stats))
    elif shard[1] > 1:
        log.info("This part is done. When all are, the same command without --shard prints the figures.")
    else:
        print(printable(_as_text(stats)))


def _as_text(stats: dict[str, Any]) -> str:
    from pretrain.data.provenance import described

    def cell(value: float | None, form: str = ",.0f") -> str:
        return "-" if value is None else format(value, form)

    rows = [["source", "documents", "tokens", "bytes/token", "min", "median", "p99", "max", "duplicates"]]
    details = []
    for name, source in stats["sources"].items():
        lengths = [cell((source["lengths"] or {}).get(key)) for key in ("min", "median", "p99", "max")]
        sizes = [cell(source["documents"]), cell(source["tokens"]), cell(source["bytes_per_token"], ".2f")]
        rows.append([name, *sizes, *lengths, cell(source["duplicates"])])
        if source["most_repeated"]:
            details += ["", f"Most repeated in {name}:"]
        for document in source["most_repeated"][:MOST_SHOWN]:
            text = json.dumps(document["text"][:60], ensure_ascii=False)
            details.append(f"  {document['copies']:,} × {described(document)}: {text}")
    for name, held_out in stats["validation"].items():
        counts = f"{held_out['leaked']:,} of {held_out['documents']:,} documents"
        details += ["", f"Validation set {name}: {counts} are in the training data."]
        for leak in held_out["leaks"][:MOST_SHOWN]:
            details.append(
                f"  {described(leak)}: {leak['share']:.0%} found, in {described(leak['training'])}"
            )
    return "\n".join([table(rows, numbers=True), *details])
