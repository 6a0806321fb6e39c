"""The settings that a Megatron decoder's tensors show."""

import re
from collections import defaultdict

from ckptflow.families import Decoder, registry
from ckptflow.layouts.checkpoint import Options
from ckptflow.layouts.measuring import measure
from ckptflow.layouts.megatron import hybrid, tables
from ckptflow.model.block import Block
from ckptflow.model.mappings import FoundBlock
from ckptflow.model.rule import TEXT
from ckptflow.model.settings import Settings
from ckptflow.tensors.recipes import Tensor

Tensors = dict[str, Tensor]
_IN_A_LAYER = re.compile(r"decoder\.layers\.(\d{1,4})\.(.*)")


def measure_decoder(stages: list[Tensors], options: Options, recorded: Settings) -> Settings:
    """Infer a decoder's settings from its keys and shapes.

    ``stages`` has the first rank's tensors of each pipeline stage. ``recorded`` has the settings
    in the records of training, for what the shapes alone leave open.
    """
    keys_by_layer: dict[tuple[int, int], set[str]] = defaultdict(set)
    in_layers: Tensors = {}  # the first tensor with each key under a layer
    outer: Tensors = {}
    for stage, tensors in enumerate(stages):
        for key, tensor in tensors.items():
            if match := _IN_A_LAYER.fullmatch(key):
                layer, name = match.groups()
                keys_by_layer[stage, int(layer)].add(name)
                in_layers.setdefault(name, tensor)
            else:
                outer.setdefault(key, tensor)
    layers = [keys_by_layer[place] for place in sorted(keys_by_layer)]
    settings = _measure_outer(outer, options)
    for block in registry.block_classes():
        mapping = block.megatron_in(options.stack)
        if mapping.marker in in_layers:  # a key that shows that a layer has this block
            found = _examine_block(block, layers, in_layers, options, recorded)
            settings = mapping.measure(found, settings)
            if mapping.needs_hybrid_model:
                settings["layer_pattern"] = hybrid.measure_pattern(layers)
    return settings | {"num_layers": sum(options.stage_layers)}


def rename_settings(recorded: Settings, keys: set[str], stack: str | None) -> Settings:
    """Return a run's settings as they are meant for the blocks that its keys show."""
    settings = dict(recorded)
    for mapping in (block.megatron_in(stack) for block in registry.block_classes()):
        for seeming, meant in mapping.renamed_settings.items():
            is_present = tables.LAYER.format(layer=0) + mapping.marker in keys
            if is_present and seeming in settings and meant not in settings:
                settings[meant] = settings.pop(seeming)
    return settings


def _examine_block(
    block: type[Block],
    layers: list[set[str]],
    tensors: Tensors,
    options: Options,
    recorded: Settings,
) -> FoundBlock:
    """Return which layers have a kind of block, and the sizes that its tensors show.

    ``layers`` has each layer's keys, and ``tensors`` one tensor for each of those keys.
    """
    rules = tables.layer_rules([block], options.norms, stack=options.stack)
    of_experts = {key: rule for key, rule in rules if rule.is_for_experts}
    others = {key: rule for key, rule in rules if not rule.is_for_experts}
    return FoundBlock(
        in_layers=[block.megatron_in(options.stack).marker in keys for keys in layers],
        layer_keys=layers,
        shapes={key: tensor.shape for key, tensor in tensors.items()},
        tp=options.tp,
        sizes=measure(others, Decoder, tensors, options.tp),
        expert_sizes=measure(of_experts, Decoder, tensors, options.expert_tp),
        recorded=recorded,
    )


def _measure_outer(tensors: Tensors, options: Options) -> Settings:
    """Infer settings from the tensors outside the layers: embedding, head, final norm and MTP."""
    rules = {key: rule for key, rule in tables.outer_rules() if rule.component == TEXT}
    settings = measure(rules, Decoder, tensors, options.tp) | _measure_score_head(tensors)
    settings["mtp_layers"] = sum(
        key.endswith((".eh_proj.weight", ".e_proj.weight")) for key in tensors
    )
    if tables.FINAL_NORM + "bias" in tensors:
        settings["norm_type"] = "layer"
    return settings


def _measure_score_head(tensors: Tensors) -> Settings:
    """Return a classifier's settings if the head has at most a quarter of the embedding's rows."""
    embedding, head = tensors.get(tables.EMBEDDING), tensors.get(tables.HEAD)
    if not (embedding and head and embedding.shape and head.shape):
        return {}
    if not 0 < 4 * head.shape[0] <= embedding.shape[0]:
        return {}
    return {"num_labels": head.shape[0], "score_bias": "output_layer.bias" in tensors}
