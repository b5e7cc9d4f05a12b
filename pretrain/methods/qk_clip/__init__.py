"""QK-Clip (Kimi K2, arXiv 2507.20534): shrinks the heads whose attention logits have outgrown a limit."""

from collections.abc import Iterator

from pretrain.arch.layer import Statistic
from pretrain.arch.method import Method
from pretrain.config import Config
from pretrain.registry import METHODS


@METHODS.register("qk_clip")
class QkClip(Method):
    name = "qk_clip"
    order = 5
    attention_observer = "pretrain.methods.qk_clip.module:LargestLogits"
    optimizer_hooks = "pretrain.methods.qk_clip.hooks:QkClipHooks"

    def is_on_in(self, config: Config) -> bool:
        return config.optim.qk_clip > 0

    def wraps(self, layer: int) -> bool:
        return super().wraps(layer) and self.model.attends(layer)

    def conflicts(self, config: Config) -> Iterator[str]:
        if not any(map(self.wraps, range(self.model.layers))):
            yield "optim.qk_clip limits attention's logits, and no layer has any. Use optim.qk_clip=0."
        if self.model.qk_norm:
            yield "model.qk_norm would undo optim.qk_clip. Use model.qk_norm=false or optim.qk_clip=0."
        if "mla" in self.model.attention_kinds:
            yield "optim.qk_clip cannot shrink the key that model.attention=mla shares. Use optim.qk_clip=0."

    def layout_problem(self, config: Config) -> str | None:
        if (cp := config.parallel.cp) > 1:
            return f"optim.qk_clip needs a query's logits on one rank, and parallel.cp={cp} splits them."
        return None

    def statistics(self, layer: int) -> dict[str, Statistic]:
        largest = Statistic(self.model.heads, lambda by_head: {"max": max(by_head)}, "max")
        return {"logits": largest} if self.wraps(layer) else {}
