"""The settings of rotary position embeddings (RoPE) and their scalings."""

import math
from dataclasses import dataclass
from typing import Literal

from ckptflow.model.settings import (
    Fraction,
    Length,
    Positive,
    PositiveOrZero,
    SettingGroup,
    Settings,
)

LLAMA3_BANDS = ("rope_low_freq_factor", "rope_high_freq_factor", "rope_original_context")
YARN = (
    "rope_original_context", "yarn_beta_fast", "yarn_beta_slow", "yarn_mscale",
    "yarn_mscale_all_dim", "yarn_truncate",
)  # fmt: skip
SCALINGS = {
    "default": (),
    "linear": ("rope_factor",),
    "llama3": ("rope_factor", *LLAMA3_BANDS),
    "yarn": ("rope_factor", *YARN),
}
SCALING_SETTINGS = frozenset(SCALINGS["llama3"] + SCALINGS["yarn"])


@dataclass(frozen=True, kw_only=True)
class Rope(SettingGroup):
    rope_theta: Positive
    rotary_fraction: Fraction = 1.0  # of each head
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_factor: Positive = 1.0
    rope_low_freq_factor: Positive = 1.0
    rope_high_freq_factor: Positive = 4.0
    rope_original_context: Length = 8192
    yarn_beta_fast: Positive = 32.0
    yarn_beta_slow: Positive = 1.0
    yarn_mscale: PositiveOrZero = 1.0
    yarn_mscale_all_dim: PositiveOrZero = 0.0
    yarn_truncate: bool = True

    def yarn_gain(self, mscale: float) -> float:
        """Return YaRN's attention factor, like transformers' ``get_mscale``."""
        return 1 + 0.1 * mscale * math.log(max(self.rope_factor, 1))

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        """Return the settings without the RoPE values that have no effect on the model."""
        settings = dict(settings)
        if settings.get("learned_positions"):  # nothing is rotated, whatever a config says
            settings |= {"rope_theta": 1e4, "rope_type": "default", "rotary_fraction": 1.0}
        if settings.get("rope_type") in SCALINGS:
            if settings.get("rope_factor") == 1:
                settings["rope_type"] = "default"
            for unused in SCALING_SETTINGS.difference(SCALINGS[settings["rope_type"]]):
                settings.pop(unused, None)
        if isinstance(settings.get("yarn_mscale"), float):  # it may come from a logarithm
            settings["yarn_mscale"] = round(settings["yarn_mscale"], 9)
        return settings
