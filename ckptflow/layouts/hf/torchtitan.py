"""torchtitan's Llama and Qwen3, in the names of each of its releases, as Hugging Face has them."""

import re
from typing import Any

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.layouts.checkpoint import missing_settings_message
from ckptflow.model.settings import Settings
from ckptflow.tensors.recipes import Tensor, concat, narrow, rotary, select

Tensors = dict[str, Tensor]
_OUTER = {
    "tok_embeddings.weight": "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    "lm_head.weight": "lm_head.weight",  # from 0.3
    "freqs_cis": "freqs_cis",  # a buffer of early releases
}
# A module, and those of Hugging Face that it holds.
_LAYER = {
    "attention_norm": ["input_layernorm"],
    "ffn_norm": ["post_attention_layernorm"],
    **{f"attention.w{n}": [f"self_attn.{n}_proj"] for n in "qkvo"},
    **{f"attention.{n}_norm": [f"self_attn.{n}_norm"] for n in "qk"},
    "feed_forward.w1": ["mlp.gate_proj"],
    "feed_forward.w3": ["mlp.up_proj"],
    "feed_forward.w2": ["mlp.down_proj"],
    **{f"attention.qkv_linear.w{n}": [f"self_attn.{n}_proj"] for n in "qkv"},  # 0.3
    "attention.qkv_linear.wqkv": [f"self_attn.{n}_proj" for n in "qkv"],  # 0.4
    "feed_forward.w13": ["mlp.gate_proj", "mlp.up_proj"],
}
_IN_A_LAYER = re.compile(r"layers\.(\d+)\.(.+)\.weight")
_OUTPUT_PROJECTION = "layers.0.attention.wo.weight"
_ONLY_IN_ITS_CODE = ("num_heads", "norm_eps", "rope_theta", "rope_type")


def has_torchtitan_names(tensors: Tensors) -> bool:
    """Its other models have tensors besides, and other rotary orders. They keep their names."""
    layers = (_IN_A_LAYER.fullmatch(key) for key in tensors if key not in _OUTER)
    return _OUTPUT_PROJECTION in tensors and all(m and m[2] in _LAYER for m in layers)


def as_hugging_face(
    tensors: Tensors, config: dict[str, Any], known: Settings, path: str, notes: list[str]
) -> tuple[Tensors, Settings]:
    """The tensors, and ``known`` with the model's type."""
    model_type = "qwen3" if "layers.0.attention.q_norm.weight" in tensors else "llama"
    if (said := config.get("model_type") or known.get("model_type", model_type)) != model_type:
        raise CkptflowError(
            f"{path} is torchtitan's {model_type}, but is said to be {said!s:.40}. "
            "Check source.base and model.*."
        )
    if not config and (
        lacking := [setting for setting in _ONLY_IN_ITS_CODE if setting not in known]
    ):
        raise CkptflowError(
            f"{missing_settings_message(path, lacking, {})} torchtitan keeps these in its Python code; "
            "model.rope_type is default, or llama3 with a model.rope_factor."
        )
    heads = config.get("num_attention_heads", known.get("num_heads"))
    q_size = (tensors[_OUTPUT_PROJECTION].shape or (0,))[-1]
    if type(heads) is not int or not 0 < heads <= q_size or q_size % (2 * heads):
        raise CkptflowError(
            f"{path} has {q_size} query rows, which {heads!r:.40} heads cannot share. "
            "Check source.base and model.num_heads."
        )
    limits.enforce("The number of heads", heads, limits.REPEATS)
    renamed = _renamed(tensors, heads, q_size // heads, path)
    notes.append(f"Read torchtitan's names as those of {model_type}.")
    if model_type == "llama":  # whose RoPE turns adjacent pairs; its Qwen3 turns two halves
        renamed |= _in_halves(renamed, q_size // heads)
        if not config and known["rope_type"] != "llama3":
            notes.append("Took no Llama 3 RoPE scaling, which torchtitan's own Llama recipes have.")
    return renamed, known | {"model_type": model_type}


def _renamed(tensors: Tensors, heads: int, head_dim: int, path: str) -> Tensors:
    renamed: Tensors = {}
    for key, tensor in tensors.items():
        if match := _IN_A_LAYER.fullmatch(key):
            names = [f"model.layers.{match[1]}.{module}.weight" for module in _LAYER[match[2]]]
        else:
            names = [_OUTER[key]]
        parts = [tensor]
        if key.endswith("wqkv.weight"):
            parts = _q_k_v(tensor, heads, head_dim)
        elif key.endswith("w13.weight"):
            is_stack = len(tensor.shape) == 3 and tensor.shape[0] == 2
            parts = [select(tensor, 0), select(tensor, 1)] if is_stack else []
        if not parts or not renamed.keys().isdisjoint(names):
            raise CkptflowError(
                f"{path}: {key}, of shape {list(tensor.shape)}, does not fit torchtitan's model "
                f"with {heads} heads. Check source.base and model.num_heads."
            )
        renamed.update(zip(names, parts, strict=True))
    return renamed


def _q_k_v(fused: Tensor, heads: int, head_dim: int) -> list[Tensor]:
    """Each KV head follows its own query heads. Nothing, if the shape does not allow that."""
    height = fused.shape[0] if len(fused.shape) == 2 else 0
    groups, rest = divmod(height - heads * head_dim, 2 * head_dim)
    if rest or groups < 1 or heads % groups:
        return []
    group, queries = height // groups, heads // groups * head_dim
    bounds = [(0, queries), (queries, queries + head_dim), (queries + head_dim, group)]
    return [
        concat([narrow(fused, 0, at + start, at + stop) for at in range(0, height, group)])
        for start, stop in bounds
    ]


def _in_halves(tensors: Tensors, head_dim: int) -> Tensors:
    return {
        key: rotary(tensor, head_dim, to_halves=True)
        for key, tensor in tensors.items()
        if key.endswith(("q_proj.weight", "k_proj.weight"))
    }
