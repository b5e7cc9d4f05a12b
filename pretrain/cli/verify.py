"""`pretrain verify`"""

import argparse
import json
import math
from typing import TYPE_CHECKING

from pretrain.arch.globs import check_globs
from pretrain.compose.arguments import add_config_arguments, compose_config
from pretrain.config import Config
from pretrain.errors import Failure
from pretrain.launcher.local import run_on_ranks, world_size
from pretrain.planner.auto import with_kept_keys
from pretrain.preflight.layout import with_layout
from pretrain.preflight.synthetic import without_data
from pretrain.sharding.checks import check_layout
from pretrain.sharding.mesh import Mesh
from pretrain.verify.shrink import shrink

if TYPE_CHECKING:
    from pretrain.verify.compare import Comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, metavar="N", help="start N ranks on this machine")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    config = compose_config(arguments.overrides, arguments.config_dir)
    config = with_kept_keys(without_data(config))
    check_globs(config)
    check_layout(config, world_size(arguments.nproc))
    run_on_ranks(arguments.nproc, arguments.command_line, lambda: _prove(config, arguments.json))


def _prove(config: Config, as_json: bool) -> None:
    from pretrain.comm.world import World
    from pretrain.verify.compare import all_passes

    world = World.join(config.guard.timeout)
    config = shrink(with_layout(config, world), world.size)
    comparisons = all_passes(config, world)
    if world.rank == 0:
        print(
            json.dumps(_as_json(comparisons)) if as_json else _as_text(config, world.size, comparisons),
            flush=True,
        )
    world.host.gather_json(None)  # a launcher ends the leader as soon as another rank has failed
    world.leave()
    last = comparisons[-1]
    if last.failure and last.replayed:
        raise Failure(
            f"Eager steps are right, but with CUDA graphs {last.failure}. Train with train.graph=false."
        )
    if last.failure:
        raise Failure(f"In {last.precision}, this layout does not train as one process does: {last.failure}.")


def _as_json(comparisons: "list[Comparison]") -> dict[str, object]:
    differences = {
        comparison.name: {
            kind: size if size < math.inf else None for kind, (size, *_) in comparison.largest.items()
        }
        for comparison in comparisons
    }
    return {
        "passed": not comparisons[-1].failure,
        "failure": comparisons[-1].failure,
        "differences": differences,
    }


def _as_text(config: Config, size: int, comparisons: "list[Comparison]") -> str:
    model = config.model
    train = config.train
    seq_len = config.data.seq_len
    axes = ", ".join(f"{axis} {count}" for axis, count in vars(Mesh.of(config, size)).items())
    lines = [
        f"Layout: {axes}, shard={config.parallel.shard}.",
        f"Shrunk to {model.layers} layers, {model.heads} heads on {model.key_heads} KV heads, "
        f"{model.vocab_size} ids, and {train.steps} steps of {train.global_batch} × {seq_len} tokens.",
        "The largest relative differences from one process:",
    ]
    for comparison in comparisons:
        for kind, (difference, step, what) in comparison.largest.items():
            limit = comparison.limit(kind)
            lines.append(
                f"  {comparison.name} {kind:<9}{difference:8.1e}  (limit {limit:.1e}; {what}, step {step})"
            )
    return "\n".join([*lines, "FAILED" if comparisons[-1].failure else "PASSED"])
