"""Runs in MindSpore's own environment, which has no torch. It works in the current folder.

Arrays pass both ways as .npz files of float32, which holds every bfloat16 exactly.
"""

import json
from pathlib import Path

import mindspore as ms
import numpy as np
from mindformers import LlamaConfig, LlamaForCausalLM
from mindspore.train import serialization

ON_CPU = {
    "use_past": False,
    "use_flash_attention": False,
    "fused_rms_norm": False,
    "use_rope_slice": True,
    "compute_dtype": "float32",
}


def read_ours(folder):
    loaded = ms.load_checkpoint(str(folder / "model.ckpt"))
    np.savez(f"{folder}.npz", **{k: v.asnumpy().astype(np.float32) for k, v in loaded.items()})
    Path(f"{folder}.json").write_text(json.dumps({k: str(v.dtype) for k, v in loaded.items()}))
    return loaded


def write_theirs(loaded):
    serialization.SLICE_SIZE = 4  # KiB, in place of 512 MiB
    entries = [{"name": name, "data": tensor} for name, tensor in loaded.items()]
    entries.append({"name": "adam_m.lm_head.weight", "data": loaded["lm_head.weight"]})
    Path("theirs").mkdir()
    extras = {"epoch_num": 3, "loss_scale": 0.5, "note": "text"}
    ms.save_checkpoint(entries, "theirs/llama.ckpt", append_dict=extras, crc_check=True)


def run_llama(folder, tokens):
    settings = json.loads((folder / "mindformers_config.json").read_text())
    batch, length = tokens.shape
    config = LlamaConfig(**settings | ON_CPU, batch_size=batch, seq_length=length)
    model = LlamaForCausalLM(config)
    model.set_train(False)
    loaded = ms.load_checkpoint(str(folder / "model.ckpt"))
    assert set(loaded) == {parameter.name for parameter in model.get_parameters()}
    missing, unused = ms.load_param_into_net(model, loaded, strict_load=True)
    assert not missing and not unused, (missing, unused)
    logits = model(ms.Tensor(tokens, ms.int32))[0]
    return logits.asnumpy().reshape(batch, length, -1)


if __name__ == "__main__":
    ms.set_context(mode=ms.PYNATIVE_MODE, device_target="CPU")
    for dtype in ("float32", "float16", "bfloat16"):
        tensors = read_ours(Path(dtype))
    write_theirs(tensors)
    prompt = np.load("tokens.npy")
    np.savez("logits.npz", **{p.name: run_llama(p, prompt) for p in Path("models").glob("[!.]*")})
