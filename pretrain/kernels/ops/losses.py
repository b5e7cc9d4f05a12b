"""Losses on a chunk of logits. `head.py` makes the chunks.

A chunk is [tokens, this rank's part of the vocabulary]. Its targets count from that part's first id, so one
outside its columns belongs to another rank, or to none. Its statistics are [3 or more, tokens], over the
whole vocabulary: the largest logit, the log-sum-exp, the target's logit, and whatever else a loss needs.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.ops.soft_cap import soft_cap, soft_cap_slope
from pretrain.kernels.precision import accumulation_dtype, upcast
from pretrain.kernels.registry import Call, no_result, primitive
from pretrain.kernels.samples import Samples, samples

if TYPE_CHECKING:
    from pretrain.comm.group import Group

# Logits that plain torch works on at once, since it makes several fp32 copies of them.
PART_ELEMENTS = {"cpu": 2**20, "cuda": 2**24}


class VocabularyShard(NamedTuple):
    """This rank's rows of the head."""

    group: "Group"  # the ranks that have the other rows
    whole_size: int  # of the vocabulary
    first_id: int = 0
    padding: int = 0  # rows of zeros that follow the weight, and its `.grad`, in memory


class ChunkLoss:
    """A loss gives `statistics` and `total`. It may override the other two with fused kernels."""

    statistic_count = 3
    logit_copies = 1  # buffers of a chunk's size that it holds; the chunks shrink to match

    def of_rows(self, rows: slice) -> Self:
        """The loss for some of its tokens, where it has inputs of its own for each."""
        return self

    def statistics(self, logits: Tensor, targets: Tensor, shard: VocabularyShard) -> Tensor:
        """In plain torch, for autograd. Gradients flow to this rank's logits alone."""
        raise NotImplementedError

    def total(self, statistics: Tensor, cross_entropy: Tensor, scored: Tensor) -> Tensor:
        """The sum of the scored tokens' losses. `cross_entropy` is 0 for the others."""
        raise NotImplementedError

    def measure(self, logits: Tensor, targets: Tensor, shard: VocabularyShard) -> Tensor:
        """`statistics`, where no gradient is needed."""
        parts = row_parts(logits, shard.whole_size)
        return torch.cat(
            [self.of_rows(rows).statistics(logits[rows], targets[rows], shard) for rows in parts], 1
        )

    def gradient_(
        self, logits: Tensor, columns: int, targets: Tensor, weights: Tensor, shard: VocabularyShard
    ) -> Tensor:
        """Overwrites the logits with the gradient of Σ weights · loss, and returns the statistics.

        The logits after the first `columns` are padding. They are 0, and stay 0.
        """
        results = []
        for rows in row_parts(logits, shard.whole_size):
            with torch.enable_grad():
                part = logits[rows, :columns].detach().requires_grad_()
                statistics = self.of_rows(rows).statistics(part, targets[rows], shard)
                scored = weights[rows] != 0
                total = self.total(statistics, token_cross_entropy(statistics, scored), scored)
                (gradient,) = torch.autograd.grad(total, part)
            logits[rows, :columns] = gradient * weights[rows, None]  # a row bears on its own token alone
            results.append(statistics.detach())
        return torch.cat(results, 1)


