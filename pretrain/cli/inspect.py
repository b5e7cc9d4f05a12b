"""`pretrain inspect`."""

import argparse
import json

from pretrain.console import printable, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CKPT", help="a checkpoint, or a run for its newest valid one")
    parser.add_argument("--quick", action="store_true", help="read the manifest alone, and hash nothing")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    from pretrain.checkpoint.catalog import candidates, first_valid
    from pretrain.checkpoint.describe import describe

    report = first_valid(candidates(arguments.checkpoint), lambda path: describe(path, arguments.quick))
    if arguments.json:
        print(json.dumps(report))
        return
    rows = []
    for name, tensor in report["tensors"].items():
        shape = " × ".join(map(str, tensor["shape"]))
        stored = "bitmaps" if tensor.get("pruned") else tensor["dtype"]
        rows.append([name, shape, stored, tensor.get("sha256", "")[:16]])
    print(table(rows))
    print(
        f"\n{printable(report['path'])}: step {report['step']}, world size {report['world_size']}, "
        f"{report['parameters']:,} parameters, {report['bytes'] / 1e6:,.1f} MB"
        f"{' compressed' if report['compressed'] else ''}. "
        f"{'Only the manifest was checked.' if arguments.quick else 'Every checksum matches.'}"
    )
