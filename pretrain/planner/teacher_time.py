"""What the teacher of `train.distill` adds to a step's time."""

from pretrain.planner.bucket_time import Traffic
from pretrain.planner.estimate import Estimate
from pretrain.planner.speeds import Speeds
from pretrain.planner.unit_time import UnitTimer


def teacher_seconds(estimate: Estimate, speeds: Speeds, pp_rank: int) -> tuple[float, Traffic]:
    """Of its forward passes, and of their collectives. `estimate` is that of the teacher's config."""
    parallel = estimate.config.parallel
    is_gathered_each_time = parallel.shard == "parameters" and estimate.mesh.pp == 1
    timer = UnitTimer(estimate, speeds)
    compute = exposed = total = 0.0
    for kind, units in estimate.ranks[pp_rank].units.items():
        passes = units * estimate.micro_batches
        forward = timer.time(kind).forward
        gathering = 0.0
        for bucket in kind.buckets if is_gathered_each_time else ():
            stride = bucket.split.tp_parts * bucket.split.ep_parts
            gathering += speeds.ring(estimate.gather_bytes(bucket), bucket.shards, stride)
        hidden = min(gathering, forward.now) * parallel.overlap  # beside the unit before, which is alike
        compute += passes * forward.computing
        exposed += passes * (forward.exposed + gathering - hidden)
        total += passes * (forward.communicating + gathering)
    return compute, Traffic(exposed, total)
