"""Conversations as token ids, and which of them count in the loss."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from pretrain.data.cache import digest
from pretrain.data.chat.records import TEXT_KEYS, Conversation, read_conversation
from pretrain.data.chat.template import ChatTemplate, Span, templates_of
from pretrain.data.chat.trace import Answer, Trace, Untraceable
from pretrain.data.prepare.pieces import IdPiece
from pretrain.data.readers.opening import BadRecord
from pretrain.data.tokenizer.vocabulary import Tokenizer

LONGEST_CONVERSATION = 2**22  # characters; it is tokenized in one piece
_METHOD = 2  # in the token cache's keys: raise it when a record's ids or mask change


class Chat:
    def __init__(self, tokenizer: Tokenizer, masked: bool) -> None:
        """With `masked`, only the assistant's tokens count in the loss."""
        self.tokenizer = tokenizer
        self.masked = masked
        sources, named_tokens = templates_of(tokenizer)
        self._templates = {name: ChatTemplate(source, named_tokens) for name, source in sources.items()}
        self.fingerprint = digest(sources, named_tokens, masked, _METHOD)

    @cached_property
    def _backend(self) -> Any:
        return self.tokenizer.whole_texts()

    @cached_property
    def _special(self) -> re.Pattern[str]:
        added = self._backend.get_added_tokens_decoder().values()
        tokens = sorted((token.content for token in added if token.special), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @cached_property
    def _eos_text(self) -> str:
        return self.tokenizer.decode([self.tokenizer.eos_id or 0])

    def encode(self, value: Any, record: dict[str, Any]) -> IdPiece:
        conversation = read_conversation(value, record)
        self._check(conversation)
        name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
        text, spans, lacks_stop = self._render(self._templates[name], conversation)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRecord("its text has half of a surrogate pair") from None

        encoding = self._backend.encode(text, add_special_tokens=False)
        ids = np.array(encoding.ids, np.int64)
        scored = _tokens_in(spans, text, encoding) if spans else np.zeros(len(ids), bool)
        if not self.masked:  # the spans are those of the excluded answers
            scored = ~scored
        eos_id = self.tokenizer.eos_id or 0
        if ids[-1] != eos_id and not (self._eos_text and text.rstrip().endswith(self._eos_text)):
            # Where the template gives the last answer no stop token, the EOS teaches it to stop.
            ids = np.append(ids, eos_id)
            scored = np.append(scored, scored[-1] and (lacks_stop or not self.masked))
        return IdPiece(ids, scored)

    def _check(self, conversation: Conversation) -> None:
        size = 0
        parts = [message.get(key) for message in conversation.messages for key in ("role", *TEXT_KEYS)]
        parts += [message.get("tool_calls") for message in conversation.messages]
        for text in _strings([*parts, conversation.tools]):
            size += len(text)
            if token := self._special.search(text):
                raise BadRecord(f"a message spells the special token {token[0]}, which would forge a turn")
        if size > 3 * LONGEST_CONVERSATION:  # reasoning stands under three keys
            raise BadRecord(f"it has more characters than the limit of {LONGEST_CONVERSATION:,}")
        if self.masked and not conversation.answers:
            raise BadRecord(
                "no message has the role assistant; to train on all tokens, set data.chat_loss=all"
            )

    def _render(self, template: ChatTemplate, conversation: Conversation) -> tuple[str, list[Span], bool]:
        """The text; the spans that count, or if not `masked` those that do not; if the last lacks a stop."""
        text, blocks = template.render_with_blocks(conversation, template.adapted(conversation.messages))
        if not 0 < len(text) <= LONGEST_CONVERSATION:
            raise BadRecord(f"it has {len(text):,} characters, and the limit is {LONGEST_CONVERSATION:,}")
        trace = Trace(template, conversation, self._special)
        is_traced = trace.text == text
        if is_traced and trace.restore_prompt():
            text = trace.text
            blocks = []
        trace.refuse_dropped_parts()
        if not self.masked and not conversation.excluded:
            return text, [], False

        try:
            if not is_traced:
                raise Untraceable
            answers = trace.answers()
        except Untraceable:
            if not blocks or conversation.excluded:
                raise
            return text, blocks, not self._special.search(text, blocks[-1][0])
        chosen = [answer for answer in answers if (answer.message in conversation.excluded) != self.masked]
        lacks_stop = answers[-1].stop is None or not template.closes_answers
        if blocks and self.masked:
            return text, [span for answer in chosen for span in _within_blocks(answer, blocks)], lacks_stop
        return text, [answer.span for answer in chosen], lacks_stop


def _within_blocks(answer: Answer, blocks: list[Span]) -> list[Span]:
    """`{% generation %}` may leave out more of an answer. It neither adds a header nor removes the stop."""
    start, end = answer.span
    spans = [(max(start, low), min(end, high)) for low, high in blocks if low < end and start < high]
    return [*spans, answer.stop] if spans and answer.stop else spans


def _tokens_in(spans: list[Span], text: str, encoding: Any) -> np.ndarray:
    """[tokens] bool: those that overlap a span, unless they only lengthen the prompt's last white space."""
    starts, ends = np.array(encoding.offsets).T
    starts = np.minimum(starts, ends - 1)  # a token of white space may have an empty span, at its end
    flags = np.zeros(len(starts), bool)
    for start, end in spans:
        inside = np.flatnonzero((ends > start) & (starts < end) & (start < end))
        if len(inside) and starts[first := inside[0]] < start and text[starts[first] : ends[first]].isspace():
            inside = inside[1:]
        flags[inside] = True
    return flags


def _strings(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list):
            pending += item
