"""`pretrain doctor`'s kernel checks, for a GPU machine with nothing installed but torch, Triton and numpy.

    python tests/gpu/check.py [TITLE ...]

Prints a line for each check, or for those with these titles.
Exits 0 if all pass, 1 if any fails, and 2 where there is no GPU.
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from pretrain.doctor.kernels import SKIPPED, checks, outcome


def report(titled_checks):
    failed = 0
    for title, check in titled_checks:
        fault = outcome(check)
        verdict = {None: "ok", SKIPPED: "skipped"}.get(fault, "FAILED")
        print(f"{verdict:<9}{title}" + (f": {fault}" if fault else ""), flush=True)
        failed += verdict == "FAILED"
    print(f"{failed} failed")
    return int(failed > 0)


def main(titles=()):
    if not torch.cuda.is_available():
        print(f"torch {torch.__version__} sees no GPU, so nothing was checked.", file=sys.stderr)
        return 2
    from pretrain.kernels.backends import vendor

    device = torch.device("cuda", 0)
    q = torch.zeros(2, 4, 1024, 128, dtype=torch.bfloat16, device=device)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"torch chooses {vendor.choice(q, q, q, True).name} for causal bf16 attention")
    by_title = dict(checks(device))
    if unknown := [title for title in titles if title not in by_title]:
        print(f"No check has the title {unknown[0]!r}.", file=sys.stderr)
        return 1
    return report((title, by_title[title]) for title in titles or by_title)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
