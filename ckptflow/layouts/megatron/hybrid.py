"""Reads a HybridModel that gives attention and the MLP a layer each, as the GPTModel that it is."""

import re

from ckptflow.families import registry
from ckptflow.model.mappings import Args
from ckptflow.tensors.recipes import Tensor

_LAYER = re.compile(r"(decoder|mtp\.layers\.\d+\.transformer_layer)\.layers\.(\d{1,5})\.(.*)")
_STOCK_SPEC = ("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec")


def as_gpt_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Join each pair of layers into one. Any other arrangement stays, to be refused later."""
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


def _symbols_after(norm_module: str) -> str:
    """Return a regular expression for the symbol of any block that follows this norm."""
    mappings = (block.megatron for block in registry.block_classes())
    symbols = (
        m.hybrid_symbol for m in mappings if m.input_norm and m.input_norm.module == norm_module
    )
    return f"[{re.escape(''.join(symbols))}]"


def as_gpt_args(args: Args) -> Args:
    """Restate a pattern of attention and MLP in turn. Any other stays, and is refused by name."""
    pattern = args.get("hybrid_layer_pattern") or args.get("hybrid_override_pattern")
    if not isinstance(pattern, str):
        return args
    main_pattern = pattern.partition("/")[0]  # MTP's layers follow the slashes
    pair = _symbols_after("input_layernorm") + _symbols_after("pre_mlp_layernorm")
    if not re.fullmatch(rf"(\|*{pair})+\|*", main_pattern):  # no stage may end within a pair
        return args
    symbols = main_pattern.replace("|", "")
    layers = [symbols[start : start + 2] for start in range(0, len(symbols), 2)]
    windows, spec = args.get("window_attn_skip_freq"), args.get("spec")
    if type(windows) is int and windows > 0:  # it counts both halves of a layer
        windows = [(number + 1) % windows != 0 for number in range(len(symbols))]
    restated = {
        "num_layers": len(layers),
        "window_attn_skip_freq": windows[0::2] if isinstance(windows, list) else windows,
        "spec": None if spec in (_STOCK_SPEC, list(_STOCK_SPEC)) else spec,
        "mtp_num_layers": pattern.count("/") or args.get("mtp_num_layers"),
        **dict.fromkeys(("hybrid_layer_pattern", "hybrid_override_pattern", "is_hybrid_model")),
    }
    return args | restated | _write_layer_masks(layers, args)


def _write_layer_masks(layers: list[str], args: Args) -> Args:
    """Return the arguments by which a GPTModel would say which layers have each block."""
    masks: Args = {}
    for block in registry.block_classes():
        mapping = block.megatron
        if not (mapping.layer_mask_arg and mapping.hybrid_symbol):
            continue
        masks[mapping.layer_mask_arg] = [int(mapping.hybrid_symbol in layer) for layer in layers]
        if any(masks[mapping.layer_mask_arg]):
            masks |= {key: args.get(key) or value for key, value in mapping.switch.items()}
    return masks