def row_parts(logits: Tensor, width: int) -> list[slice]:
    """Where a part has collectives, all ranks must cut alike, and so give the whole vocabulary's `width`."""
    rows = max(1, PART_ELEMENTS.get(logits.device.type, PART_ELEMENTS["cuda"]) // max(width, 1))
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


def token_cross_entropy(statistics: Tensor, scored: Tensor) -> Tensor:
    return torch.where(scored, statistics[1] - statistics[2], 0)


# The reference, differentiated by autograd


def plain_logit_statistics(logits: Tensor, targets: Tensor) -> Tensor:
    """[3, tokens]: the largest logit, the log-sum-exp, and the target's logit (0 if it is not here)."""
    logits = upcast(logits)
    inside = (targets >= 0) & (targets < logits.shape[1])
    chosen = logits.gather(1, (targets * inside)[:, None])[:, 0]
    return torch.stack([logits.amax(1), logits.logsumexp(1), torch.where(inside, chosen, 0)])


def ranks_statistics(statistics: Tensor, group: "Group") -> Tensor:
    """[ranks, statistics, tokens]. Gradients flow to this rank's alone."""
    gathered = statistics.new_empty(group.size, *statistics.shape)
    group.all_gather(gathered.view(-1), statistics.detach().view(-1)).wait()
    return torch.cat([gathered[: group.rank], statistics[None], gathered[group.rank + 1 :]])


def whole_vocabulary(statistics: Tensor, group: "Group") -> Tensor:
    """Merge the ranks' `logit_statistics`. Gradients flow to this rank's part alone."""
    if group.size == 1:
        return statistics
    parts = ranks_statistics(statistics, group)
    return torch.stack([parts[:, 0].amax(0), parts[:, 1].logsumexp(0), parts[:, 2].sum(0)])


# The primitives of the cross-entropy. `logits` has contiguous rows. With `softcap`, the statistics are those
# of the capped logits, and gradients go back through the cap.


def _statistics_of(logits: Tensor, *others: object) -> Tensor:
    return logits.new_empty(3, logits.shape[0], dtype=accumulation_dtype(logits.dtype))


@primitive(fake=_statistics_of)
def logit_statistics(logits: Tensor, targets: Tensor, softcap: float | None = None) -> Tensor:
    """[3, tokens] fp32: the largest logit, the log-sum-exp, and the target's logit or 0."""
    return plain_logit_statistics(soft_cap(logits, softcap), targets)


@primitive("logits", fake=no_result)
def logit_gradient_(
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
    softmax_scale: Tensor,
    target_scale: Tensor,
    softcap: float | None = None,
) -> None:
    """logits = softmax_scale * exp(logits - lse) - target_scale * one_hot(targets). The rest are per row."""
    inside = (targets >= 0) & (targets < logits.shape[1])
    capped = upcast(soft_cap(logits, softcap))
    slope = None if softcap is None else soft_cap_slope(capped, softcap)
    grad = capped.sub_(lse[:, None]).exp_().mul_(softmax_scale[:, None])
    grad.scatter_add_(1, (targets * inside)[:, None], (-target_scale * inside)[:, None])
    logits.copy_(grad if slope is None else grad.mul_(slope))


@primitive("logits", fake=_statistics_of)
def loss_and_gradient_(
    logits: Tensor,
    vocabulary: int,
    targets: Tensor,
    scale: Tensor,
    z_loss: float,
    softcap: float | None = None,
) -> Tensor:
    """Both of the above, where one rank has the whole vocabulary. The columns after it are 0, and stay 0."""
    statistics = logit_statistics(logits[:, :vocabulary], targets, softcap)
    lse = statistics[1]
    logit_gradient_(logits[:, :vocabulary], targets, lse, scale * (1 + 2 * z_loss * lse), scale, softcap)
    return statistics


# The losses


class CrossEntropy(ChunkLoss):
    """Plus `z_loss` times the squared log-sum-exp (PaLM, arXiv 2204.02311)."""

    def __init__(self, z_loss: float = 0.0, softcap: float | None = None) -> None:
        self.z_loss = z_loss
        self.softcap = softcap

    def statistics(self, logits: Tensor, targets: Tensor, shard: VocabularyShard) -> Tensor:
        return whole_vocabulary(plain_logit_statistics(soft_cap(logits, self.softcap), targets), shard.group)

    def total(self, statistics: Tensor, cross_entropy: Tensor, scored: Tensor) -> Tensor:
        return cross_entropy.sum() + self.z_loss * torch.where(scored, statistics[1].square(), 0).sum()

    def measure(self, logits: Tensor, targets: Tensor, shard: VocabularyShard) -> Tensor:
        return whole_vocabulary(logit_statistics(logits, targets, self.softcap), shard.group)

    def gradient_(
        self, logits: Tensor, columns: int, targets: Tensor, weights: Tensor, shard: VocabularyShard
    ) -> Tensor:
        if shard.group.size == 1:  # one pass over the logits is enough
            return loss_and_gradient_(logits, columns, targets, weights, self.z_loss, self.softcap)
        logits = logits[:, :columns]
        statistics = self.measure(logits, targets, shard)
        lse = statistics[1]
        logit_gradient_(logits, targets, lse, weights * (1 + 2 * self.z_loss * lse), weights, self.softcap)
        return statistics


class TokenLoss(ChunkLoss):
    """A plugin's function of (logits [tokens, vocabulary], targets [tokens]), which gives [tokens]."""

    statistic_count = 4

    def __init__(
        self, function: Callable[[Tensor, Tensor], Tensor], z_loss: float = 0.0, softcap: float | None = None
    ) -> None:
        self.function = function
        self.z_loss = z_loss
        self.softcap = softcap

    def statistics(self, logits: Tensor, targets: Tensor, shard: VocabularyShard) -> Tensor:
        logits = _all_columns(upcast(soft_cap(logits, self.softcap)), shard)
        targets = (targets + shard.first_id).clamp(min=0)  # a token that is not scored gets any valid id
        statistics = plain_logit_statistics(logits, targets)
        losses = self.function(logits.clone(), targets) + self.z_loss * statistics[1].square()
        return torch.cat([statistics.detach(), losses[None]])

    def total(self, statistics: Tensor, cross_entropy: Tensor, scored: Tensor) -> Tensor:
        return torch.where(scored, statistics[3], 0).sum()


def _all_columns(logits: Tensor, shard: VocabularyShard) -> Tensor:
    """Every rank's logits side by side. Gradients flow to this rank's alone."""
    if shard.group.size == 1:
        return logits
    end = shard.first_id + logits.shape[1]
    whole = F.pad(logits.detach(), (shard.first_id, shard.whole_size - end))
    shard.group.all_reduce(whole).wait()
    return torch.cat([whole[:, : shard.first_id], logits, whole[:, end:]], 1)


# Sample calls, on which a backend's kernels are checked


@samples("logit_statistics", "logit_gradient_", "loss_and_gradient_")
def _head_samples(make: Samples) -> Iterator[Call]:
    rows = make.rows
    width = make.width
    vocabulary = 33 * width if make.aligned else width
    logits = make.strided(rows, vocabulary)
    targets = make.integers(-9, vocabulary + 9, rows)
    yield "logit_statistics", logits, targets
    yield "logit_gradient_", logits, targets, logits.float().logsumexp(1), *make.sums(2, rows)
    padded = torch.nn.functional.pad(make.values(rows, vocabulary - 1), (0, 1))
    yield "loss_and_gradient_", padded, vocabulary - (width > 1), targets, make.sums(rows), 0.1


@samples("logit_statistics", "logit_gradient_", "loss_and_gradient_", options=True)
def _capped_samples(make: Samples) -> Iterator[Call]:
    return ((*call, 1.5) for call in _head_samples(make))
