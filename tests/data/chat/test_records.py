"""Each layout of a conversation's record, and each way in which one is refused."""

import json

import pytest

from pretrain.data.chat.records import read_conversation
from pretrain.data.readers.opening import BadRecord
from pretrain.errors import UserError
from tests.data.chat.test_encoding import LAST_APART, PLAIN, TURNS, chat_config, conversation, scored_text

QUESTION, ANSWER = conversation("2+2", "4")


def test_other_layouts_become_the_templates():
    assert read_conversation([ANSWER], {"prompt": "2+2"}).messages == [QUESTION, ANSWER]
    assert read_conversation([ANSWER], {"prompt": [ANSWER]}).messages == [ANSWER]
    assert read_conversation(json.dumps([QUESTION]).encode(), {"tools": " "}).messages == [QUESTION]
    (call,) = read_conversation([{"from": "function_call", "value": '{"name": "add"}'}], {}).messages
    assert (call["role"], call["tool_calls"][0]["function"]["name"]) == ("assistant", "add")
    parts = ["a", {"type": "thinking", "thinking": "hm"}, {"text": "b"}]
    (answer,) = read_conversation([{"role": "assistant", "content": parts}], {}).messages
    assert (answer["content"], answer["reasoning_content"]) == ("ab", "hm")


@pytest.mark.parametrize(
    ("messages", "record", "cause"),
    [
        ([], {}, "not a list of messages"),
        ([1], {}, "not a list of messages"),
        (b"\xff", {}, "not valid UTF-8"),
        ("[1 2 -]", {}, "not a flat list"),
        ([QUESTION], {"chat_template_kwargs": [1]}, "not an object"),
        ([{"role": "user"}], {}, "role and content"),
        ([{"role": "user", "content": 5}], {}, "neither text nor"),
        ([ANSWER | {"thinking": "a", "reasoning": "b"}], {}, "different texts"),
        ([ANSWER | {"tool_calls": [{"arguments": {}}]}], {}, "has no name"),
    ],
)
def test_a_bad_record_is_refused(messages, record, cause):
    with pytest.raises(BadRecord, match=cause):
        read_conversation(messages, record)


def test_an_answer_with_no_question_is_scored(tmp_path):
    assert scored_text(chat_config(tmp_path, chats=[[ANSWER]])) == "4|"


def test_half_a_surrogate_pair_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 1: its text has half of a surrogate pair"):
        scored_text(chat_config(tmp_path, chats=[conversation("a", "b\ud83d")]))


@pytest.mark.parametrize(
    ("template", "expected"),
    [(LAST_APART, "oui|~là|~4|"), (TURNS.replace("BODY", "{{ m.content }};"), "oui;là;|4;|")],
)
def test_an_older_run_keeps_its_masks(tmp_path, template, expected):
    assert scored_text(chat_config(tmp_path, template, version=1)) == expected


@pytest.mark.parametrize(
    ("template", "chat", "cause"),
    [
        ("{{ raise_exception('no') }}", [QUESTION, ANSWER], "template fails"),
        ("{{ '' }}", [QUESTION, ANSWER], "0 characters"),
        (PLAIN, [QUESTION, 1], "not a list of messages"),
        (PLAIN, [QUESTION, ANSWER] * 501, "1,002 messages"),
        (PLAIN, [{"role": "user"}], "role and content"),
        (PLAIN, [ANSWER | {"role": "Assistant"}], "only as assistant"),
        (PLAIN, conversation("<|endoftext|>", "a"), "special token"),
        (PLAIN, [QUESTION], "no message has the role assistant"),
    ],
)
def test_an_older_run_keeps_its_refusals(tmp_path, template, chat, cause):
    with pytest.raises(UserError, match=cause):
        scored_text(chat_config(tmp_path, template, [chat], version=1))
