"""The `optim` and `schedule` keys."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from pretrain.config import newton_schulz
from pretrain.config.roles import Role
from pretrain.config.section import BelowOne, NonNegative, Positive, Section, Size, Text
from pretrain.errors import suggest

Duration = Annotated[int, Field(ge=0, lt=2**63)] | Annotated[float, Field(ge=0, le=1)]
Exponent = Annotated[float, Field(ge=0, le=1)]


class GroupConfig(Section):
    lr_scale: NonNegative = 1.0
    """Multiplies the learning rate."""
    weight_decay: NonNegative | None = None
    """Default: `optim.weight_decay`."""


class NamedGroup(Section):
    match: Text | Annotated[list[Text], Field(min_length=1)]
    """A glob of tensor names, or a list of them, which make [a group of your
    own](runs.md#a-rate-for-some-tensors)."""
    lr_scale: NonNegative = 1.0
    """Multiplies the learning rate, on top of any other group that a tensor is in."""
    weight_decay: NonNegative | None = None
    """For all tensors that match, vectors too. Default: what each has without this group."""

    @property
    def globs(self) -> list[str]:
        return [self.match] if isinstance(self.match, str) else self.match

    def matches(self, tensor: str) -> bool:
        return any(fnmatchcase(tensor, glob) for glob in self.globs)


class Groups(Section):
    """A group for each of three kinds of tensor. Any other name is a group of the user's."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, NamedGroup] = Field(init=False)

    embedding: GroupConfig = GroupConfig()
    """The input embedding, also when it is tied to the head, and the value embeddings."""
    head: GroupConfig = GroupConfig()
    """The untied output head."""
    scalar: GroupConfig = GroupConfig()
    """`model.residual_scalars`, of which b takes 100 times a's rate, and the value embeddings' gates."""

    @property
    def named(self) -> dict[str, NamedGroup]:
        return self.__pydantic_extra__

    def containing(self, tensor: str, kind: str) -> list[GroupConfig | NamedGroup]:
        """The group of its kind first. The others go by name, so that their order changes no bit."""
        of_kind = [getattr(self, kind)] if kind in Groups.model_fields else []
        return [*of_kind, *(group for _, group in sorted(self.named.items()) if group.matches(tensor))]

    @model_validator(mode="before")
    @classmethod
    def _named_groups_have_globs(cls, groups: Any) -> Any:
        """A group without one is more likely a misspelled kind."""
        for name, group in groups.items() if isinstance(groups, dict) else ():
            if name not in cls.model_fields and isinstance(group, dict) and "match" not in group:
                hint = suggest(f"optim.groups.{name}", [f"optim.groups.{kind}" for kind in cls.model_fields])
                raise ValueError(
                    f"optim.groups.{name} is not a config key. {hint} For a group of your own, "
                    f"name its tensors, as in 'optim.groups.{name}.match=layers.0.*'."
                )
        return groups


class TransferConfig(Section):
    base_batch: Size | None = None
    """The tokens in a step at which `optim.lr` was tuned. The rate is multiplied by
    (`train.global_batch` × `data.seq_len` / this)^`batch_exponent`."""
    batch_exponent: Exponent = 0.5
    """The weight decay takes the rest of the power, so that a token decays the weights as much as before."""
    base_tokens: Size | None = None
    """The length of the run on which it was tuned. The rate is multiplied by
    (this / the run's tokens)^`horizon_exponent`."""
    horizon_exponent: Exponent = 0.3
    """The exponent of that correction. The default is the one that the Marin project fitted."""


class OptimConfig(Section):
    name: Text = "muon"
    """Set by `optim=NAME`: `muon`, `adamw`, or a plugin's rule. It takes the hidden matrices, and leaves the
    rest to AdamW."""
    lr: NonNegative = 3e-3
    """The peak learning rate. Muon's update is scaled to AdamW's size, so one rate serves both. With
    `model.init_from`, the default and our presets' rates give way to 5e-5."""
    weight_decay: NonNegative = 0.1
    """Decoupled decay, on every tensor of two or more dimensions."""
    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = [0.9, 0.95]
    """AdamW's two averaging rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    clip: NonNegative = 1.0
    """The largest global gradient norm. 0: no clipping."""
    momentum: BelowOne = 0.95
    """Muon's momentum."""
    momentum_start: BelowOne | None = None
    """The first update's momentum, from which it moves linearly to `momentum`. Default: no warm-up."""
    momentum_warmup: Size = 400
    """The updates that this takes."""
    momentum_end: BelowOne | None = None
    """As the learning rate decays to 0, the momentum moves in step to this. Default: it stays."""
    nesterov: bool = True
    """Whether Muon's momentum looks ahead."""
    ns_preset: newton_schulz.Preset = "simple"
    """Newton-Schulz coefficients."""
    ns_iterations: Annotated[Size, Field(le=newton_schulz.MOST_ITERATIONS)] | None = None
    """Default: the preset's own (5, 5, 8 and 10). A count that does not converge is refused."""
    scale: Literal["adamw", "tall", "aspect"] = "adamw"
    """Muon's update is multiplied by 0.2 times the square root of: the longer side (`adamw`),
    max(1, out / in) (`tall`), or out / in (`aspect`). These are Paddle's versions 3, 1 and 2."""
    split_heads: bool = False
    """Orthogonalise each head of the query, key and value matrices alone."""
    normuon: bool = False
    """NorMuon: even out the rows of Muon's update. Its state then takes as much memory as AdamW's."""
    cautious: bool = False
    """Cautious weight decay on Muon's matrices."""
    hyperball: bool = False
    """Hyperball: Muon's matrices keep their norm, do not decay, and move by `lr` times that norm."""
    qk_clip: NonNegative = 0.0
    """QK-Clip: rescale a head whose largest attention logit was above this. Kimi K2 used 100. 0: off."""
    cowclip: NonNegative = 0.0
    """CowClip: cap an embedding row's gradient norm at this × the row's norm × its token's count. 0: off."""
    groups: Groups = Groups()
    transfer: TransferConfig = TransferConfig()

    @model_validator(mode="after")
    def _newton_schulz_converges(self) -> Self:
        if self.ns_iterations and not newton_schulz.converges(self.ns_preset, self.ns_iterations):
            counts = range(1, newton_schulz.MOST_ITERATIONS + 1)
            valid = [count for count in counts if newton_schulz.converges(self.ns_preset, count)]
            nearest = min(valid, key=lambda count: abs(count - (self.ns_iterations or 0)))
            raise ValueError(
                f"optim.ns_iterations={self.ns_iterations} of optim.ns_preset={self.ns_preset} does not "
                f"converge: singular values end far from 1. Use optim.ns_iterations={nearest}."
            )
        return self


class ScheduleConfig(Section):
    name: Text = "wsd"
    """Set by `schedule=NAME`. After warm-up, `wsd` holds the rate and then lowers it, `cosine`
    lowers it over the rest of the run, and `constant` holds it. Plugins add others."""
    warmup: Duration = 0.02
    """Length of the linear warm-up. An integer counts steps; a float is a fraction of the run."""
    decay: Annotated[Duration, Role.IN_PRESETS] = 0.2
    """Length of `wsd`'s decay, in the same way."""
    shape: Literal["linear", "sqrt", "cosine"] = "linear"
    """The shape of `wsd`'s decay, as t goes from 0 to 1: 1 − t, 1 − √t, or (1 + cos πt) / 2."""
    final_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Where the rate ends, as a share of `optim.lr`."""
