"""A stored model with transfer's multipliers moved into its weights, since transformers has none."""

from collections.abc import Sequence

from pretrain.arch.model import model_specs
from pretrain.arch.specs import TensorSpec, state_name
from pretrain.checkpoint.reader import Reader, StoredBlock, Target
from pretrain.config.model import ModelConfig
from pretrain.config.section import as_list
from pretrain.sharding.boxes import Box

_BUILT_IN = {"gqa", "mla", "gdn", "kda", "mamba2", "conv", "mlp", "moe", "none", "pre_norm"}


def folded_keys(model: ModelConfig) -> dict[str, None]:
    """The keys that folding clears. Only for our own layers is it known which weights scale a branch."""
    kinds = {*model.attention_kinds, *as_list(model.feed_forward), model.sparse_feed_forward, model.block}
    return dict.fromkeys(["base_dim", "base_layers"] if kinds <= _BUILT_IN else ["base_dim"])


def _multiplier(spec: TensorSpec, model: ModelConfig) -> float:
    name = spec.name.removesuffix("_bias")
    if name == ("final_norm" if model.tie_embeddings else "head"):
        return model.transfer_logit_scale
    if not spec.is_in_block:
        return 1.0
    if model.norm_placement_of(spec.units[0] - 1) == "pre":
        routed_end = ".from_latent" if model.moe.latent_dim else ".experts.down"
        ends_a_branch = name.endswith((".output", ".mlp.down", ".shared.down", routed_end))
    else:
        ends_a_branch = name.endswith("_post_norm")
    return model.transfer_branch_scale if ends_a_branch else 1.0


class Folded(Reader):
    def __init__(self, stored: Reader) -> None:
        self.stored = stored
        self.path = stored.path
        self.shapes = stored.shapes
        self.tokenizer = stored.tokenizer
        self.inherited = stored.inherited
        self.step = stored.step
        self._model = model = stored.config.model
        self._specs = {state_name(name): spec for name, spec in model_specs(model).items()}
        self.config = stored.config.replace({f"model.{key}": None for key in folded_keys(model)})

    def blocks(self, name: str, box: Box) -> Sequence[StoredBlock]:
        return self.stored.blocks(name, box)

    def fill(self, name: str, targets: Sequence[Target]) -> None:
        self.stored.fill(name, targets)
        spec = self._specs[name]
        if (multiplier := _multiplier(spec, self._model)) != 1:
            for _, values in targets:
                values *= multiplier
                values += (multiplier - 1) * spec.zero_centered
