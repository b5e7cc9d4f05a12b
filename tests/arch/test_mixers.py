"""A sequence mixer that is no attention, among attention layers."""

import pytest
import torch

import pretrain
from pretrain.comm.world import World
from pretrain.engine.engine import Engine
from pretrain.errors import UserError
from pretrain.evaluate.generate import Sampling, generate
from pretrain.model.whole import LanguageModel
from pretrain.planner.estimate import Estimate
from pretrain.verify.compare import verify
from tests.support.configs import small_config
from tests.support.layouts import layout
from tests.support.ranks import run_ranks

HYBRID = {"model.attention": ["average", "gqa"], "model.init_std": 0.3}


class MovingAverage(torch.nn.Module):
    tokens_seen = 0

    def __init__(self, parts):
        super().__init__()
        self.output = parts.linear("output")

    def scan(self, x, state):
        MovingAverage.tokens_seen += len(x)
        states = []
        for token in x:
            state = token if state is None else 0.8 * state + token
            states.append(state)
        return torch.stack(states), state

    def forward(self, x, inputs):
        if inputs.cache is not None:
            return self.output(inputs.cache.recur(self, x, self.scan))
        return self.output(torch.cat([self.scan(row, None)[0] for row in x.chunk(len(inputs.tokens))]))


def register():
    @pretrain.register_attention("average")
    class MovingAverageSpec(pretrain.MixerSpec):
        module = MovingAverage

        def tensors(self):
            return [pretrain.tensor("output", "matrix", out=self.model.dim, dim=self.model.dim)]

        def saved_per_token(self, sizes):
            return 2 * sizes.residual * sizes.itemsize


def test_each_layer_has_its_own_kind_and_generation_keeps_a_state_for_it():
    register()
    engine = Engine(small_config(**HYBRID), World.alone())
    engine.initialize()
    assert [name for name in engine.plan.specs if name.endswith("query")] == ["layers.1.attention.query"]
    assert Estimate(engine.config, 1).memory()["activations"] > 0

    model = LanguageModel(engine.config, torch.float64)
    model.load_state_dict({piece.name: piece.data for piece in engine.pieces()})
    prompts = [[5, 6, 7], [9]]
    expected = [list(prompt) for prompt in prompts]
    for ids in expected:
        for _ in range(6):
            ids.append(model(torch.tensor([ids]))[0, -1].argmax().item())
    MovingAverage.tokens_seen = 0
    answers = generate(engine, prompts, Sampling(6), lambda new: False)
    assert [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)] == expected
    assert MovingAverage.tokens_seen == 2 * (3 + 5 + 1 + 5)  # in each of two layers, every token once


def verify_hybrid(world):
    register()
    layouts = [{}, layout(pp=2), layout(tp=2, sequence=False)]
    failures = [verify(small_config(**HYBRID | keys), world).failure for keys in layouts]
    with pytest.raises(UserError, match=r"parallel\.cp=1"):
        Engine(small_config(**HYBRID | layout(cp=2)), world)
    return failures


def test_it_trains_as_one_process_or_is_refused():
    assert run_ranks(2, verify_hybrid)[0] == [None] * 3


def verify_both_attentions(world):
    kinds = {"model.attention": ["mla", "gqa"], "model.kv_heads": 6, "model.rope_dim": 2}
    return verify(small_config(**kinds | layout(tp=2)), world).failure


def test_latent_and_grouped_query_attention_alternate():
    assert run_ranks(2, verify_both_attentions)[0] is None
    assert small_config(**{"model.attention": ["gqa", "gqa"]}).model.attention == "gqa"
