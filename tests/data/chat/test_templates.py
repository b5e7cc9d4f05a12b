"""Our mask on each published template that trl ships, against its twin with `{% generation %}` blocks."""

import importlib.util
import json
import random
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from pretrain.data.chat.encoding import Chat
from pretrain.data.chat.template import FIXED_DATE, TAG
from pretrain.data.readers.opening import BadRecord
from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.data.tokenizer.vocabulary import Tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.name.removesuffix("_training.jinja") for path in FOLDER.glob("*_training.jinja"))
QUICK = ["qwen3", "glm4moe", "gptoss", "mistral_nemo", "llama3_1_v2", "phi3", "gemma3", "smollm3"]
NAMED_TOKENS = {"bos_token": "<bos>", "eos_token": "<|endoftext|>"}
# Answers that also occur in headers and prompts, or that begin as a generation prompt goes on
ANSWERS = ["a", "t", "A", "<", "user", "assistant", "Why?", " Green. ", "\n1\n", "<b>", 'Déjà "vu"\n\n東京']
PARAMETERS = {"type": "object", "properties": {"what": {"type": "string", "description": "A thing"}}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds", "parameters": PARAMETERS}}]


def draw(chance):
    messages = []
    record = {"messages": messages}
    if chance.random() < 0.4:
        messages.append({"role": "system", "content": "Be brief. " * chance.choice([1, 9])})
    reasons = chance.random() < 0.3
    uses_tools = chance.random() < 0.4

    def answer(content, **more):
        if reasons:
            more |= dict.fromkeys(["reasoning_content", "thinking", "reasoning"], f"Thought {len(messages)}.")
        return {"role": "assistant", "content": content, **more}

    for turn in range(chance.randint(1, 3)):
        messages.append({"role": "user", "content": f"{turn}: {chance.choice(ANSWERS)}"})
        if uses_tools and chance.random() < 0.7:
            record["tools"] = TOOLS
            function = {"name": "find", "arguments": {"what": f"thing{turn} {chance.choice(ANSWERS)}"}}
            call = {"type": "function", "id": f"call0000{turn}", "function": function}
            messages.append(answer("", tool_calls=[call]))
            messages.append({"role": "tool", "name": "find", "tool_call_id": call["id"], "content": "river"})
        messages.append(answer(chance.choice(ANSWERS)))
    if reasons or chance.random() < 0.3:
        record["chat_template_kwargs"] = {"enable_thinking": reasons or chance.random() < 0.5}
    return record


def tokenizer_for(template):
    """One id a byte, and one for each of the template's tags."""
    plain = load_tokenizer("bytes")
    backend = plain.whole_texts()
    backend.add_special_tokens(sorted({"<bos>", *re.findall(TAG, template)} - {"<b>"}))
    settings = json.dumps(NAMED_TOKENS | {"chat_template": template})
    return Tokenizer({"tokenizer.json": backend.to_str(), "tokenizer_config.json": settings}, 256)


def render(template, record, **options):
    texts, blocks = render_jinja_template(
        [record["messages"]],
        record.get("tools"),
        chat_template=FIXED_DATE + template,
        **options | NAMED_TOKENS | record.get("chat_template_kwargs", {}),
    )
    return texts[0], blocks


def runs_of(flags):
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def merged(text, blocks):
    flags = np.zeros(len(text), bool)
    for start, end in blocks:
        flags[start:end] = True
    return [text[start:end] for start, end in runs_of(flags)]


def dropped_text(refusal, record):
    if "leaves out the record's tools" in refusal:
        return "Finds"
    key, number = re.search(r"leaves out (\w+) of message (\d+)", refusal).groups()
    part = record["messages"][int(number) - 1][key]
    return part[0]["function"]["arguments"]["what"].split()[0] if key == "tool_calls" else part


# What a twin counts, or leaves out, before an answer although its own generation prompt says otherwise
DISPUTED_STARTS = {
    "deepseekv4": "</think>",  # the prompt ends with <think>
    "diffusion_gemma": "<|turn>model\n",  # after a tool's result, the prompt has no header
    "nemotron": "<think>",  # the prompt has it
}


def comparable(name, answers):
    """Twins differ in white space beside tags. GLM's last stop is our EOS, and their <|user|>."""
    disputed = next((start for family, start in DISPUTED_STARTS.items() if name.startswith(family)), "")
    answers = [answer.removeprefix(disputed).removesuffix("\n") for answer in answers]
    if name.startswith("glm"):
        answers[-1] = answers[-1].replace("<|endoftext|>", "<|user|>")
    return [answer.replace("\n</think>", "</think>") for answer in answers]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in NAMES]
)
def test_the_mask_on_a_published_template_is_its_twins(name):
    published = (FOLDER / f"{name}.jinja").read_text()
    twin = (FOLDER / f"{name}_training.jinja").read_text()
    tokenizer = tokenizer_for(published)
    chat = Chat(tokenizer, masked=True)
    chance = random.Random(name)
    read = 0
    for _ in range(25 if name in QUICK else 10):
        record = draw(chance)
        try:
            text, _ = render(published, record)
        except (TemplateError, TypeError):
            continue
        try:
            piece = chat.encode(record["messages"], record)
        except BadRecord as problem:
            assert dropped_text(str(problem), record) not in text, (str(problem), record)
            continue
        read += 1
        ours = [tokenizer.decode(piece.ids[start:end]) for start, end in runs_of(piece.scored)]
        prompt = tokenizer.decode(piece.ids[~piece.scored])
        for message in record["messages"]:
            is_answer = message["role"] == "assistant"
            assert message["content"].strip() in ("".join(ours) if is_answer else prompt), record
        assert not re.search(r"\d: |brief|river", "".join(ours)), record
        with suppress(TemplateError, TypeError):
            twin_text, (blocks,) = render(twin, record, return_assistant_tokens_mask=True)
            if twin_text.startswith(text) and "0: " in text:
                assert comparable(name, ours) == comparable(name, merged(twin_text, blocks)), record
    assert read or name.startswith("llava")  # which fails on strings, and so has no reference here


def test_an_answer_of_weight_0_leaves_the_others_as_they_were():
    for name in QUICK:
        tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text())
        chat = Chat(tokenizer, masked=True)
        messages = [{"role": role, "content": "a"} for role in ("user", "assistant") * 3]
        whole = runs_of(chat.encode(messages, {}).scored).tolist()
        messages[3]["weight"] = 0
        assert runs_of(chat.encode(messages, {}).scored).tolist() == [whole[0], whole[2]], name
