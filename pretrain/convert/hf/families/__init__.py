"""Between our model keys and the config.json of transformers' stock architectures, one file for each.

A family can hold a model if writing its config and reading it back changes none of the model's traits,
and it has a name for each tensor.
"""

from pretrain.arch.method import model_after_training
from pretrain.arch.model import model_specs
from pretrain.arch.traits import value_of
from pretrain.config.changes import covers
from pretrain.config.model import ModelConfig
from pretrain.config.recurrent import RECURRENT_KINDS
from pretrain.convert.hf.families import (  # noqa: F401  (they register themselves)
    deepseek_v3,
    ernie4_5,
    gemma,
    glm4_moe,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    kimi_linear,
    lfm2,
    llama,
    minimax_m2,
    mistral,
    mixtral,
    nemotron_h,
    olmo,
    olmo_hybrid,
    olmoe,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from pretrain.convert.hf.families.base import FAMILIES, SPECIAL_IDS, Family, Fields
from pretrain.convert.hf.families.wrappers import WRAPPERS, text_fields
from pretrain.convert.hf.folded import folded_keys
from pretrain.errors import UserError

__all__ = [
    "FAMILIES",
    "SPECIAL_IDS",
    "Family",
    "family_named",
    "from_transformers",
    "to_transformers",
    "with_defaults",
]

# Export tries these before the others, some of which hold the same models under rarer names.
_PLAINEST = ("llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3", "mixtral", "qwen3_moe")
# Other names of these families, each with the defaults in which its config class differs.
_SYNONYMS: dict[str, Fields] = {
    "kimi_k2": {"model_type": "deepseek_v3"},
    # Its RoPE has three axes for video, and on text all three give the same position.
    "qwen3_vl_text": {"model_type": "qwen3", "rope_theta": 5e5, "max_position_embeddings": 128000},
    "qwen3_vl_moe_text": {
        "model_type": "qwen3_moe",
        "rope_theta": 5e5,
        "max_position_embeddings": 128000,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "norm_topk_prob": True,
    },
}


def family_named(name: object) -> Family:
    if not isinstance(name, str) or name not in FAMILIES:
        # No nearest name is offered: a similar name is another architecture.
        supported = ", ".join(sorted([*FAMILIES, *_SYNONYMS, *WRAPPERS]))
        raise UserError(f"model_type={name!s:.80} is not supported. These are: {supported}.")
    return FAMILIES[name]()


def with_defaults(fields: Fields) -> Fields:
    """The whole config of the language model, under its family's name."""
    fields = text_fields(fields)
    if synonym := _SYNONYMS.get(str(fields.get("model_type"))):
        fields = synonym | fields | {"model_type": synonym["model_type"]}
    name = family_named(fields.get("model_type")).read_as(fields)
    return family_named(name).complete(fields) | {"model_type": name}


def from_transformers(fields: Fields) -> ModelConfig:
    fields = with_defaults(fields)
    family = family_named(fields["model_type"])
    for key, only in family.only.items():
        if (value := fields.get(key)) not in (None, only) and key not in (*family.defaults, *family.harmless):
            raise UserError(f"{key}={value!s:.80} has no counterpart here. Only {only} is supported.")
    if unclassified := fields.keys() - family.classified:
        _refuse_if_known(unclassified, fields)
    return family.model_of(fields)


def _refuse_if_known(keys: set[str], fields: Fields) -> None:
    """A field that transformers' config class lacks is another tool's note, and changes no logit there."""
    import transformers  # slow, which is why families list the usual notes as harmless

    known = transformers.AutoConfig.for_model(fields["model_type"])
    if unread := sorted(keys & {*known.to_dict(), *known.attribute_map}):
        raise UserError(
            f"{unread[0]}={fields[unread[0]]!s:.80} is a field of {type(known).__name__} that this pretrain "
            "does not know, and may change the logits. Remove it if it does not, or install a newer pretrain."
        )


def to_transformers(model: ModelConfig, preferred: str | None = None) -> Fields:
    """The config of the plainest family that computes the same logits, or of `preferred` if it does."""
    model = model_after_training(model).model_copy(update=folded_keys(model))
    misfits = {}
    for name in sorted(dict.fromkeys([*_PLAINEST, *FAMILIES]), key=lambda name: name != preferred):
        family = family_named(name)
        if not (family.suits(model) and (name == preferred or family.volunteers(model))):
            continue
        try:
            misfits[family.architecture] = lost = family.lost_traits(model)
        except UserError:  # what the family keeps of this model is no model at all
            continue
        if not lost:
            for spec in model_specs(model).values():
                family.places(spec, model)  # refuses a tensor that it cannot name
            label = {"architectures": [family.architecture + family.suffix], "model_type": name}
            return label | family.write(model)
    if not misfits:
        raise UserError("No stock architecture of transformers matches this model.")
    nearest = min(misfits, key=lambda architecture: len(misfits[architecture]))
    keys = " or ".join(f"model.{key}={value_of(model, key)}" for key in _causes(misfits[nearest]))
    raise UserError(
        "No stock architecture of transformers matches this model. "
        f"The nearest, {nearest}, has no counterpart of {keys}."
    )


def _causes(lost: list[str]) -> list[str]:
    """Where a family lacks a kind of mixer, the keys of that mixer differ too, and which layers have RoPE."""
    effects = ["nope_every", *RECURRENT_KINDS] if "attention" in lost else []
    return [key for key in lost if not covers(effects, key)]
