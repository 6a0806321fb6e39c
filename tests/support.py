"""Ways to edit, damage and write checkpoints without the engine's writers."""

import argparse
import json
import os
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptflow
from ckptflow import conversion, sample, steps
from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Runner
from ckptflow.checks import published
from ckptflow.output import manifest
from ckptflow.output.settings import Request, make_target
from ckptflow.source.settings import Source
from ckptflow.storage import Place
from tests import models

# Seeded tests draw one in so many of their random cases. CI sets it, to stay within its time.
SPREAD = int(os.environ.get("SPREAD", "1"))
WEIGHTS = "model.safetensors"
RANK = "release/mp_rank_{}/model_optim_rng.pt"
DECODER = {
    "num_layers": 2, "hidden_size": 48, "num_heads": 6, "num_kv_heads": 2, "ffn_size": 40,
    "vocab_size": 22, "norm_eps": 3e-4, "rope_theta": 5e4, "context_length": 64,
}  # fmt: skip
CLIP = {
    "num_layers": 2, "hidden_size": 32, "ffn_size": 40, "num_heads": 4, "patch_size": 2,
    "image_size": 6, "activation": "quick_gelu", "norm_eps": 1e-5, "post_norm": True,
    "embed_size": 12, "text_num_layers": 1, "text_hidden_size": 18, "text_ffn_size": 20,
    "text_num_heads": 3, "vocab_size": 21, "context_length": 7,
}  # fmt: skip
CODEGEEX = {
    "num_layers": 2, "hidden_size": 32, "ffn_size": 40, "num_heads": 4, "vocab_size": 22,
    "context_length": 10,
}  # fmt: skip
# For each target: a model that it can hold, that model's first layout, and the target's settings.
TARGETS = {
    "hf": (DECODER, "hf", {"shards": 2}),
    "hf_bin": (DECODER, "hf", {}),
    "meta": (DECODER, "hf", {"tp": 2}),
    "meta_merged": (DECODER, "hf", {}),
    "mistral": (DECODER, "hf", {}),
    "mindspore": (DECODER, "hf", {}),
    "gguf": (DECODER, "hf", {}),
    "megatron": (DECODER, "hf", {"tp": 2, "pp": 2}),
    "megatron_dist": (DECODER, "hf", {}),
    "megatron_clip": (CLIP, "hf", {"tp": 2}),
    "openai_clip": (CLIP, "hf", {}),
    "codegeex": (CODEGEEX, "codegeex", {"tp": 2}),
}


def is_drawn(*case, one_in=SPREAD):
    """Whether a case is among those that are run."""
    return zlib.crc32(str(case).encode()) % one_in == 0


def write_sample(folder, model_settings, layout="hf", dtype="float32", **settings):
    target = make_target(layout, dtype=dtype, **settings)
    model = sample.random_model(model_settings, target)
    return Path(sample.write_sample(model, target, str(folder), False, Runner()).path)


def read(folder):
    """The stored and the logical tensors, as recipes that say where their bytes are."""
    checkpoint = steps.load(Source(path=str(folder)))
    return checkpoint, steps.rename(checkpoint)


def verify_folder(folder):
    return published.verify_folder(Place(folder))


def read_manifest(folder):
    return manifest.read_manifest(Place(folder))


def planned(model, target, **settings):
    request = Request(source=Source(path=""), target=target, output="unused", **settings)
    return conversion.Conversion(request, Runner(), model).plan


def fingerprint(path, **model_settings):
    return ckptflow.open_checkpoint(path, model=model_settings).fingerprint()


def as_foreign(folder):
    """Leave only what another tool would have written."""
    for name in ("ckptflow.json", "conversion.json", "SHA256SUMS"):
        (folder / name).unlink()
    return folder


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def edit_weights(path, change):
    """``change`` alters what the file holds, in place."""
    if path.suffix == ".safetensors":
        held = {key: tensor.clone() for key, tensor in load_file(path).items()}
        change(held)
        save_file({key: t.contiguous().clone() for key, t in held.items()}, path, {"format": "pt"})
    else:
        held = load(path)
        change(held)
        torch.save(held, path)


