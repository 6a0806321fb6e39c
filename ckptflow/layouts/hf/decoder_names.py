"""A decoder's tensors in transformers: their usual keys, and the others that it also loads."""

import re
from collections.abc import Collection
from dataclasses import replace

from ckptflow.base import limits
from ckptflow.families.decoder import MTP, OUTER_BLOCKS, Decoder
from ckptflow.families.family import Family
from ckptflow.model.block import Block
from ckptflow.model.rule import (
    TEXT,
    Rule,
    Rules,
    ShortTable,
    Table,
    as_rules,
    in_component,
    limit_to_block,
)
from ckptflow.tensors.operations import concat, narrow, select, transpose
from ckptflow.tensors.recipes import Tensor

Tensors = dict[str, Tensor]
# A layer stores these keys before any others. The order is a part of the released bytes.
_LLAMA_STYLE_KEY = re.compile(r"(input|post_attention)_layernorm\.|self_attn\.[qkvo]_[pn]|mlp\.")
_LAYER_NUMBER = re.compile(r"model\.(?:language_model\.)?layers\.(\d{1,9})\.")
_SHARED_EXPERTS = re.compile(r"\.shared_(experts|mlp)\.")
_STACKED_EXPERTS = re.compile(r"((?:\w+\.)?layers\.\d+\.)\w+\.experts\.(gate_up|up|down)_proj")


def _block_rules(blocks: Collection[type[Block]], overrides: Table, component: str) -> Rules:
    """Return the blocks' usual Hugging Face keys, each with the rule for what it stores.

    A key is left out if ``overrides``, a family's own keys, store the same logical tensor.
    ``component`` is the part of the model that the blocks are in, such as ``text`` or ``mtp``.
    """
    overridden_tensors = {name for rule in overrides.values() for name in rule.names}
    rules = []
    for block in blocks:
        for hf_key, rule in limit_to_block(block, as_rules(block.hf.tensors), component):
            if overridden_tensors.isdisjoint(rule.names):
                rules.append((hf_key, rule))
    return rules


def layer_rules(family: Family, prefix: str, component: str) -> Rules:
    """Return the key rules of one layer, under ``prefix``, with Llama's keys first."""
    overrides = in_component(component, family.tensor_names)
    rules = _block_rules(family.blocks, overrides, component)
    rules.sort(key=lambda key_and_rule: not _LLAMA_STYLE_KEY.match(key_and_rule[0]))
    return [(prefix + key, rule) for key, rule in (*rules, *overrides.items())]


def _text_rules(family: Family) -> Rules:
    """Return the rules for all but the MTP layers."""
    overrides = as_rules(family.outer_tensor_names)
    rules = [
        rule
        for component, blocks in OUTER_BLOCKS.items()
        for rule in _block_rules(blocks, overrides, component)
    ]
    rules += _block_rules(family.outer_blocks, overrides, TEXT)
    return rules + list(overrides.items()) + layer_rules(family, family.layer_prefix, TEXT)


def family_table(family: Family) -> Table:
    """Return every key that a model of the family may have, outside its MTP layers."""
    return dict(_text_rules(family))


def list_rules(arch: Decoder, text_tensor_names: ShortTable | None = None) -> Rules:
    """Return the text model's rules. ``text_tensor_names`` adds to the family's, but not in MTP."""
    tensor_names = {**arch.family.tensor_names, **(text_tensor_names or {})}
    rules, mtp = _text_rules(replace(arch.family, tensor_names=tensor_names)), arch.family.mtp
    if mtp is None or not arch.mtp_layers:
        return rules
    if not mtp.block_prefixes:
        rules += layer_rules(arch.family, mtp.layer_prefix, MTP)
    for block, prefix in mtp.block_prefixes.items():
        of_any_block = layer_rules(arch.family, prefix, MTP)
        rules += (
            (key, replace(rule, block=block))
            for key, rule in of_any_block
            if rule.block in (None, block)
        )
    rules += in_component(MTP, mtp.tensors).items()
    if arch.mtp_repeats_vocabulary:
        rules += ((key, Rule(name, repeated_in=MTP)) for key, name in mtp.copies.items())
    return rules


def find_key(name: str, family: Family) -> str:
    """Return the key of a logical tensor that is stored by itself."""
    return next(key for key, rule in family_table(family).items() if rule.names == (name,))


def is_headless(keys: Collection[str], family: Family) -> bool:
    """Return whether the model was saved from its base class, such as ``LlamaModel``."""
    bare_embedding = find_key("embed", family).partition(".")[2]  # without the leading "model."
    has_head = find_key("head", family) in keys or "score.weight" in keys
    return bare_embedding in keys and not has_head


def mtp_keys(
    tensors: Collection[str], num_layers: object, family: Family | None = None
) -> list[str]:
    """Return the keys under MTP's own prefix, and those of MTP layers after the last layer."""
    prefixes = ("mtp.", family.mtp.layer_prefix) if family and family.mtp else ("mtp.",)
    layer_by_key = {key: int(match[1]) for key in tensors if (match := _LAYER_NUMBER.match(key))}
    mtp_layers = {
        number
        for key, number in layer_by_key.items()
        if key.endswith(".eh_proj.weight") and type(num_layers) is int and number >= num_layers
    }
    return [
        key for key in tensors if key.startswith(prefixes) or layer_by_key.get(key) in mtp_layers
    ]


