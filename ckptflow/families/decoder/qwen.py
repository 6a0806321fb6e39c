from typing import Any

from ckptflow.families.base import Repeats, Settings
from ckptflow.families.decoder.blocks import Attention, GatedMlp
from ckptflow.families.decoder.blocks.mlp import DENSE, EXPERTS
from ckptflow.families.decoder.family import Family, register
from ckptflow.families.decoder.spellings import (
    ATTENTION_BIAS,
    Config,
    Spelling,
    config_value,
    layer_numbers,
    repeats,
    size,
    switch,
    windows,
)


def _read_dense_layers(config: Config) -> Settings:
    listed = set(config_value(config, "mlp_only_layers", list[int], []))
    step = config_value(config, "decoder_sparse_step", Repeats, 1)
    letters = (DENSE if n in listed or (n + 1) % step else EXPERTS for n in layer_numbers(config))
    return {"mlp_pattern": "".join(letters), "dense_ffn_size": size(config, "intermediate_size")}


def _write_dense_layers(arch: Any) -> dict[str, Any]:
    dense = [number for number in range(arch.num_layers) if not arch.has_experts_at(number)]
    width = {"intermediate_size": arch.dense_ffn_size} if dense else {}
    return {"mlp_only_layers": dense, "decoder_sparse_step": 1} | width


def _bottom(config: Config, number: int) -> bool:
    return number < repeats(config, "max_window_layers", 28)


DENSE_LAYERS = Spelling(
    ("dense_layers", "mlp_pattern", "dense_ffn_size"),
    ("mlp_only_layers", "decoder_sparse_step", "intermediate_size"),
    _read_dense_layers,
    _write_dense_layers,
)
EXPERT_KEYS = {
    "ffn_size": "moe_intermediate_size",
    "num_experts": "num_experts",
    "experts_per_token": "num_experts_per_tok",
}
ROUTER_KEY = {"normalize_router": "norm_topk_prob"}
SHARED_KEY = {"shared_ffn_size": "shared_expert_intermediate_size"}
SHARED_NAMES = {f"mlp.shared_expert.{n}_proj.weight": f"shared_{n}" for n in ("gate", "up", "down")}
_TOP_WINDOWS = windows(lambda c, n: not _bottom(c, n), "max_window_layers", switched=True)
_ODD_WINDOWS = windows(lambda c, n: _bottom(c, n) and not n % 2, "max_window_layers", switched=True)
_ONE_WINDOW = windows(lambda *_: True, switched=True)._replace(settings=("sliding_window",))

register(
    Family(
        "qwen2",
        "Qwen2ForCausalLM",
        layer=lambda *_: (Attention, GatedMlp),
        default_context_length=32768,
        implied={"qkv_bias": True},
        spellings=(_TOP_WINDOWS,),
        defaults={"num_key_value_heads": 32, "sliding_window": 4096},
        usual=True,
    ),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        layer=lambda *_: (Attention, GatedMlp),
        default_context_length=32768,
        implied={"qk_norm": True},
        spellings=(_TOP_WINDOWS, ATTENTION_BIAS),
        defaults={"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096},
        usual=True,
    ),
    Family(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        layer=lambda arch, number: (Attention, arch.mlp_at(number)),
        default_context_length=32768,
        implied={"shared_gate": True},
        keys=EXPERT_KEYS | ROUTER_KEY | SHARED_KEY,
        spellings=(DENSE_LAYERS, _ODD_WINDOWS, switch("qkv_bias", "qkv_bias")),
        defaults={"qkv_bias": True, "norm_topk_prob": False, "num_key_value_heads": 16}
        | {"sliding_window": 4096},
        names=SHARED_NAMES,
        usual=True,
    ),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        layer=lambda arch, number: (Attention, arch.mlp_at(number)),
        default_context_length=32768,
        implied={"qk_norm": True},
        keys=EXPERT_KEYS | ROUTER_KEY,
        spellings=(DENSE_LAYERS, _ONE_WINDOW, ATTENTION_BIAS),
        aliases={"num_experts": "num_experts"},
        defaults={"num_key_value_heads": 4, "norm_topk_prob": False, "sliding_window": 4096},
        usual=True,
    ),
)
