"""One spelling for each mixture of layers, so that equal models have equal facts."""

from ckptflow.families.base import Facts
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


def simplified_attention(facts: Facts) -> Facts:
    if not facts.get("attention_pattern") or not facts.get("num_layers"):
        return facts
    letters = _repeated(facts["attention_pattern"], facts["num_layers"])
    if not facts.get("sliding_window", True):
        letters = letters.replace(WINDOW, FULL)
    mixed = LINEAR in letters or len(set(letters)) > 1
    facts = facts | {"attention_pattern": _shortest(letters) if mixed else ""}
    if WINDOW not in letters:
        facts["sliding_window"] = None
    return facts if LINEAR in letters else {n: v for n, v in facts.items() if n not in SIZES}


def simplified_mlps(facts: Facts) -> Facts:
    layers, dense, pattern = map(facts.get, ("num_layers", "dense_layers", "mlp_pattern"))
    if not layers or (dense is None and not pattern):
        return facts
    letters = _repeated(pattern or DENSE * (dense or 0) + EXPERTS * layers, layers)
    if facts.get("num_experts") == 0 and EXPERTS not in letters and facts.get("dense_ffn_size"):
        return facts | _WITHOUT_EXPERTS | {"ffn_size": facts["dense_ffn_size"]}
    if DENSE in letters.lstrip(DENSE):
        return facts | {"dense_layers": 0, "mlp_pattern": _shortest(letters)}
    facts = facts | {"dense_layers": letters.count(DENSE), "mlp_pattern": ""}
    return facts if DENSE in letters else facts | {"dense_ffn_size": 0}
