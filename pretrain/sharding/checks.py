"""Refuses a layout that cannot work, and names the nearest ones that can."""

import itertools
import math
from collections.abc import Iterator

from pretrain.arch.method import methods_in
from pretrain.arch.teacher import teacher_config
from pretrain.config import Config
from pretrain.config.model import divisors
from pretrain.errors import UserError
from pretrain.sharding.pipeline import schedule_of, stage_count

AXES = ("tp", "cp", "pp", "ep")


def layout_problem(config: Config, world_size: int) -> str | None:
    """A teacher has the student's layout. Where only one of the two has experts, `ep` splits those."""
    if not (teacher := teacher_config(config)):
        return _model_problem(config, world_size)
    if teacher.model.moe.experts and not config.model.moe.experts:
        config = with_parallel(config, ep=1)
    elif not teacher.model.moe.experts:
        teacher = with_parallel(teacher, ep=1)
    if problem := _model_problem(config, world_size):
        return problem
    problem = _model_problem(teacher, world_size)
    return problem and f"For the model of train.distill.teacher, {problem}"


def _model_problem(config: Config, world_size: int) -> str | None:
    model = config.model
    parallel = config.parallel
    tp, cp, pp, ep = (getattr(parallel, axis) for axis in AXES)
    dp, left_over = divmod(world_size, tp * cp * pp)
    narrowest = min(model.ffn_dim, model.expert_width, model.shared_width or tp, model.vocab_size or tp)
    if left_over:
        return (
            f"parallel.tp={tp} × parallel.cp={cp} × parallel.pp={pp} needs a multiple of {tp * cp * pp} "
            f"ranks (--nproc), and there {'is' if world_size == 1 else 'are'} {world_size}."
        )
    if model.heads % tp:
        return f"parallel.tp={tp} does not divide model.heads={model.heads}."
    if tp > narrowest:
        return f"parallel.tp={tp} is more than a feed-forward width or vocabulary of {narrowest}."
    if 2 * cp > (shortest := min(config.data.seq_lens)) and cp > 1:
        return f"parallel.cp={cp} cuts {2 * cp} chunks, more than data.seq_len={shortest}."
    if cp > 1 and parallel.cp_method == "ulysses":
        heads = model.heads // tp
        most = math.gcd(cp, heads)
        split = f"parallel.cp={cp} and model.heads / parallel.tp = {heads}"
        if most == 1:
            return f"parallel.cp_method=ulysses needs a common factor of {split}, unlike cp_method=ring."
        if most % (parallel.ulysses_size or 1):
            return f"parallel.ulysses_size={parallel.ulysses_size} must divide both {split}, as {most} does."
    if stage_count(config) > model.layers:
        is_v = parallel.pp_schedule == "zbv"
        per_rank_text = (
            "2 (parallel.pp_schedule=zbv)" if is_v else f"parallel.interleave={parallel.interleave}"
        )
        return f"parallel.pp={pp} × {per_rank_text} makes more stages than model.layers={model.layers}."
    if schedule_of(config) != "1f1b" and config.train.compile:
        return (
            f"parallel.pp_schedule={parallel.pp_schedule} splits backward, which train.compile makes one "
            "graph. Use train.compile=false or parallel.pp_schedule=1f1b."
        )
    for method in methods_in(config):
        if problem := method.layout_problem(config):
            return problem
    if ep > 1 and not model.moe.experts:
        return f"parallel.ep={ep} splits experts, and model.moe.experts is 0."
    if model.moe.experts % ep or dp % ep:
        experts = model.moe.experts
        return f"parallel.ep={ep} must divide both model.moe.experts={experts} and the {dp} data ranks."
    if parallel.shard_size and dp * cp % parallel.shard_size:
        return (
            f"parallel.shard_size={parallel.shard_size} does not divide the {dp * cp} data and context ranks."
        )
    return None


def with_parallel(config: Config, **changes: object) -> Config:
    return config.model_copy(update={"parallel": config.parallel.model_copy(update=changes)})


def working_layouts(config: Config, world_size: int) -> Iterator[Config]:
    """Every choice of the four axes that works, with `interleave` and `shard_size` lowered to suit."""
    model = config.model
    parallel = config.parallel
    teacher = (teacher_config(config) or config).model
    experts = model.moe.experts or teacher.moe.experts or 1
    for tp in divisors(math.gcd(world_size, model.heads)):
        for pp, ep in itertools.product(divisors(world_size // tp), divisors(experts)):
            for cp in divisors(world_size // (tp * pp)):
                interleave = max(1, min(parallel.interleave, model.layers // pp))
                shard_size = parallel.shard_size and math.gcd(parallel.shard_size, world_size // (tp * pp))
                layout = with_parallel(
                    config, tp=tp, cp=cp, pp=pp, ep=ep, interleave=interleave, shard_size=shard_size
                )
                if not layout_problem(layout, world_size):
                    yield layout


def check_layout(config: Config, world_size: int) -> None:
    problem = layout_problem(config, world_size)
    if not problem:
        return
    asked = {key: getattr(config.parallel, key) for key in (*AXES, "interleave", "shard_size")}

    def changes(layout: Config) -> dict[str, int]:
        return {key: value for key in asked if (value := getattr(layout.parallel, key)) != asked[key]}

    def distance(changed: dict[str, int]) -> float:
        return sum(1 + abs(math.log(value / asked[key])) for key, value in changed.items())

    nearest = sorted(map(changes, working_layouts(config, world_size)), key=distance)[:3]
    lines = [
        "  " + " ".join(f"parallel.{key}={value}" for key, value in changed.items()) for changed in nearest
    ]
    raise UserError("\n".join([f"{problem} The nearest layouts that work with {world_size}:", *lines]))
