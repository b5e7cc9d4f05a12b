"""Keys that were set, and that other keys or the command leave without effect."""

from collections import defaultdict
from collections.abc import Iterator

from pretrain.config.changes import covers
from pretrain.config.model import RopeScaling
from pretrain.config.origins import Level, flatten
from pretrain.config.recurrent import RECURRENT_KINDS
from pretrain.config.roles import Role, keys_with
from pretrain.config.schema import Config

_MUON = ("momentum", "nesterov", "ns_preset", "ns_iterations", "scale")
_MOMENTUM = ("momentum_start", "momentum_warmup", "momentum_end")
_OF_ATTENTION = (
    *("window", "qk_norm", "qkv_bias", "output_bias", "mla"),
    *("attention_scale", "attention_softcap", "attention_sinks", "attention_gate"),
)
_SCALINGS = ("rope_scaling", "local_rope_scaling")
_SCALING_RULES = {
    **dict.fromkeys(("low_freq_factor", "high_freq_factor"), ("llama3",)),
    **dict.fromkeys(("beta_slow", "beta_fast", "truncate", "mscale"), ("yarn",)),
    **dict.fromkeys(("short_factor", "long_factor"), ("longrope",)),
    "attention_factor": ("yarn", "longrope"),
}


def _rules(config: Config) -> Iterator[tuple[object, str, list[str]]]:
    """Whether keys or groups have no effect, why, and which. A plugin's schedule or rule may read any."""
    model = config.model
    data = config.data
    parallel = config.parallel
    guard = config.guard
    schedule = config.schedule.name
    objective = config.train.objective.name
    yield not parallel.auto, "parallel.auto is false", ["parallel.keep"]
    yield parallel.pp_schedule == "zbv", "with zbv, each rank has two stages", ["parallel.interleave"]
    yield parallel.pp == 1, "parallel.pp is 1", ["parallel.interleave", "parallel.pp_schedule"]
    yield parallel.cp_method == "ring", "parallel.cp_method is ring", ["parallel.ulysses_size"]
    yield parallel.cp == 1, "parallel.cp is 1", ["parallel.cp_method", "parallel.ulysses_size"]
    yield parallel.ep == 1, "parallel.ep is 1", ["parallel.place_experts"]
    yield parallel.ep == 1, "parallel.ep is 1", ["parallel.expert_buffer", "parallel.expert_chunks"]
    yield config.train.precision in ("fp32", "fp64"), "it codes only bf16", ["parallel.compress_gathers"]
    yield parallel.shard_size == 1, "parallel.shard_size=1 gathers nothing", ["parallel.compress_gathers"]
    yield parallel.tp == 1, "parallel.tp is 1", ["parallel.sequence", "parallel.sequence_chunks"]
    yield not parallel.sequence, "parallel.sequence is false", ["parallel.sequence_chunks"]
    yield model.tie_embeddings, "a tied head follows optim.groups.embedding", ["optim.groups.head"]
    muon = [f"optim.{key}" for key in (*_MUON, *_MOMENTUM)]
    yield config.optim.name == "adamw", "optim=adamw does not use it", muon
    wsd = ["schedule.decay", "schedule.shape"]
    yield schedule in ("cosine", "constant"), f"schedule={schedule} does not use it", wsd
    is_flat = schedule == "constant" or (schedule == "wsd" and not config.schedule.decay)
    yield is_flat, "the rate never decays", ["schedule.final_ratio", "schedule.shape", "optim.momentum_end"]
    yield config.optim.momentum_start is None, "optim.momentum_start is not set", ["optim.momentum_warmup"]
    yield not model.base_layers, "model.base_layers is not set", ["model.depth_exponent"]
    for base, power in ("base_batch", "batch_exponent"), ("base_tokens", "horizon_exponent"):
        is_off = not getattr(config.optim.transfer, base)
        yield is_off, f"optim.transfer.{base} is not set", [f"optim.transfer.{power}"]
    every = model.value_embeddings_every
    yield every > model.layers, f"model.layers is {model.layers}", ["model.value_embeddings_every"]
    yield not (every or model.residual_scalars), "the model has no scalars", ["optim.groups.scalar"]
    sparse = ["model.moe", "model.sparse_feed_forward", "model.elastic.width", "model.elastic.sparsity"]
    shared = ["model.moe.shared_ffn_dim", "model.moe.shared_gate"]
    yield not model.moe.shared_experts, "model.moe.shared_experts is 0", shared
    yield not model.moe.experts, "model.moe.experts is 0", sparse
    yield not model.tape.entries, "model.tape.entries is 0", ["model.tape"]
    reach = model.sparse_attention.block * (model.sparse_attention.top_k + 1)
    is_dense = reach >= max(data.seq_lens)
    blocks = ["model.sparse_attention.block"]
    yield is_dense, f"top_k + 1 blocks hold {reach:,} keys, so each query sees all before it", blocks
    yield not model.sparse_attention.block, "model.sparse_attention.block is 0", ["model.sparse_attention"]
    has_zeros = model.init_from or config.checkpoint.load or model.zero_outputs
    yield not has_zeros, "the run starts afresh", ["model.hold_zeros"]
    yield model.init_from, "model.init_from gives the weights", ["model.zero_outputs"]
    is_fresh = not (model.init_from or config.checkpoint.load)
    yield is_fresh, "model.init_from is not set", ["model.init_layers"]
    yield not model.dropout, "model.dropout is 0", ["model.dropout_start"]
    yield model.nope_every > model.layers, f"model.layers is {model.layers}", ["model.nope_every"]
    rotary = ["model.rope_theta", "model.rope_scaling", "model.rope_dim"]
    yield model.nope_every == 1 and model.attention == "gqa", "no layer has rotary positions", rotary
    has_window = any(map(model.window_of, range(model.layers)))
    yield not has_window, "no layer has a window", ["model.local_rope_theta", "model.local_rope_scaling"]
    yield model.attention == "gqa", "model.attention is gqa", ["model.mla"]
    attending = [layer for layer in range(model.layers + model.mtp) if model.attends(layer)]
    yield not attending, "no layer has attention", [*rotary, *(f"model.{key}" for key in _OF_ATTENTION)]
    is_unembedded = every <= model.layers and not any(map(model.has_value_embedding, attending))
    yield is_unembedded, "none of those layers has attention", ["model.value_embeddings_every"]
    for kind in RECURRENT_KINDS:
        yield kind not in model.attention_kinds, f"model.attention has no {kind}", [f"model.{kind}"]
    yield not model.mtp, "model.mtp is false", ["model.mtp_loss"]
    yield not config.train.distill.teacher, "train.distill.teacher is not set", ["train.distill"]
    yield objective == "next_token", "train.objective.name is next_token", ["train.objective.until"]
    yield "fim" not in data.transform_names, "no source has the transform fim", ["data.fim"]
    yield data.mix, "data.mix overrides it", ["data.train"]
    yield data.validation, "data.validation overrides it", ["data.holdout"]
    is_scored = data.validation or data.holdout
    yield not is_scored, "there is no data.validation or data.holdout", ["eval.tokens"]
    is_idle = config.eval.every and not (is_scored or config.eval.tasks)
    yield is_idle, "there is no data.validation, data.holdout or eval.tasks", ["eval.every"]
    yield not config.eval.every, "eval.every is 0", ["eval.tasks", "eval.tokens"]
    yield (
        not config.eval.tasks,
        "eval.tasks is empty",
        ["eval.num_fewshot", "eval.truncate_fewshot", "eval.limit"],
    )
    rolling = ["guard.rewind", "guard.max_rollbacks"]
    yield guard.on_spike != "rollback", f"guard.on_spike is {guard.on_spike}", rolling
    yield guard.on_spike == "rollback", "guard.on_spike=rollback never skips", ["guard.max_skips"]
    yield not config.slurm.gpus_per_node, "slurm.gpus_per_node is 0", ["slurm.device"]
    yield not config.profile.steps, "profile.steps is empty", ["profile.ranks"]
    yield config.wandb.mode == "disabled", "wandb.mode is disabled", ["wandb"]
    for section in _SCALINGS:
        if scaling := getattr(model, section):
            for name, rules in _SCALING_RULES.items():
                reason = f"only rope_type={' or '.join(rules)} uses it"
                yield scaling.rope_type not in rules, reason, [f"model.{section}.{name}"]


