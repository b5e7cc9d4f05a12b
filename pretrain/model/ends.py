"""The model's first and last units."""

from torch import Tensor, nn

from pretrain import kernels
from pretrain.arch.method import EMBEDDING, block_count
from pretrain.kernels.ops.distillation import TeacherLogits
from pretrain.model.inputs import Inputs
from pretrain.model.losses import distillation_loss, training_loss
from pretrain.model.parts import Parts
from pretrain.model.streams import residual_stream


class Embedding(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        model = parts.config.model
        self.tp = parts.axes.tp
        self.weight = parts["embedding"]
        self.first_id = parts.first_row("embedding")
        self.scale = model.embedding_scale
        self.positions = parts.get("positions")
        self.stream = residual_stream(parts, EMBEDDING)

    def forward(self, x: None, inputs: Inputs) -> Tensor:
        return self.stream.expand(self.look_up(inputs))

    def look_up(self, inputs: Inputs) -> Tensor:
        """[tokens, dim]. Each tensor rank has some of the rows, and gives zeros for the other ids."""
        ids = inputs.tokens.flatten()
        hidden = self.tp.reduce_scatter_seq(kernels.embedding(ids - self.first_id, self.weight))
        if self.scale != 1:
            hidden = hidden * self.scale
        if self.positions is None:
            return hidden
        positions = self.tp.own_tokens(inputs.positions.long().repeat(len(inputs.tokens)))
        return hidden + kernels.embedding(positions, self.positions)


class Head(nn.Module):
    def __init__(self, parts: Parts, norm: nn.Module | None = None) -> None:
        super().__init__()
        model = parts.config.model
        name = "embedding" if model.tie_embeddings else "head"
        self.tp = parts.axes.tp
        self.stream = residual_stream(parts, block_count(model))
        self.norm = norm or parts.norm("final_norm")
        self.scale = model.logit_scale
        self.weight = parts[name]
        self.shard = kernels.VocabularyShard(
            self.tp.group, model.vocabulary, parts.first_row(name), parts.padding_rows(name)
        )
        self.softcap = model.logit_softcap
        self.loss = training_loss(parts.config)
        self.distillation = distillation_loss(parts.config)

    def forward(self, streams: Tensor, inputs: Inputs) -> None:
        self.score(self.stream.reduce(streams), inputs)

    def score(self, x: Tensor, inputs: Inputs) -> None:
        """Nothing follows it: its loss, and each token's score, go to the extras."""
        hidden = self.tp.all_gather_seq(self._normed(x))
        targets = inputs.targets.flatten()
        loss = self.loss
        if self.distillation and inputs.teacher:
            loss = self.distillation.taught_by(inputs.teacher)
        result = kernels.head_loss(
            hidden, self.weight, targets, inputs.token_weight, loss, self.shard, unscaled=True
        )
        inputs.extras.add_loss(result.objective)
        inputs.extras.statistics |= {"losses": result.losses, "is_top": result.is_top}
        if inputs.teacher:
            inputs.extras.statistics["divergences"] = result.statistics[-1].where(targets >= 0, 0)

    def as_teacher(self, streams: Tensor) -> TeacherLogits:
        """The student's head multiplies these out, a chunk at a time."""
        hidden = self.tp.all_gather_seq(self._normed(self.stream.reduce(streams)))
        return TeacherLogits(hidden, self.weight, self.softcap)

    def logits(self, streams: Tensor) -> Tensor:
        hidden = self._normed(self.stream.reduce(streams))
        return kernels.soft_cap(kernels.linear(hidden, self.weight), self.softcap)

    def _normed(self, x: Tensor) -> Tensor:
        hidden = self.norm(x.contiguous())
        return hidden if self.scale == 1 else hidden * self.scale
