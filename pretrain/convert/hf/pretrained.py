"""Reading a transformers model, from a folder or the hub, a box at a time. Only safetensors are read."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from pretrain.arch.model import model_specs
from pretrain.arch.specs import state_name
from pretrain.checkpoint.damage import reading
from pretrain.checkpoint.reader import Reader, StoredBlock
from pretrain.checkpoint.shard import MOST_HEADER_BYTES
from pretrain.config import Config
from pretrain.config.data import DataConfig
from pretrain.console import log
from pretrain.convert.hf.families import SPECIAL_IDS, family_named, from_transformers, with_defaults
from pretrain.convert.hf.families.base import Fields, Place
from pretrain.convert.hf.families.wrappers import Wrapper, text_key, wrapper_of
from pretrain.convert.hf.weights import Weight, WeightBlock, check_quantization, tensors_in, weights_of
from pretrain.data.tokenizer.model_hub import Snapshot
from pretrain.errors import UserError
from pretrain.sharding.boxes import Box

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_MTP_FIELDS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


class PretrainedReader(Reader):
    """Reads the config at once. Weights are fetched and checked when first asked for."""

    def __init__(self, source: str) -> None:
        self.path = Path(source).expanduser()
        self._snapshot = None if self.path.exists() else Snapshot.of(source, ("config.json",))
        file = self._file("config.json")
        if not file:
            raise UserError(
                f"{source} is not a checkpoint, a run, or a folder or hub model with a config.json."
            )
        self.folder = file.parent
        published = self._json(file)
        self.wrapper = wrapper_of(published)
        try:
            fields = with_defaults(published)
            model = from_transformers(fields)
            self._quantization = fields.get("quantization_config")
            check_quantization(self._quantization)
            longest = int(fields["max_position_embeddings"])
        except UserError as error:
            raise UserError(f"{source}/config.json: {error}") from None
        except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
            raise UserError(f"{source}/config.json has a value of the wrong kind: {error}.") from None
        self.family = fields["model_type"]
        self.left_out = _left_out(fields, self.wrapper)
        self._model = model  # `config` may be cut to a part of it
        self.config = Config(model=model, data=DataConfig(seq_len=1)).replace(
            {"data.seq_len": max(1, min(longest, 2048)), "train.precision": "fp32"}
        )
        self.shapes = {state_name(name): spec.shape for name, spec in model_specs(model).items()}
        self.inherited = {
            "family": self.family,
            "max_positions": longest,
            "special_ids": {key: fields[key] for key in SPECIAL_IDS if key in fields},
            "generation": self._json(file) if (file := self._file("generation_config.json")) else None,
        }
        if self._snapshot:
            self.tokenizer = str(self._snapshot)  # of the weights' commit, wherever the branch moves
        else:
            has_tokenizer = any(self.path.glob("tokenizer*")) or (self.path / "vocab.json").exists()
            self.tokenizer = str(self.path.resolve()) if has_tokenizer else None

    def say_what_is_left_out(self) -> None:
        if self.left_out:
            log.info("Of %s, only the language model is taken. Left out: %s.", self.path, self.left_out)

    def blocks(self, name: str, box: Box) -> list[StoredBlock]:
        return [block for block in self.all_blocks[name] if block.box.intersect(box)]

    @cached_property
    def all_blocks(self) -> dict[str, list[StoredBlock]]:
        """Fetches the weights, and checks their names and shapes against the config."""
        weights = self._weights()
        family = family_named(self.family)
        model = self._model
        unused = {key for key in weights if not family.ignores(key, model)}

        def block(place: Place) -> StoredBlock:
            if place.key not in weights:
                raise UserError(f"{self.path} has no tensor {place.key}, which its config.json calls for.")
            unused.discard(place.key)
            weights[place.key].check(place.shape)
            return cast(StoredBlock, WeightBlock(weights[place.key], place))

        blocks = {}
        for name, spec in model_specs(model).items():
            ways = [family.places(spec, model), *family.other_places(spec, model)]
            places = max(ways, key=lambda way: _fit(way, weights))
            blocks[state_name(name)] = [block(place) for place in places]
        if model.tie_embeddings and (head := family.their_name("head")) in unused:
            (embedding,) = blocks[state_name("embedding")]
            if not _start_alike(embedding, block(Place(head, embedding.box.shape, embedding.box))):
                raise UserError(
                    f"{self.path} ties its embeddings, but holds a different {head}. "
                    "Set tie_word_embeddings to false in its config.json."
                )
        if unused:
            raise UserError(f"{self.path} has a tensor {min(unused):.200}, which has no counterpart here.")
        return blocks

    def _weights(self) -> dict[str, Weight]:
        """By their names in the language model alone."""
        family = family_named(self.family)
        tensors = {}
        for file in self.weight_files:
            for tensor in tensors_in(file):
                if key := text_key(tensor.key, self.wrapper) if self.wrapper else tensor.key:
                    tensors[family.published_key(key, self._model)] = tensor
        return weights_of(tensors, self._quantization)

    @cached_property
    def weight_files(self) -> list[Path]:
        has_only_index = self._snapshot and (
            self._snapshot.is_downloaded(INDEX) and not self._snapshot.is_downloaded(WEIGHTS)
        )
        if not has_only_index and (single := self._file(WEIGHTS)):  # without a network, we cannot ask
            return [single]
        if not (index := self._file(INDEX)):
            raise UserError(
                f"{self.path} has no {WEIGHTS} or {INDEX}. Pickled weights are never read: "
                "load the model in transformers, and call save_pretrained."
            )
        with reading(index):
            places = self._json(index).get("weight_map")
            if not isinstance(places, dict):
                raise ValueError("it has no weight_map")
            names = sorted(set(map(str, places.values())))
            if outside := [name for name in names if Path(name).name != name]:
                raise ValueError(f"{outside[0]} is not a file in its folder")
        return [self._file(name) or index.with_name(name) for name in names]

    def _file(self, name: str) -> Path | None:
        if self._snapshot:
            return self._snapshot.file(name)
        # A link to nothing, as in a copy of the hub's cache, is a file that we cannot read, and not none.
        return self.path / name if os.path.lexists(self.path / name) else None

    @staticmethod
    def _json(file: Path) -> dict[str, Any]:
        with reading(file) as size:
            fields = json.loads(file.read_bytes()) if size <= MOST_HEADER_BYTES else None
            if not isinstance(fields, dict):
                raise ValueError(f"it is not a JSON object of at most {MOST_HEADER_BYTES:,} bytes")
            return fields


def _left_out(fields: Fields, wrapper: Wrapper | None) -> str:
    parts = [f"the vision tower ({', '.join(wrapper.towers)})"] if wrapper else []
    if any(fields.get(key) for key in _MTP_FIELDS):
        parts.append("the layers for multi-token prediction")
    return " and ".join(parts)


def _fit(places: list[Place], weights: dict[str, Weight]) -> tuple[bool, bool]:
    """Whether the files store a tensor this way: by their names, and between equal names by their shapes."""
    if places[0].key not in weights:
        return False, False
    return True, weights[places[0].key].values.shape == places[0].shape


def _start_alike(*blocks: StoredBlock) -> bool:
    rows = blocks[0].box.narrow(0, range(min(64, blocks[0].box.shape[0])))
    starts = [np.empty(rows.shape) for _ in blocks]
    for block, start in zip(blocks, starts, strict=True):
        block.copy_to([(rows, start)])
    return np.array_equal(starts[0], starts[1])
