"""Maps the tensor names of torchtitan's Llama and Qwen3, in any release, to Hugging Face's."""

import re
from typing import Any

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.layouts.checkpoint import missing_settings_message
from ckptflow.model.settings import Settings
from ckptflow.tensors.operations import concat, narrow, rotary, select
from ckptflow.tensors.recipes import Tensor

Tensors = dict[str, Tensor]
_TOP_LEVEL_NAMES = {
    "tok_embeddings.weight": "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    "lm_head.weight": "lm_head.weight",  # from 0.3
    "freqs_cis": "freqs_cis",  # a buffer of early releases
}
# Each torchtitan module, and the Hugging Face modules that it is made of.
_LAYER_MODULES = {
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
_LAYER_WEIGHT = re.compile(r"layers\.(\d+)\.(.+)\.weight")
_OUTPUT_PROJECTION = "layers.0.attention.wo.weight"
_UNSAVED_SETTINGS = ("num_heads", "norm_eps", "rope_theta", "rope_type")


def has_torchtitan_names(tensors: Tensors) -> bool:
    """Return whether the tensors are exactly those of torchtitan's Llama or Qwen3.

    Its other models have further tensors and other RoPE orders, so they keep their names.
    """
    if _OUTPUT_PROJECTION not in tensors:
        return False
    matches = (_LAYER_WEIGHT.fullmatch(key) for key in tensors if key not in _TOP_LEVEL_NAMES)
    return all(match and match[2] in _LAYER_MODULES for match in matches)


def convert_to_hugging_face(
    tensors: Tensors, config: dict[str, Any], known: Settings, path: str, notes: list[str]
) -> tuple[Tensors, Settings]:
    """Return the tensors with Hugging Face's names and RoPE order, and the updated settings.

    ``known`` has the settings from outside the weight files: the user's, the base model's and
    ckptflow.json's. The result is ``known`` with ``model_type`` added.
    """
    model_type = "qwen3" if "layers.0.attention.q_norm.weight" in tensors else "llama"
    configured_type = config.get("model_type") or known.get("model_type", model_type)
    if configured_type != model_type:
        raise CkptflowError(
            f"{path} is torchtitan's {model_type}, but is said to be {configured_type!s:.40}. "
            "Check source.base and model.*."
        )
    missing = [setting for setting in _UNSAVED_SETTINGS if setting not in known]
    if missing and not config:
        raise CkptflowError(
            f"{missing_settings_message(path, missing, {})} torchtitan keeps these in its Python "
            "code; model.rope_type is default, or llama3 with a model.rope_factor."
        )
    heads = config.get("num_attention_heads", known.get("num_heads"))
    output_shape = tensors[_OUTPUT_PROJECTION].shape
    q_size = output_shape[-1] if output_shape else 0
    if type(heads) is not int or not 0 < heads <= q_size or q_size % (2 * heads):
        raise CkptflowError(
            f"{path} has {q_size} query rows, which {heads!r:.40} heads cannot share. "
            "Check source.base and model.num_heads."
        )
    limits.enforce("The number of heads", heads, limits.REPEATS)
    head_dim = q_size // heads
    renamed = _rename_tensors(tensors, heads, head_dim, path)
    notes.append(f"Read torchtitan's names as those of {model_type}.")
    if model_type == "llama":  # its RoPE rotates adjacent pairs, and Qwen3's rotates two halves
        renamed |= _reorder_rope_rows(renamed, head_dim)
        if not config and known["rope_type"] != "llama3":
            notes.append("Took no Llama 3 RoPE scaling, which torchtitan's own Llama recipes have.")
    return renamed, known | {"model_type": model_type}


def _rename_tensors(tensors: Tensors, heads: int, head_dim: int, path: str) -> Tensors:
    """Rename the tensors, splitting the fused QKV and gate/up projections."""
    renamed: Tensors = {}
    for key, tensor in tensors.items():
        if match := _LAYER_WEIGHT.fullmatch(key):
            layer, module = match.groups()
            names = [
                f"model.layers.{layer}.{hf_module}.weight" for hf_module in _LAYER_MODULES[module]
            ]
        else:
            names = [_TOP_LEVEL_NAMES[key]]
        parts = [tensor]
        if key.endswith("wqkv.weight"):
            parts = _split_qkv(tensor, heads, head_dim)
        elif key.endswith("w13.weight"):
            has_gate_and_up = len(tensor.shape) == 3 and tensor.shape[0] == 2
            parts = [select(tensor, 0), select(tensor, 1)] if has_gate_and_up else []
        if not parts or not renamed.keys().isdisjoint(names):
            raise CkptflowError(
                f"{path}: {key}, of shape {list(tensor.shape)}, does not fit torchtitan's model "
                f"with {heads} heads. Check source.base and model.num_heads."
            )
        renamed.update(zip(names, parts, strict=True))
    return renamed


def _split_qkv(fused: Tensor, heads: int, head_dim: int) -> list[Tensor]:
    """Split a fused QKV weight, or return an empty list if its shape does not fit.

    In the fused weight, each KV head follows its own query heads.
    """
    rows = fused.shape[0] if len(fused.shape) == 2 else 0
    kv_heads, remainder = divmod(rows - heads * head_dim, 2 * head_dim)
    if remainder or kv_heads < 1 or heads % kv_heads:
        return []
    group_rows = rows // kv_heads
    q_rows = heads // kv_heads * head_dim
    bounds = [(0, q_rows), (q_rows, q_rows + head_dim), (q_rows + head_dim, group_rows)]
    return [
        concat(
            [
                narrow(fused, 0, group_start + start, group_start + stop)
                for group_start in range(0, rows, group_rows)
            ]
        )
        for start, stop in bounds
    ]


def _reorder_rope_rows(tensors: Tensors, head_dim: int) -> Tensors:
    """Return the Q and K weights, reordered from RoPE's adjacent pairs to its two halves."""
    return {
        key: rotary(tensor, head_dim, to_halves=True)
        for key, tensor in tensors.items()
        if key.endswith(("q_proj.weight", "k_proj.weight"))
    }
