import csv
import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from pretrain.data.loader import Loader, Origin
from pretrain.data.tokenizer.loading import load_tokenizer
from pretrain.data.tokenizer.vocabulary import Tokenizer
from pretrain.errors import UserError
from tests.support.data import corpus_of, data_config, documents_of, ids_of, write_jsonl
from tests.support.ranks import run_cli
from tests.support.runs import Workplace

END = "<|endoftext|>"
TURNS = "{% for m in messages %}[{{ m.role }}]BODY{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
PLAIN = TURNS.replace("BODY", "{{ m.content }}{{ eos_token }}")
MARKED = TURNS.replace(
    "BODY",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}",
)
LAST_APART = TURNS.replace(
    "BODY", "{{ '~' if loop.last and m.role == 'assistant' }}{{ m.content }}{{ eos_token }}"
)


def conversation(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


CHATS = [conversation("oui?", "oui", "où?", "là"), conversation("2+2", "4")]


def chat_config(folder, template=PLAIN, chats=CHATS, **keys):
    plain = load_tokenizer("bytes")
    Tokenizer(plain.files | {"chat_template.jinja": template}, 256).save(folder / "tokenizer")
    (folder / "chat.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    keys = {
        "train": folder / "chat.jsonl",
        "text_field": "messages",
        "tokenizer": folder / "tokenizer",
    } | keys
    return data_config(folder, **keys)


def scored_text(config):
    stream = corpus_of(config).training["train"]
    stream.unscore(0, scored := np.ones(stream.size, bool))
    return load_tokenizer("bytes").decode(np.array(ids_of(stream))[scored]).replace(END, "|")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, "oui|là|4|"),
        (MARKED, "oui|là|4|"),
        (LAST_APART, "oui|~là|~4|"),
        (TURNS.replace("BODY", "{{ m.content }};"), "oui;là;|4;|"),
    ],
)
def test_the_assistants_tokens_are_scored(tmp_path, template, expected):
    assert scored_text(chat_config(tmp_path, template)) == expected


def test_the_ids_and_masks_are_those_of_transformers_from_any_format(tmp_path):
    import transformers

    config = chat_config(tmp_path, MARKED)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "tokenizer").apply_chat_template(
        CHATS, return_dict=True, return_assistant_tokens_mask=True
    )
    parquet.write_table(pa.table({"messages": CHATS}), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps([{"messages": chat} for chat in CHATS], indent=1))
    for name in ("chat.jsonl", "a.parquet", "a.json"):
        stream = corpus_of(config.replace({"data.train": str(tmp_path / name)})).training["train"]
        stream.unscore(0, scored := np.ones(stream.size, bool))
        assert documents_of(stream) == theirs["input_ids"]
        assert scored.tolist() == [bool(flag) for mask in theirs["assistant_masks"] for flag in mask]


AGENT = (
    (
        "{{ instructions }}{{ tools | tojson if tools }}"
        + TURNS.replace(
            "BODY", "{{ m.content }}{{ m.tool_calls | map(attribute='function') | list | tojson }}"
        )
    )
    .replace("{% endfor %}", "{{ eos_token }}{% endfor %}")
    .replace("list | tojson", "list | tojson if m.tool_calls")
)


def agent_record(wrap=lambda value: value):
    def call(**arguments):
        calls = [{"type": "function", "function": {"name": "find", "arguments": wrap(arguments)}}]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    result = {"role": "tool", "content": "none"}
    messages = [*conversation("Où?"), call(what="boat") | {"weight": 0}, result, call(where="river")]
    tools = [{"name": "find"}]
    return {"messages": messages, "tools": tools, "chat_template_kwargs": {"instructions": "Look."}}


def read(config, path):
    stream = corpus_of(config.replace({"data.train": str(path)})).training["train"]
    stream.unscore(0, scored := np.ones(stream.size, bool))
    ids = np.array(ids_of(stream))
    return [load_tokenizer("bytes").decode(part).replace(END, "|") for part in (ids, ids[scored])]


def test_one_record_gives_the_same_ids_and_mask_in_every_format(tmp_path):
    config = chat_config(tmp_path, AGENT)
    record = agent_record()
    calls = [json.dumps([message["tool_calls"][0]["function"]]) for message in record["messages"][1::2]]
    text = f'Look.[{{"name": "find"}}][user]Où?|[assistant]{calls[0]}|[tool]none|[assistant]{calls[1]}|'
    as_strings = {key: json.dumps(value) for key, value in record.items()}
    layouts = {
        "plain": record,
        "openai": agent_record(json.dumps),
        "json": as_strings,
        "pandas": {key: repr(value) for key, value in record.items()},
        "capitals": {key.title(): value for key, value in record.items()},
        "whole": {"messages": json.dumps(record)},
    }
    for name, layout in layouts.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(layout))
        parquet.write_table(pa.Table.from_pylist([layout]), tmp_path / f"{name}.parquet")
        with (tmp_path / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([layout, layout.values()])
        for suffix in ("jsonl", "parquet", "csv"):
            assert read(config, tmp_path / f"{name}.{suffix}") == [text, calls[1] + "|"], (name, suffix)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "system": "s"},
        {
            "messages": [{"role": " User", "content": "q"}, {"role": "Assistant", "content": "a"}],
            "system": "s",
        },
        {"messages": conversation([{"type": "text", "text": "q"}], [{"text": "a"}]), "system_prompt": "s"},
        {"messages": conversation("q", "a")[1:], "prompt": conversation("q"), "system": "s"},
    ],
)
def test_other_layouts_of_a_conversation(tmp_path, record):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert read(chat_config(tmp_path), tmp_path / "a.jsonl") == ["[system]s|[user]q|[assistant]a|", "a|"]


