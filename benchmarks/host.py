"""What an eager step costs the host, measured without a GPU: python -m benchmarks.host [SHAPE ...]

Minute bf16 tensors on the CPU take a GPU's path through Python: its backends, and Triton's own launcher. But
Triton's kernels do nothing, and cuDNN's and cuBLAS's only allocate, so the driver's time is left out. A
launch is a Triton kernel, or an aten op that is neither a view nor an allocation. A layer's cost is the
difference between two depths.
"""

import argparse
import functools
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch._C import DispatchKey
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

from benchmarks.speed import verdict
from pretrain import kernels
from pretrain.comm.world import World
from pretrain.config import Config
from pretrain.engine.engine import Engine
from pretrain.optim.optimizer import Optimizer
from pretrain.preflight.synthetic import random_batch

CPU = torch.device("cpu")
DEPTHS, MICRO_BATCHES = (2, 10), 2
# TMA's tiles need this ffn_dim. All else is so small that the CPU's arithmetic hardly counts.
DENSE = Config.from_dict(
    {
        "model": {"dim": 16, "heads": 2, "kv_heads": 1, "ffn_dim": 256, "layers": 1, "vocab_size": 320},
        "data": {"seq_len": 16, "tokenizer": "bytes", "mask_documents": False},
        "train": {"steps": 1000, "global_batch": MICRO_BATCHES, "micro_batch": 1, "precision": "bf16"},
    }
)
SHAPES = {"dense": DENSE, "sparse": DENSE.replace({"model.moe.experts": 8, "model.moe.top_k": 2})}

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_NO_LAUNCH |= {"_fused_sdp_choice", "_local_scalar_dense"}


class Launches(TorchDispatchMode):
    """Counts the launches inside it by name."""

    active: "Launches | None" = None

    def __init__(self) -> None:
        super().__init__()
        self.names: Counter[str] = Counter()
        self.products = 0

    def note(self, name: str, is_product: bool) -> None:
        self.names[name] += 1
        self.products += is_product

    def __torch_dispatch__(self, op: Any, types: Any, arguments: tuple = (), options: Any = None) -> Any:
        name, options = op.overloadpacket.__name__, options or {}
        key = DispatchKey.CompositeImplicitAutograd
        if op.namespace == "pretrain":
            key = DispatchKey.CompositeExplicitAutograd
        if op.has_kernel_for_dispatch_key(key):  # an op that is made of others counts as those
            with self:
                return op._op_dk(key, *arguments, **options)
        if op.namespace == "aten" and not op.is_view and name not in _NO_LAUNCH:
            self.note(name, name in _PRODUCTS)
        return op(*arguments, **options)

    @classmethod
    def of(cls, work: Callable[[], Any]) -> "Launches":
        with cls() as launches, patch.object(cls, "active", launches):
            work()
        return launches


def _multiplies(kernel: Any) -> bool:
    called = (kernel.fn.__globals__.get(name) for name in kernel.fn.__code__.co_names)
    return "tl.dot(" in kernel.src or any(_multiplies(x) for x in called if isinstance(x, triton.JITFunction))


class _IdleKernel:
    """Stands for what Triton compiles."""

    function = packed_metadata = None

    def __init__(self, source: Any, **options: Any) -> None:
        self.name, self._is_product = source.name, _multiplies(source.fn)

    def launch_metadata(self, *arguments: Any) -> None:
        pass

    def run(self, *arguments: Any) -> None:
        if Launches.active:
            Launches.active.note(self.name, self._is_product)


def _attention(q: Tensor, *others: Any) -> tuple:
    lse = q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
    return torch.empty_like(q), lse, None, None, 0, 0, None, None, None


def _attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


def _product(*operands: Tensor, **factors: Any) -> Tensor:
    a, b = operands[-2:]
    return a.new_empty(*a.shape[:-1], b.shape[-1])


def _stand_ins() -> dict[str, Callable[..., Any]]:
    ops: dict[str, Callable[..., Any]] = {
        "_scaled_dot_product_cudnn_attention": _attention,
        "_scaled_dot_product_cudnn_attention_backward": _attention_backward,
    }
    for name in "mm", "addmm", "bmm", "baddbmm":
        ops[name] = _product
        ops[f"{name}.out"] = ops[f"{name}.dtype_out"] = lambda *operands, out, **factors: out
    ops["addmm_"] = ops["baddbmm_"] = lambda total, *operands, **factors: total
    ops["div.out"] = lambda *operands, out: out  # of whole stacks
    return ops


