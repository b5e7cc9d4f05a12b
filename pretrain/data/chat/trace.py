"""Traces each part of a conversation through a chat template, to find the answers in the rendered text.

Published templates rewrite earlier turns: they drop reasoning, move the system prompt, and close the last
turn in another way. So neither a prefix nor a search for an answer's text can tell where it lies. Instead,
each piece of text gets a numbered marker at both ends, and the marked conversation is rendered:

- A marker that does not come out shows a part that the template drops.
- An answer starts where its generation prompt ends. That prompt is rendered from the messages before the
  answer, and is compared with the whole text only from its last marker on.
- An answer ends as it does when it is the last message, which is compared in the same way.

Taking the markers out must give the text of the unmarked conversation, so they cannot have changed anything.
"""

import bisect
import re
from functools import cached_property
from typing import NamedTuple

from pretrain.data.chat.records import REASONING_KEYS, TEXT_KEYS, Conversation, Message
from pretrain.data.chat.template import TAG, ChatTemplate, Span
from pretrain.data.readers.opening import BadRecord

# Digits pass through trimming, changes of case and JSON's escapes. No end of the prefix is also its start.
_MARKER_PREFIX = "7301928465506"
_MARKER = re.compile(_MARKER_PREFIX + r"\d{7}")
_MARKER_LENGTH = len(_MARKER_PREFIX) + 7
_TAG = re.compile(TAG)
_UNIT = re.compile(rf"{TAG}|[^\W\d]+|.", re.DOTALL)  # texts agree in whole tags and words, or not at all


class Untraceable(BadRecord):
    def __init__(self) -> None:
        super().__init__(
            "the chat template rewrites the messages, so the assistant's tokens cannot be found; "
            "enclose them in it with {% generation %}, or set data.chat_loss=all"
        )


class Answer(NamedTuple):
    message: int  # its index
    span: Span
    stop: Span | None  # the special token that ends it


class _Part(NamedTuple):
    message: int  # its index
    key: str


def _positions(text: str) -> dict[str, int]:
    """Marker -> where it first ends, in order. A template may repeat a tool's name with its result."""
    positions: dict[str, int] = {}
    for match in _MARKER.finditer(text):
        positions.setdefault(match[0], match.end())
    return positions


