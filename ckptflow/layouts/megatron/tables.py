"""Megatron-Core's keys: each block's own, under the prefix of its layer."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from ckptflow.containers.base import KeyPath
from ckptflow.families import Clip, Decoder
from ckptflow.families.decoder import MTP, OUTER_BLOCKS
from ckptflow.families.family import Family
from ckptflow.families.vision_family import VISION
from ckptflow.layouts.checkpoint import Options
from ckptflow.layouts.table import Entry
from ckptflow.layouts.vision_rules import list_vision_rules
from ckptflow.model.architecture import Architecture
from ckptflow.model.block import Block
from ckptflow.model.mappings import InputNorm
from ckptflow.model.rule import (
    COLUMNS,
    ROWS,
    TEXT,
    Rule,
    Rules,
    Table,
    as_rules,
    in_component,
    limit_to_block,
    with_biases,
    with_prefix,
)
from ckptflow.tensors.recipes import interned

LAYER = "decoder.layers.{layer}."
MTP_LAYER = "mtp.layers.{layer}."
MTP_NAME = "transformer_layer"  # of the layer inside it, except in newer releases' rank files
EXPERT = "mlp.experts.local_experts.{expert}."
EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
FINAL_NORM = "decoder.final_layernorm."
# In torch_dist, the ordinary layer spec saves a local norm under Transformer Engine's name.
TE_NORMS = {
    "input_layernorm": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm": "mlp.linear_fc1.layer_norm_weight",
}


def _norm_key(norm: InputNorm, norms: str | None, renames_local_norms: bool) -> str:
    """Return the key of a block's input norm under the layer spec ``norms``: te or local.

    ``renames_local_norms`` is for torch_dist, which saves local norms under Transformer Engine's
    names.
    """
    if norms == "te" and norm.fused_into:
        return f"{norm.fused_into}.layer_norm_weight"
    if norms == "local" and renames_local_norms and norm.module in TE_NORMS:
        return TE_NORMS[norm.module]
    return f"{norm.module}.weight"


def _norm_position(key: str) -> tuple[bool, ...]:
    """Return a sort key for a layer's norms: weights before biases, fused before unfused.

    Like the order of all keys, this decides the output's bytes, which must match earlier releases.
    """
    is_fused = ".layer_norm_" in key
    return key.endswith("bias"), ".linear_qkv." not in key, ".linear_fc1." not in key, not is_fused


def layer_rules(
    blocks: Collection[type[Block]],
    norms: str | None,
    component: str = TEXT,
    torch_dist: bool = False,
    renames_local_norms: bool = False,
    stack: str | None = None,
    family: Family | None = None,
) -> Rules:
    """Return the rules for these blocks' tensors, with keys relative to a layer.

    ``norms`` is the layer spec, te or local. With ``torch_dist``, some fused tensors are stored as
    their parts. ``renames_local_norms`` gives local norms Transformer Engine's names. A training
    ``stack`` may store a block in a way of its own, or under the ``family``'s Hugging Face keys.
    """
    norm_rules, other_rules, split_rules = Rules(), Rules(), Rules()
    for block in blocks:
        mapping = block.megatron_in(stack)
        if mapping.hf_module_prefix:
            rules = with_prefix(mapping.hf_module_prefix, _hf_module_rules(block, family))
            other_rules += limit_to_block(block, rules, component)
            continue
        if mapping.input_norm:
            key = _norm_key(mapping.input_norm, norms, renames_local_norms)
            norm_rules += limit_to_block(
                block, with_biases({key: mapping.input_norm.tensor}), component
            )
        rules = mapping.rules(transformer_engine=norms == "te")
        if torch_dist:
            for key, suffixes in mapping.torch_dist_suffixes.items():
                name_by_suffix = dict(zip(suffixes, rules.pop(key).names, strict=True))
                split_rules += limit_to_block(
                    block, with_prefix(f"{key}.", name_by_suffix), component
                )
        other_rules += limit_to_block(block, rules, component)
    norm_rules.sort(key=lambda item: _norm_position(item[0]))
    return norm_rules + other_rules + split_rules


def _hf_module_rules(block: type[Block], family: Family | None) -> Table:
    """Return a block's Hugging Face keys, for a stack that keeps transformers' module."""
    rules = as_rules({**block.hf.tensors, **(family.tensor_names if family else {})})
    return {key: replace(rule, no_extra_state=True) for key, rule in rules.items()}


def outer_rules() -> Rules:
    """Return the rules for what a decoder has outside its layers."""
    return [
        rule
        for component, blocks in OUTER_BLOCKS.items()
        for rule in layer_rules(blocks, None, component)
    ]


def decoder_rules(arch: Decoder, options: Options, torch_dist: bool) -> Rules:
    """Return the rule for each of a decoder's keys, with those of MTP and of a vision encoder."""
    norms, blocks = options.norms, arch.family.blocks
    rules_of_layer = partial(
        layer_rules,
        blocks,
        norms,
        torch_dist=torch_dist,
        # In torch_dist, the ordinary layer spec saves local norms under Transformer Engine's names.
        renames_local_norms=torch_dist and not list_blocks_with_own_spec(arch),
        stack=options.stack,
        family=arch.family,
    )
    rules = outer_rules() + layer_rules(arch.family.outer_blocks, norms, stack=options.stack)
    rules += _with_prefix(LAYER, rules_of_layer(TEXT))
    if arch.mtp_layers:
        first_mtp_layer = arch.components[MTP].layers[0]
        projection = type(first_mtp_layer[0])  # the block before its transformer layer
        rules += _with_prefix(MTP_LAYER, layer_rules([projection], norms, MTP))
        rules += _with_prefix(f"{MTP_LAYER}{options.mtp_name or MTP_NAME}.", rules_of_layer(MTP))
    if support := arch.support_in(options.stack):
        rules += list_vision_rules(arch, support)
    return rules


