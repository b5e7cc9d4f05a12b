"""NorMuon (arXiv 2510.05491): evens out the rows of Muon's update, and keeps its norm."""

from collections.abc import Iterator

from pretrain.arch.method import Method
from pretrain.arch.specs import TensorSpec
from pretrain.config import Config
from pretrain.config.conflicts import needs_muon
from pretrain.registry import METHODS


@METHODS.register("normuon")
class NorMuon(Method):
    name = "normuon"
    order = 2
    optimizer_hooks = "pretrain.methods.normuon.hooks:NorMuonHooks"

    def is_on_in(self, config: Config) -> bool:
        return config.optim.normuon

    def conflicts(self, config: Config) -> Iterator[str]:
        return needs_muon(config, "optim.normuon")

    def slots(self, spec: TensorSpec, config: Config) -> tuple[str, ...]:
        return ("row_variance",) if spec.rule(config) == "muon" else ()
