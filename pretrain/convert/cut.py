"""A smaller model inside a stored one: its first layers and first experts, with a smaller top-k."""

from pretrain.arch.method import method_changes
from pretrain.config import Config
from pretrain.errors import UserError


def cut_out(config: Config, layers: int | None, experts: int | None, top_k: int | None) -> Config:
    """Each of the smaller model's tensors is a box of the stored one, so any reader serves it."""
    model = config.model
    changes = dict[str, float]()
    for flag, key, wanted, most in (
        ("--layers", "model.layers", layers, model.layers),
        ("--experts", "model.moe.experts", experts, model.moe.experts),
        ("--top-k", "model.moe.top_k", top_k, model.moe.top_k if model.moe.experts else 0),
    ):
        if wanted is None:
            continue
        if not most:
            raise UserError(f"{flag} cuts a sparse model, and this one is dense. Leave it out.")
        if not 1 <= wanted <= most:
            raise UserError(f"{flag} {wanted} is not a part of {key}={most}. Use 1 to {most}.")
        changes[key] = wanted
    if layers and model.base_layers:  # the branches keep their multiplier
        changes["model.base_layers"] = model.base_layers * layers / model.layers
    if experts and not top_k:
        changes["model.moe.top_k"] = min(experts, model.moe.top_k)
    if experts and model.moe.groups > 1:
        size, left_over = divmod(experts, model.moe.groups)
        if left_over or size < 2 or model.moe.top_groups * size < changes["model.moe.top_k"]:
            changes |= {"model.moe.groups": 1, "model.moe.top_groups": 1}
    if layers and layers <= min(model.sparse_layers, default=0):
        changes["model.moe.experts"] = 0
    trained = method_changes(model, lambda method: method.after_training())
    return config.replace(changes | trained) if changes else config
