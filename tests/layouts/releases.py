"""Folders as Meta releases them, built with torch alone."""

import torch

from tests import models
from tests.layouts.common import write_json

_LAYER = {
    "self_attn.q_proj": ("attention.wq", 0),
    "self_attn.k_proj": ("attention.wk", 0),
    "self_attn.v_proj": ("attention.wv", 0),
    "self_attn.o_proj": ("attention.wo", 1),
    "mlp.gate_proj": ("feed_forward.w1", 0),
    "mlp.down_proj": ("feed_forward.w2", 1),
    "mlp.up_proj": ("feed_forward.w3", 0),
    "input_layernorm": ("attention_norm", None),
    "post_attention_layernorm": ("ffn_norm", None),
}
_COMMON = {"dim": 96, "n_layers": 4, "n_heads": 12, "multiple_of": 168}
# generation -> changes to the tiny model, params.json, the embedding's split axis
GENERATIONS = {
    "llama_1": (
        {"num_key_value_heads": 12, "rope_theta": 1e4, "rms_norm_eps": 1e-6},
        {"norm_eps": 1e-6, "vocab_size": -1},
        1,
    ),
    "code_llama": (
        {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
        {"norm_eps": 1e-5, "n_kv_heads": 4, "rope_theta": 1000000, "ffn_dim_multiplier": 1.0},
        1,
    ),
    "llama_3": (
        {"rope_theta": 5e5, "rms_norm_eps": 1e-5},
        {"norm_eps": 1e-5, "n_kv_heads": 4, "rope_theta": 5e5, "vocab_size": 116},
        0,
    ),
}


def in_pairs(weight, head_dim):
    """Row i of each half of a head comes to lie beside row i of the other."""
    order = [i // 2 + i % 2 * head_dim // 2 for i in range(head_dim)]
    return weight.unflatten(0, (-1, head_dim))[:, order].flatten(0, 1)


def meta_tensors(model, embedding_axis=0):
    """Each of Meta's keys, with its whole tensor and its split axis."""
    state = model.state_dict()
    found = {
        "tok_embeddings.weight": (state["model.embed_tokens.weight"], embedding_axis),
        "norm.weight": (state["model.norm.weight"], None),
        "output.weight": (state["lm_head.weight"], 0),
    }
    for layer in range(model.config.num_hidden_layers):
        for theirs, (ours, axis) in _LAYER.items():
            if (tensor := state.get(f"model.layers.{layer}.{theirs}.weight")) is not None:
                rotated = ours.endswith(("wq", "wk"))
                tensor = in_pairs(tensor, model.config.head_dim) if rotated else tensor
                found[f"layers.{layer}.{ours}.weight"] = (tensor, axis)
    return found


def whole(model):
    return {key: tensor for key, (tensor, _) in meta_tensors(model).items()}


def _in_one_storage(tensors):
    storage = torch.cat([tensor.flatten() for tensor in tensors.values()])
    views = storage.split([tensor.numel() for tensor in tensors.values()])
    return {key: view.view(tensors[key].shape) for key, view in zip(tensors, views, strict=True)}


def release(folder, generation, shards=2, **more_params):
    """Write a release, and return the transformers model that it holds."""
    changes, params, embedding_axis = GENERATIONS[generation]
    model = models.decoder("llama", **changes)
    folder.mkdir(parents=True)
    write_json(folder / "params.json", _COMMON | params | more_params)
    for rank in range(shards):
        # Uncloned chunks keep their strides, so the files hold views too.
        tensors = {
            key: tensor if axis is None else tensor.chunk(shards, axis)[rank]
            for key, (tensor, axis) in meta_tensors(model, embedding_axis).items()
        }
        if generation == "llama_1":
            tensors = _in_one_storage(tensors)
            tensors["layers.0.attention.inner_attention.rope.freqs"] = torch.ones(4)
        if generation != "llama_3":
            tensors["rope.freqs"] = torch.ones(4)
        torch.save(tensors, folder / f"consolidated.{rank:02d}.pth")
    return model
