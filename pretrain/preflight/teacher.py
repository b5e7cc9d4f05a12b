"""The stage that resolves `train.distill.teacher` to one set of weights, and checks that they can teach."""

import os
from pathlib import Path

from pretrain.arch.method import model_after_training
from pretrain.arch.teacher import compared_ids, teacher_config
from pretrain.checkpoint.catalog import is_ours
from pretrain.checkpoint.reader import Reader
from pretrain.config import Config
from pretrain.config.changes import covers
from pretrain.config.conflicts import conflicts
from pretrain.config.distill import ResolvedTeacher
from pretrain.config.model import ModelConfig
from pretrain.config.origins import Level, is_same_source
from pretrain.config.plugins import unlisted
from pretrain.config.roles import Role, keys_with
from pretrain.console import log
from pretrain.convert.init_from import open_source
from pretrain.convert.teacher import KEY, TeacherIsGone, checksum_of, exact_source, find_again
from pretrain.data.cache import Cache
from pretrain.data.tokenizer.loading import Tokenizer, load_tokenizer
from pretrain.errors import UserError

_RESOLVED = "train.distill.resolved"


def with_teacher(config: Config, earlier: Config | None = None, to_train: bool = True) -> Config:
    """`earlier` is the config of the run that this one resumes, whose teacher it keeps.

    Unless it is `to_train`, no weights are hashed, and a teacher that a saved config describes may be gone.
    """
    distill = config.train.distill
    if not (name := distill.teacher):
        return config.derive({_RESOLVED: None} if distill.resolved else {})
    records = (distill.resolved, earlier.train.distill.resolved if earlier else None)
    known = next((one for one in records if one and one.checksum and is_same_source(name, one.name)), None)
    if known and not to_train:
        return config

    resolved, reader = _resolve(config, name, known, to_train)
    config = config.derive({KEY: resolved.name, _RESOLVED: resolved.model_dump(mode="json")})
    _check_model(config, reader)

    has_own_ids = config.model.init_from or config.checkpoint.load
    is_open = config.data.tokenizer is None or config.gives_way("data.tokenizer", to=KEY)
    if has_own_ids or not is_open:
        return config
    if earlier:
        return config.derive({"data.tokenizer": earlier.data.tokenizer})
    if reader.tokenizer:
        lasting = Path(resolved.name) / "tokenizer"  # a run's own copy outlives each of its checkpoints
        is_lasting = is_ours(lasting.parent) and lasting.is_dir()
        return config.replace(
            {"data.tokenizer": str(lasting) if is_lasting else reader.tokenizer}, Level.SOURCE
        )
    return config


def _resolve(
    config: Config, name: str, known: ResolvedTeacher | None, to_train: bool
) -> tuple[ResolvedTeacher, Reader]:
    cache = Cache(config.data.cache)
    if known:
        try:
            source, reader = find_again(known, cache)
            return known.model_copy(update={"source": source}), reader
        except TeacherIsGone:
            if not covers(config.run.allow_change, KEY):
                raise
    try:
        reader = open_source(name)
        checksum = checksum_of(reader, cache) if to_train else None
    except UserError as error:
        raise UserError(f"{KEY}: {error}") from None
    model = model_after_training(reader.trained_config.model)
    of_its_run = {*keys_with(Role.INITIALIZATION, ModelConfig), "freeze"}
    path = os.path.expanduser(name)  # noqa: PTH111 (Path raises for an unknown user)
    resolved = ResolvedTeacher(
        name=str(Path(path).absolute()) if Path(path).exists() else name,
        source=exact_source(name, reader),
        checksum=checksum,
        model=model.model_dump(mode="json", exclude_defaults=True, exclude=of_its_run),
    )
    return resolved, reader


def _check_model(config: Config, reader: Reader) -> None:
    teacher = teacher_config(config)
    assert teacher
    name = config.train.distill.teacher
    if problem := next(conflicts(teacher), None):
        raise UserError(f"{KEY}={name} cannot read this run's batches. For the teacher, {problem}")
    # The student's checkpoints must name all the code that their config needs.
    if reader.config.plugins and set(unlisted(teacher)) - set(unlisted(config)):
        plugins = ",".join([*config.plugins, *reader.config.plugins])
        raise UserError(f"{KEY}={name} has layers from plugins. Add 'plugins=[{plugins}]'.")


def with_teachers_ids(config: Config, tokenizer: Tokenizer) -> Config:
    """Once the student's tokenizer is open: refuse one whose ids mean something else to the teacher."""
    distill = config.train.distill
    if not (resolved := distill.resolved):
        return config
    teacher = f"{KEY}={distill.teacher}"
    stored = open_source(resolved.source).tokenizer
    theirs = load_tokenizer(stored) if stored else None
    advice = "Give data.tokenizer=null for the teacher's."
    if config.model.init_from or config.checkpoint.load or not theirs:
        advice = "Give a teacher that was trained with this tokenizer."
    if config.data.special_tokens:
        advice += " It must also have all of data.special_tokens."
    if theirs and theirs.has_text and tokenizer.has_text:
        if _ids_by_token(theirs) != _ids_by_token(tokenizer):
            raise UserError(
                f"{teacher} has another tokenizer than data.tokenizer={config.data.tokenizer}, so their ids "
                f"differ in meaning. {advice}"
            )
    else:
        log.info("The teacher or the data has only ids, so they are taken to be of the same tokenizer.")

    rows = resolved.model["vocab_size"]
    if tokenizer.ordinary_size > rows:
        raise UserError(f"{teacher} has {rows} ids, fewer than this run's {tokenizer.vocab_size}. {advice}")
    if config.train.objective.extra_ids and rows != config.model.vocabulary:
        raise UserError(
            f"train.objective.name={config.train.objective.name} adds ids that {teacher} does not know. "
            "Use train.objective.name=next_token, or a teacher that was trained with this objective."
        )
    config = config.derive({f"{_RESOLVED}.ids": tokenizer.vocab_size})
    is_fresh = not (config.model.init_from or config.checkpoint.load)
    if distill.weight == 1 and is_fresh and (ids := compared_ids(config)) < config.model.vocabulary:
        raise UserError(
            f"With train.distill.weight=1, nothing would teach the student that its ids from {ids} on never "
            f"occur. Use model.vocab_size={rows}, or train.distill.weight=0.9."
        )
    return config


def _ids_by_token(tokenizer: Tokenizer) -> dict[str, int]:
    return tokenizer.whole_texts().get_vocab()
