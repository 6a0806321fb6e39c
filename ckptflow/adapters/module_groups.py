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
    """Return DECODER, MTP, or the name of another top-level module, such as a vision encoder.

    MTP also stands for the other tensors that files have and transformers does not load.
    """
    name = normalise_key(key)
    text_config = get_text_config(config)
    layer = _DECODER_LAYER.match(name)
    if not layer:
        return name.partition(".")[0] if name.count(".") > 1 else DECODER
    layers = text_config.get("num_hidden_layers")
    kv_shared_layers = text_config.get("num_kv_shared_layers")
    if not isinstance(layers, int):
        return DECODER
    if isinstance(kv_shared_layers, int) and _KEYS_OR_VALUES.search(name):
        layers -= kv_shared_layers  # these layers use an earlier one's keys and values
    return MTP if int(layer[1]) >= layers else DECODER


def find_group(key: str, config: dict[str, Any]) -> str:
    """Return the tensor's component, or EXPERTS or ROUTERS.

    Those two are Linear modules in only some transformers releases.
    """
    component = find_component(key, config)
    if component == DECODER and _ONE_EXPERT.search(key):
        return EXPERTS
    return ROUTERS if component == DECODER and _ROUTER.search(key) else component
