"""`pretrain eval`."""

import argparse
import itertools
import json
import math
from typing import TYPE_CHECKING, Any

from pretrain.compose.arguments import add_config_arguments, compose_config, load_named_plugins
from pretrain.config import Config
from pretrain.config.data import DataConfig
from pretrain.config.origins import Level, flatten
from pretrain.config.unused import unread_keys
from pretrain.console import log, printable, progress_bar, table
from pretrain.convert.cut import cut_out
from pretrain.errors import UserError
from pretrain.launcher.local import is_own_rank, run_on_ranks, world_size
from pretrain.sharding.checks import check_layout

if TYPE_CHECKING:
    from pretrain.checkpoint.reader import Reader

SOURCE_HELP = "a checkpoint, a run, a transformers folder or a hub name"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="SOURCE", help=SOURCE_HELP)
    add_config_arguments(parser)
    parser.add_argument("--nproc", type=int, metavar="N", help="start N local ranks")
    add_cut_arguments(parser)
    parser.add_argument("--by-document", action="store_true", help="also give each document's loss")
    parser.add_argument("--by-position", action="store_true", help="also give the loss at each position")
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_cut_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=int, metavar="N", help="cut out a sub-model: the first N layers")
    parser.add_argument("--experts", type=int, metavar="N", help="likewise, the first N experts")
    parser.add_argument("--top-k", type=int, metavar="N", help="likewise, N experts a token")


def saved_config(arguments: argparse.Namespace, command: str, ranks: int = 1) -> tuple[Config, "Reader"]:
    """The stored model's config, with the command line's overrides."""
    from pretrain.convert.init_from import open_source
    from pretrain.evaluate.saved import starting_config, with_stored_model

    load_named_plugins(arguments.overrides, arguments.config_dir)
    reader = open_source(arguments.checkpoint)
    base = starting_config(arguments.checkpoint, reader, tasks=command == "eval")
    config = compose_config(arguments.overrides, arguments.config_dir, base)
    # A file or a preset may well be the one that the model was trained with.
    saved = dict(flatten(base.to_dict()))
    named = {key for key, value in flatten(config.to_dict()) if value not in (None, saved.get(key))}
    named |= {key for key in config.keys_from(Level.COMMAND_LINE) if config.value_of(key) is not None}
    warnings = unread_keys(command, config, named)
    source = arguments.checkpoint
    if config.model.init_from not in (None, source):
        warnings.append(f"model.init_from has no effect: the weights are those of {source}.")
    name = config.data.tokenizer or ""
    if reader.tokenizer and name.startswith("bpe:") and name != reader.config.data.tokenizer:
        warnings.append(f"data.tokenizer={name} has no effect: the ids are those of {source}.")
    config = with_stored_model(config, source, reader)
    typed = config.keys_from(Level.COMMAND_LINE)
    if any(key.startswith("data.validation") for key in typed) and "data.version" not in typed:
        config = config.derive({"data.version": DataConfig().version})  # old rules are for a run's own data
    check_layout(config, ranks)
    for warning in [] if is_own_rank() else warnings:  # its launcher has told them
        log.warning("%s", warning)
    return config, reader


def run(arguments: argparse.Namespace) -> None:
    config, reader = saved_config(arguments, "eval", world_size(arguments.nproc))
    config = cut_out(config, arguments.layers, arguments.experts, arguments.top_k)
    check_layout(config, world_size(arguments.nproc))
    run_on_ranks(
        arguments.nproc, arguments.command_line, lambda: _evaluate(config, reader.inherited, arguments)
    )


def _evaluate(config: Config, inherited: dict[str, Any], arguments: argparse.Namespace) -> None:
    from pretrain.convert.init_from import fetch_weights
    from pretrain.data.corpus import open_corpus
    from pretrain.evaluate.saved import fitting_tokenizer, loaded_engine
    from pretrain.evaluate.tasks import check_fewshot_fits, check_tasks, score_tasks

    tokenizer = fitting_tokenizer(config)
    corpus = open_corpus(config, tokenizer, training=False)
    if not corpus.validation_names and not config.eval.tasks:
        raise UserError("There is nothing to score. Give data.validation=FILE, or eval.tasks=[NAME].")
    check_tasks(config.eval.tasks, world_size(arguments.nproc), config.eval.num_fewshot)
    check_fewshot_fits(config, tokenizer)
    fetch_weights(arguments.checkpoint)

    from pretrain.comm.world import World
    from pretrain.evaluate.breakdown import Breakdown
    from pretrain.evaluate.loss import evaluate

    world = World.join()
    corpus.check_validation_counts(config.eval.tokens)
    engine = loaded_engine(config, world)
    breakdown = Breakdown(corpus, arguments.by_document and world.rank == 0, arguments.by_position)
    with progress_bar("Scoring", config.eval.tokens) as advance:
        report = evaluate(engine, corpus, tokenizer, config, advance, on_batch=breakdown.add)
    report |= breakdown.report()
    if any(part.weight != 1 for part in corpus.validation_rows(config.eval.tokens)):
        log.info(
            "Estimated from eval.tokens=%d, spread over the data. To score all, give eval.tokens=null.",
            config.eval.tokens,
        )
    for name in corpus.validation_names:
        if name not in report.get("sources", {}):
            raise UserError(f"No token of {name} was read, so it has no loss. Give a larger eval.tokens.")
    if config.eval.tasks:
        report |= score_tasks(engine, tokenizer, inherited)
    world.leave()
    if world.rank == 0:
        print(json.dumps(_finite(report)) if arguments.json else _table(report))


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _table(report: dict[str, Any]) -> str:
    rows = list(report.get("sources", {}).items())
    if len(rows) > 1:
        rows += [("all", report)]
    losses = [["source", "loss", "bits/byte", "tokens"]]
    for name, row in rows:
        bits = "-" if row["bits_per_byte"] is None else f"{row['bits_per_byte']:.4f}"
        losses.append([name, f"{row['loss']:.4f}", bits, f"{row['tokens']:,}"])
    scores = []
    for name, score in report.get("tasks", {}).items():
        error = report["task_stderr"].get(name)
        scores.append([name, f"{score:.4f}" + ("" if error is None else f" ± {error:.4f}")])
    lines = [table(losses, numbers=True)] if rows else []
    if scores:
        lines.append(table(scores))
    if report.get("documents"):
        lines += ["", _worst_documents(report["documents"])]
    if report.get("positions"):
        lines += ["", _by_position(report["positions"])]
    for name, count in report.get("task_truncated_prompts", {}).items():
        lines.append(f"{name}: {count:,} prompts were longer than data.seq_len, and lost their start.")
    return printable("\n".join(lines))


def _worst_documents(documents: list[dict[str, Any]]) -> str:
    from pretrain.data.provenance import described

    worst = sorted(documents, key=lambda document: -document["loss"])[:10]
    rows = [[described(document), f"{document['loss']:.4f}", f"{document['tokens']:,}"] for document in worst]
    return table([["worst documents", "loss", "tokens"], *rows], numbers=True)


def _by_position(positions: list[dict[str, Any]]) -> str:
    """In spans that double."""
    rows = [["positions", "loss", "tokens"]]
    for _, entries in itertools.groupby(positions, key=lambda entry: entry["position"].bit_length()):
        span = list(entries)
        tokens = sum(entry["tokens"] for entry in span)
        loss = sum(entry["loss"] * entry["tokens"] for entry in span) / tokens
        rows.append([f"{span[0]['position']} to {span[-1]['position']}", f"{loss:.4f}", f"{tokens:,}"])
    return table(rows, numbers=True)
