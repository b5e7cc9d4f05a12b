"""Brings a record in OpenAI's, ShareGPT's or TRL's layout into the one that chat templates read."""

from dataclasses import dataclass
from typing import Any

from pretrain.data.prepare.embedded import parsed
from pretrain.data.readers.fields import side_field
from pretrain.data.readers.opening import BadRecord

MOST_MESSAGES = 1000  # the template is rendered twice for each answer
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# A message's keys that hold text for the model. The last two are OLMo 3's. Any other key is metadata.
TEXT_KEYS = ("content", *REASONING_KEYS, "tool_plan", "refusal", "functions", "function_calls")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
}
_WEIGHT_KEYS = ("weight", "train", "training", "loss_mask", "step_loss_mask")
_TEXT_PARTS = ("text", "input_text", "output_text")
# The renderer's own arguments. Through `chat_template`, a record would bring its own code.
_RESERVED_VARIABLES = {
    *("messages", "conversations", "chat_template", "tools", "documents"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    excluded: set[int]  # the answers that the record keeps out of the loss
    tools: list[dict[str, Any]] | None
    documents: Any
    variables: dict[str, Any]  # the record's chat_template_kwargs

    @property
    def answers(self) -> list[int]:
        return [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]


def read_conversation(value: Any, record: dict[str, Any]) -> Conversation:
    value = parsed(value, "the conversation")
    if isinstance(value, dict):  # a whole record in one string
        record = record | value
        value = value.get("messages") or value.get("conversations") or value.get("conversation")
    messages = [_message(entry) for entry in _objects(value, "the field", "messages")]
    if not messages:
        raise BadRecord("the field is not a list of messages")

    context = _context(messages, record)
    excluded = {index for index, message in enumerate(context) if message["role"] == "assistant"}
    for index, message in enumerate(messages, len(context)):
        if message["role"] == "assistant" and not _counts(message):
            excluded.add(index)
    messages = context + messages
    if len(messages) > MOST_MESSAGES:
        raise BadRecord(f"it has {len(messages):,} messages, and the limit is {MOST_MESSAGES:,}")

    variables = parsed(side_field(record, "chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise BadRecord("chat_template_kwargs is not an object")
    variables = {str(name): setting for name, setting in variables.items() if setting is not None}
    tools = side_field(record, "tools") or side_field(record, "functions") or variables.pop("tools", None)
    documents = side_field(record, "documents") or variables.pop("documents", None)
    if reserved := sorted(_RESERVED_VARIABLES & set(variables)):
        raise BadRecord(f"chat_template_kwargs may not set {reserved[0]}")
    tools = _objects(parsed(tools, "tools") or [], "tools", "objects")
    return Conversation(messages, excluded, tools or None, documents, variables)


def _objects(value: Any, name: str, kind: str) -> list[dict[str, Any]]:
    if isinstance(value, list):
        value = [parsed(entry, f"an entry of {name}") for entry in value]
        if all(isinstance(entry, dict) for entry in value):
            return value
    raise BadRecord(f"{name} is not a list of {kind}")


def _context(messages: list[Message], record: dict[str, Any]) -> list[Message]:
    """What other fields put before the messages: a system prompt, and the prompt of a completion."""
    context = []
    prompt = side_field(record, "prompt")
    if messages[0]["role"] == "assistant" and prompt:
        if isinstance(prompt, str) and not prompt.lstrip().startswith("[{"):
            prompt = [{"role": "user", "content": prompt}]
        context = [_message(entry) for entry in _objects(parsed(prompt, "prompt"), "prompt", "messages")]
        if context == messages:  # data.text_field names the prompt itself
            context = []
    system = side_field(record, "system") or side_field(record, "system_prompt")
    has_system = any(message["role"] == "system" for message in context + messages)
    if isinstance(system, str) and system.strip() and not has_system:
        context.insert(0, {"role": "system", "content": system})
    return context


def _message(entry: dict[str, Any]) -> Message:
    message = {key: value for key, value in entry.items() if value is not None}
    for ours, sharegpts in (("role", "from"), ("content", "value")):
        if ours not in message and sharegpts in message:
            message[ours] = message.pop(sharegpts)
    if not isinstance(message.get("role"), str):
        raise BadRecord(f"a message needs the keys role and content, and has {list(message)!s:.200}")
    role = message["role"].strip().lower()
    message["role"] = _ROLES.get(role, role)

    calls = parsed(message.pop("tool_calls", None) or message.pop("function_call", None), "tool_calls")
    if role == "function_call":  # ShareGPT gives a call a turn of its own
        message["role"] = "assistant"
        calls = parsed(message.pop("content", None), "a function_call")
    if calls:
        calls = [calls] if isinstance(calls, dict) else calls
        message["tool_calls"] = [_tool_call(call) for call in _objects(calls, "tool_calls", "objects")]
    elif not any(key in message for key in TEXT_KEYS):
        raise BadRecord(f"a message needs the keys role and content, and has {list(message)!s:.200}")

    content = message.get("content", "")
    if isinstance(content, list):
        content = _join_parts(content, message)
    if not isinstance(content, str):
        raise BadRecord(f"a message's content is {content!r:.40}, which is neither text nor a list of parts")
    message["content"] = content
    # Templates differ in the key that they read.
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        if any(message.get(key) not in (None, "", reasoning) for key in REASONING_KEYS):
            raise BadRecord(f"a message has different texts in {' and '.join(REASONING_KEYS)}; keep one")
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    return message


def _join_parts(parts: list[Any], message: Message) -> str:
    """The text parts as one string. Reasoning parts move to the message's own key."""
    texts = []
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if isinstance(part, str):
            texts.append(part)
        elif kind in _TEXT_PARTS and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif kind == "thinking" and isinstance(part.get("thinking"), str):
            message["thinking"] = message.get("thinking", "") + part["thinking"]
        else:
            raise BadRecord(f"a message's content has a part of type {kind!s:.40}, and only text can be read")
    return "".join(texts)


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    call = {key: value for key, value in call.items() if value is not None}
    function = parsed(call.pop("function", None), "a tool call's function")
    if function is None:
        function = {key: call.pop(key) for key in ("name", "arguments") if key in call}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord("one of its tool_calls has no name")
    function = function | {"arguments": function.get("arguments") or {}}
    return {"type": "function"} | call | {"function": function}


def _counts(message: Message) -> bool:
    """Whether the record lets this answer count in the loss."""
    for key in _WEIGHT_KEYS:
        if message.get(key, 1) not in (0, 1):
            raise BadRecord(f"a message has the {key} {message[key]!r:.40}, and only 0 and 1 are supported")
    return all(message.get(key, 1) for key in _WEIGHT_KEYS)
