"""`pretrain plan`."""

import argparse
import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from pretrain.arch.globs import check_globs
from pretrain.arch.model import parameter_count
from pretrain.arch.teacher import teacher_config
from pretrain.comm.devices import DEVICES, GIB, Device, find_device
from pretrain.compose.arguments import add_config_arguments, compose_config
from pretrain.config.origins import Level
from pretrain.console import log
from pretrain.data.length import tokens_through, total_steps
from pretrain.errors import UserError
from pretrain.planner.auto import fixed_keys, free_keys, with_kept_keys
from pretrain.planner.describe import describe_all, duration, in_bytes, why_none
from pretrain.planner.hardware import this_machine, with_precision
from pretrain.planner.search import USABLE_MEMORY, Search

MOST_RANKS = 2**17
FEW_TOKENS = 512  # in a step, for each GPU
FIGURES = {  # option: the device's field, its unit, and the help
    "memory": ("memory", GIB, "GiB of one device"),
    "tflops": ("bf16_flops", 1e12, "dense bf16 TFLOP/s of one device"),
    "memory-bandwidth": ("memory_bandwidth", 1e9, "GB/s"),
    "link": ("link_bandwidth", 1e9, "GB/s one way, from a device to the others of its node"),
    "network": ("network_bandwidth", 1e9, "GB/s one way, from a device to other nodes"),
    "host-link": ("host_bandwidth", 1e9, "GB/s one way, from a device to the host's memory"),
    "gpus-per-node": ("gpus_per_node", 1, "devices in a node"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--world-size", type=int, required=True, metavar="N", help="ranks in the job")
    parser.add_argument(
        "--device", required=True, metavar="NAME", help=f"{', '.join(DEVICES)}, cpu (this machine) or custom"
    )
    figures = parser.add_argument_group(
        "figures, which replace the device's; `custom` takes the rest from H100"
    )
    for option, (field, unit, meaning) in FIGURES.items():
        figures.add_argument(
            f"--{option}", dest=field, type=float if unit > 1 else int, metavar="X", help=meaning
        )
    parser.add_argument(
        "--top", type=int, default=8, metavar="N", help="layouts to show; 0: all that were found"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    ranks = arguments.world_size
    if not 1 <= ranks <= MOST_RANKS:
        raise UserError(f"--world-size {ranks} is not a count of ranks. Use 1 to {MOST_RANKS}.")
    if arguments.top < 0:
        raise UserError(f"--top {arguments.top} is negative. Use 0 for all layouts.")
    device = _device(arguments)
    config = compose_config(arguments.overrides, arguments.config_dir)
    keys = config.keys_from(Level.SAVED)
    if (
        config.model.init_from
        or config.checkpoint.load
        or config.train.distill.teacher
        or not config.model.vocab_size
    ):
        from pretrain.preflight.synthetic import without_data

        config = without_data(config)
    check_globs(config)
    config = with_precision(with_kept_keys(config), device)
    fixed = fixed_keys(config) if config.parallel.auto else keys - free_keys(config)
    search = Search(config, ranks, device, fixed)
    layouts = search.layouts()[: arguments.top or None]
    if not layouts:
        raise UserError(why_none(search))
    rows = config.train.global_batch
    seq_len = config.data.seq_len
    if layouts[0].estimate.mesh.dp > rows or (device.name != "cpu" and rows * seq_len < FEW_TOKENS * ranks):
        log.warning(
            f"A step of {rows} × {seq_len} tokens cannot keep {ranks} ranks busy. "
            "Give the run's train.global_batch and data.seq_len."
        )
    teacher = teacher_config(config)
    report = {
        "parameters": parameter_count(config.model),
        "active_parameters": parameter_count(config.model, active=True),
        "teacher_parameters": parameter_count(teacher.model) if teacher else 0,
        "world_size": ranks,
        "device": device._asdict(),
        "precision": config.train.precision,
        "global_batch": config.train.global_batch,
        "seq_len": config.data.seq_len,
        "steps": total_steps(config),
        "tokens": tokens_through(config, total_steps(config)),
        "estimated": True,
        "layouts": describe_all(layouts, device),
    }
    print(json.dumps(report)) if arguments.json else _show(report)


def _device(arguments: argparse.Namespace) -> Device:
    name = arguments.device.lower()
    ranks = arguments.world_size
    if name == "cpu":
        device = this_machine(ranks)
    elif name == "custom":
        if arguments.memory is None or arguments.bf16_flops is None:
            raise UserError(
                "--device custom needs at least --memory and --tflops, such as --memory 48 --tflops 362."
            )
        device = DEVICES["H100"]._replace(name="custom")
    else:
        try:
            device = find_device(arguments.device)
        except UserError as error:
            raise UserError(f"{error} Or use cpu, or custom with --memory and --tflops.") from None
    for option, (field, unit, meaning) in FIGURES.items():
        if (value := getattr(arguments, field)) is not None:
            if not 1e-6 <= value <= 1e6:
                raise UserError(f"--{option} {value} is out of range. Give a positive number: {meaning}.")
            device = device._replace(**{field: round(value * unit)})
    return device


def _show(report: dict[str, Any]) -> None:
    device = report["device"]
    layouts = report["layouts"]
    active = f" ({report['active_parameters']:,} active)" * (
        report["active_parameters"] != report["parameters"]
    )
    taught = f" and a teacher of {report['teacher_parameters']:,}" * bool(report["teacher_parameters"])
    print(f"{report['parameters']:,} parameters{active}{taught}, in {report['precision']}")
    steps, rows, length, tokens = (report[key] for key in ("steps", "global_batch", "seq_len", "tokens"))
    if tokens == steps * rows * length:
        print(f"{steps:,} steps of {rows:,} × {length:,} tokens")
    else:
        print(f"{steps:,} steps in stages, with {tokens:,} tokens in all")
    print(
        f"{report['world_size']:,} × {device['name']}, "
        f"filling at most {USABLE_MEMORY:.0%} of {in_bytes(device['memory'])}"
    )
    unit, name = (GIB, "GiB") if layouts[0]["memory_bytes"] >= GIB else (2**20, "MiB")
    print(f"\nEstimates, not measurements. Memory, and traffic in a step, are the busiest rank's, in {name}.")
    kinds = list(layouts[0]["memory"])
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in ("#", "dp", "tp", "cp", "pp", "ep", "memory", *kinds, "traffic", "step s", "MFU", "run"):
        table.add_column(column, justify="right")
    for number, layout in enumerate(layouts, 1):
        sizes = (layout["memory_bytes"], *layout["memory"].values(), sum(layout["traffic_bytes"].values()))
        table.add_row(
            *map(str, (number, *(layout[axis] for axis in ("dp", "tp", "cp", "pp", "ep")))),
            *(f"{size / unit:,.1f}" for size in sizes),
            f"{layout['step_seconds']:.3g}",
            f"{layout['mfu']:.0%}",
            duration(layout["run_seconds"]),
        )
    Console(width=160).print(table)
    for number, layout in enumerate(layouts, 1):
        print(f"{number}: {' '.join(layout['overrides'])}")
    if offloaded := layouts[0]["offloaded_bytes"]:
        print(f"\nIn the first, a rank offloads {in_bytes(offloaded)} to the host. A save holds a copy.")