def test_what_a_template_passes_over_is_refused(tmp_path):
    config = chat_config(tmp_path, PLAIN.replace("in messages", "in messages if m.role != 'developer'"))
    for more, message in [
        ({"messages": [{"role": "developer", "content": "d"}, *CHATS[1]]}, "role is 'developer'"),
        ({"tools": [{"name": "find"}]}, "the record's tools"),
        ({"chat_template_kwargs": {"instructions": "Look."}}, "kwargs.instructions"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set"),
        ({"messages": json.dumps(CHATS[1])[:-5]}, "cut short"),
    ]:
        (tmp_path / "a.jsonl").write_text(json.dumps({"messages": CHATS[1]} | more))
        with pytest.raises(UserError, match=message):
            read(config, tmp_path / "a.jsonl")


@pytest.mark.parametrize("arguments", [{"what": "boat"}, '{"what": "boat"}'])
def test_a_calls_arguments_are_encoded_once_and_a_dropped_call_is_refused(tmp_path, arguments):
    call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
    chats = [[*conversation("q"), {"role": "assistant", "content": None, "tool_calls": [call]}]]
    calls = "{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}"
    template = PLAIN.replace("{{ eos_token }}", calls + "{{ eos_token }}")
    assert scored_text(chat_config(tmp_path, template, chats)) == '{"what": "boat"}|'

    chats[0][1]["tool_calls"] = [call, call]
    only_first = template.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
    with pytest.raises(UserError, match="leaves out tool_calls"):
        scored_text(chat_config(tmp_path / "other", only_first, chats))


def test_a_small_holdout_takes_whole_conversations(tmp_path):
    chats = [conversation("Q" * (700 + size), "Z" * 20) for size in range(60)]
    corpus = corpus_of(chat_config(tmp_path, chats=chats, holdout=0.02, seq_len=64))
    for stream in corpus.training["train"], corpus.validation["train"]:
        text = load_tokenizer("bytes").decode(ids_of(stream))
        assert text.count("[user]") == text.count("[assistant]") == text.count("Z") / 20 > 0
    corpus.check_validation_counts(None)
    with pytest.raises(UserError, match="would have no loss"):
        corpus.check_validation_counts(64)


def test_a_step_without_an_answer_has_no_loss_and_is_no_spike(tmp_path):
    chats = [conversation("Q" * (150 + size), "Z" * 5) for size in range(20)]
    chat_config(tmp_path, chats=chats)
    place = Workplace(tmp_path)
    data = [f"data.train={tmp_path}/chat.jsonl", f"data.tokenizer={tmp_path}/tokenizer"]
    place.train("a", *data, "data.text_field=messages", "train.steps=30", "guard.on_spike=skip")
    losses = place.column("a", "loss")
    assert None in losses and 0 not in losses
    assert not place.run("a").history().skipped_updates
    known = [loss for loss in losses if loss is not None]
    assert known[-1] < known[0] / 2


def test_weight_0_holds_where_all_other_tokens_count(tmp_path):
    chats = [[*conversation("q"), {"role": "assistant", "content": "bad", "weight": 0}, *CHATS[1]]]
    config = chat_config(tmp_path, chats=chats, chat_loss="all")
    assert scored_text(config) == "[user]q|[assistant][user]2+2|[assistant]4|"


def test_an_epoch_scores_each_answer_once_and_beside_its_question(tmp_path):
    chance = random.Random(0)
    chats = [conversation("Q" * chance.randint(1, 20), "Z" * chance.randint(1, 26)) for _ in range(50)]
    chats.append(conversation("Q", "L" * 200))
    config = chat_config(tmp_path, chats=chats, seq_len=64, **{"train.global_batch": 1})
    corpus = corpus_of(config)
    loader = Loader(config, corpus, Origin(1, {}))
    batches = [loader.read(step + 1) for step in range(corpus.training["train"].samples(64))]
    scored = Counter(np.concatenate([batch.tokens[:, 1:][batch.scored] for batch in batches]).tolist())
    assert scored == {ord("Z"): sum(len(chat[1]["content"]) for chat in chats[:-1]), ord("L"): 200, 256: 51}
    for batch in batches:
        assert "Z" not in load_tokenizer("bytes").decode(batch.tokens[0]).partition("[user]Q")[0]


def test_a_run_of_version_1_keeps_its_masks_and_rows(tmp_path, caplog):
    chats = [[*conversation("q"), {"role": "assistant", "content": "bad", "weight": 0}], *CHATS]
    config = chat_config(tmp_path, chats=chats, version=1)
    assert scored_text(config) == "bad|oui|là|4|"
    assert "data.version=2" in caplog.text
    assert corpus_of(config).training["train"].sample(1, 30) == (30, 30)
    assert scored_text(config.replace({"data.version": 2})) == "oui|là|4|"


def mixed(folder, **keys):
    mix = {
        "asked": {"path": folder / "chat.jsonl"},
        "text": {"path": write_jsonl(folder / "text.jsonl", ["T" * 99]), "text_field": "text"},
        "whole": {"path": folder / "chat.jsonl", "chat_loss": "all"},
    }
    chats = [conversation("q" * size, "A" * size) for size in range(1, 9)]
    return chat_config(folder, chats=chats, mix=mix, seq_len=16, **{"train.global_batch": 30} | keys)


def test_in_a_mix_only_the_masked_source_loses_targets(tmp_path):
    held_out = [{"messages": conversation("r" * size, "B" * size)} for size in range(1, 9)]
    (tmp_path / "held.jsonl").write_text("\n".join(map(json.dumps, held_out)))
    config = mixed(tmp_path, validation=tmp_path / "held.jsonl")
    corpus = corpus_of(config)
    batch = Loader(config, corpus, Origin(1, {})).read(1)
    targets, asked = batch.tokens[:, 1:], batch.sources == 0
    assert batch.scored[~asked].all() and batch.scored[asked].any()
    assert set(targets[asked][batch.scored[asked]].tolist()) == {ord("A"), 256}
    assert Loader(config, corpus, Origin(1, {}), lambda rows: range(0)).read(1).scored.shape == (0, 16)
    scored = sum(part.scored.sum() for part in corpus.validation_batches(None, 4, range))
    assert scored == sum(size + 1 for size in range(1, 9))


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([CHATS[1][0], CHATS[1][1] | {"weight": 0.5}], "only 0 and 1"),
        ([CHATS[1][0], CHATS[1][1] | {"reasoning_content": "so"}], "leaves out reasoning_content"),
        ([CHATS[1][0], CHATS[1][1] | {"tool_calls": [{"name": "f"}]}], "leaves out tool_calls"),
        ([{"role": "user", "content": [{"type": "image"}]}, CHATS[1][1]], "type image"),
        (conversation("alone"), r"data\.chat_loss=all"),
        (conversation("a", f"b{END}"), "spells the special token"),
        ([{"speaker": "human", "value": "a"}], "role and content"),
        (conversation(*"ab" * 501), "limit is 1,000"),
    ],
)
def test_a_bad_conversation_is_named_or_skipped(tmp_path, chat, message):
    config = chat_config(tmp_path, chats=[CHATS[1], chat])
    with pytest.raises(UserError, match=rf"chat\.jsonl, line 2: .*{message}"):
        corpus_of(config)
    assert scored_text(config.replace({"data.skip_bad_lines": True})) == "4|"


