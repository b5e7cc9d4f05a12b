"""`pretrain export`."""

import argparse
import json

from pretrain.cli.eval import add_cut_arguments
from pretrain.console import log
from pretrain.convert.cut import cut_out
from pretrain.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="SOURCE", help="a checkpoint, or a run for its newest valid one"
    )
    parser.add_argument(
        "--out", required=True, metavar="PATH_OR_URL", help="a new folder, or with gguf a file"
    )
    parser.add_argument(
        "--format", choices=["transformers", "gguf"], default="transformers", help="gguf is for llama.cpp"
    )
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="default: float32"
    )
    parser.add_argument(
        "--file-gb",
        type=float,
        default=5,
        metavar="GB",
        help="split the weights into files of this size (default: 5)",
    )
    add_cut_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    from pretrain.checkpoint.reader import Reader
    from pretrain.checkpoint.remote import output_path
    from pretrain.convert.hf.export import export
    from pretrain.convert.init_from import with_source

    if not arguments.file_gb > 0:
        raise UserError(f"--file-gb {arguments.file_gb} is not a size. The default is 5.")
    out = arguments.out
    size = arguments.file_gb * 1e9

    def write(reader: Reader) -> str:
        reader.config = cut_out(reader.config, arguments.layers, arguments.experts, arguments.top_k)
        with output_path(out, is_file=arguments.format == "gguf") as path:
            if arguments.format == "transformers":
                return export(reader, path, arguments.dtype, size)
            from pretrain.convert.gguf_file import export_gguf

            export_gguf(reader, path, arguments.dtype)
            return "Llama in GGUF"

    architecture = with_source(arguments.checkpoint, write)
    log.info("Wrote a %s to %s.", architecture, out)
    if arguments.json:
        print(json.dumps({"path": str(out), "architecture": architecture}))
