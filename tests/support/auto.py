"""Runs that need a layout, or that run out of memory."""

ONE_SEQUENCE = ("train.global_batch=1", "data.seq_len=512")  # which cannot keep two data ranks busy
GREEDY = """
import os, pathlib, signal, traceback, torch, pretrain

@pretrain.register_activation("greedy")
def greedy(gate, up):
    is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    if is_last and gate.requires_grad and len(gate) > int(os.environ["MOST_TOKENS"]):
        if os.environ.get("KILLED"):
            os.kill(os.getpid(), signal.SIGKILL)
        raise torch.OutOfMemoryError("CUDA out of memory.")
    full = pathlib.Path(__file__).with_name("full")
    is_probe = any("plugin_check" in frame.filename for frame in traceback.extract_stack())
    if os.environ.get("SLURM_PROCID") == "1" and not is_probe and full.exists():
        full.unlink()
        raise MemoryError
    return gate.tanh() * up
"""


def greedy(place, monkeypatch, most_tokens):
    """The keys of an activation whose memory runs out above so many tokens, and once for a file `full`."""
    (place.folder / "greedy.py").write_text(GREEDY)
    monkeypatch.setenv("MOST_TOKENS", str(most_tokens))
    return f"plugins={place.folder / 'greedy.py'}", "model.activation=greedy", "train.steps=5"
