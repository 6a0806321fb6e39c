"""One spelling for each mixture of layers, so that equal models have equal facts."""

from ckptflow.families.base import Settings
from ckptflow.families.decoder.blocks.attention import FULL, LINEAR, WINDOW
from ckptflow.families.decoder.blocks.delta_net import SIZES
from ckptflow.families.decoder.blocks.mlp import DENSE, EXPERTS

# A config with no experts may still have these settings, which then describe nothing.
_WITHOUT_EXPERTS = {
    "dense_layers": 0, "mlp_pattern": "", "dense_ffn_size": 0, "experts_per_token": 0,
    "shared_ffn_size": 0, "router_scale": 1.0, "expert_groups": 1, "chosen_groups": 1,
}  # fmt: skip


def _repeated(pattern: str, length: int) -> str:
    return (pattern * (length // len(pattern) + 1))[:length]


def _shortest(letters: str) -> str:
    prefixes = (letters[:length] for length in range(1, len(letters) + 1))
    return next(each for each in prefixes if _repeated(each, len(letters)) == letters)


def simplified_attention(settings: Settings) -> Settings:
    if not settings.get("attention_pattern") or not settings.get("num_layers"):
        return settings
    letters = _repeated(settings["attention_pattern"], settings["num_layers"])
    if not settings.get("sliding_window", True):
        letters = letters.replace(WINDOW, FULL)
    mixed = LINEAR in letters or len(set(letters)) > 1
    settings = settings | {"attention_pattern": _shortest(letters) if mixed else ""}
    if WINDOW not in letters:
        settings["sliding_window"] = None
    return settings if LINEAR in letters else {n: v for n, v in settings.items() if n not in SIZES}


def simplified_mlps(settings: Settings) -> Settings:
    layers, dense, pattern = map(settings.get, ("num_layers", "dense_layers", "mlp_pattern"))
    if not layers or (dense is None and not pattern):
        return settings
    letters = _repeated(pattern or DENSE * (dense or 0) + EXPERTS * layers, layers)
    if (
        settings.get("num_experts") == 0
        and EXPERTS not in letters
        and settings.get("dense_ffn_size")
    ):
        return settings | _WITHOUT_EXPERTS | {"ffn_size": settings["dense_ffn_size"]}
    if DENSE in letters.lstrip(DENSE):
        return settings | {"dense_layers": 0, "mlp_pattern": _shortest(letters)}
    settings = settings | {"dense_layers": letters.count(DENSE), "mlp_pattern": ""}
    return settings if DENSE in letters else settings | {"dense_ffn_size": 0}
