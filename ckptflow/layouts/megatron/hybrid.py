"""Megatron's HybridModel, in which each layer is one block.

Where attention and an MLP alternate, each pair is read as one layer of a GPTModel.
"""

import re
from collections.abc import Iterable

from ckptflow.families import Decoder, registry
from ckptflow.families.decoder import MTP
from ckptflow.model.block import Block
from ckptflow.model.mappings import Args
from ckptflow.model.rule import TEXT
from ckptflow.tensors.recipes import Tensor

_LAYER = re.compile(r"(decoder|mtp\.layers\.\d+\.transformer_layer)\.layers\.(\d{1,5})\.(.*)")
_GPT_LAYER = re.compile(
    r"(?:decoder\.layers\.(\d+)|(mtp\.layers\.\d+)\.(?:transformer_layer|mtp_model_layer))\.(.*)"
)
_OF_AN_MLP = ("mlp.", "pre_mlp_", "mlp_hyper_connection.")
# With hyper-connections, a HybridModel wraps each block. A GPTModel has these two in each layer.
_INNER, _CONNECTION = "inner_layer.", "hyper_connection."
_GPT_CONNECTIONS = (f"self_attention_{_CONNECTION}", f"mlp_{_CONNECTION}")
_STOCK_SPEC = ("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec")


def is_needed(arch: Decoder) -> bool:
    """Return whether the model has a block that a GPTModel cannot have."""
    mappings = (block.megatron for block in arch.family.blocks)
    return is_unpaired(arch) or any(mapping.needs_hybrid_pairs for mapping in mappings)


def is_unpaired(arch: Decoder) -> bool:
    """Return whether each of the model's layers is one block, as with Mamba."""
    return any(block.megatron.needs_hybrid_model for block in arch.family.blocks)


def has_unpaired_layers(keys: Iterable[object], args: Args) -> bool:
    """Return whether a checkpoint's keys or args show a block that a GPTModel cannot have."""
    mappings = [block.megatron for block in registry.block_classes()]
    mappings = [mapping for mapping in mappings if mapping.needs_hybrid_model]
    markers = tuple(f".{mapping.marker}" for mapping in mappings)
    is_selected = any(mapping.is_selected(args) for mapping in mappings)
    return is_selected or any(str(key).endswith(markers) for key in keys)


def as_gpt_tensors(tensors: dict[str, Tensor], is_unpaired: bool) -> dict[str, Tensor]:
    """Rename a HybridModel's tensors to a GPTModel's: layers 2n and 2n + 1 become layer n.

    With ``is_unpaired``, only MTP's layers are joined so. Unless attention and an MLP alternate in
    the layers to be joined, the keys stay as they are, to be refused later.
    """
    to_join = (key for key in tensors if key.startswith("mtp.") or not is_unpaired)
    names = {}
    for match in filter(None, map(_LAYER.fullmatch, to_join)):
        module, number, name = match.groups()
        position, name = int(number) % 2, name.removeprefix(_INNER)
        if name.startswith(_CONNECTION):
            name = _GPT_CONNECTIONS[position] + name.removeprefix(_CONNECTION)
        if position != name.startswith(_OF_AN_MLP):
            return tensors
        names[match.string] = _gpt_key(module, number, name)
    names["decoder.final_norm.weight"] = "decoder.final_layernorm.weight"
    renamed = {names.get(key, key): tensor for key, tensor in tensors.items()}
    return renamed if len(renamed) == len(tensors) else tensors


def _gpt_key(module: str, number: str, name: str) -> str:
    """Return the GPTModel's key for a HybridModel's ``{module}.layers.{number}.{name}``."""
    if module == "decoder":
        return f"decoder.layers.{int(number) // 2}.{name}"
    return f"{module}.{name}"  # an MTP module has one pair of layers, which needs no number


def as_hybrid_key(key: str, is_unpaired: bool, is_wrapped: bool) -> str:
    """Return the HybridModel's key for a GPTModel's.

    With ``is_unpaired``, no layer is to be parted. ``is_wrapped`` is for hyper-connections.
    """
    match = _GPT_LAYER.fullmatch(key)
    if not match:
        return key.replace("decoder.final_layernorm.", "decoder.final_norm.")
    number, mtp_layer, name = match.groups()
    position = int(name.startswith(_OF_AN_MLP))
    if name.startswith(_GPT_CONNECTIONS):
        name = _CONNECTION + name.removeprefix(_GPT_CONNECTIONS[position])
    elif is_wrapped:
        name = _INNER + name
    if mtp_layer:
        return f"{mtp_layer}.mtp_model_layer.layers.{position}.{name}"
    return key if is_unpaired else f"decoder.layers.{2 * int(number) + position}.{name}"


def write_pattern(arch: Decoder, stage_layers: tuple[int, ...]) -> str:
    """Return the ``hybrid_layer_pattern`` of the text model, with a bar between stages."""
    layers = iter(arch.components[TEXT].layers)
    return "|".join(
        "".join(_write_symbols(next(layers)) for _ in range(count)) for count in stage_layers
    )


def _write_symbols(blocks: Iterable[Block]) -> str:
    return "".join(block.megatron.hybrid_symbol_of(block) for block in blocks)


def write_args(arch: Decoder, stage_layers: tuple[int, ...]) -> Args:
    """Return the arguments that list the blocks of each stage, and then of each MTP layer."""
    patterns = [write_pattern(arch, stage_layers or (arch.num_layers,))]
    for _projection, *blocks in arch.components[MTP].layers if arch.mtp_layers else ():
        patterns.append(_write_symbols(blocks))
    layers = len(patterns[0].replace("|", ""))
    return {"hybrid_layer_pattern": "/".join(patterns), "num_layers": layers}


def measure_pattern(layers: list[set[str]]) -> str:
    """Return the letter of each layer's block, given each layer's keys."""
    mappings = [block.megatron for block in registry.block_classes()]
    return "".join(
        next((mapping.hybrid_symbol for mapping in mappings if mapping.marker in keys), "?")
        for keys in layers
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
        mask = [int(any(symbol in layer for symbol in mapping.hybrid_symbol)) for layer in layers]
        if mapping.layer_mask_arg:
            masks[mapping.layer_mask_arg] = mask
        if any(mask):
            masks |= {key: args.get(key) or value for key, value in mapping.switch.items()}
    return masks
