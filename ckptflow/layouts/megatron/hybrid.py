"""Reads a HybridModel that gives attention and the MLP a layer each, as the GPTModel that it is."""

import re
from typing import Any

from ckptflow.tensors.recipes import Tensor

_LAYER = re.compile(r"(decoder|mtp\.layers\.\d+\.transformer_layer)\.layers\.(\d{1,5})\.(.*)")
# Attention, latent attention or a delta net, then an MLP or experts; no stage ends between them.
_PAIRS = re.compile(r"(\|*[*+G][-E])+\|*")
_STOCK_SPEC = ("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec")


def as_gpt_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Any other arrangement stays as it is, and is refused by its keys."""
    matches = {key: match for key in tensors if (match := _LAYER.fullmatch(key))}
    in_turn = (int(m[2]) % 2 == m[3].startswith(("mlp.", "pre_mlp_")) for m in matches.values())
    if not all(in_turn):
        return tensors
    names = {key: _joined(*match.groups()) for key, match in matches.items()}
    names["decoder.final_norm.weight"] = "decoder.final_layernorm.weight"
    renamed = {names.get(key, key): tensor for key, tensor in tensors.items()}
    return renamed if len(renamed) == len(tensors) else tensors


def _joined(stack: str, number: str, rest: str) -> str:
    return f"decoder.layers.{int(number) // 2}.{rest}" if stack == "decoder" else f"{stack}.{rest}"


def as_gpt_args(args: dict[str, Any]) -> dict[str, Any]:
    """Any other pattern stays, and is refused by name."""
    pattern = args.get("hybrid_layer_pattern") or args.get("hybrid_override_pattern")
    if not isinstance(pattern, str) or not _PAIRS.fullmatch(main := pattern.partition("/")[0]):
        return args
    letters, windows = main.replace("|", ""), args.get("window_attn_skip_freq")
    if type(windows) is int and windows > 0:  # it counts both halves of a layer
        windows = [(number + 1) % windows != 0 for number in range(len(letters))]
    spec = args.get("spec")
    return args | {
        "num_layers": len(letters) // 2,
        "linear_attention_freq": [int(letter == "G") for letter in letters[0::2]],
        "moe_layer_freq": [int(letter == "E") for letter in letters[1::2]],
        "window_attn_skip_freq": windows[0::2] if isinstance(windows, list) else windows,
        "experimental_attention_variant": args.get("experimental_attention_variant")
        or ("gdn" if "G" in letters else None),
        "spec": None if spec in (_STOCK_SPEC, list(_STOCK_SPEC)) else spec,
        "mtp_num_layers": pattern.count("/") or args.get("mtp_num_layers"),
        **dict.fromkeys(("hybrid_layer_pattern", "hybrid_override_pattern", "is_hybrid_model")),
    }
