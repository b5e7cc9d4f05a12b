"""Distillation as a user meets it: real teachers, resumes, and teachers that change."""

import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F

import pretrain
from pretrain.arch.model import unit_flops
from tests.support.plugins import EXAMPLES, forget_plugins
from tests.support.ranks import run_cli
from tests.support.runs import SMALL, call, told_once, write_text

LARGER = ("model.dim=24", "model.layers=2", "model.heads=4", "model.kv_heads=2", "model.init_std=0.3")
TAUGHT = ("train.distill.teacher=teacher", "train.kernels=auto")
ALLOW = "run.allow_change=[train.distill.teacher]"


def first_divergence(place, name, teacher_logits):
    """Of step 1, from the student's checkpoint of step 0."""
    ids = torch.tensor(place.batch(name, 1))[:, :-1]
    with torch.no_grad():
        logits = pretrain.load_model(place.checkpoint(name, 0))(ids), teacher_logits(ids).double()
    student, teacher = (each[..., :257].flatten(0, 1).log_softmax(-1) for each in logits)
    return F.kl_div(student, teacher, log_target=True, reduction="batchmean").item()


def test_a_run_teaches_and_the_student_resumes_bit_for_bit_while_it_trains_on(place):
    place.train(
        "teacher", *LARGER, "model.mtp=true", "model.dropout=0.3", "train.stop_at=4", "checkpoint.keep=1"
    )
    teacher = pretrain.load_model("teacher")
    place.train("whole", *TAUGHT, "train.stop_at=0")
    place.resume("whole")
    assert place.column("whole", "distill_loss")[0] == pytest.approx(
        first_divergence(place, "whole", teacher)
    )

    place.train("parts", *TAUGHT, "train.stop_at=3")
    place.resume("teacher")
    assert place.saved("teacher") == [4, 8]
    place.resume("parts", "train.stop_at=5")
    call("rollback", "teacher", "--to", 0)  # which sets its checkpoints aside
    place.train("parts", *TAUGHT)  # the first command again
    assert place.state("parts") == place.state("whole")
    assert not place.events("parts", "change")

    # The teacher is counted in the FLOPs, and is not stored.
    place.train("alone")
    assert place.state("alone").keys() == place.state("whole").keys()
    forward = sum(unit_flops(teacher.config.replace({"model.mtp": False}).model, 16)) // 3
    assert place.column("whole", "flops")[-1] - place.column("alone", "flops")[-1] == 8 * 4 * 16 * forward
    assert "resolved" not in call("compare", "alone", "whole").stdout


def test_a_teacher_that_is_gone_or_replaced_is_refused_and_one_that_moved_is_not(place):
    place.train("teacher", *LARGER)
    place.train("whole", *TAUGHT)
    place.train("parts", *TAUGHT, "train.stop_at=2")
    shutil.move("teacher", "moved")
    assert "is gone" in told_once(place.resume("parts", status=2))

    # Nothing but training needs it.
    call("eval", "parts", "parts/config.yaml", f"data.validation={place.text}")
    call("generate", "parts", "--max-new-tokens", 2)
    call("export", "parts", "--out", "exported")
    call("reshard", "parts", "--to-world-size", 2, "--out", "resharded")
    call("plan", "parts/config.yaml", "--world-size", 2, "--device", "H100")

    place.train("teacher", *LARGER, "train.seed=1")
    refusal = told_once(place.train("parts", *TAUGHT, status=2))
    assert "has other weights now" in refusal and ALLOW in refusal
    other = place.resume("parts", f"train.distill.teacher={place.checkpoint('teacher', 8)}", status=2)
    assert ALLOW in told_once(other)

    shutil.copytree("parts", "changed")
    place.resume("changed", ALLOW, "train.stop_at=4")
    assert place.column("changed", "distill_loss")[2] != place.column("whole", "distill_loss")[2]
    assert "train.distill.teacher" in place.events("changed", "change")[0]["message"]
    place.resume("changed", ALLOW, "train.distill.teacher=null")
    assert place.column("changed", "distill_loss")[4:] == [None] * 4

    place.resume("parts", "train.distill.teacher=moved")
    assert place.state("parts") == place.state("whole")


def test_a_transformers_model_teaches_and_its_files_are_checked(place):
    from tests.support.pretrained import randomized, tiny_model

    teacher = tiny_model("gemma2")  # soft-capped and tied, with 301 rows for the 257 ids of bytes
    teacher.save_pretrained("teacher")
    place.train("a", *TAUGHT, "train.stop_at=0")
    place.resume("a", "train.stop_at=2")
    divergence = first_divergence(place, "a", lambda ids: teacher(ids).logits)
    assert place.column("a", "distill_loss")[0] == pytest.approx(divergence, rel=1e-5)
    place.train("half", *TAUGHT, "train.precision=bf16", "train.stop_at=1")
    assert place.column("half", "distill_loss")[0] == pytest.approx(divergence, rel=0.02)

    randomized(teacher).save_pretrained("teacher")
    assert "has other weights now" in told_once(place.resume("a", status=2))
    (place.folder / "teacher" / "model.safetensors").write_bytes(b"cut")
    assert "cannot be read" in told_once(place.resume("a", status=2))