class Trace:
    def __init__(self, template: ChatTemplate, conversation: Conversation, special: re.Pattern[str]) -> None:
        """`special` matches the tokenizer's special tokens."""
        self._template = template
        self._conversation = conversation
        self._special = special
        self._parts: dict[str, _Part] = {}  # by marker
        marked = [self._marked(index, message) for index, message in enumerate(conversation.messages)]
        self._messages = template.adapted(marked)
        self._set_text(template.render(conversation, [self._messages])[0])

    def _set_text(self, text: str) -> None:
        self._text = text
        self._positions = _positions(text)

    @property
    def text(self) -> str:
        """Without the markers."""
        return _MARKER.sub("", self._text)

    def _marker(self, index: int, key: str) -> str:
        marker = f"{_MARKER_PREFIX}{len(self._parts):07d}"
        self._parts[marker] = _Part(index, key)
        return marker

    def _marked(self, index: int, message: Message) -> Message:
        marked = dict(message)
        for key in TEXT_KEYS:
            if isinstance(text := message.get(key), str):
                is_alias = key in REASONING_KEYS[1:] and text
                marked[key] = marked[REASONING_KEYS[0]] if is_alias else self._marked_text(text, index, key)
        if "tool_calls" in message:
            marked["tool_calls"] = []
            for call in message["tool_calls"]:
                name = call["function"]["name"]
                name = name[:1] + self._marker(index, "tool_calls") + name[1:]
                marked["tool_calls"].append(call | {"function": call["function"] | {"name": name}})
        return marked

    def _marked_text(self, text: str, index: int, key: str) -> str:
        """White space and the template's keywords stay outside the markers, where it looks for them."""
        pieces = self._template.keywords.split(text)
        for place in range(0, len(pieces), 2):
            if core := pieces[place].strip():
                before, _, after = pieces[place].partition(core)
                pieces[place] = before + self._marker(index, key) + core + self._marker(index, key) + after
        return "".join(pieces)

    @cached_property
    def _prompts(self) -> dict[int, str]:
        """Answer -> the text from which a model would generate it."""
        answers = [index for index in self._conversation.answers if index]
        versions = [self._messages[:index] for index in answers]
        return dict(zip(answers, self._template.render(self._conversation, versions, True), strict=True))

    @cached_property
    def _endings(self) -> dict[int, str]:
        """Answer -> the text of the conversation if it ended there. The last message needs none."""
        answers = [index for index in self._conversation.answers if index < len(self._messages) - 1]
        versions = [self._messages[: index + 1] for index in answers]
        return dict(zip(answers, self._template.render(self._conversation, versions), strict=True))

    def _dropped(self) -> list[_Part]:
        """What an answer shows while it is the last, such as reasoning, is later left out on purpose."""
        return [
            part
            for marker, part in self._parts.items()
            if marker not in self._positions
            and marker not in self._endings.get(part.message, "")
            and not (part.key == "tool_calls" and self._writes_calls(part.message))
        ]

    def _writes_calls(self, index: int) -> bool:
        """Only a call's name has a marker, and a template may write just its arguments."""
        calls = self._messages[index].get("tool_calls")
        if not isinstance(calls, list):
            return False
        versions = [self._messages]
        for left_out in range(len(calls)):
            message = self._messages[index] | {"tool_calls": calls[:left_out] + calls[left_out + 1 :]}
            versions.append([*self._messages[:index], message, *self._messages[index + 1 :]])
        whole, *others = self._template.render(self._conversation, versions)
        return whole not in others

    def restore_prompt(self) -> bool:
        """Mistral writes the system prompt only while a question is unanswered, so use that rendering."""
        last = len(self._messages) - 1
        if not self._dropped() or last not in self._prompts:
            return False
        prompt = self._prompts[last]
        if _positions(prompt).keys() <= self._positions.keys():
            return False
        self._set_text(prompt + self._text[self._follow(prompt)[0] :])
        return True

    def refuse_dropped_parts(self) -> None:
        advice = "use a tokenizer whose template writes that, or take it out of the data"
        for index, key in self._dropped():
            role = self._conversation.messages[index]["role"]
            raise BadRecord(
                f"the chat template leaves out {key} of message {index + 1}, "
                f"whose role is {role!r:.40}; {advice}"
            )
        for tool in self._conversation.tools or []:
            function = tool.get("function")
            name = (function if isinstance(function, dict) else tool).get("name")
            if isinstance(name, str) and name.isascii() and name not in self._text:
                raise BadRecord(f"the chat template leaves out the record's tools; {advice}")
        for name, value in self._conversation.variables.items():
            if value and isinstance(value, str | list | dict) and name not in self._template.words:
                raise BadRecord(f"the chat template does not read chat_template_kwargs.{name:.40}; {advice}")

    def answers(self) -> list[Answer]:
        """Their places in `text`."""
        marker_ends = [match.end() for match in _MARKER.finditer(self._text)]

        def unmarked(start: int, end: int) -> Span:
            return (
                start - _MARKER_LENGTH * bisect.bisect_right(marker_ends, start),
                end - _MARKER_LENGTH * bisect.bisect_right(marker_ends, end),
            )

        # Where the text of any message but the assistant's stands
        messages = self._conversation.messages
        foreign = [
            position
            for marker, position in self._positions.items()
            if marker in self._parts and messages[self._parts[marker].message]["role"] != "assistant"
        ]
        answers = []
        for index in self._conversation.answers:
            start = self._start(index)
            end = self._end(index, start)
            if bisect.bisect_right(foreign, start) != bisect.bisect_right(foreign, end):
                raise Untraceable
            stops = [match.span() for match in self._special.finditer(self._text, start, end)]
            has_stop = stops and not self._text[stops[-1][1] : end].strip()
            answers.append(Answer(index, unmarked(start, end), unmarked(*stops[-1]) if has_stop else None))
        return answers

    def _follow(self, version: str) -> tuple[int, bool]:
        """How far the text agrees with a version of it after their last common marker, and if to the end."""
        position = offset = 0
        for marker, end in reversed(_positions(version).items()):
            if marker in self._positions:
                position = self._positions[marker]
                offset = end
                break
        tail = version[offset:]
        if self._text.startswith(tail, position):
            return position + len(tail), True
        for unit in _UNIT.findall(tail):
            if not self._text.startswith(unit, position):
                break
            position += len(unit)
        return position, False

    def _start(self, index: int) -> int:
        if index:
            return self._follow(self._prompts[index])[0]
        # No message comes before it, so its header is what a generation prompt adds to any conversation.
        question = self._template.adapted([{"role": "user", "content": "?"}])
        (prompt,) = self._template.render(self._conversation, [question], as_prompt=True)
        (plain,) = self._template.render(self._conversation, [question])
        first = next(iter(self._positions.values()), _MARKER_LENGTH) - _MARKER_LENGTH
        header = prompt.removeprefix(plain)
        if header and (position := self._text.rfind(header, 0, first)) >= 0:
            return position + len(header)
        return first

    def _end(self, index: int, start: int) -> int:
        text = self._text
        header = self._template.trailing_header
        if index not in self._endings:
            return len(text.removesuffix(header))
        end, is_whole = self._follow(self._endings[index].removesuffix(header))
        end = max(end, start)
        closes = self._template.closes_answers
        if closes and is_whole:
            return end
        # The last turn is closed in another way, or none is closed. The token that stops this one comes next.
        tags = list(_TAG.finditer(text, start, end))
        if closes and tags and not text[tags[-1].end() : end].strip():
            return end
        next_marker = _MARKER.search(text, end)
        limit = next_marker.start() if next_marker else len(text)
        stop = self._special.search(text, end, limit) or _TAG.search(text, end, limit)
        if not stop:
            return end
        return stop.end() + (closes and text.startswith("\n", stop.end()))
