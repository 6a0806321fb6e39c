"""A HybridModel that gives attention and the MLP a layer each, and the GPTModel that it is."""

import re

from ckptflow.families import Decoder, registry
from ckptflow.model.mappings import Args
from ckptflow.model.rule import TEXT
from ckptflow.tensors.recipes import Tensor

_LAYER = re.compile(r"(decoder|mtp\.layers\.\d+\.transformer_layer)\.layers\.(\d{1,5})\.(.*)")
_GPT_LAYER = re.compile(
    r"(?:decoder\.layers\.(\d+)|(mtp\.layers\.\d+)\.(?:transformer_layer|mtp_model_layer))\.(.*)"
)
_OF_AN_MLP = ("mlp.", "pre_mlp_")
_STOCK_SPEC = ("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec")


def as_gpt_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename a HybridModel's tensors to a GPTModel's: layers 2n and 2n + 1 become layer n.

    Unless attention and MLP layers alternate, the keys stay as they are, to be refused later.
    """
    matches = {key: match for key in tensors if (match := _LAYER.fullmatch(key))}
    for match in matches.values():
        _module, number, name = match.groups()
        is_odd_layer = int(number) % 2 == 1
        if is_odd_layer != name.startswith(_OF_AN_MLP):
            return tensors
    names = {key: _gpt_key(*match.groups()) for key, match in matches.items()}
    names["decoder.final_norm.weight"] = "decoder.final_layernorm.weight"
    renamed = {names.get(key, key): tensor for key, tensor in tensors.items()}
    return renamed if len(renamed) == len(tensors) else tensors


def _gpt_key(module: str, number: str, name: str) -> str:
    """Return the GPTModel's key for a HybridModel's ``{module}.layers.{number}.{name}``."""
    if module == "decoder":
        return f"decoder.layers.{int(number) // 2}.{name}"
    return f"{module}.{name}"  # an MTP module has one pair of layers, which needs no number


def as_hybrid_key(key: str) -> str:
    """Return the HybridModel's key for a GPTModel's."""
    match = _GPT_LAYER.fullmatch(key)
    if not match:
        return key.replace("decoder.final_layernorm.", "decoder.final_norm.")
    number, mtp_layer, name = match.groups()
    position = int(name.startswith(_OF_AN_MLP))
    if mtp_layer:
        return f"{mtp_layer}.mtp_model_layer.layers.{position}.{name}"
    return f"decoder.layers.{2 * int(number) + position}.{name}"


def write_pattern(arch: Decoder, stage_layers: tuple[int, ...]) -> str:
    """Return the ``hybrid_layer_pattern`` of the text model, with a bar between stages."""
    layers = iter(arch.components[TEXT].layers)
    return "|".join(
        "".join(block.megatron.hybrid_symbol for _ in range(count) for block in next(layers))
        for count in stage_layers
    )


def _symbols_after(norm_module: str) -> str:
    """Return a regex for the hybrid pattern's character of any block that follows this norm."""
    mappings = (block.megatron for block in registry.block_classes())
    symbols = (
        mapping.hybrid_symbol
        for mapping in mappings
        if mapping.input_norm and mapping.input_norm.module == norm_module
    )
    return f"[{re.escape(''.join(symbols))}]"


def as_gpt_args(args: Args) -> Args:
    """Restate a HybridModel's args as a GPTModel's, if attention and MLP layers alternate.

    With any other layer pattern the args are returned unchanged, and the pattern is refused later.
    """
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
    if type(windows) is int and windows > 0:  # this period counts attention and MLP layers
        windows = [(number + 1) % windows != 0 for number in range(len(symbols))]
    restated = {
        "num_layers": len(layers),
        "window_attn_skip_freq": windows[0::2] if isinstance(windows, list) else windows,
        "spec": None if spec in (_STOCK_SPEC, list(_STOCK_SPEC)) else spec,
        "mtp_num_layers": len(re.findall("/[^/]", pattern)) or args.get("mtp_num_layers"),
        **dict.fromkeys(("hybrid_layer_pattern", "hybrid_override_pattern", "is_hybrid_model")),
    }
    return args | restated | _write_layer_masks(layers, args)


def _write_layer_masks(layers: list[str], args: Args) -> Args:
    """Return the arguments by which a GPTModel would say which layers have each block.

    ``layers`` has two characters of the hybrid pattern for each layer: its attention and its MLP.
    """
    masks: Args = {}
    for block in registry.block_classes():
        mapping = block.megatron
        if not mapping.hybrid_symbol:
            continue
        mask = [int(mapping.hybrid_symbol in layer) for layer in layers]
        if mapping.layer_mask_arg:
            masks[mapping.layer_mask_arg] = mask
        if any(mask):
            masks |= {key: args.get(key) or value for key, value in mapping.switch.items()}
    return masks
