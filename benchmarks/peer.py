"""The stock stack: transformers' model, torch.compile, Muon, fused AdamW and DDP."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from pretrain.comm.world import World
from pretrain.config import Config
from pretrain.convert.hf.families import to_transformers
from pretrain.kernels.peak import synchronize
from pretrain.preflight.synthetic import random_batch
from pretrain.sharding.boxes import share

# As with us: routers, and Gated DeltaNet's convolution and thin projections.
NOT_FOR_MUON = ("mlp.gate.weight", "conv1d.weight", "in_proj_a.weight", "in_proj_b.weight")


class Muon(torch.optim.Optimizer):
    """torch.optim.Muon's steps. That class iterates only in bf16, and refuses stacks of experts."""

    def __init__(self, params: Iterable[Tensor], lr: float, dtype: torch.dtype, width: int) -> None:
        super().__init__(params, {"lr": lr})
        self.dtype, self.expert_width = dtype, width

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 0.05)
                update = weight.grad.lerp_(momentum, 0.95)
                weight.mul_(1 - 0.1 * group["lr"])
                for matrix, direction in zip(self._matrices(weight), self._matrices(update), strict=True):
                    scale = 0.2 * max(matrix.shape) ** 0.5
                    matrix.sub_(self._orthogonalized(direction), alpha=group["lr"] * scale)

    def _matrices(self, x: Tensor) -> Iterable[Tensor]:
        """Experts are stacked, each with its gate above its up matrix."""
        if x.dim() == 2:
            return [x]
        return x.view(-1, self.expert_width, x.shape[2]) if x.shape[1] == 2 * self.expert_width else x

    def _orthogonalized(self, update: Tensor) -> Tensor:
        tall = update.shape[0] > update.shape[1]
        x = (update.T if tall else update).to(self.dtype)
        x.div_(x.norm().clamp(min=1e-7))
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        return x.T if tall else x


def faster_dtype(device: torch.device) -> torch.dtype:
    def seconds(dtype: torch.dtype) -> float:
        x = torch.ones((4096, 4096) if device.type == "cuda" else (512, 512), dtype=dtype, device=device)
        synchronize(device)
        start = time.perf_counter()
        x @ x
        synchronize(device)
        return time.perf_counter() - start

    return min(torch.float32, torch.bfloat16, key=lambda dtype: min(seconds(dtype) for _ in range(8)))


class Variant(NamedTuple):
    autocast: bool = False
    zero: bool = False
    experts: str | None = None
    compile: bool = True

    def __str__(self) -> str:
        words = "bf16" if self.autocast else "fp32", self.zero and "ZeRO", self.experts
        return ", ".join(word for word in (*words, "compiled" if self.compile else "not compiled") if word)


def _model(config: Config, experts: str | None) -> Any:
    import transformers

    fields = to_transformers(config.model) | {"use_cache": False}  # the model that `export` would write
    described = transformers.AutoConfig.for_model(**fields)
    return transformers.AutoModelForCausalLM.from_config(described, experts_implementation=experts)


def trainer(variant: Variant, config: Config, world: World) -> Callable[[int], dict[str, float]]:
    torch.manual_seed(0)
    model = _model(config, variant.experts).to(world.device).train()
    hidden, others = [], []
    for name, weight in model.named_parameters():
        is_hidden = ".layers." in name and weight.dim() > 1 and not name.endswith(NOT_FOR_MUON)
        (hidden if is_hidden and config.optim.name == "muon" else others).append(weight)
    recipes: list[tuple[Any, list[Tensor], dict[str, Any]]] = [
        (torch.optim.AdamW, others, {"fused": True, "betas": (0.9, 0.95), "weight_decay": 0.1}),
        (Muon, hidden, {"dtype": faster_dtype(world.device), "width": config.model.expert_width}),
    ]
    optimizers = [
        ZeroRedundancyOptimizer(weights, kind, lr=config.optim.lr, **options)
        if variant.zero
        else kind(weights, lr=config.optim.lr, **options)
        for kind, weights, options in recipes
        if weights
    ]
    if world.size > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    forward = torch.compile(model) if variant.compile else model
    rows = share(config.train.global_batch, world.size, world.rank)

    def step(number: int) -> dict[str, float]:
        tokens = torch.from_numpy(random_batch(config, number, rows).tokens).to(world.device)
        inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
        with torch.autocast(world.device.type, torch.bfloat16, enabled=variant.autocast):
            loss = forward(input_ids=inputs, labels=targets, shift_labels=targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return {"loss": loss.item()}

    return step