def _set_keys(config: Config) -> Iterator[str]:
    defaults = dict(flatten(Config().to_dict()))
    for section in _SCALINGS:
        if getattr(config.model, section):
            defaults |= {f"model.{section}.{k}": v.default for k, v in RopeScaling.model_fields.items()}
    for key, value in flatten(config.to_dict()):
        if key in keys_with(Role.IN_PRESETS, Config):
            yield from [key] if value and config.level_of(key) >= Level.FILE else []
        elif value != defaults.get(key):
            yield key


def unused_keys(config: Config, steps: int) -> list[str]:
    """A sentence for each. `steps` is the run's length."""
    keys = list(_set_keys(config))
    reasons = dict[str, str]()
    if config.parallel.auto:  # the layout is not known yet
        keys = [key for key in keys if not covers(["parallel"], key)]
    for applies, reason, names in _rules(config):
        reasons |= {key: reason for key in keys if applies and covers(names, key)}
    firsts = {f"The stage of data.stages at step {stage.start}": stage.start for stage in config.data.stages}
    firsts |= {f"Step {step} of profile.steps": step for step in config.profile.steps}
    firsts["model.dropout_start"] = config.model.dropout_start
    firsts["model.sparse_attention.start"] = config.model.sparse_attention.start
    firsts["model.sparse_attention.until"] = config.model.sparse_attention.until or 0
    reasons |= {what: f"the run has {steps:,} steps" for what, step in firsts.items() if step > steps}
    if config.optim.transfer.base_batch:
        reason = "only train.global_batch and data.seq_len set it"
        resized = [stage.start for stage in config.data.stages if stage.global_batch or stage.seq_len]
        reasons |= {f"On the rate, the stage of data.stages at step {step}": reason for step in resized}
    return [f"{key} has no effect: {reason}." for key, reason in reasons.items()]


