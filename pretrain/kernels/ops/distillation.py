"""Distillation's loss on a chunk of logits (Hinton et al., arXiv 1503.02531).

    loss = (1 - α) · loss on the targets + α · τ² · KL(softmax(teacher / τ) ‖ softmax(logits / τ))

The teacher's logits are made from its last hidden state, for one chunk at a time as the student's are.
"""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.kernels.ops.head import padded_weight
from pretrain.kernels.ops.linear import matmul_into_
from pretrain.kernels.ops.losses import ChunkLoss, CrossEntropy, VocabularyShard, ranks_statistics, row_parts
from pretrain.kernels.ops.soft_cap import soft_cap, soft_cap_slope
from pretrain.kernels.precision import accumulation_dtype, upcast
from pretrain.kernels.registry import Call, no_result, primitive
from pretrain.kernels.samples import Samples, samples

if TYPE_CHECKING:
    from pretrain.comm.group import Group


class TeacherLogits(NamedTuple):
    """The two factors of the teacher's logits."""

    hidden: Tensor  # [tokens, the teacher's dim]
    weight: Tensor  # [the same ids as the student's head has on this rank, the teacher's dim]
    softcap: float | None


# The reference, differentiated by autograd


def plain_soft_statistics(logits: Tensor, teacher: Tensor) -> Tensor:
    """[3, tokens]: each one's log-sum-exp, and the mean of `teacher - logits` under the teacher's softmax."""
    teacher_lse = teacher.logsumexp(1)
    gap = ((teacher - teacher_lse[:, None]).exp_() * (teacher - logits)).sum(1)
    return torch.stack([logits.logsumexp(1), teacher_lse, gap])


def whole_soft_statistics(statistics: Tensor, group: "Group") -> Tensor:
    """Merge the ranks' `soft_statistics`. Gradients flow to this rank's part alone."""
    if group.size == 1:
        return statistics
    lse, teacher_lse, gap = ranks_statistics(statistics, group).unbind(1)  # each [ranks, tokens]
    mass = teacher_lse.detach().softmax(0)  # the teacher's probability of each rank's ids
    return torch.stack([lse.logsumexp(0), teacher_lse.logsumexp(0), (mass * gap).sum(0)])


def divergence(statistics: Tensor) -> Tensor:
    """Each token's KL divergence, from its `soft_statistics`. Equal logits give exactly 0."""
    lse, teacher_lse, gap = statistics
    return gap + (lse - teacher_lse)


def softened(logits: Tensor, softcap: float | None, temperature: float) -> Tensor:
    """A copy, in at least fp32."""
    return upcast(soft_cap(logits, softcap)) / temperature


# The primitives. Both chunks have contiguous rows.


def _statistics_of(logits: Tensor, *others: object) -> Tensor:
    return logits.new_empty(3, logits.shape[0], dtype=accumulation_dtype(logits.dtype))


