"""CowClip (arXiv 2204.06240): caps each embedding row's gradient by the row's norm and its token's count."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from pretrain.arch.layer import Statistic
from pretrain.arch.method import EMBEDDING, Method
from pretrain.config import Config
from pretrain.registry import METHODS


@METHODS.register("cowclip")
class CowClip(Method):
    name = "cowclip"
    order = 1
    wrapper = "pretrain.methods.cowclip.module:TokenCounter"
    optimizer_hooks = "pretrain.methods.cowclip.hooks:CowClipHooks"

    def is_on_in(self, config: Config) -> bool:
        return config.optim.cowclip > 0

    def conflicts(self, config: Config) -> Iterator[str]:
        if self.model.tie_embeddings:
            yield "optim.cowclip needs an embedding that is not the head. Use model.tie_embeddings=false."
        if any(fnmatchcase("embedding", glob) for glob in self.model.freeze):
            yield "optim.cowclip clips the embedding, which model.freeze holds still. Use optim.cowclip=0."
        if self.model.mtp:
            yield "optim.cowclip does not count the tokens that model.mtp looks up. Use optim.cowclip=0."

    def wraps(self, layer: int) -> bool:
        return layer == EMBEDDING

    def statistics(self, layer: int) -> dict[str, Statistic]:
        return {"occurrences": Statistic(self.model.vocabulary, None)} if self.wraps(layer) else {}
