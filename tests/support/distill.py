"""Configs with a teacher that has no files, and whose weights the engine draws."""

TEACHER = {
    "dim": 36,
    "layers": 4,
    "heads": 4,
    "kv_heads": 2,
    "head_dim": 6,
    "ffn_dim": 41,
    "vocab_size": 301,
    "rope_theta": 77.0,
    "init_std": 0.3,
}


def taught_by(ids=None, base=TEACHER, **model):
    """Keys for `small_config`."""
    resolved = {"name": "drawn", "source": "drawn", "ids": ids, "model": base | model}
    return {"train.distill.teacher": "drawn", "train.distill.resolved": resolved}