def empty_shared_experts(arch: Decoder) -> dict[str, tuple[int, int]]:
    """Return the keys and shapes that transformers expects even with ``n_shared_experts=0``."""
    family, hidden = arch.family, arch.hidden_size
    keys = (key for mapping in family.config_mappings for key in mapping.keys)
    if arch.settings["shared_ffn_size"] or not any(key.endswith("_shared_experts") for key in keys):
        return {}
    shapes = {"gate": (0, hidden), "up": (0, hidden), "down": (hidden, 0)}
    placed_blocks = arch.components[TEXT].placed_blocks()
    return {
        find_key(f"shared.{name}", family).format(layer=layer): shape
        for layer in (placed.layer for placed in placed_blocks if "router" in placed.block.shapes)
        for name, shape in shapes.items()
    }


def normalize_keys(tensors: Tensors, family: Family, transposed: Collection[str] = ()) -> Tensors:
    """Return the tensors under the family's usual keys.

    ``transposed`` has the keys of stacked experts that are inputs x outputs.
    """
    rules = family_table(family)
    # With n_shared_experts=0, transformers still saves empty shared experts. Drop them.
    tensors = {
        key: tensor
        for key, tensor in tensors.items()
        if tensor.size or not _SHARED_EXPERTS.search(key)
    }
    tensors = _rename(tensors, {key: family.normalize_key(key) for key in tensors})
    for stored, in_memory in family.names_in_memory.items():
        tensors = _as_in_files(tensors, stored, in_memory)
    # transformers also loads a model that was saved without its outer class.
    root = family.layer_prefix.partition(".")[0] + "."
    base_model_modules = tuple({key.split(".")[1] + "." for key in rules if key.startswith(root)})
    tensors = _rename(
        tensors, {key: root + key for key in tensors if key.startswith(base_model_modules)}
    )
    # GPT-NeoX's head is lm_head in memory, and has another key in its files.
    tensors = _rename(tensors, {"lm_head.weight": find_key("head", family)})
    if any(rule.is_for_experts and not rule.stacked for rule in rules.values()):
        return _unstack_experts(tensors, family, transposed)
    return tensors


def _as_in_files(tensors: Tensors, stored: str, in_memory: tuple[str, ...]) -> Tensors:
    """Join the tensors whose keys have the parts ``in_memory`` into one whose key has ``stored``.

    Tensors that do not fit together stay as they are, and are reported later.
    """
    result = dict(tensors)
    for first_key in [key for key in tensors if in_memory[0] in key]:
        stored_key, *keys = (first_key.replace(in_memory[0], part) for part in (stored, *in_memory))
        parts = [tensors[key] for key in keys if key in tensors and tensors[key].shape]
        fit_together = len({(part.dtype, part.shape[1:]) for part in parts}) == 1
        if len(parts) == len(keys) and fit_together and stored_key not in tensors:
            result[stored_key] = concat([result.pop(key) for key in keys])
    return result


def _rename(tensors: Tensors, new_keys: dict[str, str]) -> Tensors:
    """Rename the keys, unless two would become one. The extra tensor is then reported later."""
    renamed = {new_keys.get(key, key): tensor for key, tensor in tensors.items()}
    return renamed if len(renamed) == len(tensors) else tensors


def _unstack_experts(tensors: Tensors, family: Family, transposed: Collection[str]) -> Tensors:
    """Split fused experts, as transformers has them in memory, into a tensor for each expert.

    ``gate_up_proj`` is also split into its gate and up halves.
    """
    key_by_name = {rule.names[0]: key for key, rule in layer_rules(family, "", TEXT)}
    result = dict(tensors)
    for key, fused in tensors.items():
        match = _STACKED_EXPERTS.fullmatch(key)
        if not match or len(fused.shape) != 3:
            continue
        limits.enforce(f"The number of experts in {key}", fused.shape[0], limits.REPEATS)
        limits.enforce("The number of tensors", len(result), limits.TENSORS)
        del result[key]
        layer_prefix, projection = match.groups()
        matrices = projection.split("_")  # gate and up, or one alone
        for expert in range(fused.shape[0]):
            whole = transpose(select(fused, expert)) if key in transposed else select(fused, expert)
            height = whole.shape[0] // len(matrices)
            for number, matrix in enumerate(matrices):
                stop = whole.shape[0] if matrix == matrices[-1] else height
                expert_key = layer_prefix + key_by_name["experts.{expert}." + matrix].format(
                    expert=expert
                )
                result[expert_key] = narrow(whole, 0, number * height, stop)
        router = f"{layer_prefix}mlp.gate.weight"  # its name in memory; the family's key may differ
        if router in result:
            result[layer_prefix + key_by_name["router"]] = result.pop(router)
    return result
