"""Everything that only a GPU can show, into one report: make gpu-check ARGS='...'

One GPU is enough. Each part first gets a share of the time, and what is left goes to the checks that remain.
The report is rewritten whenever a check starts or ends, so a run that is cut short still counts.
Exits 0 if no check failed, 1 if one did, 2 where there is no GPU, and 130 if it was interrupted.
"""

import argparse
import json
import shlex
import signal
import subprocess
import sys
import textwrap
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

from pretrain.files import write_atomically
from tests.gpu.parts import all_parts
from tests.gpu.runner import CHECKOUT, FAILED, MISSED, NOT_RUN, PASSED, SKIPPED, UNFINISHED, run_checks

PART_NAMES = ["kernels", "replays", "layouts", "race", "steps", "offsets"]
VERDICTS = [PASSED, FAILED, MISSED, SKIPPED, UNFINISHED, NOT_RUN]
OUTPUT_LINES = 80  # of each check, from the end


class Report:
    def __init__(self, path, machine, parts):
        self.path = path
        self.parts = parts
        self.setting = describe_setting(machine)
        self.started = time.monotonic()

    def count(self, verdict):
        return sum(check.verdict == verdict for part in self.parts for check in part.checks)

    def summary(self):
        counts = ", ".join(f"{self.count(verdict)} {verdict}" for verdict in VERDICTS if self.count(verdict))
        return f"After {(time.monotonic() - self.started) / 60:.1f} minutes: {counts}."

    def write(self):
        lines = ["# GPU check", "", self.setting, "", self.summary(), ""]
        lines.append("| Part | " + " | ".join(VERDICTS) + " |")
        lines.append("|---" * (1 + len(VERDICTS)) + "|")
        for part in self.parts:
            counts = Counter(check.verdict for check in part.checks)
            lines.append(f"| {part.name} | " + " | ".join(str(counts[name]) for name in VERDICTS) + " |")
        for part in self.parts:
            lines += ["", f"## {part.name}", "", f"{part.about}.", ""]
            for check in part.checks:
                lines += describe_check(check, part.shows_output)
        write_atomically(self.path, "\n".join(lines) + "\n")

    def on_change(self, check):
        self.write()
        if check.verdict != UNFINISHED:
            print(
                f"{check.verdict:<8} {check.seconds:4.0f} s  {textwrap.shorten(check.title, 92)}", flush=True
            )


def describe_setting(machine):
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    setting = (
        f"{machine['gpus']} × {machine['gpu']} with {machine['gib']:.0f} GiB, and {machine['cores']} cores. "
        f"{versions}. Commit {current_commit()}, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC."
    )
    if machine["is_null"]:
        setting += "\n\n**This is the null GPU, which computes nothing. No verdict or figure here counts.**"
    return setting


def current_commit():
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(command, cwd=CHECKOUT, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):  # a copy of the files alone
        return "unknown"


def describe_check(check, shows_output):
    """A list item. Below it, as a code block, go the output and a command that repeats a failure."""
    took = f", {check.seconds:.0f} s" if check.seconds else ""
    lines = [f"- {check.verdict}{took}: `{check.title}`"]
    if check.verdict == PASSED and not shows_output:
        return lines
    block = check.output.strip().splitlines()[-OUTPUT_LINES:]
    if check.verdict in (FAILED, UNFINISHED):
        block.insert(0, f"$ python {shlex.join(check.command[1:])}")
    if block:
        lines += ["", textwrap.indent("\n".join(block), 6 * " "), ""]
    return lines


def run_parts(parts, seconds, on_change):
    """Each part has its share of the time that is left. Then the checks that remain get the rest."""
    end = time.monotonic() + seconds
    for index, part in enumerate(parts):
        now = time.monotonic()
        fraction = part.share / sum(later.share for later in parts[index:])
        run_checks(part.checks, part.jobs, now + fraction * (end - now), on_change)
    for part in parts:
        run_checks(part.checks, part.jobs, end, on_change)


def run_and_report(report, seconds):
    """Returns the exit status."""
    report.path.parent.mkdir(parents=True, exist_ok=True)
    report.write()
    print(f"{report.setting}\nThe report grows in {report.path}.", flush=True)
    # The checks have their own process groups, so only this process hears a signal. It must end them.
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        run_parts(report.parts, seconds, report.on_change)
    except KeyboardInterrupt:
        return 130
    finally:
        report.write()
        print(f"{report.summary()} See {report.path}.")
    if report.count(NOT_RUN):
        print("For the rest, give more time: make gpu-check ARGS='--minutes 60'")
    return int(report.count(FAILED) > 0)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PART_NAMES)}")
    parser.add_argument("--minutes", type=float, default=9, help="start no check after this (default: 9)")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check.md"), help="default: %(default)s")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PART_NAMES):
        parser.error(f"no part is called {', '.join(sorted(unknown))}; choose from {', '.join(PART_NAMES)}")
    if not options.minutes > 0:
        parser.error("--minutes must be more than 0")
    if options.out.is_dir():
        parser.error(f"--out must name a file, and {options.out} is a folder")

    probe = subprocess.run([sys.executable, "-m", "tests.gpu.machine"], cwd=CHECKOUT, stdout=subprocess.PIPE)
    if probe.returncode:
        return probe.returncode
    machine = json.loads(probe.stdout.splitlines()[-1])
    parts = [part for part in all_parts(machine) if part.name in (options.parts or PART_NAMES)]
    return run_and_report(Report(options.out, machine, parts), 60 * options.minutes)


if __name__ == "__main__":
    sys.exit(main())
