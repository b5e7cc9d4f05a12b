"""`pretrain bench`"""

import argparse
import json
from typing import TYPE_CHECKING

from pretrain.compose.arguments import add_config_arguments, compose_config
from pretrain.config import Config
from pretrain.errors import Failure, UserError
from pretrain.launcher.local import run_on_ranks, world_size
from pretrain.planner.auto import with_kept_keys
from pretrain.sharding.checks import check_layout

if TYPE_CHECKING:
    from pretrain.data.corpus import Corpus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, metavar="N", help="start N ranks on this machine")
    parser.add_argument(
        "--repeats", type=int, default=5, metavar="N", help="take the median of N (default 5)"
    )
    parser.add_argument(
        "--random-data", action="store_true", help="do not read or tokenize the training data"
    )
    parser.add_argument(
        "--no-reference", action="store_true", help="skip the step in plain torch, which needs more memory"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if not 1 <= arguments.repeats <= 10_000:
        raise UserError(
            f"--repeats {arguments.repeats} is out of range. Use 1 to 10000, such as --repeats 5."
        )
    config = compose_config(arguments.overrides, arguments.config_dir)
    from pretrain.data.corpus import open_corpus
    from pretrain.preflight.resolve import resolve_without_run
    from pretrain.preflight.synthetic import without_data

    reads_data = bool(config.data.train or config.data.mix) and not arguments.random_data
    corpus = None
    if reads_data:
        config, tokenizer = resolve_without_run(config)
    else:
        config = without_data(config)
    config = with_kept_keys(config)
    check_layout(config, world_size(arguments.nproc))
    if reads_data:
        corpus = open_corpus(config, tokenizer)
    run_on_ranks(arguments.nproc, arguments.command_line, lambda: _measure(config, corpus, arguments))


def _measure(config: Config, corpus: "Corpus | None", arguments: argparse.Namespace) -> None:
    from pretrain.bench.steps import as_text, bench
    from pretrain.comm.world import World
    from pretrain.preflight.layout import with_layout
    from pretrain.run.memory import is_out_of_memory, memory_advice

    world = World.join()
    config = with_layout(config, world)
    try:
        report = bench(config, corpus, world, arguments.repeats, not arguments.no_reference)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise Failure(f"Out of memory. Try --no-reference. {memory_advice(config, world.size)}") from None
    if world.rank == 0:
        print(json.dumps(report) if arguments.json else as_text(report), flush=True)
    world.host.gather_json(None)  # no rank leaves while another still times
    world.leave()
