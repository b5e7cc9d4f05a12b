"""A step's peak tensor memory on a CPU with 128,256 ids: the fused loss, a plugin's loss, and distillation.

The models are minute, so nearly all of it is logits. `python -m benchmarks.loss_memory`
"""

from pretrain.comm.world import World
from pretrain.config.plugins import loaded_keys
from pretrain.engine.engine import Engine
from tests.support.configs import random_batch, small_config
from tests.support.distill import taught_by
from tests.support.memory import peak_tensor_bytes
from tests.support.plugins import EXAMPLES

VOCABULARY = 128256
TOKENS = 1024
COMMON = {"model.vocab_size": VOCABULARY, "model.layers": 1, "data.seq_len": TOKENS}
COMMON |= {"train.global_batch": 1, "train.precision": "fp32"}


def peak_mib(keys: dict) -> float:
    config = small_config(**COMMON | keys)
    engine = Engine(config, World.alone())
    engine.copy_master_to_params()
    batch = random_batch(config, 1, range(1))
    return peak_tensor_bytes(lambda: engine.forward_backward(batch)) / 2**20


def main() -> None:
    print(f"the micro-batch's logits, once: {4 * TOKENS * VOCABULARY / 2**20:.0f} MiB")
    losses = {
        "cross-entropy": {},
        "focal": loaded_keys([str(EXAMPLES / "focal_loss.py")]) | {"train.loss": "focal"},
        "distillation": taught_by(vocab_size=VOCABULARY, layers=1),
    }
    for name, keys in losses.items():
        print(f"{name}: {peak_mib(keys):.0f} MiB")


if __name__ == "__main__":
    main()
