"""Sorts a model's tensors into the groups that a trainer or a quantiser may not have loaded."""

import re
from typing import Any

from ckptflow.adapters.keys import normalise_key

DECODER, MTP, EXPERTS, ROUTERS = "decoder", "mtp", "routed experts", "routers"
_DECODER_LAYER = re.compile(r"(?:layers|h)\.(\d{1,9})\.")
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
_ROUTER = re.compile(r"\.(gate|router)\.(weight|bias)$")
_KEYS_OR_VALUES = re.compile(r"\.self_attn\.[kv]_")
# Files record no classes, so these names stand for torch's Linear and transformers' Conv1D.
PROJECTION = re.compile(
    r"(.*\.)?((?!\w*conv)\w+_proj(_\w+)?|c_attn|c_fc|fc\d|w[123]|dense(_\w+)?|query_key_value)"
)


def get_text_config(config: dict[str, Any]) -> dict[str, Any]:
    text_config = config.get("text_config")
    return text_config if isinstance(text_config, dict) else config


def find_component(key: str, config: dict[str, Any]) -> str:
    """Return a tensor's part of the model: DECODER, MTP, or another top-level module's name.

    A vision encoder is such a module. MTP (multi-token prediction) is any layer past
    num_hidden_layers, and also stands for the other tensors that files have and transformers does
    not load.
    """
    name = normalise_key(key)
    text_config = get_text_config(config)
    layer_match = _DECODER_LAYER.match(name)
    if not layer_match:
        # A name with one dot, such as norm.weight or lm_head.weight, belongs to the decoder.
        return name.partition(".")[0] if name.count(".") > 1 else DECODER
    loaded_layers = text_config.get("num_hidden_layers")
    kv_shared_layers = text_config.get("num_kv_shared_layers")
    if not isinstance(loaded_layers, int):
        return DECODER
    if isinstance(kv_shared_layers, int) and _KEYS_OR_VALUES.search(name):
        loaded_layers -= kv_shared_layers  # the last layers reuse an earlier layer's K and V
    layer_number = int(layer_match[1])
    return MTP if layer_number >= loaded_layers else DECODER


def find_group(key: str, config: dict[str, Any]) -> str:
    """Return a tensor's part of the model as ``find_component`` does, or EXPERTS or ROUTERS.

    The decoder's routed experts and routers are set apart because they are Linear modules in only
    some transformers releases.
    """
    component = find_component(key, config)
    if component == DECODER and _ONE_EXPERT.search(key):
        return EXPERTS
    return ROUTERS if component == DECODER and _ROUTER.search(key) else component
