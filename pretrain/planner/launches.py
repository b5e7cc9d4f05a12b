"""The kernels and collectives that the host launches in an eager step, as counted on the null GPU."""

from typing import NamedTuple

from pretrain.arch.attention import AttentionSpec, LatentAttentionSpec
from pretrain.arch.block import BlockSpec
from pretrain.arch.ends import EmbeddingSpec, HeadSpec
from pretrain.arch.feed_forward import FeedForwardSpec, MixtureOfExpertsSpec
from pretrain.arch.layer import LayerSpec
from pretrain.arch.mixer import MixerSpec
from pretrain.arch.recurrent import GatedConvSpec, RecurrentSpec
from pretrain.planner.estimate import Estimate
from pretrain.planner.footprint import Footprint, UnitKind


class Launches(NamedTuple):
    forward: float
    backward: float


# With the layer's norm and its residual sum. A plugin's layer counts as the one that it derives from.
LAYERS: dict[type[LayerSpec], Launches] = {
    EmbeddingSpec: Launches(9, 7),
    HeadSpec: Launches(25, 6),
    MixerSpec: Launches(6, 13),
    LatentAttentionSpec: Launches(14, 24),
    RecurrentSpec: Launches(29, 69),  # with fla-core's kernels
    GatedConvSpec: Launches(10, 19),
    FeedForwardSpec: Launches(4, 7),
    MixtureOfExpertsSpec: Launches(29, 20),
}

# What each of these adds to a layer.
QK_NORM = Launches(1, 6)
SHARED_EXPERT = Launches(4, 6)
FP8_MATMUL = Launches(2, 3)
ALL_REDUCE = Launches(2, 2)
SEQUENCE_CHUNK = Launches(3.5, 4.5)
RING = Launches(10, 7)
RING_TURN = Launches(16, 16)
STATES_OVER_CP = Launches(25, 30)
ULYSSES = Launches(9, 11)
EXPERT_CHUNK = Launches(6, 6)

UPDATE = 70
MUON = 140  # on matrices of a few shapes


def step_launches(estimate: Estimate, rank: Footprint) -> tuple[float, float]:
    """The kernels and collectives, and apart from those the all-to-alls' sends and receives."""
    kernels = messages = 0.0
    for kind, units in rank.units.items():
        for layer in kind.spec.layers if isinstance(kind.spec, BlockSpec) else [kind.spec]:
            backwards = estimate.micro_batches * units * kind.has_backward
            forwards = estimate.micro_batches * units + backwards * estimate.is_recomputed(layer)
            for count, part in [(1, _own(layer)), *_added(estimate, kind, layer)]:
                kernels += count * (forwards * part.forward + backwards * part.backward)
            each = _messages(estimate, layer)
            messages += forwards * each.forward + backwards * each.backward
    has_muon = any(bucket.matrices for bucket in rank.buckets)
    return kernels + UPDATE + MUON * has_muon, messages


def _messages(estimate: Estimate, layer: LayerSpec) -> Launches:
    """An all-to-all sends to each rank, and receives from each. A pass has one there, and one back."""
    if isinstance(layer, MixerSpec) and estimate.ulysses > 1:
        return Launches(4 * estimate.ulysses, 4 * estimate.ulysses)
    if isinstance(layer, MixtureOfExpertsSpec) and estimate.mesh.ep > 1:
        rows = 4 * estimate.mesh.ep * estimate.expert_chunks
        return Launches(rows + 2 * estimate.mesh.ep, rows)  # forward also trades the counts
    return Launches(0, 0)


def _own(layer: LayerSpec) -> Launches:
    return next(LAYERS[base] for base in type(layer).__mro__ if base in LAYERS)


def _added(estimate: Estimate, kind: UnitKind, layer: LayerSpec) -> list[tuple[int, Launches]]:
    """By the model's options, by fp8 and by each parallel axis: how often, and what."""
    mesh = estimate.mesh
    context = estimate.context
    fp8_matmuls = {spec.joined or spec.name for spec in kind.in_fp8 if spec.layer == layer.name}
    added = [(len(fp8_matmuls), FP8_MATMUL)]
    if isinstance(layer, AttentionSpec) and layer.model.qk_norm:
        added.append((1, QK_NORM))
    if isinstance(layer, MixtureOfExpertsSpec) and layer.model.moe.shared_experts:
        added.append((1, SHARED_EXPERT))
    if estimate.splits_tokens:
        added.append((estimate.config.parallel.sequence_chunks, SEQUENCE_CHUNK))
    elif mesh.tp > 1:
        added.append((1, ALL_REDUCE))
    if isinstance(layer, AttentionSpec) and context.ring > 1:
        added += [(1, RING), (context.ring, RING_TURN)]
    if isinstance(layer, RecurrentSpec) and context.ring > 1:
        added.append((1, STATES_OVER_CP))
    if isinstance(layer, MixerSpec) and context.ulysses > 1:
        added.append((1, ULYSSES))
    if isinstance(layer, MixtureOfExpertsSpec) and mesh.ep > 1:
        added.append((estimate.expert_chunks, EXPERT_CHUNK))
    return added
