"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention."""

from dataclasses import replace
from typing import Any

from ckptflow.base.errors import UnsupportedError
from ckptflow.blocks.experts import Experts, choose_mlp
from ckptflow.blocks.mlp import GatedMlp
from ckptflow.blocks.sparse_attention import (
    OWN_INDEXER,
    SHARED_INDEXER,
    SparseAttention,
    find_schedule,
    list_indexer_letters,
)
from ckptflow.families.built_in import deepseek, glm
from ckptflow.families.config_mappings import layer_numbers
from ckptflow.families.ignored_settings import (
    DENSE_LAYERS_FIRST_IN_SWIFT,
    NO_ROPE_SCALING,
    UNTIED_HEAD,
)
from ckptflow.families.stack_support import IgnoredSetting, StackSupport, in_swift
from ckptflow.model.config import Config, ConfigMapping, config_value, read_count
from ckptflow.model.mappings import BRIDGE, SWIFT
from ckptflow.model.settings import Settings

_INDEXER_TYPES = {OWN_INDEXER: "full", SHARED_INDEXER: "shared"}


def _read_indexers(config: Config) -> Settings:
    """Return which layers have an indexer, from the first of three forms that the config has."""
    layers = len(layer_numbers(config))
    frequency = max(read_count(config, "index_topk_freq"), 1)
    periodic = list_indexer_letters(
        layers, frequency, read_count(config, "index_skip_topk_offset", 2)
    )
    listed = config_value(config, "index_topk_pattern", str | list[str], periodic)
    listed = config_value(config, "indexer_types", str | list[str], listed)
    letters = {name: letter for letter, name in _INDEXER_TYPES.items()}
    pattern = "".join(letters.get(each, each) for each in listed)
    if len(pattern) < layers:
        raise UnsupportedError("indexer_types must have full or shared for each layer")
    return {"index_topk_pattern": pattern}


def _write_indexers(settings: Settings) -> dict[str, Any]:
    pattern = settings["index_topk_pattern"] or OWN_INDEXER * settings["num_layers"]
    config: dict[str, Any] = {"indexer_types": [_INDEXER_TYPES[letter] for letter in pattern]}
    if SHARED_INDEXER in pattern and (
        schedule := find_schedule(pattern)
    ):  # ms-swift reads only this
        config["index_topk_freq"], config["index_skip_topk_offset"] = schedule
    return config


def _require_indexed_layers(config: dict[str, Any]) -> dict[str, Any]:
    if set(config_value(config, "layer_types", list[str], [])) - {"indexed_attention"}:
        raise UnsupportedError("layer_types other than indexed_attention are not supported")
    return config


def _in_swift(model_type: str) -> StackSupport:
    support = in_swift(model_type, lists_layers=True, assumption=_ROUNDING)
    return support.ignoring(DENSE_LAYERS_FIRST_IN_SWIFT)


_INDEXERS = ConfigMapping(
    settings=("index_topk_pattern",),
    keys=("indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"),
    read=_read_indexers,
    write=_write_indexers,
)
_ROUNDING = "that the indexer chooses the same tokens with its heads' weights in bfloat16"
_DEFAULTS = {**deepseek.V3.config_defaults, "index_topk": 2048, "index_head_dim": 128}

_V3_2 = replace(
    deepseek.V3,
    model_type="deepseek_v32",
    hf_class="DeepseekV32ForCausalLM",
    blocks=(SparseAttention, GatedMlp, Experts),
    choose_blocks=lambda settings, layer: (SparseAttention, choose_mlp(settings, layer)),
    fixed_settings={"router_score": "sigmoid", "index_rope_interleaved": False},
    config_mappings=(
        deepseek.Q_RANK,
        deepseek.EXPERT_GROUPS,
        deepseek.SHARED_EXPERTS,
        glm.mlp_layer_types(lambda config: read_count(config, "first_k_dense_replace")),
    ),
    config_defaults=_DEFAULTS | {"index_n_heads": 64},
    default_context_length=163840,
    config_aliases={"num_local_experts": "num_experts", "num_experts": "num_experts"},
    normalize_config=_require_indexed_layers,
    # transformers ignores it, and servers follow it.
    fixed_config={**deepseek.V3.fixed_config, "indexer_rope_interleave": False},
    ignored_config_keys=(*deepseek.V3.ignored_config_keys, "layer_types"),
    classifiers=(),
    has_remote_code=False,
    required_setting="index_n_heads",
    never_guessed=("index_rope_interleaved",),
    stacks={SWIFT: _in_swift("deepseek_v32")},
)
_GLM_5 = replace(
    _V3_2,
    model_type="glm_moe_dsa",
    hf_class="GlmMoeDsaForCausalLM",
    fixed_settings={"router_score": "sigmoid", "index_rope_interleaved": True},
    config_mappings=(*_V3_2.config_mappings, _INDEXERS),
    config_defaults={
        **_DEFAULTS,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
    },
    default_context_length=202752,
    fixed_config={**deepseek.V3.fixed_config, "indexer_rope_interleave": True},
    stacks={
        BRIDGE: StackSupport(
            ignored_settings=(
                NO_ROPE_SCALING,
                UNTIED_HEAD,
                IgnoredSetting("mtp_layers", 0, "mtp_num_layers"),
            ),
            is_hybrid=True,
            assumption=_ROUNDING,
            bridge_code=r"glm_moe_dsa\.glm5_(config|provider)\.GLM5Model(Builder|Config|Provider)",
        ),
        SWIFT: _in_swift("glm_moe_dsa"),
    },
)

FAMILIES = [_V3_2, _GLM_5]
