"""Sampling text, a token at a time, with a key-value cache. One process."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from pretrain.arch.rope import changes_with_length
from pretrain.data.tokenizer.loading import Tokenizer
from pretrain.engine.engine import Engine
from pretrain.errors import Failure
from pretrain.model.cache import KeyValueCache
from pretrain.registry import ATTENTIONS


class Sampling(NamedTuple):
    max_new_tokens: int
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    seed: int = 0
    top_k: int = 0  # 0 keeps all
    repetition_penalty: float = 1.0  # as in CTRL (arXiv 1909.05858), for the prompt's tokens too


def prompt_tokens(tokenizer: Tokenizer, text: str) -> list[int]:
    """A prompt starts as a document did in training: after the start token, where there is one."""
    tokens = tokenizer.encode_prompt(text)
    if tokenizer.bos_id is not None and tokens[:1] != [tokenizer.bos_id]:
        return [tokenizer.bos_id, *tokens]
    return tokens or [tokenizer.eos_id or 0]


def choose(logits: np.ndarray, sampling: Sampling, random: np.random.Generator) -> int:
    if not np.isfinite(logits).all():
        raise Failure("The model's logits are not finite: its weights have diverged.")
    if sampling.temperature == 0:
        return int(logits.argmax())
    order = np.argsort(-logits, kind="stable")[: sampling.top_k or None]
    with np.errstate(over="ignore"):
        cumulative = np.exp((logits[order] - logits.max()) / sampling.temperature).cumsum()
    nucleus = cumulative[np.searchsorted(cumulative, sampling.top_p * cumulative[-1])]
    return int(order[np.searchsorted(cumulative, random.random() * nucleus)])


def _penalize(logits: np.ndarray, seen: list[int], penalty: float) -> None:
    repeated = logits[seen]
    logits[seen] = np.where(repeated < 0, repeated * penalty, repeated / penalty)


def generate(
    engine: Engine,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    ends: Callable[[list[int]], bool],
    advance: Callable[[float], None] = lambda answers: None,
) -> list[list[int]]:
    """Each prompt's new tokens, until `ends` is true of them.

    A batch has `train.micro_batch` rows, and one that ends takes the next prompt at once. The longest go
    first, so rows are of similar length. Each has its own random numbers, so its company does not matter.
    """
    model = engine.config.model
    # A plugin's layer that mixes positions itself has no state in the cache: each pass takes all tokens.
    is_cached = not engine.plugin_traits.mixes_positions
    # A plugin's attention may extend the cache itself, and then needs one sequence a pass, in order.
    packs = is_cached and not any(map(ATTENTIONS.plugin_of, model.attention_kinds))
    rows = engine.config.train.micro_batch_size if packs else 1
    outputs: list[list[int]] = [[] for _ in prompts]
    randoms = [np.random.default_rng([sampling.seed, index]) for index in range(len(prompts))]
    waiting = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    batch = [waiting.pop() for _ in range(min(rows, len(prompts)))]
    cache = KeyValueCache()
    while batch:
        tokens = []
        going = {}
        for row, index in enumerate(batch):
            length = len(prompts[index]) + len(outputs[index])
            if is_cached and outputs[index] and not changes_with_length(model, length - 1, length):
                tokens.append(outputs[index][-1:])
            else:
                seen = prompts[index] + outputs[index]
                cached = length - 1 if packs else 0
                cache.refill(row, seen[:cached])
                tokens.append(seen[cached:])
        for row, logits in enumerate(engine.logits(torch.tensor(tokens), cache).double().cpu().numpy()):
            new = outputs[batch[row]]
            if sampling.repetition_penalty != 1:
                _penalize(logits, prompts[batch[row]] + new, sampling.repetition_penalty)
            new.append(choose(logits, sampling, randoms[batch[row]]))
            if len(new) < sampling.max_new_tokens and not ends(new):
                going[row] = batch[row]
                continue
            advance(1)
            if waiting:
                going[row] = waiting.pop()
        if len(going) < len(batch):
            cache.keep(list(going))
        batch = list(going.values())
    return outputs
