"""What a plugin can add, and what is refused by name where it would otherwise go wrong in silence."""

import pytest
import torch
import torch.nn.functional as F

import pretrain
from pretrain import kernels
from pretrain.arch.model import model_specs, parameter_count
from pretrain.arch.traits import differing_traits
from pretrain.comm.world import World
from pretrain.config.model import ModelConfig
from pretrain.convert.hf.families import to_transformers
from pretrain.engine.engine import Engine
from pretrain.errors import UserError
from pretrain.kernels.ops.attention import KernelOptions, attention_forward
from pretrain.model.whole import LanguageModel
from pretrain.optim.optimizer import Optimizer
from pretrain.optim.schedules import learning_rate
from pretrain.planner.estimate import Estimate
from pretrain.verify.compare import verify
from tests.support.configs import random_batch, small_config
from tests.support.layouts import AWKWARD, assert_trains_as_one_process, layout
from tests.support.ranks import run_ranks

CPU = torch.device("cpu")


def started(**changes):
    engine = Engine(small_config(**changes), World(0, 1, CPU))
    engine.initialize()
    return engine


def whole_model(**changes):
    engine = started(**changes | {"model.init_std": 0.2})
    model = LanguageModel(engine.config, torch.float64)
    model.load_state_dict({piece.name: piece.data for piece in engine.pieces()})
    return engine, model


def cube(gate, up):
    return gate**3 * up