def _with_prefix(prefix: str, rules: Rules) -> Rules:
    return [(prefix + key, rule) for key, rule in rules]


def list_blocks_with_own_spec(arch: Decoder) -> list[Block]:
    """Return the model's blocks that Megatron's ordinary layer spec cannot build."""
    return [block for block in arch.distinct_blocks() if block.megatron.has_own_layer_spec]


def clip_table(norms: str | None) -> Table:
    attention_norm, mlp_norm = (
        te_key if norms == "te" else f"{module}.weight" for module, te_key in TE_NORMS.items()
    )
    layer = {
        attention_norm: Rule("attention_norm"),
        mlp_norm: Rule("mlp_norm"),
        "self_attention.linear_qkv.weight": Rule(("q", "k", "v"), ROWS, interleave="num_heads"),
        "self_attention.linear_proj.weight": Rule("o", COLUMNS),
        "mlp.linear_fc1.weight": Rule("up", ROWS),
        "mlp.linear_fc2.weight": Rule("down", COLUMNS),
    }
    outer = {
        "class_token": Rule("class_token", unit_axes=2),
        "conv1.weight": Rule("patches"),
        "position_embeddings.weight": Rule("positions"),
        **with_biases({"ln_pre.weight": "pre_norm"}),
    }
    return in_component(VISION, outer | with_prefix(LAYER, with_biases(layer)))


def rank_file_rules(arch: Decoder | Clip, options: Options) -> Rules:
    if isinstance(arch, Clip):
        return list(clip_table(options.norms).items())
    return decoder_rules(arch, options, torch_dist=False)


def detect_norms(keys: Iterable[str]) -> Any:
    """Return "te" if the norms have Transformer Engine's fused names, or else "local"."""
    return "te" if any(key.endswith(".layer_norm_weight") for key in keys) else "local"


def te_weight_pattern(arch: Architecture, stack: str | None = None) -> re.Pattern[str]:
    """Match the weight of a module that Transformer Engine builds. Group 1 is the module."""
    modules = [r"linear_\w+", r"\w+_layernorm", "ln_pre"]
    for block in arch.distinct_blocks():
        modules += map(re.escape, block.megatron_in(stack).te_modules)
    return re.compile(rf"((?:.*[./])?(?:{'|'.join(dict.fromkeys(modules))})\.)weight(\.\w+)?")


def list_extra_states(
    te_weight: re.Pattern[str], entries: Iterable[Entry], norms: str | None
) -> list[str]:
    """Return the ``_extra_state`` keys that a strict load expects beside these weights.

    Only Transformer Engine's modules (``norms="te"``) have them.
    """
    keys = (entry.key for entry in entries if not entry.rule.no_extra_state)
    matches = map(te_weight.fullmatch, keys) if norms == "te" else ()
    return [f"{match[1]}_extra_state" for match in matches if match]


def as_key_paths(keys: Iterable[str]) -> list[KeyPath]:
    """Return each key once, with a level of nesting for each slash."""
    return [interned(tuple(key.split("/"))) for key in dict.fromkeys(keys)]
