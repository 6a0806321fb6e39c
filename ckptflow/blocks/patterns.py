"""Which kind of attention and of MLP each layer has."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from ckptflow.base import limits
from ckptflow.model.settings import CountOrZero, PositiveOrZero, SettingGroup, Settings, SizeOrZero

FULL, WINDOW, LINEAR = "F", "W", "L"  # full, sliding-window and linear attention
DENSE, EXPERTS = "D", "E"

# A config with no experts may still have these settings, which then describe nothing.
_WITHOUT_EXPERTS = {
    "dense_layers": 0, "mlp_pattern": "", "dense_ffn_size": 0, "experts_per_token": 0,
    "shared_ffn_size": 0, "router_scale": 1.0, "expert_groups": 1, "chosen_groups": 1,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class LayerPattern(SettingGroup):
    """How the layers differ. A pattern has a letter for each layer, and repeats if it is short."""

    # With no pattern, a sliding window is in every layer.
    attention_pattern: Annotated[str, Meta(pattern=r"^[FWL]*\Z", max_length=limits.REPEATS)] = ""
    window_rope_theta: PositiveOrZero = 0.0  # layers with a window have this base, unscaled
    dense_layers: CountOrZero = 0  # the first layers, which have no experts
    # For any other mixture of dense and expert layers.
    mlp_pattern: Annotated[str, Meta(pattern=r"^[DE]*\Z", max_length=limits.REPEATS)] = ""
    dense_ffn_size: SizeOrZero = 0  # of the dense layers among expert ones

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        return _normalize_mlp_pattern(_normalize_attention_pattern(settings))


def attention_type(settings: Settings, layer: int) -> str:
    """Return a layer's kind of attention: FULL, WINDOW or LINEAR."""
    pattern: str = settings["attention_pattern"]
    if not pattern:
        return WINDOW if settings["sliding_window"] else FULL
    is_mtp = layer >= settings["num_layers"]
    return FULL if is_mtp else pattern[layer % len(pattern)]


def has_experts(settings: Settings, layer: int) -> bool:
    layer = min(layer, settings["num_layers"] - 1)  # an MTP layer is like the last
    if pattern := settings["mlp_pattern"]:
        return bool(pattern[layer % len(pattern)] == EXPERTS)
    return bool(settings["num_experts"]) and layer >= settings["dense_layers"]


def repeat_pattern(pattern: str, layers: int) -> str:
    """Repeat or cut a pattern so that it has one letter for each layer."""
    return (pattern * (layers // len(pattern) + 1))[:layers]


def _shortest_pattern(letters: str) -> str:
    """Return the shortest prefix that gives all the letters when repeated: "WF" for "WFWFW"."""
    prefixes = (letters[:length] for length in range(1, len(letters) + 1))
    return next(each for each in prefixes if repeat_pattern(each, len(letters)) == letters)


def _normalize_attention_pattern(settings: Settings) -> Settings:
    """Shorten ``attention_pattern``, and clear ``sliding_window`` if no layer uses it.

    The pattern becomes "" if all layers have full attention, or all have a sliding window.
    """
    if not settings.get("attention_pattern") or not settings.get("num_layers"):
        return settings
    letters = repeat_pattern(settings["attention_pattern"], settings["num_layers"])
    if not settings.get("sliding_window", True):
        letters = letters.replace(WINDOW, FULL)
    needs_pattern = LINEAR in letters or len(set(letters)) > 1
    settings = settings | {"attention_pattern": _shortest_pattern(letters) if needs_pattern else ""}
    if WINDOW not in letters:
        settings["sliding_window"] = None
    return settings


def _normalize_mlp_pattern(settings: Settings) -> Settings:
    """Return the settings with one standard way of saying which layers have experts.

    That is ``dense_layers`` if all the dense layers come first, and ``mlp_pattern`` otherwise.
    """
    layers, dense_layers = settings.get("num_layers"), settings.get("dense_layers")
    pattern = settings.get("mlp_pattern")
    if not layers or (dense_layers is None and not pattern):
        return settings
    if not pattern:
        pattern = DENSE * (dense_layers or 0) + EXPERTS * layers
    letters = repeat_pattern(pattern, layers)
    is_dense_model = settings.get("num_experts") == 0 and EXPERTS not in letters
    if is_dense_model and settings.get("dense_ffn_size"):
        return settings | _WITHOUT_EXPERTS | {"ffn_size": settings["dense_ffn_size"]}
    if DENSE in letters.lstrip(DENSE):  # a dense layer follows one with experts
        return settings | {"dense_layers": 0, "mlp_pattern": _shortest_pattern(letters)}
    settings = settings | {"dense_layers": letters.count(DENSE), "mlp_pattern": ""}
    return settings if DENSE in letters else settings | {"dense_ffn_size": 0}
