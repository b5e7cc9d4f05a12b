"""Our mask on each published template that trl ships, against its twin with `{% generation %}` blocks."""

import importlib.util
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from pretrain.data.chat import Chat
from pretrain.data.chat_template import FIXED_DATE, TAG
from pretrain.data.readers.opening import BadRecord
from pretrain.data.tokenizer import load_tokenizer
from pretrain.data.vocabulary import Tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.name.removesuffix("_training.jinja") for path in FOLDER.glob("*_training.jinja"))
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
            more |= dict.fromkeys(["reasoning_content", "thinking", "reasoning"], "Let me see.")
        return {"role": "assistant", "content": content, **more}

    for turn in range(chance.randint(1, 3)):
        messages.append({"role": "user", "content": f"{turn}: {chance.choice(ANSWERS)}"})
        if uses_tools and chance.random() < 0.7:
            record["tools"] = TOOLS
            function = {"name": "find", "arguments": {"what": chance.choice(ANSWERS)}}
            call = {"type": "function", "id": f"call0000{turn}", "function": function}
            messages.append(answer("", tool_calls=[call]))
            messages.append({"role": "tool", "name": "find", "tool_call_id": call["id"], "content": "river"})
        messages.append(answer(chance.choice(ANSWERS)))
    if chance.random() < 0.3:
        record["chat_template_kwargs"] = {"enable_thinking": chance.random() < 0.5}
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


def scored_runs(tokenizer, piece):
    edges = np.flatnonzero(np.diff(piece.scored, prepend=False, append=False)).reshape(-1, 2)
    return [tokenizer.decode(piece.ids[start:end]) for start, end in edges]


def compare(name, draws):
    published = (FOLDER / f"{name}.jinja").read_text()
    twin = (FOLDER / f"{name}_training.jinja").read_text()
    tokenizer = tokenizer_for(published)
    chat = Chat(tokenizer, masked=True)
    chance = random.Random(name)
    for _ in range(draws):
        record = draw(chance)
        try:
            text, _ = render(published, record)
            twin_text, (blocks,) = render(twin, record, return_assistant_tokens_mask=True)
        except Exception:
            continue
        try:
            piece = chat.encode(record["messages"], record)
        except BadRecord as problem:
            yield "refused", record, str(problem), text
            continue
        if twin_text.startswith(text):
            merged = []
            for start, end in blocks:
                if merged and merged[-1][1] == start:
                    start = merged.pop()[0]
                merged.append((start, end))
            yield "compared", record, scored_runs(tokenizer, piece), [twin_text[a:b] for a, b in merged]
        else:
            yield "other", record, scored_runs(tokenizer, piece), text
