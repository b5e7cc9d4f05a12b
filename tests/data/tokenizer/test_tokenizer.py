import gzip
import random

import pyarrow
import pytest
import tokenizers
from pyarrow import parquet
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from pretrain.data.prepare import pieces
from pretrain.data.tokenizer.loading import load_tokenizer, open_tokenizer
from pretrain.errors import UserError
from pretrain.zstd import zstd
from tests.support.data import corpus_of, data_config, documents_of, prose, read_texts, write_jsonl

TEXTS = [prose(seed, 200) for seed in range(20)]
SPECIALS = ["<unk>", "<s>", "</s>"]


def foreign_tokenizer(folder, family="sentencepiece", template="$A"):
    """A transformers folder, with truncation left on as some on the hub have it."""
    import transformers

    model, trainer = {
        "sentencepiece": (models.BPE(unk_token="<unk>"), trainers.BpeTrainer),
        "unigram": (models.Unigram(), trainers.UnigramTrainer),
        "wordpiece": (models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer),
    }[family]
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = (
        pre_tokenizers.Whitespace() if family == "wordpiece" else pre_tokenizers.Metaspace()
    )
    options = {"unk_token": "<unk>"} if family == "unigram" else {}
    backend.train_from_iterator(
        [*TEXTS, "< / s >"], trainer(vocab_size=99, special_tokens=SPECIALS, **options)
    )
    if family == "sentencepiece":  # as Llama 2 has it: the whole text is one word
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    backend.enable_truncation(16)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
    wrapped.add_tokens(["<extra>"])
    wrapped.chat_template = "{{ messages }}"
    wrapped.save_pretrained(folder)
    return wrapped


@pytest.mark.parametrize("template", ["$A", "<s> $A", "$A </s>", "<s> $A </s>"])
def test_documents_keep_their_start_token_and_get_one_end(tmp_path, template):
    reference = foreign_tokenizer(tmp_path / "tokenizer", template=template)
    config = data_config(tmp_path, write_jsonl(tmp_path / "a.jsonl", TEXTS), tokenizer=tmp_path / "tokenizer")
    expected = [ids + [2] * (ids[-1] != 2) for ids in reference(TEXTS)["input_ids"]]
    assert documents_of(corpus_of(config).training["train"]) == expected
    assert (expected[0][0] == 1) == template.startswith("<s>")


@pytest.mark.parametrize("family", ["sentencepiece", "unigram", "wordpiece", "bpe:400"])
def test_long_documents_in_pieces_give_the_ids_of_the_whole(tmp_path, monkeypatch, family):
    monkeypatch.setattr(pieces, "PIECE", 200)
    monkeypatch.setattr(pieces, "_SEARCH", 100)
    texts = [" ".join(TEXTS), "東京" * 300 + "\n\n  " + "東京。" * 300, "a </s> b <|endoftext|> " * 3]
    if not family.startswith("bpe"):
        foreign_tokenizer(tmp_path / family, family)
    name = family if family.startswith("bpe") else tmp_path / family
    config = data_config(tmp_path, write_jsonl(tmp_path / "a.jsonl", texts[:: 1 + (family == "wordpiece")]))
    config = config.replace({"data.tokenizer": str(name)})
    tokenizer, documents = open_tokenizer(config), documents_of(corpus_of(config).training["train"])
    assert documents[0] == [*tokenizer.encode(texts[0]), tokenizer.eos_id]
    assert family in ("wordpiece", "bpe:400") or documents[1][:-1] == tokenizer.encode(texts[1])
    assert documents[-1].count(tokenizer.eos_id) == 1  # text that spells it stays text
    assert len(list(pieces.cut_into_pieces([(texts[0], True)], tokenizer))) > 50


@pytest.mark.parametrize(("name", "size"), [("bytes", 257), ("bpe:300", 300)])
def test_our_own_tokenizers_load_in_transformers(tmp_path, name, size):
    import transformers

    config = data_config(tmp_path, write_jsonl(tmp_path / "a.jsonl", TEXTS), tokenizer=name)
    tokenizer, text = open_tokenizer(config), TEXTS[0] + " unseen: \x00 \xad ÿ Ж ."
    tokenizer.save(tmp_path / "saved")
    theirs, ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"), tokenizer.encode(text)
    assert (len(theirs), theirs.eos_token_id) == (size, size - 1) == (tokenizer.vocab_size, tokenizer.eos_id)
    assert theirs(text)["input_ids"] == ids and theirs.decode(ids) == tokenizer.decode(ids) == text
    assert tokenizer.token_bytes()[[*ids, tokenizer.eos_id]].sum() == len(text.encode())
    assert name != "bytes" or ids == list(text.encode())
    assert open_tokenizer(config.replace({"data.cache": str(tmp_path / "elsewhere")})) == tokenizer


