"""The focal loss (arXiv 1708.02002), which gives less weight to the tokens that the model finds easy.

pretrain train +experiment=tiny plugins=examples/focal_loss.py train.loss=focal run.dir=runs/focal
"""

import torch
import torch.nn.functional as F

import pretrain

GAMMA = 2  # at 0, it is the cross-entropy


@pretrain.register_loss("focal")
def focal(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """[tokens, vocabulary], [tokens] -> [tokens]. It gets a chunk of whole rows, under `tp` too."""
    nll = F.cross_entropy(logits, targets, reduction="none")
    probability = (-nll).exp()
    return (1 - probability) ** GAMMA * nll
