"""The engine as a model of lm-evaluation-harness. All ranks put the same requests, and share the work.

It follows the harness's own back end for transformers, so that an export gets the same scores there.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from pretrain.arch.rope import changes_with_length
from pretrain.console import progress_bar
from pretrain.data.batch import Batch
from pretrain.data.tokenizer.loading import Tokenizer
from pretrain.engine.engine import Engine
from pretrain.errors import Failure, UserError
from pretrain.evaluate.generate import Sampling, generate
from pretrain.evaluate.loss import own_rows
from pretrain.evaluate.task_prompts import TaskEncoder, generation_settings


class HarnessModel(TemplateLM):
    """The context is `data.seq_len` tokens. Longer requests lose their start, and are counted."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, generation_config: dict[str, Any]) -> None:
        super().__init__()
        self.engine = engine
        self.codec = tokenizer  # the base class has a `tokenizer` of its own
        self.encoder = TaskEncoder(tokenizer, engine.config.model.vocabulary)
        self.context = engine.config.data.seq_len
        self.generation_config = generation_config

    @property
    def eot_token_id(self) -> int:
        return self.codec.eos_id or 0

    @property
    def prefix_token_id(self) -> int:
        return self.encoder.prefix_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.encoder.encode(string, add_bos=add_special_tokens is not False)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        rows = []
        answer_lengths = []
        for texts, prompt, answer in requests:
            if not answer:
                raise UserError(
                    f"eval.tasks: the answer {texts[1]!r:.80} adds no token to its prompt, so it has no "
                    "score. Give the task a target_delimiter that parts them, such as a space."
                )
            tokens = (prompt or [self.prefix_token_id]) + answer
            rows.append(tokens[-self.context - 1 :])
            answer_lengths.append(len(answer))
        if (longest := max(answer_lengths, default=0)) > self.context:
            raise UserError(
                f"A task's answer is longer than the context. Use data.seq_len={longest} or more."
            )

        results = {}
        with progress_bar("Scoring tasks", len(rows)) as advance:
            for batch in self._batches(rows):
                tokens = np.zeros((len(batch), len(rows[batch[0]])), np.int64)
                for row, index in enumerate(batch):
                    tokens[row, : len(rows[index])] = rows[index]  # no token sees the padding after it
                whole = Batch(0, len(batch), 0, tokens, np.zeros(len(batch), np.int64))
                scores = self.engine.score(own_rows(self.engine, whole))
                for row, index in enumerate(batch):
                    end = len(rows[index]) - 1
                    span = slice(end - answer_lengths[index], end)
                    loss = float(scores.losses[row, span].sum())
                    if not np.isfinite(loss):  # the harness would turn it into an accuracy all the same
                        raise Failure("A task's log-likelihood is not finite: the weights have diverged.")
                    results[index] = (-loss, bool(scores.is_top[row, span].all()))
                advance(len(batch))
        return [results[index] for index in range(len(rows))]

    def _batches(self, rows: list[list[int]]) -> Iterator[list[int]]:
        """Indices of rows, longest first. Padding never takes a row across LongRoPE's switch of angles."""
        config = self.engine.config
        batch: list[int] = []
        for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
            if batch:
                is_full = len(batch) == config.train.global_batch
                if is_full or changes_with_length(
                    config.model, len(rows[index]) - 1, len(rows[batch[0]]) - 1
                ):
                    yield batch
                    batch = []
            batch.append(index)
        if batch:
            yield batch

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        windows = []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(*request.args)
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.context, 1):
                windows.append((index, *make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        for (index, *_rest), (score, _top) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += score
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        texts = []
        answered: collections.Counter[str] = collections.Counter()  # by task, so others move no seed
        with progress_bar("Generating for tasks", len(requests)) as advance:
            for request in requests:
                texts.append(self._answer(request, seed=answered[request.task_name]))
                answered[request.task_name] += 1
                advance(1)
        return texts

    def _answer(self, request: Any, seed: int) -> str:
        text, task_settings = request.args
        settings = generation_settings(request.task_name, task_settings, self.generation_config)
        prompt = self.tok_encode(text) or [self.prefix_token_id]
        prompt = prompt[settings["max_gen_toks"] - self.context :]
        max_length = settings["max_length"] or len(prompt) + settings["max_gen_toks"]
        sampling = Sampling(
            max_new_tokens=max_length - len(prompt),
            temperature=settings["temperature"],
            top_p=settings["top_p"],
            seed=seed,
            top_k=settings["top_k"],
            repetition_penalty=settings["repetition_penalty"],
        )
        end_ids = {self.eot_token_id, *np.ravel(settings["eos_token_id"]).tolist()}
        stops = [stop for stop in settings["until"] if stop]

        def ends(tokens: list[int]) -> bool:
            answer = self.codec.decode(tokens)
            return tokens[-1] in end_ids or any(stop in answer for stop in stops)

        (tokens,) = generate(self.engine, [prompt], sampling, ends)
        tokens = [token for token in tokens if token != self.eot_token_id]
        return postprocess_generated_text(self.codec.decode(tokens, skip_special_tokens=True), stops, None)
