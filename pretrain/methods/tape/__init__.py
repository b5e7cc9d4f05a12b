"""AdaTape (arXiv 2301.13195): after the first block, each token reads from a learned bank."""

from collections.abc import Iterator
from typing import Any

from pretrain.arch.layer import Statistic, means
from pretrain.arch.method import Method
from pretrain.arch.specs import TensorSpec, tensor
from pretrain.config import Config
from pretrain.config.conflicts import needs_one_length
from pretrain.registry import METHODS


@METHODS.register("tape")
class AdaTape(Method):
    name = "tape"
    wrapper = "pretrain.methods.tape.module:Tape"
    switch = "tape.entries"

    def is_on(self) -> bool:
        return self.model.tape.entries > 0

    def conflicts(self, config: Config) -> Iterator[str]:
        return needs_one_length(config, "model.tape.entries", off="0")

    def wraps(self, layer: int) -> bool:
        return layer == 0

    def tensors(self, layer: int) -> list[TensorSpec]:
        """Every rank holds all of them, and reads for its own tokens."""
        dim = self.model.dim
        specs = [
            tensor("norm", "norm", dim=dim),
            tensor("bank", "router", entry=self.model.tape.entries, dim=dim),
            *(tensor(name, "matrix", "gate_up", out=dim, dim=dim) for name in ("gate", "up")),
            tensor("down", "matrix", out=dim, dim=dim),
        ]
        return specs if self.wraps(layer) else []

    def statistics(self, layer: int) -> dict[str, Statistic]:
        return {"tape": Statistic(2, means("length"))} if self.wraps(layer) else {}

    def shrunk(self) -> dict[str, Any]:
        tape = self.model.tape
        return {"model.tape.entries": min(tape.entries, 2 * tape.reads * tape.entries_per_read)}

    def without_hard_choices(self) -> dict[str, Any]:
        return {"model.tape": {}}
