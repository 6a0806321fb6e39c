"""Other people's encoders and decoders. As a program, it runs those that need more packages."""

import importlib.util
import os
import subprocess
import sys

import torch
from safetensors.torch import load_file, save_file

from tests.flows.harness import ROOT

JUDGES = ROOT / ".judges"


def load_bridge_encoders():
    """That module imports only torch."""
    path = JUDGES / "megatron-bridge-0.8.0/megatron/bridge/models/conversion/quantization_utils.py"
    spec = importlib.util.spec_from_file_location("bridge_quantization", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def run(function, *paths):
    """Call one of the functions below for each path, and return the tensors that it gives."""
    packages = JUDGES / ("torchao" if function is encode_mxfp4 else "trainers")
    subprocess.run(
        [sys.executable, "-m", __name__, function.__name__, *paths],
        env=os.environ | {"PYTHONPATH": f"{ROOT}:{packages}"},
        check=True,
    )
    return [load_file(f"{path}.judged") for path in paths]


def encode_mxfp4(folder):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    encoded = {}
    for key, tensor in load_file(f"{folder}/model.safetensors").items():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            rows = tensor.transpose(1, 2).contiguous()
            scales, codes = to_mx(rows, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)
            encoded[f"{key}_scales"] = scales.view(torch.uint8)
            encoded[f"{key}_blocks"] = codes.view(torch.uint8).unflatten(-1, (-1, 16))
    return encoded


def load_in_transformers(folder):
    """The logits, after transformers has read the quantization_config and decoded the weights."""
    import transformers

    from tests.models import TOKENS

    config = transformers.AutoConfig.from_pretrained(folder)
    settings = config.quantization_config
    decoding = {
        "fp8": lambda: transformers.FineGrainedFP8Config(dequantize=True),
        "mxfp4": lambda: transformers.Mxfp4Config(dequantize=True),
        "compressed-tensors": lambda: transformers.CompressedTensorsConfig(run_compressed=False),
    }[settings["quant_method"]]()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=decoding, dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        return {"logits": model.float()(TOKENS).logits}


if __name__ == "__main__":
    name, *folders = sys.argv[1:]
    for each in folders:
        save_file(globals()[name](each), f"{each}.judged")