def test_saving_keeps_added_tokens_and_the_chat_template_and_notices_edits(tmp_path):
    import transformers

    original = foreign_tokenizer(tmp_path / "original", template="<s> $A")
    load_tokenizer(tmp_path / "original").save(tmp_path / "saved")
    copy = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert copy("the <extra>")["input_ids"] == original("the <extra>")["input_ids"]
    assert (copy.chat_template, copy.bos_token_id, copy.eos_token_id) == ("{{ messages }}", 1, 2)
    copy.eos_token = "<unk>"
    copy.save_pretrained(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved").eos_id == 0
    assert load_tokenizer(tmp_path / "original" / "tokenizer.json").eos_id == 2


def test_chat_templates_that_are_added_later_are_all_kept(tmp_path):
    import transformers

    load_tokenizer("bytes").save(tmp_path / "ours")
    (tmp_path / "ours" / "additional_chat_templates").mkdir()
    (tmp_path / "ours" / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    (tmp_path / "ours" / "chat_template.jinja").write_text("chat")
    load_tokenizer(tmp_path / "ours").save(tmp_path / "saved")
    templates = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template
    assert templates == {"default": "chat", "tool_use": "tools"}


def test_wrong_tokenizers_and_separators_are_explained(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    (tmp_path / "empty").mkdir()
    for keys, message in [
        ({"tokenizer": None}, "data.tokenizer is not set"),
        ({"tokenizer": tmp_path / "missing"}, "missing does not exist"),
        ({"tokenizer": tmp_path / "empty"}, "is not bytes, bpe:N, or a tokenizer"),
        ({"separator": 257}, "an id below 257"),
        ({"separator": "<eod>"}, "not in the tokenizer"),
    ]:
        with pytest.raises(UserError, match=message):
            read_texts(tmp_path, path, **keys)


LANGUAGES = [
    "It's 1984, and the river -- “quoted” -- runs on.\n\n",
    "Der Fluß fließt über die Brücke;  zwölf Bäume stehen dort.\n",
    "Река течёт под старым мостом, и никто её не видит. ",
    "河水从古老的桥下流过，没有人看见。",
]


def mixed_text(seed, sentences):
    return "".join(random.Random(seed).choices(LANGUAGES, k=sentences))


@pytest.mark.slow
def test_text_gives_the_ids_that_megatron_would_write(tmp_path):
    """Its preprocessing appends the end token to the ids that transformers gives."""
    import transformers

    name, texts = "openai-community/gpt2", [mixed_text(seed, 9) for seed in range(20)]
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    expected = [[*theirs(text)["input_ids"], theirs.eos_token_id] for text in texts]
    lines = write_jsonl(tmp_path / "a.jsonl", texts).read_bytes()
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(lines))
    (tmp_path / "a.jsonl.zst").write_bytes(zstd.compress(lines))
    parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet")
    (tmp_path / "log.jsonl.zst").write_bytes(zstd.compress(b'{"message": "a"}'))

    def documents(file):
        return documents_of(
            corpus_of(data_config(tmp_path, tmp_path / file, tokenizer=name)).training["train"]
        )

    assert documents("a.json.gz") == documents("a.parquet") == documents("a.jsonl.zst") == expected
    with pytest.raises(UserError, match=r"line 1: there is no field text.*message"):
        documents("log.jsonl.zst")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
)
def test_a_long_file_in_four_languages_has_the_published_ids(tmp_path, name):
    import transformers

    text = mixed_text(0, 4000)  # several pieces
    (tmp_path / "book.txt").write_text(text)
    config = data_config(tmp_path, tmp_path / "book.txt", tokenizer=name)
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    published = tokenizers.Tokenizer.from_pretrained(name)
    expected = [*published.encode(text, add_special_tokens=False).ids, theirs.eos_token_id]
    assert documents_of(corpus_of(config).training["train"]) == [expected]
    assert theirs.eos_token_id not in open_tokenizer(config).encode(f"a {theirs.eos_token} b")
