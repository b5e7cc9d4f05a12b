"""The tensors of a transformers model's files, read through the safetensors library.

Three kinds of quantized weights are expanded as they are read, since models are published in no other form:
FP8 with a scale for each block (DeepSeek-V3, Kimi K2), MXFP4 (gpt-oss), and packed INT4 (Kimi K2.5).
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from pretrain.checkpoint.damage import reading
from pretrain.checkpoint.reader import Target
from pretrain.convert.hf.families.base import Fields, Place
from pretrain.errors import UserError
from pretrain.sharding.boxes import Box, Shape

_FLOATS = ("F64", "F32", "F16", "BF16")
_MXFP4_GROUP = 32  # values that share one exponent
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    with reading(path):
        path.open("rb").close()  # the library calls a file that may not be read missing
        try:
            with safe_open(path, framework) as file:
                yield file
        except SafetensorError as error:
            raise ValueError(f"it ends before its tensors do, or is no safetensors file ({error})") from None


@dataclass(frozen=True)
class FileTensor:
    path: Path
    key: str
    dtype: str
    shape: Shape

    def mapped(self) -> Any:
        """A torch tensor on the file's pages, which are read when touched. numpy has no bfloat16 or FP8."""
        with _opened(self.path, "pt") as file:
            return file.get_tensor(self.key)

    def require(self, dtypes: Sequence[str], shape: Shape) -> None:
        if self.dtype not in dtypes:
            raise UserError(
                f"{self.path}: {self.key} is {self.dtype}. Only {', '.join(dtypes)} is supported."
            )
        if self.shape != shape:
            raise UserError(
                f"{self.path}: {self.key} has shape {list(self.shape)}, "
                f"but config.json calls for {list(shape)}."
            )


def tensors_in(path: Path) -> list[FileTensor]:
    with _opened(path, "np") as file:
        slices = {key: file.get_slice(key) for key in file.offset_keys()}
        return [FileTensor(path, key, s.get_dtype(), tuple(s.get_shape())) for key, s in slices.items()]


class Plain(NamedTuple):
    values: FileTensor

    def check(self, shape: Shape) -> None:
        self.values.require(_FLOATS, shape)