def _command_rules(command: str, config: Config) -> Iterator[tuple[object, str, list[str]]]:
    data = config.data
    unread = f"not read by `pretrain {command}`"
    yield data.mix, "data.mix overrides it", ["data.train"]
    yield data.validation, "data.validation overrides it", ["data.holdout"]
    yield (
        not config.eval.tasks,
        "eval.tasks is empty",
        ["eval.num_fewshot", "eval.truncate_fewshot", "eval.limit"],
    )
    is_unscored = command == "eval" and (data.validation or not data.holdout)
    yield is_unscored, "to score other data, give data.validation", ["data.train", "data.mix"]
    yield command != "prune", unread, ["train.objective", "data.unique_tokens", "data.transforms", "data.fim"]
    yield command != "prune" and not config.model.moe.experts, unread, ["train.seed"]  # upcycling draws
    yield command == "prune", unread, ["parallel.offload"]
    layout = [f"parallel.{key}" for key in type(config.parallel).model_fields if key != "offload"]
    yield (
        command != "eval",
        unread,
        [*layout, "eval.tasks", "eval.num_fewshot", "eval.truncate_fewshot", "eval.limit"],
    )
    corpus = [
        f"data.{key}"
        for key in type(data).model_fields
        if key not in keys_with(Role.GENERATE_READS, type(data))
    ]
    yield command == "generate", unread, [*corpus, "eval", "train.global_batch"]
    yield True, unread, list(keys_with(Role.ONLY_TRAINING_READS, Config))


def unread_keys(command: str, config: Config, named: set[str]) -> list[str]:
    """Likewise for `eval`, `generate` and `prune`, with a sentence for each reason."""
    rules = [(reason, names) for applies, reason, names in _command_rules(command, config) if applies]
    reasons = {key: reason for reason, names in rules for key in named if covers(names, key)}
    keys = defaultdict(list)
    for key in sorted(reasons):
        keys[reasons[key]].append(key)
    return [
        f"{', '.join(value)} {'have' if value[1:] else 'has'} no effect: {why}."
        for why, value in keys.items()
    ]
