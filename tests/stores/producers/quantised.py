"""Quantised weights, and each library's own decoding of them."""

import json
import re
import tempfile
from dataclasses import replace

import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from tests.stores.producers.training import build, configure, rounded_up, save_plain

PROJECTION = r".*_proj(_with_mqa)?"
LARGEST_FP8 = 448


def in_groups_of_32(options):
    return replace(options, hidden=rounded_up(options.hidden, 32), ffn=rounded_up(options.ffn, 32))


def greatest(weight, cell):
    """Of each cell. Those at the edges may be smaller."""
    pooled = torch.nn.functional.max_pool2d(weight.float()[None], tuple(cell), ceil_mode=True)
    return pooled[0].to(weight.dtype)


def claim(folder, **method):
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def as_published(model):
    """The tensors of ``save_pretrained``, which gives each expert its own."""
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        return {key: t.clone() for key, t in load_file(f"{scratch}/model.safetensors").items()}


def compressed(out, options, scheme):
    """Every ``Linear`` but the head. Experts, which transformers fuses, are no ``Linear``."""
    arguments = quantization.QuantizationArgs(**scheme)
    if arguments.group_size:
        options = in_groups_of_32(options)
    model = build(configure(options), options.dtype or "bfloat16")
    names = set(model.state_dict())
    groups = {"group_0": quantization.QuantizationScheme(targets=["Linear"], weights=arguments)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            cell = arguments.block_structure or (1, arguments.group_size or module.in_features)
            weight = module.weight.data
            low, high = -greatest(-weight, cell), greatest(weight, cell)
            scale, zero = calculate_qparams(low, high, arguments)
            module.weight_scale.data.copy_(scale)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_plain(out / "ckpt", model.config, model.state_dict())
    compressor.update_config(out / "ckpt")
    compressor.decompress_model(model)
    decoded = {key: tensor for key, tensor in model.state_dict().items() if key in names}
    save_plain(out / "hf", model.config, decoded)


def fp8_block(out, options):
    """The publishers' quantiser is not public, so that half is ours."""
    model, cell = build(configure(options, "qwen3"), "bfloat16"), (options.block, options.block)
    stored = as_published(model)
    for key in [key for key in stored if re.fullmatch(rf"{PROJECTION}\.weight", key)]:
        weight = stored[key].float()
        scale = greatest(weight.abs(), cell) / LARGEST_FP8
        scale *= 1 + torch.rand_like(scale)  # so that every bit of a scale matters
        spread = torch.kron(scale, torch.ones(cell))[: weight.shape[0], : weight.shape[1]]
        stored[key], stored[f"{key}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scale
    save_plain(out / "ckpt", model.config, stored)
    method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    claim(out / "ckpt", **method, weight_block_size=cell)
    decoder = FP8BlockDequantizer(targets=[f"re:{PROJECTION}$"], weight_block_size=cell)
    save_plain(out / "hf", model.config, decoder.process(load_file(out / "ckpt/model.safetensors")))


def mxfp4(out, options):
    """The quantiser needs a GPU, but any bytes are valid codes."""
    model = build(configure(in_groups_of_32(options), "gpt_oss"), "bfloat16")
    stored = dict(model.state_dict())
    for key in [key for key in stored if re.search(r"experts\.(gate_up|down)_proj$", key)]:
        experts, inputs, outputs = stored.pop(key).shape
        groups = (experts, outputs, inputs // 32)
        stored[f"{key}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        stored[f"{key}_scales"] = torch.randint(118, 124, groups, dtype=torch.uint8)
    save_plain(out / "ckpt", model.config, stored)
    claim(out / "ckpt", quant_method="mxfp4")
    decoding = Mxfp4Config(dequantize=True)
    plain = AutoModelForCausalLM.from_pretrained(out / "ckpt", quantization_config=decoding)
    save_plain(out / "hf", model.config, plain.state_dict())
