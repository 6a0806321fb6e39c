"""Settings that training stacks ignore in several families, and how to tell them the value."""

from ckptflow.blocks.patterns import FULL, LINEAR, WINDOW, attention_type, has_experts
from ckptflow.families.stack_support import Fields, IgnoredSetting
from ckptflow.model.settings import Settings


def layer_mask(settings: Settings, kind: str) -> list[int]:
    """Return 1 for each layer with this kind of attention, and 0 for the others."""
    return [int(attention_type(settings, n) == kind) for n in range(settings["num_layers"])]


def as_swift_list(numbers: list[int]) -> str:
    """Return a list as ms-swift's config takes it: as the text of Megatron-LM's flag."""
    return str(numbers).replace(" ", "")


def _expert_mask(settings: Settings) -> list[int]:
    return [int(has_experts(settings, layer)) for layer in range(settings["num_layers"])]


def _rope_fields(settings: Settings) -> Fields:
    if settings["rope_type"] == "linear":
        return {"seq_len_interpolation_factor": settings["rope_factor"]}
    if settings["rope_type"] == "llama3":
        return {"rope_scaling": True, "rope_scaling_factor": settings["rope_factor"]}
    return {}


def rope_types_besides(*followed: str, can_be_told: bool = True) -> IgnoredSetting:
    """Return the setting for a stack that follows only these kinds of RoPE scaling."""
    return IgnoredSetting(
        "rope_type",
        lambda settings: settings["rope_type"] if settings["rope_type"] in followed else "default",
        _rope_fields if can_be_told else "",
    )


def window_fields(settings: Settings) -> Fields:
    if not settings["sliding_window"]:
        return {"window_size": None}
    return {
        "window_size": [settings["sliding_window"] - 1, 0],
        "window_attn_skip_freq": layer_mask(settings, WINDOW),
    }


def _window_fields_in_swift(settings: Settings) -> Fields:
    return {
        "window_size": f"{settings['sliding_window'] - 1},0",
        "window_attn_skip_freq": as_swift_list(layer_mask(settings, WINDOW)),
    }


def dense_layers_besides(count: int, in_swift: bool = False) -> tuple[IgnoredSetting, ...]:
    """Return the settings for a stack that makes the first ``count`` layers dense, and no other."""

    def fields(settings: Settings) -> Fields:
        mask = _expert_mask(settings)
        size = {"ffn_hidden_size": settings["dense_ffn_size"]} if 0 in mask else {}
        return {"moe_layer_freq": as_swift_list(mask) if in_swift else mask} | size

    return IgnoredSetting("dense_layers", count, fields), IgnoredSetting("mlp_pattern", "", fields)


def _pattern_by_interval(settings: Settings) -> str:
    """Return the layers' kinds in a stack that reads only full_attention_interval."""
    pattern: str = settings["attention_pattern"]
    return pattern if pattern.lstrip(LINEAR) == FULL else LINEAR * 3 + FULL


_, DENSE_LAYERS_FIRST_IN_SWIFT = dense_layers_besides(0, in_swift=True)
NO_ROPE_SCALING = rope_types_besides(can_be_told=False)
NO_DENSE_LAYERS = (IgnoredSetting("dense_layers", 0), IgnoredSetting("mlp_pattern", ""))
UNTIED_HEAD = IgnoredSetting("tied_embeddings", False, "share_embeddings_and_output_weights")
NO_WINDOW = IgnoredSetting("sliding_window", None, window_fields)
NO_WINDOW_IN_SWIFT = IgnoredSetting("sliding_window", None, _window_fields_in_swift)
NORMALIZED_ROUTER = IgnoredSetting(
    "normalize_router", True, lambda settings: {"moe_router_pre_softmax": True}
)
EVEN_LINEAR_LAYERS = IgnoredSetting(
    "attention_pattern",
    _pattern_by_interval,
    lambda settings: {"linear_attention_freq": layer_mask(settings, LINEAR)},
)
EVEN_LINEAR_LAYERS_IN_SWIFT = EVEN_LINEAR_LAYERS._replace(
    field=lambda settings: {"linear_attention_freq": as_swift_list(layer_mask(settings, LINEAR))}
)
# verl's Bridge rounds YaRN's range only if the config says so, and misses a partial RoPE's size.
UNROUNDED_YARN = IgnoredSetting(
    "yarn_truncate",
    lambda settings: settings["rope_type"] != "yarn" and settings["yarn_truncate"],
    "yarn_correction_range_round_to_int",
)
WHOLE_ROPE = IgnoredSetting("rotary_fraction", 1.0, "rotary_percent")
