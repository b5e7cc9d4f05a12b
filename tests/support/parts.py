"""Seeded draws of the model's parts, and their formulas in plain torch, which share no code with ours."""

import math
import random

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": lambda g, up: (
        (up.clamp(-7, 7) + 1) * g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid()
    ),
    "relu2": lambda gate, up: up.relu() ** 2,
    "gelu": lambda gate, up: F.gelu(up, approximate="tanh"),
    "gelu_exact": lambda gate, up: F.gelu(up),
}
FLAGS = (
    *("parallel_block", "zero_centered_norm", "scale_embedding", "tie_embeddings", "qkv_bias"),
    *("output_bias", "mlp_bias", "attention_sinks", "attention_gate"),
)
LINEAR = {"rope_type": "linear", "factor": 3.0}


def draw_parts(seed):
    """Changes to `small_config`. Any three seeds in a row have latent attention once, and experts twice."""
    choose, either = random.Random(seed).choice, [False, True]
    model = {flag: choose(either) for flag in FLAGS} | {
        "layers": 3,
        "head_dim": 6,
        "init_std": 0.2,
        "norm": choose(["rms", "layer"]),
        "norm_placement": choose(["pre", "post", "sandwich"]),
        "qk_norm": choose([False, True, "across_heads"]),
        "activation": choose(list(ACTIVATIONS)),
        "logit_softcap": choose([None, 2.0]),
        "attention_softcap": choose([None, 1.5]),
        "attention_scale": choose([None, 0.7]),
        "learned_positions": choose([0, 13]),
        "rope_dim": choose([None, 2, 4]),
        "rope_scaling": choose([None, LINEAR]),
        "window": choose([None, [4, None]]),
        "local_rope_theta": choose([None, 20.0]),
    }
    if seed % 3 == 1:
        mla = {"kv_rank": 7, "query_rank": choose([None, 9]), "value_dim": choose([None, 3, 6])}
        model |= {"attention": "mla", "mla": mla, "kv_heads": 6, "rope_dim": choose([2, 4])}
        model |= {"qk_norm": False, "qkv_bias": False}
    if seed % 3:
        model["moe"] = {key: choose(either) for key in ("router_bias", "expert_bias", "normalize")} | {
            "experts": 6,
            "top_k": 3,
            "ffn_dim": 11,
            "dense_layers": choose([0, 1]),
            "shared_experts": choose([0, 1]),
            "score": choose(["softmax", "sigmoid"]),
            "bias_rate": choose([0.0, 0.01]),
            "gate_scale": choose([1.0, 2.5]),
            **choose([{}, {"groups": 3, "top_groups": 2}, {"groups": 2}]),
        }
        model["moe"] |= {"latent_dim": 5 if seed % 4 < 2 else None}
        if seed % 2 == 0:
            model["moe"] |= {"shared_experts": 1, "shared_ffn_dim": 7, "shared_gate": seed % 8 != 2}
    model["mtp"] = seed % 5 in (2, 4)
    model |= {"value_embeddings_every": [2, 1, 0, 1, 2][seed % 5], "residual_scalars": seed % 7 not in (3, 6)}
    model |= {"base_dim": choose([None, 8, 36]), "base_layers": choose([None, 2]), "depth_exponent": 0.7}
    if seed % 4 == 0 and seed:
        model |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logit_divisor": 2.0}
        model |= {"norm_placement": ["post", "pre", "sandwich"], "feed_forward": ["none", "mlp", "mlp"]}
        model["attention"] = [model.get("attention", "gqa")] * 2 + ["none"]
        if "moe" in model and not model["moe"]["dense_layers"]:
            model["feed_forward"] = ["none", "moe", "mlp"]
    return {f"model.{key}": value for key, value in model.items()}


def capped(z, cap):
    return cap * (z / cap).tanh() if cap else z