class BlockFp8(NamedTuple):
    """A matrix is `values` times the scale of the block that each lies in. The last blocks may be smaller."""

    values: FileTensor
    scales: FileTensor
    block: tuple[int, int]

    def check(self, shape: Shape) -> None:
        self.values.require(("F8_E4M3",), shape)
        grid = tuple(-(-size // step) for size, step in zip(shape[-2:], self.block, strict=False))
        self.scales.require(_FLOATS, (*shape[:-2], *grid))

    def expand(self, rows: range, out: np.ndarray) -> None:
        height, width = self.block
        values = self.values.mapped()
        scales = self.scales.mapped().float().numpy()
        for band in range(rows.start // height, (rows.stop - 1) // height + 1):
            span = slice(band * height, (band + 1) * height)
            out[span] = values[span].float().numpy() * scales[band].repeat(width)[: out.shape[1]]


class Mxfp4(NamedTuple):
    """A stack of experts, [experts, in, out], as the OCP's microscaling format has it."""

    values: FileTensor  # [experts, out, in / 32, 16]: two E2M1 values a byte, the first in the low bits
    scales: FileTensor  # [experts, out, in / 32]: exponents of 2, plus 127

    def check(self, shape: Shape) -> None:
        groups = (shape[0], shape[-1], shape[1] // _MXFP4_GROUP)
        self.values.require(("U8",), (*groups, _MXFP4_GROUP // 2))
        self.scales.require(("U8",), groups)

    def expand(self, rows: range, out: np.ndarray) -> None:
        packed = self.values.mapped().numpy()
        exponents = self.scales.mapped().numpy()
        for expert in rows:
            codes = np.stack([packed[expert] & 15, packed[expert] >> 4], -1)  # [out, in / 32, 16, 2]
            values = np.ldexp(_E2M1[codes], exponents[expert, ..., None, None].astype(np.int32) - 127)
            out[expert] = values.reshape(len(values), -1).T


class PackedInt4(NamedTuple):
    """A matrix in the `pack-quantized` format of the compressed-tensors library, with no zero points."""

    values: FileTensor  # [out, in / 8]: eight values a word, each plus 8, the first in the lowest bits
    scales: FileTensor  # [out, in / group]
    group: int

    def check(self, shape: Shape) -> None:
        self.values.require(("I32",), (shape[0], -(-shape[-1] // 8)))
        self.scales.require(_FLOATS, (shape[0], -(-shape[-1] // self.group)))

    def expand(self, rows: range, out: np.ndarray) -> None:
        span = slice(rows.start, rows.stop)
        words = self.values.mapped()[span].numpy()
        codes = (words[..., None] >> np.arange(0, 32, 4, dtype=np.int32)) & 15
        scales = self.scales.mapped()[span].float().numpy().repeat(self.group, 1)
        columns = out.shape[1]
        out[span] = (codes.reshape(len(words), -1)[:, :columns] - 8) * scales[:, :columns]


Weight = Plain | BlockFp8 | Mxfp4 | PackedInt4


def check_quantization(settings: Any) -> None:
    """`settings` is a config.json's `quantization_config`."""
    if settings is None or settings.get("quant_method") == "mxfp4":
        return
    if _fp8_block(settings) or _int4_group(settings):
        return
    raise UserError(
        f"quantization_config: weights that are quantized by {settings.get('quant_method')!s:.80} are not "
        "supported, but only mxfp4, fp8 with a weight_block_size, and compressed-tensors with symmetric INT4 "
        "in groups. Give a copy of the model in bfloat16."
    )


def _fp8_block(settings: Fields) -> tuple[int, int] | None:
    match settings.get("quant_method"), settings.get("weight_block_size", [128, 128]):
        case "fp8", [int(height), int(width)] if min(height, width) > 0:
            return height, width
    return None


def _int4_group(settings: Fields) -> int | None:
    """How many neighbours in a row share a scale."""
    if (settings.get("quant_method"), settings.get("format")) != ("compressed-tensors", "pack-quantized"):
        return None
    if settings.get("transform_config"):  # the weights are rotated
        return None
    match list(settings.get("config_groups", {}).values()):
        case [{"weights": {"type": "int", "num_bits": 4, "symmetric": True, "group_size": int(size)}}]:
            return size if size > 0 else None
    return None


def weights_of(tensors: dict[str, FileTensor], quantization: Fields | None) -> dict[str, Weight]:
    """Each quantized weight's tensors as one, under the name that it has when it is not quantized."""
    weights: dict[str, Weight] = {key: Plain(tensor) for key, tensor in tensors.items()}
    if not quantization:
        return weights
    block = _fp8_block(quantization)
    group = _int4_group(quantization)
    for key, tensor in tensors.items():
        if block and len(tensor.shape) == 2 and (scales_key := f"{key}_scale_inv") in tensors:
            weights[key] = BlockFp8(tensor, tensors[scales_key], block)
            del weights[scales_key]
        name = key.removesuffix("_blocks")
        if name != key and (scales_key := f"{name}_scales") in tensors:
            weights[name] = Mxfp4(tensor, tensors[scales_key])
            del weights[key], weights[scales_key]
        name = key.removesuffix("_packed")
        if group and name != key and (scales_key := f"{name}_scale") in tensors:
            weights[name] = PackedInt4(tensor, tensors[scales_key], group)
            del weights[key], weights[scales_key]
            weights.pop(f"{name}_shape", None)  # config.json says it too
    return weights


class WeightBlock(NamedTuple):
    """A box of one of our tensors, in one of theirs. It serves a `Reader` as a StoredBlock does."""

    weight: Weight
    place: Place

    @property
    def path(self) -> Path:
        return self.weight.values.path

    @property
    def box(self) -> Box:
        return self.place.box

    def copy_to(self, targets: Sequence[Target]) -> None:
        import torch

        for box, out in targets:
            if not (overlap := box.intersect(self.box)):
                continue
            destination = out[overlap.within(box)]
            if isinstance(self.weight, Plain):
                torch.from_numpy(destination).copy_(self._part(self.weight.values.mapped(), overlap))
                continue
            theirs = np.empty(self.place.shape, np.float32)  # only the rows that are expanded take memory
            self.weight.expand(self._their_rows(overlap), theirs)
            destination[...] = self._part(theirs, overlap)

    def _part(self, theirs: Any, overlap: Box) -> Any:
        viewed = self.place.view(theirs) if self.place.view else theirs
        return viewed.reshape(self.box.shape)[overlap.within(self.box)]  # copies if the view splits an axis

    def _their_rows(self, overlap: Box) -> range:
        """The span of their tensor's first axis that holds a part of our box."""
        shape = self.place.shape
        numbers = np.arange(shape[0], dtype=np.int32).reshape(-1, *[1] * (len(shape) - 1))
        rows = self._part(np.broadcast_to(numbers, shape), overlap)
        return range(rows.min(), rows.max() + 1)