@contextmanager
def idle_gpu() -> Iterator[None]:
    """An H100 whose kernels do nothing. Triton keeps them, so this process can launch no real one after."""
    properties = {"max_shared_mem": 227 * 1024, "multiprocessor_count": 132}
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)
    ask = torch._fused_sdp_choice

    def choose_cudnn(*arguments: Any, **options: Any) -> int:
        ask(*arguments, **options)  # asking takes time
        return SDPBackend.CUDNN_ATTENTION.value

    with (
        patch("triton.compiler.compile", _IdleKernel),
        patch("torch._fused_sdp_choice", choose_cudnn),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        with warnings.catch_warnings(action="ignore"):  # of overriding torch's own kernels
            for name, stand_in in _stand_ins().items():
                library.impl(name, stand_in, "CPU")
        yield


def gpu_engine(config: Config) -> Engine:
    """An engine on the CPU with an H100's backends, unchecked."""
    from pretrain.kernels.backends import triton as own
    from pretrain.kernels.backends import vendor
    from pretrain.kernels.backends.triton.tma import grouped_matmul, grouped_weight_gradient_
    from pretrain.kernels.registry import Kernels

    offered = {kernel.__name__: [kernel] for kernel in (grouped_matmul, grouped_weight_gradient_)}
    for backend in vendor, own:
        for name, kernel in backend.load(CPU).items():
            offered.setdefault(name, []).append(kernel)
    chosen = Kernels(True, CPU, False, offered=offered, is_valid=lambda name, kernel, call: True)
    with patch.object(kernels, "choose", return_value=chosen):
        return Engine(config.replace({"train.graph": False}), World(0, 1, CPU))


class Cost(NamedTuple):
    launches: Launches
    seconds: list[float]  # of each round


def phases(config: Config) -> dict[str, Callable[[], Any]]:
    """Neither reads a result, since the kernels leave none."""
    engine = gpu_engine(config)
    engine.initialize()
    batch = random_batch(config, 1, range(config.train.global_batch))
    return {
        "passes": functools.partial(engine.accumulate, batch),
        "optimizer": functools.partial(Optimizer(engine).step, 1e-3, 1.0, 1),
    }


def measure(config: Config, rounds: int) -> dict[tuple[int, str], Cost]:
    """Each phase's cost at each depth. They take turns, so that a slow spell falls on all alike."""
    works = {
        (depth, name): work
        for depth in DEPTHS
        for name, work in phases(config.replace({"model.layers": depth})).items()
    }
    for work in 2 * list(works.values()):
        work()
    costs = {key: Cost(Launches.of(work), []) for key, work in works.items()}
    for _ in range(rounds):
        for key, work in works.items():
            start = time.thread_time()
            work()
            costs[key].seconds.append(time.thread_time() - start)
    return costs


def report(costs: dict[tuple[int, str], Cost], by_name: bool = False) -> Iterator[str]:
    shallow, deep = (costs[depth, "passes"] for depth in DEPTHS)
    layers = (DEPTHS[1] - DEPTHS[0]) * MICRO_BATCHES
    launches = deep.launches.names - shallow.launches.names
    seconds = statistics.median(a - b for a, b in zip(deep.seconds, shallow.seconds, strict=True))
    yield (
        f"a layer's forward and backward: {launches.total() / layers:.1f} launches and "
        f"{1e3 * seconds / layers:.2f} ms a micro-batch"
    )
    if by_name:
        yield from (f"  {count / layers:5.1f} {name}" for name, count in launches.most_common())
    for depth in DEPTHS:
        passes, update = costs[depth, "passes"], costs[depth, "optimizer"]
        yield (
            f"a step of {depth} layers: {passes.launches.names.total():,} launches and "
            f"{1e3 * statistics.median(passes.seconds):.1f} ms, then the optimizer's "
            f"{update.launches.names.total():,} launches ({update.launches.products:,} matmuls) and "
            f"{1e3 * statistics.median(update.seconds):.1f} ms"
        )
    few, many = (costs[depth, "optimizer"].launches.products for depth in DEPTHS)
    yield (
        f"{DEPTHS[1] / DEPTHS[0]:g}× the matrices take {many / few:.1f}× the products "
        f"{verdict(many == few, '1×')}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"default: all of {', '.join(SHAPES)}")
    parser.add_argument("--rounds", type=int, default=31, help="timed steps at each depth")
    parser.add_argument("--launches", action="store_true", help="list a layer's launches by name")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"no shape is called {', '.join(sorted(unknown))}; choose from {', '.join(SHAPES)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    torch.set_num_threads(1)  # only this thread's time is counted
    with idle_gpu():
        for name in arguments.shapes or SHAPES:
            lines = report(measure(SHAPES[name], arguments.rounds), arguments.launches)
            print(f"{name:<8}" + ("\n" + 8 * " ").join(lines), flush=True)


if __name__ == "__main__":
    main()
