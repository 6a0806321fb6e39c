"""The facts that a Megatron decoder's tensors show."""

import re
from collections import defaultdict

from ckptflow.families import Decoder
from ckptflow.families.base import Settings
from ckptflow.families.decoder.blocks.attention import FULL, LINEAR
from ckptflow.families.decoder.blocks.mlp import DENSE, EXPERTS
from ckptflow.layouts.checkpoint import Options
from ckptflow.layouts.megatron import tables
from ckptflow.layouts.table import measure
from ckptflow.tensors.recipes import Tensor

Tensors = dict[str, Tensor]
_LAYER = re.compile(r"decoder\.layers\.(\d{1,4})\.(.*)")
_FIRST = tables.LAYER.format(layer=0)
_ROUTER, _DELTA_NET = "mlp.router.weight", "self_attention.A_log"


def measured(stages: list[Tensors], options: Options, gated: bool) -> Settings:
    """``stages`` are the first rank's. ``gated`` is what else says of a gate among the queries."""
    layers: dict[tuple[int, int], set[str]] = defaultdict(set)
    examples: Tensors = {}  # one of each kind, as if all were in the first layer
    for stage, tensors in enumerate(stages):
        for key, tensor in tensors.items():
            if match := _LAYER.fullmatch(key):
                layers[stage, int(match[1])].add(match[2])
            examples.setdefault(_FIRST + match[2] if match else key, tensor)
    in_order = [layers[place] for place in sorted(layers)]
    settings = (
        _sizes(examples, options) | _head(examples) | {"num_layers": sum(options.stage_layers)}
    )
    settings["mtp_layers"] = sum(key.endswith(".eh_proj.weight") for key in examples)
    if _FIRST + _ROUTER in examples:
        settings["mlp_pattern"] = "".join(
            EXPERTS if _ROUTER in keys else DENSE for keys in in_order
        )
    if _FIRST + _DELTA_NET in examples:
        letters = (LINEAR if _DELTA_NET in keys else FULL for keys in in_order)
        settings["attention_pattern"], gated = "".join(letters), True
    if _FIRST + "mlp.router.expert_bias" in examples:
        settings["router_score"] = "sigmoid"
    if tables.FINAL_NORM + "bias" in examples:
        settings["norm_type"] = "layer"
    fused = examples.get(_FIRST + "self_attention.linear_qkv.weight")
    queries = settings.get("q_size", 0) * (2 if gated else 1)
    if fused and fused.shape and fused.shape[0] * options.tp > queries > 0:
        settings["kv_size"] = (fused.shape[0] * options.tp - queries) // 2
    return settings


def _sizes(examples: Tensors, options: Options) -> Settings:
    latent = _FIRST + "self_attention.linear_kv_up_proj.weight" in examples
    rules = tables.decoder_table(options.norms, latent)
    of_experts = {key: rules.pop(key) for key in list(rules) if "{expert}" in key}
    of_layers = {key: rule for key, rule in rules.items() if not key.startswith(tables.MTP)}
    settings = measure(of_layers, Decoder, examples, options.tp)
    if width := measure(of_experts, Decoder, examples, options.expert_tp).get("ffn_size"):
        settings |= {"dense_ffn_size": settings.get("ffn_size", 0), "ffn_size": width}
    return settings


def _head(examples: Tensors) -> Settings:
    """A head with far fewer rows than the embedding gives scores."""
    embedding, head = examples.get(tables.EMBEDDING), examples.get(tables.HEAD)
    if not (embedding and head and embedding.shape and head.shape):
        return {}
    if not 0 < 4 * head.shape[0] <= embedding.shape[0]:
        return {}
    return {"num_labels": head.shape[0], "score_bias": "output_layer.bias" in examples}