FORMULAS = {
    "swiglu": lambda gate, up: gate * gate.sigmoid() * up,
    "geglu": lambda gate, up: gate * (1 + (0.7978845608028654 * (gate + 0.044715 * gate**3)).tanh()) / 2 * up,
    "relu2": lambda gate, up: up.clamp(min=0) ** 2,
    "gelu": lambda gate, up: up * (1 + (0.7978845608028654 * (up + 0.044715 * up**3)).tanh()) / 2,
    "cube": cube,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_an_activation_follows_its_formula(name):
    pretrain.register_activation("cube")(cube)
    engine, model = whole_model(**{"model.activation": name})
    weights, x = dict(model.named_parameters()), torch.randn(5, 24, dtype=torch.float64)
    gate, up, down = (weights.get(f"model.layers.0.mlp.{part}") for part in ("gate", "up", "down"))
    assert (gate is None) == (name in ("relu2", "gelu"))
    wanted = FORMULAS[name](None if gate is None else x @ gate.T, x @ up.T) @ down.T
    with engine.kernels.in_use():
        torch.testing.assert_close(engine.units[1].mlp(x, None), wanted)


def test_an_activation_without_a_gate_splits_with_its_experts():
    changes = {"model.activation": "relu2", "model.layers": 2, "model.moe": {"experts": 2, "every": 2}}
    assert_trains_as_one_process(2, layout(tp=2), changes)


@pytest.mark.parametrize(
    "changes", [{}, AWKWARD | {"model.moe": {"experts": 4, "shared_experts": 1, "balance_loss": 0.0}}]
)
def test_the_whole_model_has_the_engines_loss_and_gradients_under_checkpoint_names(changes):
    off = {"model.dropout": 0.0, "data.mask_documents": False, "train.z_loss": 0.0}
    engine, model = whole_model(**changes | off)
    batch = random_batch(engine.config, 1, range(engine.config.train.global_batch))
    ids = torch.from_numpy(batch.tokens)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    assert loss.item() == pytest.approx(engine.forward_backward(batch).loss, rel=1e-12)
    found = {name: weight.grad.flatten() for name, weight in model.named_parameters()}
    torch.testing.assert_close(found, {f"model.{shard.spec.name}": shard.gradient for shard in engine.shards})
    listed = {id(weight) for unit in engine.units.values() for weight in unit.parameters()}
    assert len(listed) == len(found)


class ParallelBlock(pretrain.Block):
    def branches(self, x, inputs):
        attended, fed = self.attention(self.attention_norm(x), inputs), self.mlp(self.mlp_norm(x), inputs)
        return x + attended + fed


class Scaled(pretrain.FeedForward):
    def __init__(self, parts):
        super().__init__(parts)
        self.gain = parts["gain"]

    def forward(self, x, inputs):
        return super().forward(x, inputs) * self.gain


def register_kinds():
    @pretrain.register_block("parallel")
    class ParallelSpec(pretrain.BlockSpec):
        module = ParallelBlock

    @pretrain.register_feed_forward("scaled")
    class ScaledSpec(pretrain.FeedForwardSpec):
        module = Scaled

        def tensors(self):
            return [*super().tensors(), pretrain.tensor("gain", "norm", dim=self.model.dim)]

    return {"model.block": "parallel", "model.feed_forward": "scaled"}


def verify_kinds(world):
    changes = AWKWARD | register_kinds() | layout(tp=2) | {"model.layers": 2, "train.recompute": "selective"}
    return verify(small_config(**changes), world).failure


def test_a_block_and_a_feed_forward_layer_of_ones_own_need_no_sharding_code():
    kinds = register_kinds()
    assert parameter_count(small_config(**kinds).model) == parameter_count(small_config().model) + 3 * 24
    ids = torch.arange(6)[None]
    assert not torch.allclose(whole_model(**kinds)[1](ids), whole_model()[1](ids), atol=1e-3)
    assert run_ranks(2, verify_kinds) == [None, None]


def test_a_schedule_of_ones_own_gets_the_warm_up_and_the_floor():
    pretrain.register_schedule("halving")(lambda config, step, warmup, total: 0.5 ** (step - warmup))
    config = small_config(schedule={"name": "halving", "warmup": 2, "final_ratio": 0.2})
    assert [learning_rate(config, step) / 0.02 for step in (1, 2, 3, 4)] == pytest.approx([0.5, 1, 0.6, 0.4])


def test_keys_of_ones_own_are_checked_like_any_other():
    @pretrain.register_config("mine")
    class Mine(pretrain.ModelOptions):
        width: int = 3

    assert Mine.of(small_config()).width == 3
    assert Mine.of(small_config(**{"model.options.mine.width": 5}).model).width == 5
    for key, value, told in [
        ("model.options.mine.widht", 5, "Did you mean model.options.mine.width"),
        ("model.options.mine.width", "wide", r"model.options.mine.width='wide' is not valid.*default is 3"),
        ("options.mine.width", 5, "Did you mean model.options.mine"),
    ]:
        with pytest.raises(UserError, match=told):
            small_config(**{key: value})


def test_a_model_key_that_nobody_has_classified_is_never_exported():
    class Extended(ModelConfig):
        post_norm: bool = False

    plain = {"vocab_size": 64}
    assert to_transformers(Extended(**plain))["model_type"] == "llama"
    with pytest.raises(UserError, match=r"no counterpart of model\.post_norm=True"):
        to_transformers(Extended(**plain, post_norm=True))
    for key, value in {"activation": "relu2", "block": "other", "options": {"mine": {"width": 5}}}.items():
        assert differing_traits(ModelConfig(**plain), ModelConfig(**plain, **{key: value})) == [key]
    assert not differing_traits(ModelConfig(**plain), ModelConfig(**plain, dropout=0.5, kv_heads=4))


class Sign(pretrain.UpdateRule):
    def direction(self, gradient, slots, rates):
        gradient.sign_()


@pytest.mark.parametrize(
    ("module", "whole"),
    [(None, False), (pretrain.UpdateRule, False), (pretrain.UpdateRule, True), (Sign, True)],
)
def test_a_rule_that_would_leave_its_work_undone_is_refused(module, whole):
    pretrain.register_rule("third")(
        type("Third", (pretrain.RuleSpec,), {"module": module, "whole_matrices": whole})
    )
    with pytest.raises(UserError, match=r"optim\.name=third"):
        Optimizer(started(**{"optim.name": "third"}))


def test_a_rule_of_one_line_gets_the_rate_and_the_decay():
    pretrain.register_rule("sign")(type("SignSpec", (pretrain.RuleSpec,), {"module": Sign}))
    engine = started(**{"optim.name": "sign"})
    result = engine.forward_backward(random_batch(engine.config, 1, range(7)))
    shard = next(shard for shard in engine.shards if shard.spec.kind == "matrix")
    wanted = shard.master * (1 - 0.01 * 0.1) - 0.01 * shard.gradient.sign()
    Optimizer(engine).step(0.01, result.grad_norm, 1)
    torch.testing.assert_close(shard.master, wanted)


def test_values_narrower_than_queries_are_right():
    q, k, v = (
        torch.randn(2, 9, heads, size, requires_grad=True) for heads, size in ((4, 24), (2, 24), (2, 8))
    )

    def outcome(choice):
        with kernels.choose(choice, CPU, torch.float32, False).in_use():
            out = kernels.attention(q, k, v, None)
            with torch.no_grad():
                torch.testing.assert_close(attention_forward(q, k, v, None, KernelOptions(0))[0], out)
            return out, torch.autograd.grad(out.square().sum(), (q, k, v))

    torch.testing.assert_close(outcome("auto"), outcome("reference"))


def test_a_description_that_is_unclear_is_refused_by_name():
    with pytest.raises(UserError, match=r"unknown axis head\. Did you mean heads"):
        pretrain.tensor("gate", "matrix", head=8, dim=8)
    with pytest.raises(UserError, match="unknown kind weight"):
        pretrain.tensor("gate", "weight", heads=8, dim=8)
    with pytest.raises(UserError, match="swiglu is already an activation"):
        pretrain.register_activation("swiglu")(cube)
    pretrain.register_attention("odd")(dict)
    with pytest.raises(UserError, match=r"model\.attention=odd must derive from pretrain\.MixerSpec"):
        model_specs(small_config(**{"model.attention": "odd"}).model)
    with pytest.raises(UserError, match=r"optim\.name=balance cannot train a matrix"):
        small_config(**{"optim.name": "balance"})


def test_plan_refuses_a_layer_that_does_not_say_what_it_keeps():
    @pretrain.register_attention("silent")
    class Silent(pretrain.AttentionSpec):
        module = pretrain.Attention

    with pytest.raises(UserError, match=r"Silent does not say what it keeps.*saved_per_token"):
        Estimate(small_config(**{"model.attention": "silent"}), 1).memory()
