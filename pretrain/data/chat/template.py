"""A tokenizer's chat template, rendered by transformers in Jinja's sandbox."""

import datetime
import json
import re
from functools import cached_property
from typing import Any

from pretrain.data.chat.records import Conversation, Message
from pretrain.data.prepare.embedded import parsed
from pretrain.data.readers.opening import BadRecord
from pretrain.data.tokenizer.vocabulary import Tokenizer
from pretrain.errors import UserError

Span = tuple[int, int]  # characters, from start up to end

# Some templates write the date, and a run must not depend on it. This stands in for their function.
FIXED_DATE = (
    "{% macro strftime_now(form) %}{{ form"
    + "".join(
        f"|replace('%{code}', '{datetime.date(2024, 7, 26):%{code}}')" for code in [*"aAbBdHmMSyY", "-d"]
    )
    + " }}{% endmacro %}{{ '' }}"
)
TAG = r"""<[^<>\s'"]{1,60}>|\[/?[A-Z_]{2,30}\]"""  # such as <|im_end|>, </think> and [INST]
_SWITCH = r"""(?<=['"])/\w+(?=['"])"""  # such as /no_think
_NO_CONVERSATION = Conversation([], set(), None, None, {})
_QUESTION = {"role": "user", "content": "Why?"}
_ANSWER = "Because"


def templates_of(tokenizer: Tokenizer) -> tuple[dict[str, str], dict[str, str]]:
    """The templates by name, and the special tokens that they may name, such as eos_token."""
    settings = json.loads(tokenizer.files.get("tokenizer_config.json", "{}"))
    stored = tokenizer.files.get("chat_template.jinja") or settings.get("chat_template") or []
    if isinstance(stored, str):
        templates = {"default": stored}
    else:
        templates = {entry["name"]: entry["template"] for entry in stored}
    if "default" not in templates:
        raise UserError(
            "The data holds conversations, and data.tokenizer has no chat template. Give a tokenizer "
            "that has one, or a tokenizer's folder to which you have added chat_template.jinja."
        )
    named_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return templates, named_tokens


class ChatTemplate:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        self.source = FIXED_DATE + source if "strftime_now" in source else source
        self.named_tokens = named_tokens
        self.has_generation_blocks = bool(re.search(r"\{%-?\s*generation\s*-?%\}", source))
        self.words = set(re.findall(r"\w+", source))
        # What the template may look for in a message. The group makes `split` keep them.
        keywords = sorted(set(re.findall(f"{TAG}|{_SWITCH}", source)), key=lambda word: (-len(word), word))
        self.keywords = re.compile("(" + ("|".join(map(re.escape, keywords)) or "(?!)") + ")")

    def render(
        self, conversation: Conversation, versions: list[list[Message]], as_prompt: bool = False
    ) -> list[str]:
        """Each list of messages, with the conversation's tools and variables."""
        return self._render(conversation, versions, add_generation_prompt=as_prompt)[0] if versions else []

    def render_with_blocks(
        self, conversation: Conversation, messages: list[Message]
    ) -> tuple[str, list[Span]]:
        """The text, and what `{% generation %}` encloses in it."""
        wanted = self.has_generation_blocks
        texts, blocks = self._render(conversation, [messages], return_assistant_tokens_mask=wanted)
        return texts[0], blocks[0] if wanted else []

    def _render(self, conversation: Conversation, versions: list[list[Message]], **options: bool) -> Any:
        from transformers.utils.chat_template_utils import render_jinja_template

        documents = parsed(conversation.documents, "documents") if "documents" in self.words else None
        try:
            return render_jinja_template(
                conversations=versions,
                tools=conversation.tools,
                documents=documents,
                chat_template=self.source,
                **options | self.named_tokens | conversation.variables,
            )
        except Exception as error:  # a template raises what it likes
            raise BadRecord(f"the chat template fails on it ({error!s:.200})") from None

    def adapted(self, messages: list[Message]) -> list[Message]:
        """With contents and arguments in the form that this template reads."""
        adapted = []
        for message in messages:
            if "tool_calls" in message:
                message = message | {"tool_calls": list(map(self._adapted_call, message["tool_calls"]))}
            if self._wants_parts:
                message = _with_parts(message)
            adapted.append(message)
        return adapted

    def _adapted_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if not self._wants_json_arguments:
            arguments = parsed(arguments, "a tool call's arguments") or {}
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        function = call["function"] | {"arguments": arguments}
        if "function" not in self.words:  # it reads the name and the arguments from the call itself
            return call | function
        return call | {"function": function}

    def _probe(self, *messages: Message) -> str:
        try:
            return self.render(_NO_CONVERSATION, [list(messages)])[0]
        except BadRecord:
            return ""

    @cached_property
    def _wants_parts(self) -> bool:
        """The templates of some vision models read only lists of parts."""
        messages = [_QUESTION, {"role": "assistant", "content": _ANSWER}]
        return _ANSWER not in self._probe(*messages) and _ANSWER in self._probe(*map(_with_parts, messages))

    @cached_property
    def _wants_json_arguments(self) -> bool:
        """Most templates encode an object themselves. Others fail on one, or print it as Python does."""

        def rendered(arguments: Any) -> str:
            function = {"name": "find", "arguments": arguments}
            call = {"id": "a" * 9, "type": "function", "function": function} | function
            return self._probe(_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]})

        arguments = {"what": _ANSWER}
        as_object = rendered(arguments)
        if _ANSWER in as_object and repr(arguments) not in as_object:
            return False
        return json.dumps(arguments) in rendered(json.dumps(arguments))

    @cached_property
    def trailing_header(self) -> str:
        """Some copies of Llama 3's template end with the next answer's header, whether asked to or not."""
        text = self._probe(*self.adapted([_QUESTION, {"role": "assistant", "content": _ANSWER}]))
        closing = text.rpartition(_ANSWER)[2]
        stop = re.search(TAG, closing)
        header = closing[stop.end() :].lstrip() if stop else ""
        return header if header and header + _ANSWER in text else ""

    @cached_property
    def closes_answers(self) -> bool:
        """False where an answer just runs up to the next role's tag, as in GLM."""
        text = self._probe(*self.adapted([_QUESTION, {"role": "assistant", "content": _ANSWER}]))
        return bool(text.rpartition(_ANSWER)[2].strip()) or not text


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
