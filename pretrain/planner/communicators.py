"""The memory that NCCL takes on a GPU, beside torch's. The figures are reports from eight H100s."""

import functools
from collections import Counter

from pretrain.comm.devices import GIB
from pretrain.planner.footprint import BucketSize, Footprint
from pretrain.sharding.mesh import Mesh

COMMUNICATOR_BYTES = 0.6 * GIB  # NVIDIA/nccl issues 864 and 964
PEER_BYTES = 3.3 * GIB / 7  # to send to and receive from one GPU of its node; NVIDIA/nccl issue 1685
NODE_GPUS = 8

Members = tuple[int, int, int]  # the count, and how far the second and the last lie from the first


def _strided(size: int, stride: int) -> Members:
    return size, stride, (size - 1) * stride


def _sharers(mesh: Mesh, bucket: BucketSize, size: int, stride: int) -> Members:
    """Of every `stride`-th of a bucket's sharers. This inverts `Plan.shard_index`."""
    split = bucket.split

    def rank(position: int) -> int:
        position, tp = divmod(position, mesh.tp // split.tp_parts)
        position, cp = divmod(position, mesh.cp)
        end, dp = divmod(position, mesh.dp // split.ep_parts)
        return ((end * (mesh.pp - 1) * mesh.dp + dp * split.ep_parts) * mesh.cp + cp) * mesh.tp + tp

    return size, rank(stride), rank((size - 1) * stride)


@functools.lru_cache(maxsize=4096)
def communicators(
    mesh: Mesh, rank: Footprint, ulysses: int, whole_cp: bool, reduces_directly: bool = False
) -> Counter[Members]:
    """Each distinct group of a rank, with the peers in its node that it sends to directly."""
    stage = mesh.size // mesh.pp
    groups = Counter[Members]()

    def add(members: Members, peers: int = 0) -> None:
        if members[0] > 1:
            groups[members] = max(groups[members], min(peers, (NODE_GPUS - 1) // members[1]))

    ring = mesh.cp // ulysses
    add(_strided(mesh.size, 1), (stage - 1) * any(bucket.scattered for bucket in rank.buckets))  # Muon's
    add(_strided(mesh.tp, 1))
    add(_strided(mesh.cp if whole_cp else 1, mesh.tp))
    add(_strided(ulysses, mesh.tp), ulysses - 1)
    add(_strided(ring, mesh.tp * ulysses), 1)
    add(_strided(mesh.ep, mesh.tp * mesh.cp), mesh.ep - 1)
    add(_strided(mesh.pp, stage), min(2, mesh.pp - 1))
    for bucket in rank.buckets:
        is_direct = reduces_directly and not bucket.frozen  # gradients in bf16 travel by all-to-all
        add(_sharers(mesh, bucket, bucket.shards, 1), is_direct * (bucket.shards - 1))
        add(_sharers(mesh, bucket, bucket.replicas, bucket.shards), is_direct * (bucket.replicas - 1))
        if bucket.unbroken and bucket.replicas > 1:  # whole matrices return to the primary
            add(_strided(mesh.size, 1), min(bucket.replicas - 1, (NODE_GPUS - 1) // bucket.shards))
    return groups


def communicator_bytes(groups: Counter[Members]) -> float:
    return len(groups) * COMMUNICATOR_BYTES + groups.total() * PEER_BYTES
