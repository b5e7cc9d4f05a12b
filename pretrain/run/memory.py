"""What to try when memory runs out."""

from pretrain.config import Config

_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "bad_alloc",
    "alloc_failed",
)


def is_out_of_memory(error: Exception) -> bool:
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"  # torch's
    return named or any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)


def memory_advice(config: Config, world_size: int) -> str:
    """The keys that still have something to give, cheapest first."""
    train = config.train
    parallel = config.parallel
    keys = []
    if (rows := min(train.micro_batch_size, train.global_batch)) > 1:
        keys.append(f"train.micro_batch={rows // 2}")
    if parallel.ep > 1 and parallel.expert_buffer != 0:
        keys.append("parallel.expert_buffer=0")
    if train.kernels == "reference":
        keys.append("train.kernels=auto")
    if train.recompute != "full":
        keys.append(f"train.recompute={'selective' if train.recompute == 'none' else 'full'}")
    if world_size > 1 and parallel.shard != "parameters":
        keys.append("parallel.shard=parameters")
    if parallel.offload == "none":
        keys.append("on a GPU, parallel.offload=optimizer")
    keys.append("more ranks with a larger parallel.tp, parallel.pp or parallel.cp")
    return f"These leave the result alone: {'; '.join(keys)}. `pretrain plan` lists the layouts that fit."