@primitive(fake=_statistics_of)
def soft_statistics(
    logits: Tensor,
    teacher: Tensor,
    temperature: float,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> Tensor:
    """[3, tokens] fp32: `plain_soft_statistics` of the two, each capped and divided by the temperature."""
    statistics = _statistics_of(logits)
    for rows in row_parts(logits, logits.shape[1]):
        statistics[:, rows] = plain_soft_statistics(
            softened(logits[rows], softcap, temperature),
            softened(teacher[rows], teacher_softcap, temperature),
        )
    return statistics


@primitive("logits", fake=no_result)
def distilled_gradient_(
    logits: Tensor,
    teacher: Tensor,
    targets: Tensor,
    lse: Tensor,
    scales: Tensor,
    temperature: float,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> None:
    """logits = a · softmax(logits) - b · one_hot(targets) + c · (softmax(logits / τ) - softmax(teacher / τ))

    `lse` [3, tokens] has the log-sum-exps of those three softmaxes, and `scales` [3, tokens] has a, b and c.
    The last term is only for the teacher's columns, which may be fewer.
    """
    compared = teacher.shape[1]
    for rows in row_parts(logits, logits.shape[1]):
        hard_lse, soft_lse, teacher_lse = lse[:, rows, None]
        softmax_scale, target_scale, soft_scale = scales[:, rows, None]
        capped = upcast(soft_cap(logits[rows], softcap))
        slope = None if softcap is None else soft_cap_slope(capped, softcap)
        soft = (capped[:, :compared] / temperature).sub_(soft_lse).exp_()
        soft -= softened(teacher[rows], teacher_softcap, temperature).sub_(teacher_lse).exp_()
        grad = capped.sub_(hard_lse).exp_().mul_(softmax_scale)
        grad[:, :compared].addcmul_(soft, soft_scale)
        target = targets[rows, None]
        inside = (target >= 0) & (target < logits.shape[1])
        grad.scatter_add_(1, target * inside, -target_scale * inside)
        logits[rows] = grad if slope is None else grad.mul_(slope)


# The losses


class Distillation(ChunkLoss):
    """`hard` + α τ² KL, where the divergence is over the first `ids`. It is each token's last statistic."""

    logit_copies = 2
    teacher: TeacherLogits

    def __init__(
        self, hard: ChunkLoss, weight: float, temperature: float, ids: int, softcap: float | None
    ) -> None:
        self.hard = hard
        self.weight = weight
        self.temperature = temperature
        self.ids = ids
        self.softcap = softcap
        self.statistic_count = hard.statistic_count + 1

    def taught_by(self, teacher: TeacherLogits) -> Self:
        loss = copy.copy(self)
        loss.teacher = teacher
        return loss

    def of_rows(self, rows: slice) -> Self:
        return self.taught_by(self.teacher._replace(hidden=self.teacher.hidden[rows]))

    def compared_columns(self, shard: VocabularyShard) -> int:
        return max(0, min(self.ids - shard.first_id, len(self.teacher.weight)))

    def statistics(self, logits: Tensor, targets: Tensor, shard: VocabularyShard) -> Tensor:
        compared = self.compared_columns(shard)
        teacher = F.linear(self.teacher.hidden, self.teacher.weight)
        local = plain_soft_statistics(
            softened(logits[:, :compared], self.softcap, self.temperature),
            softened(teacher[:, :compared], self.teacher.softcap, self.temperature),
        )
        soft = whole_soft_statistics(local, shard.group)
        return torch.cat([self.hard.statistics(logits, targets, shard), divergence(soft)[None]])

    def total(self, statistics: Tensor, cross_entropy: Tensor, scored: Tensor) -> Tensor:
        divergences = torch.where(scored, statistics[-1], 0)
        hard = self.hard.total(statistics, cross_entropy, scored)
        return hard + self.weight * self.temperature**2 * divergences.sum()


class DistilledCrossEntropy(Distillation):
    """With (1 - α) times the cross-entropy, in fused kernels. The z-loss keeps its whole weight."""

    def __init__(
        self, z_loss: float, weight: float, temperature: float, ids: int, softcap: float | None
    ) -> None:
        super().__init__(CrossEntropy(z_loss, softcap), weight, temperature, ids, softcap)
        self.z_loss = z_loss

    def total(self, statistics: Tensor, cross_entropy: Tensor, scored: Tensor) -> Tensor:
        return super().total(statistics, (1 - self.weight) * cross_entropy, scored)

    def gradient_(
        self, logits: Tensor, columns: int, targets: Tensor, weights: Tensor, shard: VocabularyShard
    ) -> Tensor:
        teacher = torch.empty_like(logits)
        matmul_into_(teacher, self.teacher.hidden, padded_weight(self.teacher.weight, shard).T, False)
        compared = self.compared_columns(shard)
        teacher = teacher[:, :compared]
        logits = logits[:, :columns]
        options = self.temperature, self.softcap, self.teacher.softcap

        hard = self.hard.measure(logits, targets, shard)
        soft = whole_soft_statistics(soft_statistics(logits[:, :compared], teacher, *options), shard.group)

        target_scale = weights * (1 - self.weight)
        softmax_scale = target_scale + weights * 2 * self.z_loss * hard[1]
        scales = torch.stack([softmax_scale, target_scale, weights * (self.weight * self.temperature)])
        distilled_gradient_(logits, teacher, targets, torch.cat([hard[1:2], soft[:2]]), scales, *options)
        return torch.cat([hard, divergence(soft)[None]])


# Sample calls, on which a backend's kernels are checked


@samples("soft_statistics", "distilled_gradient_")
def _distillation_samples(make: Samples) -> Iterator[Call]:
    rows = make.rows
    vocabulary = 33 * make.width if make.aligned else make.width
    compared = vocabulary - vocabulary // 3
    logits = make.strided(rows, vocabulary)
    teacher = make.strided(rows, vocabulary)[:, :compared]
    targets = make.integers(-9, vocabulary + 9, rows)
    yield "soft_statistics", logits[:, :compared], teacher, 1.5
    lse = make.sums(3, rows).sigmoid()  # too small for these logits, so that every column's term shows
    yield "distilled_gradient_", logits, teacher, targets, lse, make.sums(3, rows), 1.5


@samples("soft_statistics", "distilled_gradient_", options=True)
def _capped_samples(make: Samples) -> Iterator[Call]:
    for softcaps in (1.5, None), (None, 2.5), (1.5, 2.5):
        yield from ((*call, *softcaps) for call in _distillation_samples(make))
