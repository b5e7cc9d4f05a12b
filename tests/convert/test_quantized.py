"""Models that are published only with quantized weights come in as transformers expands them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pretrain import load_model
from pretrain.convert.init_from import open_source
from pretrain.sharding.boxes import Box
from tests.support.checkpoints import command, refusal
from tests.support.pretrained import EAGER, reopened, tiny_model

TOKENS = torch.randint(0, 250, (2, 12), generator=torch.Generator().manual_seed(0))


def publish(folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def in_fp8(folder, model, block):
    """Returns the weights that the files stand for. Scales are powers of 2, so no product is rounded."""
    model.save_pretrained(folder)
    meant = load_file(folder / "model.safetensors")
    tensors = dict(meant)
    for key in [key for key in meant if "_proj" in key and key.endswith("weight")]:
        rows, columns = meant[key].shape
        scales = 2.0 ** torch.randint(-9, -3, (-(-rows // block[0]), -(-columns // block[1])))
        spread = torch.kron(scales, torch.ones(block))[:rows, :columns]
        tensors[key] = (meant[key] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = scales
        meant[key] = tensors[key].float() * spread
    publish(folder, tensors, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block)})
    return meant


def in_mxfp4(folder):
    tiny_model("gpt_oss", hidden_size=64, intermediate_size=32).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if ".experts." in key and key.endswith("proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{key}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(120, 125, groups, dtype=torch.uint8)
    publish(folder, tensors, {"quant_method": "mxfp4"})


def int4_settings(**changes):
    weights = {
        "type": "int",
        "num_bits": 4,
        "symmetric": True,
        "strategy": "group",
        "group_size": 4,
    } | changes
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def in_int4(folder):
    """The routed experts, as Kimi K2.5's are. Returns the weights that the files stand for."""
    tiny_model("deepseek_v3", moe_intermediate_size=12).save_pretrained(folder)
    meant = load_file(folder / "model.safetensors")
    tensors = dict(meant)
    for key in [key for key in meant if ".experts." in key]:
        rows, columns = tensors.pop(key).shape
        values = torch.randint(-8, 8, (rows, columns))
        scales = torch.rand(rows, columns // 4).bfloat16()
        codes = torch.nn.functional.pad(values + 8, (0, -columns % 8)).view(rows, -1, 8)
        tensors[f"{key}_packed"] = (codes * 16 ** torch.arange(8)).sum(-1).to(torch.int32)
        tensors[f"{key}_scale"] = scales
        tensors[f"{key}_shape"] = torch.tensor([rows, columns])
        meant[key] = values * scales.float().repeat_interleave(4, 1)
    publish(folder, tensors, int4_settings())
    return meant


def test_packed_int4_is_expanded(tmp_path, capsys):
    meant = in_int4(tmp_path / "in")
    command(capsys, "export", tmp_path / "in", "--out", tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), meant, atol=0, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        int4_settings(symmetric=False),
        int4_settings(num_bits=8),
        int4_settings() | {"transform_config": {"config_groups": {}}},
    ],
)
def test_other_compressed_tensors_are_refused(tmp_path, capsys, settings):
    tiny_model("llama").save_pretrained(tmp_path)
    publish(tmp_path, load_file(tmp_path / "model.safetensors"), settings)
    assert "symmetric INT4" in refusal(capsys, "export", tmp_path, "--out", tmp_path / "out")


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_the_logits_are_those_of_transformers(tmp_path, capsys, method):
    folder = tmp_path / "in"
    if method == "fp8":  # transformers takes only whole blocks
        in_fp8(folder, tiny_model("qwen3", intermediate_size=40), (8, 4))
    else:
        in_mxfp4(folder)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["dequantize"] = True
    (folder / "config.json").write_text(json.dumps(config))
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **EAGER).float()
    command(capsys, "export", folder, "--out", tmp_path / "out")
    with torch.no_grad():
        expected = theirs(TOKENS).logits
        torch.testing.assert_close(load_model(folder)(TOKENS), expected, atol=2e-4, rtol=0)
        torch.testing.assert_close(reopened(tmp_path / "out")(TOKENS).logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_fp8_blocks_need_not_divide_a_matrix(tmp_path, capsys, family):
    meant = in_fp8(tmp_path / "in", tiny_model(family), (4, 7))
    command(capsys, "export", tmp_path / "in", "--out", tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), meant, atol=0, rtol=0)


@pytest.mark.parametrize("method", ["fp8", "fused fp8", "mxfp4", "int4"])
def test_a_box_read_alone_is_that_part_of_the_whole(tmp_path, method):
    if "fp8" in method:
        in_fp8(tmp_path, tiny_model("deepseek_v3" if method == "fp8" else "qwen3_next"), (4, 7))
    elif method == "int4":
        in_int4(tmp_path)
    else:
        in_mxfp4(tmp_path)
    reader = open_source(str(tmp_path))
    random = np.random.default_rng(0)
    for name, shape in reader.shapes.items():
        edges = [sorted(random.choice(size + 1, 2, replace=False).tolist()) for size in shape]
        box = Box(*zip(*edges, strict=True))
        part = np.full(box.shape, np.nan, np.float32)
        whole = np.full(shape, np.nan, np.float32)
        reader.fill(name, [(box, part)])
        reader.fill(name, [(Box.whole(shape), whole)])
        assert np.array_equal(part, whole[box.within(Box.whole(shape))]), name


def test_fp8_values_without_their_scales_are_refused(tmp_path, capsys):
    in_fp8(tmp_path, tiny_model("llama"), (4, 4))
    tensors = load_file(tmp_path / "model.safetensors")
    publish(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [8, 8]})
    assert "weight_scale_inv has shape" in refusal(capsys, "export", tmp_path, "--out", tmp_path / "out")
    del tensors["model.layers.0.mlp.up_proj.weight_scale_inv"]
    publish(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [4, 4]})
    assert "up_proj.weight is F8_E4M3" in refusal(capsys, "export", tmp_path, "--out", tmp_path / "out")
