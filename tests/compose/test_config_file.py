import pytest
import yaml

from pretrain.compose.arguments import compose_config
from pretrain.errors import UserError

SAME = ("+experiment=tiny", "model=small", "optim=adamw", "optim.lr=1e-3", "train.tokens=5000")
KEYS = "optim: {lr: 1e-3}\ntrain:\n  tokens: 5000\n"
DEFAULTS = (
    "# @package _global_\ndefaults:\n  - tiny\n  - override /model: small\n  - optim: adamw\n  - _self_\n"
)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (DEFAULTS + KEYS, "utf-8-sig"),
        ((DEFAULTS + KEYS).replace("\n", "\r\n"), "utf-16"),
        ("experiment: tiny\nmodel: small\noptim: adamw\noptim.lr: 1e-3\ntrain.tokens: 5000\nlog:\n", "utf-8"),
        ("defaults: [other]\n" + KEYS, "utf-8"),
    ],
)
def test_a_file_gives_what_its_arguments_do(tmp_path, text, encoding):
    (tmp_path / "other.yaml").write_text(DEFAULTS)
    (tmp_path / "my run.yml").write_bytes(text.encode(encoding))
    assert compose_config([str(tmp_path / "my run.yml")]) == compose_config(SAME)


def test_the_command_line_overrides_a_whole_config(tmp_path):
    (tmp_path / "all.yaml").write_text(yaml.safe_dump(compose_config(SAME).to_dict()))
    config = compose_config(["optim=muon", "model=tiny", "train.steps=3", str(tmp_path / "all.yaml")])
    assert (config.optim.name, config.optim.lr, config.train.steps) == ("muon", 1e-3, 3)
    assert config.model.dim == compose_config(["model=tiny"]).model.dim


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "holds no config keys"),
        ("train:\n\tsteps: 1", "line 2"),
        ("train: {stepz: 1}", "Did you mean train.steps"),
        ("defaults: [tinny]", "Did you mean tiny"),
        ("a: &a [*a]", "aliases"),
    ],
)
def test_a_mistake_names_the_file(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "my.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"my\.yaml.*{cause}"):
        compose_config([str(tmp_path / "my.yaml")])


HEADER = "# @package _global_\ndefaults: [micro]\n"


@pytest.fixture(params=["experiment", "file"])
def composed(request, tmp_path):
    """The same text as an experiment, and as a file on the command line."""
    (tmp_path / "experiment").mkdir()

    def compose(text, encoding="utf-8", name="mine.yaml"):
        path = tmp_path / "experiment" / name
        path.write_bytes(text.encode(encoding))
        return compose_config([str(path) if request.param == "file" else "+experiment=mine"], str(tmp_path))

    return compose


def test_values_are_as_typed(composed):
    config = composed(
        HEADER + "run: {dir: 2024_01_05}\ntrain: {steps: 0100, compile: yes}\noptim: {lr: 1e-3}\n"
        "slurm: {account: 0123, time: 30:00, setup: [cd $SCRATCH/a]}\n"
        "data:\n  mix:\n    no: &no {path: [2024_01, 1.10, no], weight: 2}\n"
        "    c4.en: {<<: *no, path: 2024-01-05}\n"
    )
    assert (config.run.dir, config.train.steps, config.train.compile) == ("2024_01_05", 100, True)
    assert (config.slurm.account, config.slurm.seconds, config.optim.lr) == ("0123", 1800, 1e-3)
    sources = {name: (source.path, source.weight) for name, source in config.data.mix.items()}
    assert sources == {"no": (["2024_01", "1.10", "no"], 2), "c4.en": ("2024-01-05", 2)}


@pytest.mark.parametrize(
    ("start", "encoding", "name"),
    [
        ("", "utf-8-sig", "mine.yaml"),
        ("", "utf-16", "mine.yaml"),
        ("---\n", "utf-8", "mine.yaml"),
        ("# Café\r\n\r\n", "utf-8", "mine.yml"),
    ],
)
def test_an_editors_habits_and_dotted_keys_work(composed, start, encoding, name):
    config = composed(start + HEADER + "optim.lr: 0.5\nmodel: {moe.experts: 4}\n", encoding, name)
    assert config == compose_config(["+experiment=micro", "optim.lr=0.5", "model.moe.experts=4"])


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(5))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# café", "Save it as UTF-8"),
        (ALIASES, "aliases repeat"),
        ("optim.lr: 1\noptim: {lr: 2}", r"sets optim\.lr twice"),
        ("train: {steps: 1, steps: 2}", "line 3 has a duplicate key"),
        ("train: {steps: 1:30}", "train.steps='1:30' is not valid"),
        ("train: {stepz: 1}", "Did you mean train.steps"),
        ("a: " + "[" * 2000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_an_experiments_mistake_names_the_file_too(composed, text, cause):
    with pytest.raises(UserError, match=rf"mine\.yaml.*{cause}"):
        composed(HEADER + text, "cp1252")


def test_a_shell_variable_is_refused_with_what_works(composed, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/fast")
    with pytest.raises(UserError, match=r"mine\.yaml: data\.cache") as refusal:
        composed(HEADER + "data: {cache: $SCRATCH/cache}")
    advice = str(refusal.value).partition("write ")[2].removesuffix(".")
    assert composed(HEADER + f"data: {{cache: {advice}}}").data.cache == "/fast/cache"
