from typing import Any

from ckptflow.blocks.attention import Attention
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.blocks.patterns import LayerPattern
from ckptflow.families.config_mappings import (
    ATTENTION_BIAS,
    all_but_every_nth,
    list_layer_types,
    sliding_windows,
)
from ckptflow.families.family import Family
from ckptflow.families.ignored_settings import rope_types_besides
from ckptflow.families.stack_support import IgnoredSetting, StackSupport
from ckptflow.model.config import ConfigMapping
from ckptflow.model.mappings import BRIDGE, VERL
from ckptflow.model.settings import Settings


def _write_query_scalar(settings: Settings) -> dict[str, Any]:
    return {"query_pre_attn_scalar": round(settings["query_scalar"] or settings["head_dim"])}


_QUERY_SCALAR = ConfigMapping(
    settings=("query_scalar",),
    keys=("query_pre_attn_scalar",),
    read=lambda config: {"query_scalar": config["query_pre_attn_scalar"]},
    write=_write_query_scalar,
)
_WINDOWS = sliding_windows(all_but_every_nth("sliding_window_pattern", 6), "sliding_window_pattern")


def _pattern_in_bridge(settings: Settings) -> str:
    """Return the ``attention_pattern`` of five windows and then one full attention."""
    published = LayerPattern.normalize_settings(settings | {"attention_pattern": "WWWWWF"})
    return str(published["attention_pattern"])


_IN_BRIDGE = StackSupport(
    bridge_code=r"gemma\.gemma3_provider\.(Gemma3ModelProvider\w*|gemma3_layer_spec)",
    ignored_settings=(rope_types_besides("linear", can_be_told=False),),
    assumption="that the norms after attention and the MLP can take Bridge's epsilon of 1e-5",
)
_PUBLISHED_PATTERN = IgnoredSetting(
    "attention_pattern",
    _pattern_in_bridge,
    lambda settings: {"interleaved_attn_pattern": list_layer_types(settings)},
)
STACKS = {
    BRIDGE: _IN_BRIDGE.ignoring(_PUBLISHED_PATTERN),
    VERL: _IN_BRIDGE.ignoring(_PUBLISHED_PATTERN._replace(field="")),
}

FAMILIES = [
    Family(
        model_type="gemma3_text",
        hf_class="Gemma3ForCausalLM",
        blocks=(Attention, GatedMlp),
        fixed_settings={
            "norm_type": "zero_centred",
            "post_norms": True,
            "scaled_embeddings": True,
            "qk_norm": True,
            "mlp_activation": "geglu",
        },
        config_keys={"window_rope_theta": "rope_local_base_freq"},
        config_mappings=(_QUERY_SCALAR, _WINDOWS, ATTENTION_BIAS),
        # The published configs with a vision encoder leave out most of these.
        config_defaults={
            "vocab_size": 262208,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        fixed_config={
            "hidden_activation": "gelu_pytorch_tanh",
            "use_bidirectional_attention": False,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
        },
        ignored_config_keys=("_sliding_window_pattern", "cache_implementation", "hidden_act"),
        classifiers=("Sequence",),
        multimodal_type="gemma3",
        tensor_names={
            "post_attention_layernorm.weight": "attention_post_norm",
            "pre_feedforward_layernorm.weight": "mlp_norm",
            "post_feedforward_layernorm.weight": "mlp_post_norm",
        },
        is_preferred=True,
        stacks=STACKS,
    )
]