def test_the_student_takes_the_teachers_tokenizer_unless_the_user_chose_another(place):
    other = write_text(place.folder / "other.jsonl", seed=5, documents=4)
    place.train("teacher", "data.tokenizer=bpe:270", f"data.train={other}", "train.stop_at=0")
    for tokenizer in "bytes", "bpe:280":
        refusal = told_once(place.train("a", *TAUGHT, f"data.tokenizer={tokenizer}", status=2))
        assert "another tokenizer" in refusal and "data.tokenizer=null" in refusal

    words = [word for word in place.words("a", *TAUGHT, "+experiment=tiny") if "tokenizer" not in word]
    call(*words, "data.validation=null", "data.holdout=null", "train.stop_at=1")
    call(*words, "data.validation=null", "data.holdout=null", "train.stop_at=2")
    tokenizers = [
        (place.folder / name / "tokenizer" / "tokenizer.json").read_text() for name in ("a", "teacher")
    ]
    assert tokenizers[0] == tokenizers[1]


def test_what_cannot_work_is_refused_by_name(place):
    place.train("teacher", "model.heads=1", "model.learned_positions=16", "train.stop_at=0")
    for words, named in {
        "train.distill.teacher=./nowhere": "train.distill.teacher: ",
        "data.seq_len=17": "Use data.seq_len=16 or less",
        "train.distill.weight=1 model.vocab_size=300": "Use model.vocab_size=257",
        "train.objective.name=ul2": "adds ids",
        "--nproc=2 parallel.tp=2": "For the model of train.distill.teacher, parallel.tp=2 does not divide",
        "train.distill.resolved={name:a,source:a,model:{dim:0}}": "train.distill.resolved=null",
    }.items():
        assert named in told_once(place.train("a", *TAUGHT, *words.split(), status=2))
    assert "train.distill.weight has no effect" in place.train("a", "train.distill.weight=0.1").stderr


def test_a_teachers_plugins_must_be_the_students_too(place):
    plugin = f"plugins={EXAMPLES / 'recurrent.py'}"
    place.train("teacher", plugin, "model.attention=recurrent", "train.stop_at=0")
    forget_plugins()
    refusal = told_once(place.train("a", "--trust-plugins", *TAUGHT, status=2))
    place.train("a", *TAUGHT, re.search(r"'(plugins=.*)'", refusal)[1], "train.stop_at=0")
    place.resume("a", "--trust-plugins", "train.stop_at=1")
    divergence = first_divergence(place, "a", pretrain.load_model("teacher", trust_plugins=True))
    assert place.column("a", "distill_loss") == [pytest.approx(divergence)]


def test_a_pruned_model_learns_from_the_whole_one_and_stays_pruned(place):
    place.train("teacher", *LARGER)
    call("prune", "teacher", "--method", "magnitude", "--out", "pruned")
    words = [word for word in place.words("healed", *TAUGHT) if not word.startswith("model.")]
    call(*words, "model.init_from=pruned", "train.distill.weight=1", "optim.lr=0.01")
    divergences = place.column("healed", "distill_loss")
    assert 0 < divergences[-1] < 0.7 * divergences[0]
    weight = pretrain.load_model("healed").get_parameter("model.layers.0.mlp.up")
    assert (weight == 0).double().mean() == 0.5


def test_a_student_of_the_teachers_layers_can_teach_in_turn(place):
    def train(name, *keys):
        words = [word for word in place.words(name, "train.stop_at=1") if not word.startswith("model.")]
        call(*words, "train.kernels=auto", *keys)
        return place.column(name, "distill_loss")[0]

    place.train("teacher", *LARGER, "train.stop_at=0")
    assert train("cut", TAUGHT[0], "model.init_from=teacher", "model.init_layers=[1]") > 0
    assert train("same", "train.distill.teacher=cut", "model.init_from=cut") == 0


@pytest.mark.slow
def test_it_resumes_on_other_layouts_and_passes_verify(place):
    place.train("teacher", *LARGER, "model.vocab_size=300", "model.moe.experts=2")
    student = (*TAUGHT, "model.layers=2")
    place.train("whole", *student)
    first = run_cli(*place.words("parts", *student, "parallel.tp=2", "train.stop_at=3"), ranks=2)
    second = run_cli("train", "--resume", "parts", "parallel.tp=1", "parallel.pp=2", ranks=2)
    assert (first.status, second.status) == (0, 0), first.stderr + second.stderr
    for key in "loss", "distill_loss", "grad_norm":
        assert place.column("parts", key) == pytest.approx(place.column("whole", key), rel=1e-9)

    small = [word for word in SMALL if not word.startswith(("train.kernels", "train.precision"))]
    result = run_cli("verify", "--json", *small, *TAUGHT, "parallel.ep=2", ranks=2)
    assert json.loads(result.stdout)["passed"], result.stderr
