"""The peak rate, which may follow the batch and the run's length, and Muon's momentum, which may vary."""

from pretrain.arch.mup import batch_ratio
from pretrain.config import Config
from pretrain.data.length import tokens_through


def peak_rate(config: Config, total: int, tokens: int | None = None) -> float:
    """For a run of `total` steps. They have `tokens`, if some were trained with another batch."""
    transfer = config.optim.transfer
    rate = config.optim.lr * batch_ratio(config) ** transfer.batch_exponent
    if not transfer.base_tokens:
        return rate
    tokens = tokens or tokens_through(config, total)
    return rate * (transfer.base_tokens / tokens) ** transfer.horizon_exponent


def momentum_at(
    config: Config, count: int, lr: float, step: int, total: int, tokens: int | None = None
) -> float:
    """For update number `count`, from 1, whose rate is `lr`. A skip or a reset sets it apart from `step`."""
    optim = config.optim
    warmup = config.schedule.warmup
    momentum = optim.momentum
    is_warm = step > (warmup if isinstance(warmup, int) else round(warmup * total))
    if optim.momentum_end is not None and is_warm and lr < (peak := peak_rate(config, total, tokens)):
        momentum += (optim.momentum_end - momentum) * (1 - lr / peak)
    if optim.momentum_start is not None:
        momentum += (optim.momentum_start - momentum) * max(0, 1 - (count - 1) / optim.momentum_warmup)
    return momentum
