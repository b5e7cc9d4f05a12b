"""What a task asks of a model: its prompts' tokens, and how to generate. This needs no weights."""

import json
from typing import Any

from pretrain.data.tokenizer.loading import Tokenizer
from pretrain.errors import UserError

# The settings of transformers' `generate` that we follow, with its defaults.
_FOLLOWED: dict[str, Any] = {"top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0, "eos_token_id": []}
# Those that change the text and that we lack, with the value at which they do nothing.
_LACKING: dict[str, Any] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "guidance_scale": 1,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}
_LACKING_IN_SAMPLING: dict[str, Any] = {"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}


class TaskEncoder:
    """Tokenizes as the harness does with an export's tokenizer."""

    def __init__(self, tokenizer: Tokenizer, embedding_rows: int) -> None:
        if not tokenizer.has_text:
            raise UserError("eval.tasks are text, and this model has only ids. Give its data.tokenizer.")
        self.tokenizer = tokenizer
        self.embedding_rows = embedding_rows

        # What stands before a text that has no prompt: the BOS token, even one that is never added, or EOS.
        bos_token = json.loads(tokenizer.files["tokenizer_config.json"]).get("bos_token")
        bos_id = tokenizer.encode_prompt(bos_token)[-1] if isinstance(bos_token, str) else tokenizer.bos_id
        self.prefix_id = bos_id if bos_id is not None and bos_id < embedding_rows else tokenizer.eos_id or 0

    def encode(self, text: str, add_bos: bool = True) -> list[int]:
        tokens = self.tokenizer.encode_prompt(text)
        bos_id = self.tokenizer.bos_id
        if add_bos and bos_id is not None and tokens[:1] != [bos_id]:
            tokens = [bos_id, *tokens]
        return self.tokenizer.within_rows(tokens, self.embedding_rows)


def generation_settings(task: str, of_task: dict[str, Any], of_model: dict[str, Any]) -> dict[str, Any]:
    """A task's `generation_kwargs`, over the model's generation_config.json, over transformers' defaults."""
    from lm_eval.models.utils import normalize_gen_kwargs

    of_task = normalize_gen_kwargs(of_task)
    given = {key: value for key, value in (of_model | of_task).items() if value is not None}
    lacking = _LACKING | _LACKING_IN_SAMPLING if of_task["do_sample"] else _LACKING
    for key, neutral in lacking.items():
        if given.get(key, neutral) != neutral:
            origin = "its generation_kwargs" if key in of_task else "the model's generation_config.json"
            raise UserError(
                f"eval.tasks: {task} generates with {key}={given[key]!s:.80}, from {origin}, which has no "
                f"counterpart here. Set it to {json.dumps(neutral)} there, or score an export with lm_eval."
            )
    # The harness never takes these two from the model.
    temperature = of_task.get("temperature", 1.0) if of_task["do_sample"] else 0.0
    return _FOLLOWED | given | {"temperature": temperature, "max_length": of_task.get("max_length")}


def context_needed(request: Any, encoder: TaskEncoder, context: int) -> int:
    """The `data.seq_len` at which one of the harness's requests keeps its whole prompt."""
    if request.request_type == "loglikelihood_rolling":  # scored in windows, of any length
        return 1
    if request.request_type == "loglikelihood":
        prompt, answer = request.args
        return len(encoder.encode(prompt + answer)) - 1  # the last token is only a target
    prompt, of_task = request.args
    new_tokens = generation_settings(request.task_name, of_task, {})["max_gen_toks"]
    if new_tokens >= context:
        raise UserError(
            f"eval.tasks: {request.task_name} generates {new_tokens} tokens, the whole context. "
            f"Use data.seq_len={2 * new_tokens} or more."
        )
    return len(encoder.encode(prompt)) + new_tokens
