"""Says from its headers how a checkpoint is quantised, even if it cannot be decoded."""

import math
from collections import Counter
from typing import Any

from msgspec import Struct

from ckptflow.adapters.module_groups import get_text_config
from ckptflow.containers import gguf
from ckptflow.layouts import hf
from ckptflow.layouts.gguf import Gguf, metadata
from ckptflow.quantization import dequantize
from ckptflow.source.locate import SourceFiles
from ckptflow.storage import Place

# Each setting's key in config.json, and in GGUF.
_SIZES = {
    "num_layers": ("num_hidden_layers", "block_count"),
    "hidden_size": ("hidden_size", "embedding_length"),
    "num_heads": ("num_attention_heads", "attention.head_count"),
    "num_kv_heads": ("num_key_value_heads", "attention.head_count_kv"),
    "context_length": ("max_position_embeddings", "context_length"),
}


class Quantisation(Struct, frozen=True):
    method: str
    settings: dict[str, Any]  # the quantization_config, without its lists of modules
    stored_dtypes: dict[str, int]  # the number of tensors of each
    decodable: bool  # by source.dequantize
    architecture: dict[str, Any]  # the main settings
    parameters: int | None = None  # if the headers show it


def find_quantisation(located: SourceFiles) -> Quantisation | None:
    """Describe a quantised checkpoint, or return None for one in floats."""
    if located.layout == Gguf.name:
        return _describe_gguf(Place(next(iter(located.weights))))
    if located.reader.group != "hf":
        return None
    root = Place(located.root)
    config = hf.read_config(root)
    if not (settings := dequantize.settings_in(config, str(root / hf.CONFIG))):
        return None
    saved = located.reader.saved_tensors(list(map(Place, located.weights)), root, [])
    text_config = get_text_config(config)
    sizes = {name: text_config[key] for name, (key, _) in _SIZES.items() if key in text_config}
    return Quantisation(
        method=str(settings.get("quant_method", "an unnamed method")),
        settings=_without_module_lists(settings),
        stored_dtypes=dict(Counter(tensor.dtype for tensor in saved.values())),
        decodable=dequantize.is_decodable(settings),
        architecture={"model_type": config.get("model_type")} | sizes,
    )


def _without_module_lists(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the numbers, flags and words of a quantization_config and of its groups' weights."""
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            settings = settings | group["weights"]
    return {
        key: value
        for key, value in settings.items()
        if key != "quant_method" and (isinstance(value, str | int | float) or "block" in key)
    }


def _describe_gguf(path: Place) -> Quantisation | None:
    keys, records, _ = gguf.read_records(path)
    values_by_type = Counter[str]()
    for record in records:
        if record.is_quantised:
            values_by_type[record.type_name] += math.prod(record.shape)
    if not values_by_type:
        return None
    name = keys.get("general.architecture")
    sizes = {
        each: keys[f"{name}.{key}"] for each, (_, key) in _SIZES.items() if f"{name}.{key}" in keys
    }
    return Quantisation(
        method=" and ".join(type_name for type_name, _ in values_by_type.most_common()),
        settings={},
        stored_dtypes=dict(Counter(record.type_name for record in records)),
        decodable=values_by_type.keys() == {"Q8_0"} and name in metadata.ARCHITECTURES.values(),
        architecture={"model_type": name} | sizes,
        parameters=sum(math.prod(record.shape) for record in records),
    )
