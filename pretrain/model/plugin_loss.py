"""A plugin's `train.loss`, which runs as a plain module does, and the check that it can train rightly."""

import copy
from typing import NoReturn

import torch
from torch import Tensor, nn

from pretrain.config import Config
from pretrain.kernels.ops.losses import PART_ELEMENTS
from pretrain.model.own_parameters import CONSTANTS_SEED, move_constants, seeded
from pretrain.model.plain_check import RefusingRandomness, autograd_nodes, host_randomness, share_differing
from pretrain.model.plain_hooks import reporting_to
from pretrain.model.plain_ops import plain_torch
from pretrain.plugins.blame import instance_of, mistake_in
from pretrain.plugins.loading import plugin_error
from pretrain.registry import LOSSES, takes

FEWEST_TRIAL_TOKENS = 4
MOST_TRIAL_TOKENS = 64


class PluginLoss:
    """A function of (logits, targets), or an `nn.Module` or its class, whose buffers follow the logits."""

    def __init__(self, config: Config) -> None:
        self.name = config.train.loss
        self.code = LOSSES[self.name]
        self.function = self.code
        if isinstance(self.code, type):
            with seeded(CONSTANTS_SEED):
                self.function = instance_of(self.code, config.model)
        elif isinstance(self.code, nn.Module):
            self.function = copy.deepcopy(self.code)
        if not takes(getattr(self.function, "forward", self.function), None, None):
            self.refuse("must take (logits, targets).")

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        if isinstance(self.function, nn.Module):
            move_constants(self.function, logits.device, logits.dtype)
        with plain_torch(logits), reporting_to("works only in a layer. Add that term to the loss's result."):
            losses = self.function(logits, targets)
        if not isinstance(losses, Tensor) or losses.shape != targets.shape:
            self.refuse('must return one value for each token, as reduction="none" does.')
        return losses

    def refuse(self, cause: str) -> NoReturn:
        raise mistake_in(self.code, "forward", f"train.loss={self.name} {cause}")


@torch.enable_grad()
def check_plugin_loss(config: Config, device: torch.device, dtype: torch.dtype) -> None:
    """A loss is summed over chunks, micro-batches and ranks, so each token's must stand alone."""
    if not LOSSES.plugin_of(config.train.loss):
        return
    if device.type == "meta":  # which has no values to compare
        device = torch.device("cpu")
    loss = PluginLoss(config)
    vocabulary = config.model.vocabulary
    tokens = min(max(PART_ELEMENTS["cpu"] // vocabulary, FEWEST_TRIAL_TOKENS), MOST_TRIAL_TOKENS)
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(tokens, vocabulary, generator=generator, device="cpu").to(device, dtype)
    targets = torch.randint(vocabulary, (tokens,), generator=generator, device="cpu").to(device)

    drawn_before = host_randomness()
    with RefusingRandomness(device, advice="Compute the loss from the logits and the targets alone."):
        together = _losses_and_gradients(loss, logits, targets)
    apart = [_losses_and_gradients(loss, logits[i : i + 1], targets[i : i + 1]) for i in range(tokens)]
    differs = any(
        share_differing(whole, torch.cat(parts), 1e-3) for whole, *parts in zip(together, *apart, strict=True)
    )
    if differs or host_randomness() != drawn_before:
        loss.refuse(
            "is random, or depends on the other tokens in its chunk, so the run would depend on its layout. "
            "Compute each row of the logits by itself."
        )


def _losses_and_gradients(loss: PluginLoss, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """[tokens, 1] and [tokens, vocabulary]"""
    logits = logits.detach().requires_grad_()
    losses = loss(logits.clone(), targets.clone())
    leaves = [node.variable for node in autograd_nodes(losses) if hasattr(node, "variable")]
    if any(isinstance(leaf, nn.Parameter) for leaf in leaves):
        loss.refuse("uses a parameter, which would be neither trained nor saved. Make it a constant.")
    if not any(leaf is logits for leaf in leaves):
        loss.refuse(
            "gives the logits no gradient, so nothing would be learned. Compute it from them with no "
            ".detach(), .item(), argmax or no_grad on the way."
        )
    try:
        (gradient,) = torch.autograd.grad(losses.sum(), logits)
    except RuntimeError as error:
        if plugin_error(error) or isinstance(error, torch.OutOfMemoryError):
            raise
        reason = str(error).partition("Hint:")[0].strip()
        loss.refuse(f"fails in backward: {reason:.400}\nMake new tensors in place of writing to old ones.")
    return losses[:, None], gradient