def load(path):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(path)


def overwrite(path, offset, data):
    with open(path, "r+b") as file:  # noqa: PTH123
        file.seek(offset)
        file.write(data)


def bytes_of(stored):
    assert stored.contiguous
    with open(stored.path, "rb") as file:  # noqa: PTH123
        file.seek(stored.offset)
        return file.read(stored.nbytes)


def flip_lowest_bit(stored):
    overwrite(stored.path, stored.offset, bytes([bytes_of(stored)[0] ^ 1]))


def refusal(source, tmp_path, target="hf", error=CkptflowError, **settings):
    """The message of a conversion that must fail and leave nothing behind."""
    home = tmp_path / "refused"
    with pytest.raises(error) as caught:
        ckptflow.convert(source, home / "out", target, **settings)
    assert not list(home.glob("*"))
    return str(caught.value)


def swap_heads(weight, head_size=8):
    weight[: 2 * head_size] = weight[: 2 * head_size].roll(head_size, 0)


def as_meta(source, folder, shards=1, embedding_axis=0, permute=True):
    """A Hugging Face Llama as Meta would have released it."""
    config, weights = json.loads((source / "config.json").read_text()), load_file(source / WEIGHTS)
    size = config["head_dim"]
    pairs = torch.arange(size).reshape(2, -1).T.flatten() if permute else torch.arange(size)
    whole = {
        "tok_embeddings": (weights["model.embed_tokens.weight"], embedding_axis),
        "output": (weights.get("lm_head.weight", weights["model.embed_tokens.weight"]), 0),
        "norm": (weights["model.norm.weight"], None),
    }
    names = {
        "attention.wq": ("self_attn.q_proj", 0), "attention.wk": ("self_attn.k_proj", 0),
        "attention.wv": ("self_attn.v_proj", 0), "attention.wo": ("self_attn.o_proj", 1),
        "feed_forward.w1": ("mlp.gate_proj", 0), "feed_forward.w3": ("mlp.up_proj", 0),
        "feed_forward.w2": ("mlp.down_proj", 1), "attention_norm": ("input_layernorm", None),
        "ffn_norm": ("post_attention_layernorm", None),
    }  # fmt: skip
    for layer in range(config["num_hidden_layers"]):
        for name, (theirs, axis) in names.items():
            weight = weights[f"model.layers.{layer}.{theirs}.weight"]
            if name.endswith(("wq", "wk")):
                weight = weight.unflatten(0, (-1, size))[:, pairs].flatten(0, 1)
            whole[f"layers.{layer}.{name}"] = weight, axis
    folder.mkdir()
    for rank in range(shards):
        held = {
            f"{name}.weight": (weight if axis is None else weight.chunk(shards, axis)[rank]).clone()
            for name, (weight, axis) in whole.items()
        }
        torch.save(held | {"rope.freqs": torch.ones(4)}, folder / f"consolidated.{rank:02d}.pth")
    rope = config["rope_parameters"]
    params = {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "vocab_size": config["vocab_size"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": rope["rope_theta"],
        "use_scaled_rope": rope["rope_type"] == "llama3",
    }
    (folder / "params.json").write_text(json.dumps(params))
    return folder


def as_megatron(source, folder, tp=2, bug=None):
    """A Hugging Face Llama, by a script that loads everything and records few settings."""
    config, weights = json.loads((source / "config.json").read_text()), load_file(source / WEIGHTS)
    groups, layers = config["num_key_value_heads"], config["num_hidden_layers"]

    def padded(name):
        missing = -config["vocab_size"] % (128 * tp)
        return torch.nn.functional.pad(weights[name], (0, 0, 0, missing), value=0.5).chunk(tp)

    parts = {
        "embedding.word_embeddings.weight": padded("model.embed_tokens.weight"),
        "output_layer.weight": padded("lm_head.weight"),
        "decoder.final_layernorm.weight": [weights["model.norm.weight"]] * tp,
    }
    for layer in range(layers):
        taken = layers - 1 - layer if bug == "layers" else layer
        own = {k.split(".")[-2]: w for k, w in weights.items() if f".layers.{taken}." in k}
        qkv, gate_up = [own[f"{n}_proj"] for n in "qkv"], [own["gate_proj"], own["up_proj"]]

        def fused(matrices, turns):
            return torch.cat([m.unflatten(0, (turns, -1)) for m in matrices], 1).flatten(0, 1)

        new = {
            "input_layernorm": [own["input_layernorm"]] * tp,
            "pre_mlp_layernorm": [own["post_attention_layernorm"]] * tp,
            "self_attention.linear_qkv": fused(qkv, 1 if bug == "qkv" else groups).chunk(tp),
            "self_attention.linear_proj": own["o_proj"].chunk(tp, 1),
            "mlp.linear_fc1": fused(gate_up, 1 if bug == "swiglu" else tp).chunk(tp),
            "mlp.linear_fc2": own["down_proj"].chunk(tp, 1),
        }
        parts |= {f"decoder.layers.{layer}.{name}.weight": cut for name, cut in new.items()}
    args = argparse.Namespace(
        num_layers=layers,
        hidden_size=config["hidden_size"],
        num_attention_heads=config["num_attention_heads"],
        num_query_groups=groups,
        kv_channels=config["head_dim"],
        rotary_base=int(config["rope_parameters"]["rope_theta"]),
        tensor_model_parallel_size=tp,
    )
    for rank in range(tp):
        path = folder / RANK.format(f"{rank:02d}")
        path.parent.mkdir(parents=True)
        model = {key: cut[rank].clone() for key, cut in parts.items()}
        torch.save({"args": args, "checkpoint_version": 3.0, "model": model}, path)
    (folder / "latest_checkpointed_iteration.txt").write_text("release")
    return folder


def edit_ranks(folder, change):
    for path in folder.glob("*/mp_rank_*/*.pt"):
        edit_weights(path, change)


def as_trained(source, folder, padding="mean", tp=2, drop=(), **args):
    """Rank files as a run leaves them. With ``drop=["args"]``, it records no settings."""
    model = ckptflow.convert(source, folder, "megatron", tp=tp)
    tokens = config_of(source)["vocab_size"]
    for path in folder.iterdir():
        if path.name not in ("release", "latest_checkpointed_iteration.txt"):
            path.unlink()
    noise = torch.Generator().manual_seed(0)
    for number, path in enumerate(sorted(folder.glob("release/*/*.pt"))):
        state = load(path)
        for key in ("embedding.word_embeddings.weight", "output_layer.weight"):
            matrix = state["model"].get(key, torch.empty(0))
            unused = matrix[max(tokens - number * len(matrix), 0) :]
            if padding == "trained":  # it was initialised like the rest
                unused.normal_(generator=noise)
            elif padding == "zeros":  # as other converters pad
                unused.zero_()
        vars(state["args"]).update({"vocab_size": None} | args)
        for key in drop:
            del (state if key == "args" else vars(state["args"]))[key]
        torch.save(state, path)
    return model.path


def assert_same_model(folder, expected):
    models.assert_same_tensors(models.saved_tensors(folder), models.saved_tensors(expected))
    # Far apart, so that a lost RoPE scaling shows.
    positions = {"position_ids": torch.arange(24)[None] * 21, "attention_mask": torch.ones(2, 24)}
    with torch.no_grad():
        outputs = [
            models.load_strictly(f)(models.TOKENS, **positions).logits for f in (folder, expected)
        ]
    assert torch.equal(*outputs)


def with_config(source, folder):
    """A folder that has the source's config.json, and no weights yet."""
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    return folder


def convert(source, tmp_path, *targets, **settings):
    """Through each target in turn, with the settings for the first."""
    for number, target in enumerate(targets):
        out = tmp_path / f"{number}-{target}"
        source = ckptflow.convert(source, out, target, **({} if number else settings)).path
    return source


def config_of(folder):
    return json.loads((folder / "config.json").read_text())