def test_templates_that_cannot_serve(tmp_path):
    with pytest.raises(UserError, match="no chat template"):
        corpus_of(chat_config(tmp_path, tokenizer="bytes"))
    with pytest.raises(UserError, match="template fails"):
        corpus_of(chat_config(tmp_path, "{{ raise_exception('no') }}"))
    counted = "{{ messages[0].content | length }}" + "." * 40 + PLAIN
    with pytest.raises(UserError, match=r"data\.chat_loss=all"):
        corpus_of(chat_config(tmp_path, counted))
    assert scored_text(chat_config(tmp_path, counted, chat_loss="all")).endswith(".[user]2+2|[assistant]4|")


def test_a_changed_template_is_changed_data_and_the_date_is_fixed(tmp_path):
    before = corpus_of(chat_config(tmp_path, chat_loss="all")).fingerprint
    config = chat_config(tmp_path, "{{ strftime_now('%Y') }}" + PLAIN, chat_loss="all")
    assert corpus_of(config).fingerprint != before
    assert scored_text(config).startswith("2024[user]")


@pytest.mark.slow
def test_a_mix_with_conversations_trains_alike_on_one_rank_and_on_two(tmp_path):
    sources = mixed(tmp_path).data.mix
    words = [f"data.mix.{name}.path={source.path}" for name, source in sources.items()]
    words += ["data.mix.text.text_field=text", "data.mix.whole.chat_loss=all", "data.text_field=messages"]
    words += [f"data.tokenizer={tmp_path}/tokenizer", f"data.cache={tmp_path}/cache", "data.seq_len=16"]
    words += ["+experiment=micro", "data.holdout=0.2", "train.steps=3", "train.global_batch=5"]
    words += ["train.precision=fp32", "train.kernels=reference"]
    losses = []
    for ranks in (1, 2):
        result = run_cli("train", *words, f"run.dir={tmp_path}/{ranks}", ranks=ranks)
        assert result.status == 0, result.stderr
        lines = map(json.loads, (tmp_path / str(ranks) / "metrics.jsonl").read_text().splitlines())
        losses.append([line[key] for line in lines for key in ("loss", "grad_norm") if key in line])
    assert len(losses[0]) == 6 and losses[1] == pytest.approx(losses[0], rel=1e-4)
