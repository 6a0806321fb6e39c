"""Finds the families that can have some settings, for checkpoints that name no model_type."""

from ckptflow.base.errors import UnsupportedError
from ckptflow.families import registry
from ckptflow.families.family import Family
from ckptflow.families.registry import FAMILIES, VISION_FAMILIES
from ckptflow.model.rope import SCALING_SETTINGS
from ckptflow.model.settings import Settings

# Any family may have these. Each other setting is neutral unless the family stores or fixes it.
_IN_ANY_FAMILY = frozenset({
    *SCALING_SETTINGS, "rope_type", "num_labels", "score_bias", "scores_tokens",
})  # fmt: skip
_COMMON_INVISIBLE_SETTINGS = frozenset({
    "attention_gate", "attention_pattern", "chosen_groups", "expert_groups", "mlp_activation",
    "norm_type", "normalize_router", "parallel_residual", "query_scalar", "router_scale",
    "rotary_fraction", "scaled_embeddings", "sliding_window", "swiglu_limit", "window_rope_theta",
})  # fmt: skip


def invisible_settings(family: Family) -> frozenset[str]:
    """Return the optional settings that change outputs but no tensor's presence or shape."""
    common_settings = registry.combine_settings(registry.setting_groups([])).types
    invisible = set(_COMMON_INVISIBLE_SETTINGS)
    for block in family.all_blocks:
        own_settings = block.neutral_settings().keys() - common_settings.keys()
        invisible |= own_settings - block.settings_shown_by_tensors()
    return frozenset(invisible)


def list_mismatches(family: Family, settings: Settings) -> list[str]:
    """Return the settings whose values no model of this family can have."""
    neutral = registry.combine_settings(registry.setting_groups()).neutral
    neutral = neutral | {"parallel_residual": False}  # the decoder's own, and no block's
    unconstrained = (
        _IN_ANY_FAMILY | family.config_settings | (invisible_settings(family) - settings.keys())
    )
    # Every other setting must have the value that the family fixes, or else its default.
    mismatches = [
        name
        for name, value in neutral.items()
        if name not in unconstrained
        and settings.get(name, value) != family.fixed_settings.get(name, value)
    ]
    if family.required_setting and not settings.get(family.required_setting):
        mismatches.append(family.required_setting)
    for mapping in family.config_mappings:
        values = [settings.get(name, False) for name in mapping.settings]
        if mapping.must_be_equal and any(value != values[0] for value in values):
            mismatches += [name for name in mapping.settings if settings.get(name)]
    return mismatches


def list_matching_families(settings: Settings) -> list[Family]:
    return [family for family in FAMILIES.values() if not list_mismatches(family, settings)]


def choose_family(settings: Settings) -> Family:
    """Return the family that the settings name, or else the plainest one that can have them."""
    if settings.get("model_type") in FAMILIES:
        return FAMILIES[settings["model_type"]]
    if vision := VISION_FAMILIES.get(settings.get("vision_type", "")):
        return FAMILIES[vision.text_types[0]]
    candidates = list_matching_families(settings)
    if not candidates:
        unusual = " and ".join(list_mismatches(FAMILIES["llama"], settings))
        raise UnsupportedError(f"a decoder with {unusual} is an unsupported architecture")
    return min(candidates, key=_rank_candidate)


def _rank_candidate(family: Family) -> tuple[bool, ...]:
    """Return a sort key, lowest for the family to choose.

    Plugins come last, so that installing one does not change how a supported model is read.
    """
    has_experts = "num_experts" in family.config_settings
    is_llama = family.model_type == "llama"
    is_plugin = bool(family.plugin)
    return is_plugin, not family.is_preferred, has_experts, not is_llama, not family.is_llama_like
