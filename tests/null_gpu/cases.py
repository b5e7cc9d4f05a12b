"""The jobs that test_steps.py runs: every preset at its real size, fp8, and each parallel axis."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Case:
    overrides: str
    ranks: int = 1
    rank: int = 0
    replays: bool = True


def model(name, ranks=1, layout="", seq_len=4096, rows=None, rank=0):
    """One row in a micro-batch, and by default one micro-batch on each rank."""
    batch = f"data.seq_len={seq_len} train.global_batch={rows or ranks} train.micro_batch=1"
    return Case(f"model={name} {batch} {layout}", ranks, rank)


SHARDED = "parallel.shard=parameters"

# Only a large preset's global batch is cut: more micro-batches would repeat the same calls.
EXPERIMENTS = {
    "adatape": Case("+experiment=adatape"),
    "deep_narrow": Case("+experiment=deep_narrow"),
    "elastic": Case("+experiment=elastic", replays=False),
    "gpt2_124m": Case("+experiment=gpt2_124m", ranks=8),
    "hybrid": Case("+experiment=hybrid"),
    "llama3_8b": Case("+experiment=llama3_8b train.global_batch=128", ranks=64),
    "micro": Case("+experiment=micro"),
    "openmoe": Case("+experiment=openmoe"),
    "openmoe_8b": Case("+experiment=openmoe_8b train.global_batch=256", ranks=64),
    "smollm2_135m": Case("+experiment=smollm2_135m train.global_batch=128", ranks=8),
    "speedrun": Case("+experiment=speedrun"),
    "speedrun_124m": Case("+experiment=speedrun_124m", ranks=8),
    "tiny": Case("+experiment=tiny"),
    "token_crisis": Case("+experiment=token_crisis model.dropout_start=1"),
    "widenet": Case("+experiment=widenet"),
}

# Those that no experiment uses.
MODELS = {
    "deepseek_v3": model("deepseek_v3", 512, f"{SHARDED} parallel.ep=64 train.recompute=full"),
    "ernie4_5_21b_a3b": model("ernie4_5_21b_a3b", 16, f"{SHARDED} parallel.ep=8"),
    "gemma3_1b": model("gemma3_1b"),
    "gpt_oss_20b": model("gpt_oss_20b", 16, SHARDED),
    "llama3_1b": model("llama3_1b"),
    "llama3_70b": model("llama3_70b", 64, f"{SHARDED} parallel.tp=8", seq_len=8192, rows=8),
    "micro_square": Case("+experiment=micro model=micro_square"),
    "micro_wide": Case("+experiment=micro model=micro_wide"),
    "nemotron3_nano": model("nemotron3_nano", 16, SHARDED),
    "olmo2_7b": model("olmo2_7b", 8),
    "olmo_hybrid_7b": model("olmo_hybrid_7b", 8),
    "qwen3_30b_a3b": model("qwen3_30b_a3b", 16, f"{SHARDED} parallel.ep=8"),
    "qwen3_5_35b_a3b": model("qwen3_5_35b_a3b", 16, f"{SHARDED} parallel.ep=8"),
    "qwen3_8b": model("qwen3_8b", 8, SHARDED),
    "small": Case("+experiment=tiny model=small"),
}


def layout(options, ranks=4, rank=0, rows=4):
    """Llama 3.2 1B's widths. Eight layers show all that its sixteen would."""
    return model("llama3_1b", ranks, f"model.layers=8 {options}", seq_len=8192, rows=rows, rank=rank)


def sparse_layout(options, ranks=8, rank=0):
    return model("qwen3_30b_a3b", ranks, f"model.layers=4 {options}", rank=rank)


def recurrent_layout(options, ranks=4, rank=1, seq_len=2048):
    mixers = "model.layers=4 model.attention=[gdn,kda,mamba2,conv] data.mask_documents=true"
    return model("llama3_1b", ranks, f"{mixers} {options}", seq_len=seq_len, rows=1, rank=rank)


LAYOUTS = {
    "recurrent_tp": recurrent_layout("parallel.tp=4", seq_len=8192),
    "recurrent_cp": recurrent_layout("parallel.cp=4 train.deterministic=true"),
    "recurrent_fp8": recurrent_layout("train.precision=fp8", ranks=1, rank=0),
    "replicas": layout("parallel.shard_size=1"),
    "sharded_optimizer": layout("", rank=3, rows=8),
    "sharded_parameters": layout(SHARDED, rank=1, rows=8),
    "shard_groups": layout(f"{SHARDED} parallel.shard_size=2"),
    "no_overlap": layout("parallel.overlap=false"),
    "compressed_gathers": layout(f"{SHARDED} parallel.compress_gathers=true"),
    "tp": layout("parallel.tp=4 parallel.sequence=false", rows=1),
    "tp_sequence": layout("parallel.tp=4", rank=2, rows=1),
    "tp_chunks": layout("parallel.tp=4 parallel.sequence_chunks=4", rows=1),
    "cp_ring": layout("parallel.cp=4", rank=1, rows=1),
    "cp_ring_masked": layout("parallel.cp=4 data.mask_documents=true", rank=3, rows=1),
    "cp_ulysses": layout("parallel.cp=4 parallel.cp_method=ulysses", rows=1),
    "pp_first": layout("parallel.pp=2", ranks=2),
    "pp_last": layout("parallel.pp=2", ranks=2, rank=1),
    "pp_interleaved": layout("parallel.pp=2 parallel.interleave=2", ranks=2),
    "pp_zero_bubble": layout("parallel.pp=2 parallel.pp_schedule=zero_bubble", ranks=2),
    "pp_zbv": layout("parallel.pp=2 parallel.pp_schedule=zbv", ranks=2),
    "ep": sparse_layout("parallel.ep=8", rank=5),
    "ep_exact": replace(sparse_layout("parallel.ep=8 parallel.expert_buffer=0"), replays=False),
    "ep_fp8": sparse_layout("parallel.ep=8 train.precision=fp8"),
    "experts_without_ep": sparse_layout(""),
    "all_dense_axes": layout(f"{SHARDED} parallel.tp=2 parallel.cp=2 parallel.pp=2", ranks=16, rank=5),
    "recompute": layout("train.recompute=full"),
    "adamw": layout("optim=adamw"),
    "deterministic": layout("train.deterministic=true"),
    "fp8": layout("train.precision=fp8", ranks=1, rows=2),
    "fp8_sharded": layout(f"train.precision=fp8 {SHARDED}"),
    "offloaded": model("llama3_1b", 1, "train.recompute=full parallel.offload=optimizer"),
    "offloaded_sharded": layout(f"{SHARDED} parallel.offload=optimizer optim=adamw"),
    "bf16_gradients": layout(f"{SHARDED} parallel.shard_size=2 parallel.reduce_dtype=bf16"),
    "frozen": layout("model.freeze=[embedding,layers.0.*,layers.1.*,*.up] model.tie_embeddings=false"),
    "fp8_tp": layout("train.precision=fp8 parallel.tp=4", rows=1),
}

CASES = EXPERIMENTS | MODELS | LAYOUTS
