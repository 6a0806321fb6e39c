"""Adapters and quantised folders that torch alone writes."""

import json
import shutil

import torch
from safetensors.torch import save_file

from tests import models, support

PREFIX = "base_model.model.model.layers.1."
MODULES = ("self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj")
ADAPTER_CONFIG, ADAPTER = "adapter_config.json", "adapter_model.safetensors"


def adapter(base, folder, rank=4, **settings):
    generator, weights, factors = torch.Generator().manual_seed(0), models.saved_tensors(base), {}
    for module in MODULES:
        rows, columns = weights[f"model.layers.1.{module}.weight"].shape
        shapes = {"lora_A.weight": (rank, columns), "lora_B.weight": (rows, rank)}
        if settings.get("use_dora"):
            shapes["lora_magnitude_vector"] = (rows,)
        for part, shape in shapes.items():
            factors[f"{PREFIX}{module}.{part}"] = torch.randn(shape, generator=generator) / 8
    folder.mkdir()
    save_file(factors, folder / ADAPTER)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 6, "base_model_name_or_path": str(base)}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config | settings))
    return folder


def fp8(base, folder, cell=(40, 64)):
    """Its last cells are ragged."""
    shutil.copytree(base, folder)

    def quantise(tensors):
        generator = torch.Generator().manual_seed(0)
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            cells = [
                -(-length // size) for length, size in zip(tensors[key].shape, cell, strict=True)
            ]
            tensors[key] = (tensors[key] * 64).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = (1 + torch.rand(cells, generator=generator)) / 96

    support.edit_weights(folder / support.WEIGHTS, quantise)
    settings = {"quant_method": "fp8", "weight_block_size": cell}
    support.edit_json(folder / "config.json", quantization_config=settings)
    return folder


def int4(base, folder):
    shutil.copytree(base, folder)

    def quantise(tensors):
        generator = torch.Generator().manual_seed(0)
        for key in [key for key in tensors if key.endswith("1.mlp.up_proj.weight")]:
            rows, columns = tensors.pop(key).shape
            words = {"packed": (rows, columns // 8), "zero_point": (-(-rows // 8), columns // 8)}
            for part, shape in words.items():
                tensors[f"{key}_{part}"] = torch.randint(1 << 31, shape, generator=generator).int()
            tensors[f"{key}_scale"] = torch.rand(rows, columns // 8, generator=generator) / 64
            tensors[f"{key}_shape"] = torch.tensor([rows, columns])

    support.edit_weights(folder / support.WEIGHTS, quantise)
    weights = {
        "type": "int",
        "num_bits": 4,
        "strategy": "group",
        "group_size": 8,
        "symmetric": False,
    }
    settings = {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}
    support.edit_json(folder / "config.json", quantization_config=settings)
    return folder


def mxfp4(folder):
    models.save("gpt_oss", folder, intermediate_size=64, num_hidden_layers=1)

    def quantise(tensors):
        generator = torch.Generator().manual_seed(0)
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(key).shape
            cells = (experts, outputs, inputs // 32)
            tensors[f"{key}_blocks"] = torch.randint(256, (*cells, 16), generator=generator).byte()
            tensors[f"{key}_scales"] = torch.randint(118, 124, cells, generator=generator).byte()

    support.edit_weights(folder / support.WEIGHTS, quantise)
    support.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder
