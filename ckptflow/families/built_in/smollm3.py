"""SmolLM3: a Llama in which some layers have no RoPE."""

from typing import Any

from ckptflow.base.errors import UnsupportedError
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.blocks.rope_variants import NO_ROPE, ROPE, PartlyNopeAttention
from ckptflow.families.config_mappings import (
    ATTENTION_BIAS,
    all_but_every_nth,
    boolean_key,
    layer_numbers,
)
from ckptflow.families.family import Family
from ckptflow.model.config import Config, ConfigMapping, config_value
from ckptflow.model.settings import Settings

_LIST, _INTERVAL = "no_rope_layers", "no_rope_layer_interval"


def _read_rope_layers(config: Config) -> Settings:
    """Return which layers have RoPE. Despite its name, the list has a 1 for each of those."""
    layers = layer_numbers(config)
    listed = config_value(config, _LIST, list[int | bool] | None)
    if listed is None:
        listed = [all_but_every_nth(_INTERVAL, 4)(config, layer) for layer in layers]
    if len(listed) < len(layers):
        raise UnsupportedError(f"{_LIST} must have a number for each layer")
    return {"rope_pattern": "".join(ROPE if listed[layer] else NO_ROPE for layer in layers)}


def _write_rope_layers(settings: Settings) -> dict[str, Any]:
    pattern = settings["rope_pattern"] or ROPE * settings["num_layers"]
    return {_LIST: [int(letter == ROPE) for letter in pattern]}


FAMILIES = [
    Family(
        model_type="smollm3",
        hf_class="SmolLM3ForCausalLM",
        blocks=(PartlyNopeAttention, GatedMlp),
        config_mappings=(
            ATTENTION_BIAS,
            boolean_key("mlp_bias", "mlp_bias"),
            ConfigMapping(
                ("rope_pattern",), (_LIST, _INTERVAL), _read_rope_layers, _write_rope_layers
            ),
        ),
        config_defaults={"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
        default_context_length=32768,
        # Written if no id is known, since transformers would take 128,004.
        fixed_config={"pad_token_id": None},
        ignored_config_keys=("pad_token_id",),
    )
]