class Formulas:
    """The losses of one sequence."""

    def __init__(self, model, weights, prefix=""):
        self.model = model
        self.w = {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}

    def under(self, prefix):
        return Formulas(self.model, self.w, prefix)

    def linear(self, name, x, expert=...):
        bias = self.w.get(f"{name}_bias")
        return x @ self.w[name][expert].T + (0 if bias is None else bias[expert])

    def norm(self, name, x, eps=1e-5):
        if name not in self.w:
            return x
        x = x - x.mean(-1, keepdim=True) if f"{name}_bias" in self.w else x
        gain = self.w[name] + self.model.zero_centered_norm
        return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * gain + self.w.get(f"{name}_bias", 0)

    def rope(self, x, layer):
        model, size = self.model, self.model.rope_dim or self.model.head_dim
        theta, factor = model.rope_theta, model.rope_scaling.factor if model.rope_scaling else 1
        if model.local_rope_theta and model.window_of(layer):
            theta, factor = model.local_rope_theta, 1
        frequencies = theta ** -(torch.arange(0, size, 2).double() / size) / factor
        turn = torch.exp(1j * torch.arange(len(x))[:, None, None] * frequencies)
        turned = torch.complex(*x[..., :size].chunk(2, -1)) * turn
        return torch.cat([turned.real, turned.imag, x[..., size:]], -1)

    def heads(self, x):
        model = self.model
        if "mla" in model.attention:
            low = self.norm("query_norm", self.linear("query_down", x), 1e-6) if model.mla.query_rank else x
            latent, shared = self.linear("kv_down", x).tensor_split([model.mla.kv_rank], -1)
            latent = self.norm("kv_norm", latent, 1e-6)
            q, k, v = (
                self.linear(name, source).unflatten(1, (model.heads, -1))
                for name, source in (("query", low), ("key", latent), ("value", latent))
            )
            return q, torch.cat([shared[:, None].expand(-1, model.heads, -1), k], -1), v
        size = -1 if model.qk_norm == "across_heads" else model.head_dim
        q, k, v = (
            self.norm(
                f"{name}_norm", self.linear(name, x).unflatten(1, (1, -1) if size < 0 else (-1, size))
            ).view(len(x), -1, model.head_dim)
            for name in ("query", "key", "value")
        )
        return q, *(each.repeat_interleave(model.heads // model.kv_heads, 1) for each in (k, v))

    def attention(self, x, layer, ids):
        model, (q, k, v) = self.model, self.heads(x)
        if layer < model.layers and (layer + 1) % (model.value_embeddings_every or 99) == 0:
            rows = self.w["value_embedding"][ids].view(len(x), model.kv_heads, -1)
            rows = 3 * self.linear("value_gate", x[:, :12]).sigmoid()[..., None] * rows
            v = v + rows.repeat_interleave(model.heads // model.kv_heads, 1)
        z = torch.einsum("qhd,khd->hqk", self.rope(q, layer), self.rope(k, layer))
        z = capped(z * (model.attention_scale or model.head_dim**-0.5), model.attention_softcap)
        behind = torch.arange(len(x))[:, None] - torch.arange(len(x))
        z = z.masked_fill((behind < 0) | (behind >= (model.window_of(layer) or len(x))), -math.inf)
        if model.attention_sinks:
            z = torch.cat([z, self.w["sinks"][:, None, None].expand(-1, len(x), 1)], -1)
        out = torch.einsum("hqk,khd->qhd", z.softmax(-1)[..., : len(x)], v).flatten(1)
        return self.linear("output", out * self.linear("gate", x).sigmoid() if model.attention_gate else out)

    def mlp(self, x, expert=...):
        gate = self.linear("gate", x, expert) if "gate" in self.w else None
        return self.linear(
            "down", ACTIVATIONS[self.model.activation](gate, self.linear("up", x, expert)), expert
        )

    def experts(self, token):
        moe, z = self.model.moe, self.linear("router", token)
        scores = z.softmax(-1) if moe.score == "softmax" else z.sigmoid()
        merits = (scores + self.w.get("balance", 0)).tolist()
        groups = [group.tolist() for group in torch.arange(moe.experts).chunk(moe.groups)]
        groups.sort(key=lambda group: -sum(sorted(merits[expert] for expert in group)[-2:]))
        allowed = [expert for group in groups[: moe.top_groups] for expert in group]
        chosen = sorted(allowed, key=lambda expert: -merits[expert])[: moe.top_k]
        gates = scores * moe.gate_scale / (scores[chosen].sum() if moe.normalize else 1)
        latent = self.linear("to_latent", token) if moe.latent_dim else token
        routed = sum(gates[expert] * self.under("experts.").mlp(latent, expert) for expert in chosen)
        routed = self.linear("from_latent", routed) if moe.latent_dim else routed
        shared = self.under("shared.").mlp(token) if moe.shared_experts else 0
        return routed + shared * (self.linear("shared_gate", token).sigmoid() if moe.shared_gate else 1)

    def block(self, x, layer, ids=None):
        scale = (
            (self.model.base_layers or self.model.layers) / self.model.layers
        ) ** self.model.depth_exponent
        scale *= self.model.residual_multiplier
        y = x
        if "attention.output" in self.w:
            attended = self.under("attention.").attention(self.norm("attention_norm", x), layer, ids)
            y = x + scale * self.norm("attention_post_norm", attended)
        if "moe.router" not in self.w and "mlp.up" not in self.w:
            return y
        hidden = self.norm("mlp_norm", x if self.model.parallel_block else y)
        if "moe.router" in self.w:
            fed = torch.stack([self.under("moe.").experts(token) for token in hidden])
        else:
            fed = self.under("mlp.").mlp(hidden)
        return y + scale * self.norm("mlp_post_norm", fed)

    def embedded(self, ids):
        x = self.w["embedding"][ids] * (math.sqrt(self.model.dim) if self.model.scale_embedding else 1)
        x = x * self.model.embedding_multiplier
        return x + self.w["positions"][: len(ids)] if self.model.learned_positions else x

    def head(self, x):
        table = self.w["embedding" if self.model.tie_embeddings else "head"]
        ratio = self.model.dim / (self.model.base_dim or self.model.dim)
        ratio = math.sqrt(ratio) if self.model.tie_embeddings and self.model.scale_embedding else ratio
        return capped(x @ table.T / ratio / self.model.logit_divisor, self.model.logit_softcap)

    def losses(self, ids):
        """Summed over the sequence: for the next token, and for the one after it."""
        x, last = self.embedded(ids[:-1]), self.model.layers
        first = x
        for layer in range(last):
            if self.model.residual_scalars:
                scalars = self.under(f"layers.{layer}.residual_scalars.").w
                x = scalars["stream"] * x + scalars["embedding"] * first
            x = self.under(f"layers.{layer}.").block(x, layer, ids[:-1])
        loss = F.cross_entropy(self.head(self.norm("final_norm", x)), ids[1:], reduction="sum")
        if not self.model.mtp:
            return torch.stack([loss, 0 * loss])
        mtp = self.under(f"layers.{last}.mtp.")
        both = torch.cat([mtp.norm("embedding_norm", self.embedded(ids[1:])), mtp.norm("hidden_norm", x)], -1)
        x = self.under(f"layers.{last}.").block(mtp.linear("join", both), last)
        later = F.cross_entropy(self.head(mtp.norm("final_norm", x))[:-1], ids[2:], reduction="sum")
        return torch.stack([loss, later])
