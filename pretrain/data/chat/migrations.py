"""Conversations as `data.version` 1 read them. Runs that began under it resume with this, unchanged."""

import json
import re
from functools import cached_property
from typing import Any

import numpy as np

from pretrain.data.cache import digest
from pretrain.data.chat.template import FIXED_DATE, templates_of
from pretrain.data.prepare.pieces import IdPiece
from pretrain.data.readers.opening import BadRecord
from pretrain.data.tokenizer.vocabulary import Tokenizer

MOST_MESSAGES = 1000  # each answer is found by spelling all that came before it
LONGEST_CONVERSATION = 2**22  # characters; it is tokenized in one piece
_CUE = 32  # characters of a generation prompt that a finished answer may lack, such as <think>


class ChatV1:
    def __init__(self, tokenizer: Tokenizer, masked: bool) -> None:
        """With `masked`, only the assistant's tokens count in the loss."""
        self.tokenizer = tokenizer
        self.masked = masked
        self._templates, self._named = templates_of(tokenizer)
        self.fingerprint = digest(self._templates, self._named, masked)

    @cached_property
    def _backend(self) -> Any:
        return self.tokenizer.whole_texts()

    @cached_property
    def _special(self) -> re.Pattern[str]:
        added = self._backend.get_added_tokens_decoder().values()
        return re.compile("|".join(re.escape(token.content) for token in added if token.special) or "(?!)")

    def encode(self, messages: Any, record: dict[str, Any]) -> IdPiece:
        messages = self._checked(messages)
        tools = record.get("tools") or None
        template = self._templates.get("tool_use" if tools else "default", self._templates["default"])
        template = FIXED_DATE + template if "strftime_now" in template else template
        is_marked = bool(re.search(r"\{%-?\s*generation\s*-?%\}", template))

        def spell(count: int, prompt: bool = False) -> tuple[str, list[tuple[int, int]]]:
            from transformers.utils.chat_template_utils import render_jinja_template  # in Jinja's sandbox

            try:
                texts, spans = render_jinja_template(
                    conversations=[messages[:count]],
                    tools=json.loads(tools) if isinstance(tools, str) else tools,
                    chat_template=template,
                    return_assistant_tokens_mask=is_marked,
                    add_generation_prompt=prompt,
                    **self._named,
                )
                texts[0].encode()
            except Exception as error:  # a template raises what it likes
                raise BadRecord(f"the chat template fails on it ({error!s:.200})") from None
            return texts[0], spans[0] if is_marked else []

        text, spans = spell(len(messages))
        if not 0 < len(text) <= LONGEST_CONVERSATION:
            raise BadRecord(f"it has {len(text):,} characters, and the limit is {LONGEST_CONVERSATION:,}")
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids = np.array(encoding.ids, np.int64)
        scored = np.zeros(len(encoding), bool)
        if self.masked:
            starts, ends = np.array(encoding.offsets).T
            for at, message in enumerate(messages):
                if message["role"] == "assistant" and not is_marked:
                    before = spell(at, prompt=True)[0] if at else ""
                    spans.append(self._answer(text, before, spell(at + 1)[0], message.get("content")))
            for start, end in spans:  # a token of white space may have an empty span, at its end
                scored |= np.where(
                    starts < ends, (ends > start) & (starts < end), (ends > start) & (ends <= end)
                )
        separator = self.tokenizer.eos_id
        closing = self.tokenizer.decode([separator or 0])
        if ids[-1] != separator and not (closing and text.rstrip().endswith(closing)):
            # Where the template ends an answer with no token of its own, the separator teaches it to stop.
            stops = bool(scored[-1]) and not self._special.search(text, spans[-1][0])
            ids = np.append(ids, [separator or 0])
            scored = np.append(scored, stops)
        return IdPiece(ids, scored if self.masked else None)

    def _checked(self, messages: Any) -> list[dict[str, Any]]:
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            raise BadRecord("the field is not a list of messages")
        if len(messages) > MOST_MESSAGES:
            raise BadRecord(f"it has {len(messages):,} messages, and the limit is {MOST_MESSAGES:,}")
        # A table gives each message the keys of all.
        messages = [
            {key: value for key, value in message.items() if value is not None} for message in messages
        ]
        for message in messages:
            content = message.setdefault("content", "") if "tool_calls" in message else message.get("content")
            if not (isinstance(message.get("role"), str) and isinstance(content, str)):
                raise BadRecord(
                    f"a message needs the strings role and content, and has {list(message)!s:.200}"
                )
            if (role := message["role"]) != "assistant" and re.fullmatch(r"(?i)\W*assistant\W*", role):
                raise BadRecord(f"a message has the role {role!r:.40}; templates know it only as assistant")
            if rendered := self._special.search(content):
                raise BadRecord(f"a message spells the special token {rendered[0]}, which would forge a turn")
        if self.masked and not any(message["role"] == "assistant" for message in messages):
            raise BadRecord(
                "no message has the role assistant; to train on all tokens, set data.chat_loss=all"
            )
        return messages

    def _answer(self, text: str, before: str, through: str, content: Any) -> tuple[int, int]:
        """Where an answer lies in the text: from the generation prompt to the end of its turn."""
        shared = (at for at in range(len(before), -1, -1)[: _CUE + 1] if text.startswith(before[:at]))
        if (start := next(shared, None)) is not None:
            if text.startswith(through):
                return start, len(through)
            # Some templates spell the last turn apart, as by keeping its reasoning.
            tail = text.find(content.rpartition("</think>")[2].strip(), start)
            if tail >= 0 and (stop := self._special.search(text, tail)):
                return start, stop.end() + text.startswith("\n", stop.end())
        raise BadRecord(
            "the chat template rewrites earlier turns, so the assistant's cannot be found; "
            "mark them in it with {% generation %}, or set data.chat_loss=all"
        )
