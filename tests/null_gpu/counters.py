"""What the null GPU has counted in this process.

    with counting() as counts:
        ...
    assert counts["syncs"] == 1

| Counter | Counts |
|---|---|
| launches, kernel: NAME | What the host queued, captured or not. Triton's are "kernel: jit NAME" |
| syncs, event syncs | Waits of the host for a stream or the device; for an event |
| captures, replays, live graphs | Graphs |
| illegal, illegal: WHAT | Calls that CUDA refuses, and work that escapes a capture |
| bytes unmapped under a running graph | Memory given back with no sync since a graph's launch |
| bytes to host, bytes from host, pinned bytes | Copies, and pinned allocations |
| bytes sent | By NCCL, eagerly or in a replay |
| eager collectives, captured collectives, communicators | Calls of NCCL |
| cudnn plans, modules, cudaMalloc, cudaFree, cuMemCreate, cuMemUnmap | Slow calls |
"""

import ctypes
from collections import Counter
from contextlib import contextmanager

driver = ctypes.CDLL("libcuda.so.1")
driver.null_counters.restype = ctypes.c_char_p
driver.null_used_bytes.restype = ctypes.c_size_t
driver.null_peak_bytes.restype = ctypes.c_size_t
driver.null_seconds.restype = ctypes.c_double
driver.null_matmul_seconds.restype = ctypes.c_double
driver.null_add_matmul.argtypes = [ctypes.c_void_p, ctypes.c_double]

GIB = 2**30


def totals():
    """Since the process began."""
    lines = (line.split("\t") for line in driver.null_counters().decode().splitlines())
    return Counter({name: int(value) for value, name in lines})


@contextmanager
def counting():
    """Yields a Counter, which is filled when the block ends."""
    before = totals()
    counts = Counter()
    try:
        yield counts
    finally:
        for name, value in totals().items():
            if value != before[name]:
                counts[name] = value - before[name]


def faults(counts):
    """The counters that a correct program leaves at zero."""
    return {name: value for name, value in counts.items() if name.startswith(("illegal: ", "bytes unmapped"))}


def used_bytes():
    """Of the card: all that the allocator holds, cached blocks and graph pools included."""
    return driver.null_used_bytes()


def peak_bytes():
    return driver.null_peak_bytes()


def reset_peak():
    driver.null_reset_peak()
