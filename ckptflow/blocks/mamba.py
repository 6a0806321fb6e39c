"""Mamba-2: a state-space layer, as in Nemotron-H and Nemotron 3."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from ckptflow.base import limits
from ckptflow.blocks.patterns import repeat_pattern
from ckptflow.model.block import NormedBlock, TensorSpec, norm_tensors
from ckptflow.model.config import pick_settings
from ckptflow.model.mappings import (
    SWIFT,
    Args,
    HfMapping,
    InputNorm,
    MegatronMapping,
    read_hybrid_pattern,
    refuse_args,
)
from ckptflow.model.rule import COLUMNS, RANKS, ROWS, Rule, with_biases
from ckptflow.model.settings import CountOrZero, Settings, Size, SizeOrZero

_PROJECTIONS = ("mamba_z", "mamba_x", "mamba_b", "mamba_c", "mamba_dt")
_FILTERS = ("mamba_conv_x", "mamba_conv_b", "mamba_conv_c")
_SIZES = ("mamba_num_heads", "mamba_head_dim", "mamba_num_groups", "mamba_state_dim")
_CONV_SIZE_IN_MEGATRON, _NORM_EPS_IN_MEGATRON = 4, 1e-5
_PATTERN_ARGS = ("hybrid_layer_pattern", "hybrid_override_pattern")
_WITHOUT_A_ROUTER = {
    "normalize_router": True, "router_scale": 1.0, "expert_groups": 1, "chosen_groups": 1,
}  # fmt: skip
_REPEATED_MTP = "mtp_use_repeated_layer"


class _MambaInMegatron(MegatronMapping["Mamba2"]):
    def is_selected(self, args: Args) -> bool:
        return "M" in read_hybrid_pattern(args)

    def read_args(self, args: Args) -> Settings:
        if not self.is_selected(args):
            return {}
        pattern, *mtp_patterns = read_hybrid_pattern(args).split("/")
        if set(pattern) - set("M*-E"):
            refuse_args(args, *_PATTERN_ARGS)
        if args.get("layernorm_epsilon") not in (None, _NORM_EPS_IN_MEGATRON):
            refuse_args(args, *_PATTERN_ARGS, "layernorm_epsilon")
        settings = pick_settings(args, self.args)
        settings |= {"layer_pattern": pattern, "num_layers": len(pattern)}
        if mtp_patterns:
            settings["mtp_layers"] = len(mtp_patterns)
        if args.get(_REPEATED_MTP) and (mtp_patterns or args.get("mtp_num_layers")):
            settings["mtp_layers"] = 1  # which every depth uses
        return settings | {"mamba_conv_size": _CONV_SIZE_IN_MEGATRON}

    def unsupported_values(self, block: "Mamba2") -> Iterator[str]:
        if block.mamba_conv_size != _CONV_SIZE_IN_MEGATRON:
            yield f"Mamba with conv_kernel={block.mamba_conv_size} (its own is always 4)"
        if block.norm_eps != _NORM_EPS_IN_MEGATRON:
            yield f"Mamba with layer_norm_epsilon={block.norm_eps} (its own is always 1e-05)"


class Mamba2(NormedBlock):
    TITLE = "Mamba"
    TENSORS = {
        **norm_tensors("attention_norm"),
        "mamba_z": TensorSpec("mamba_inner_size", "hidden_size"),
        "mamba_x": TensorSpec("mamba_inner_size", "hidden_size"),
        "mamba_b": TensorSpec("mamba_states_size", "hidden_size"),
        "mamba_c": TensorSpec("mamba_states_size", "hidden_size"),
        "mamba_dt": TensorSpec("mamba_num_heads", "hidden_size"),
        "mamba_conv_x": TensorSpec("mamba_inner_size", 1, "mamba_conv_size"),
        "mamba_conv_b": TensorSpec("mamba_states_size", 1, "mamba_conv_size"),
        "mamba_conv_c": TensorSpec("mamba_states_size", 1, "mamba_conv_size"),
        "mamba_conv_x_bias": TensorSpec("mamba_inner_size"),
        "mamba_conv_b_bias": TensorSpec("mamba_states_size"),
        "mamba_conv_c_bias": TensorSpec("mamba_states_size"),
        "mamba_log_rate": TensorSpec("mamba_num_heads", keeps_float32=True),
        "mamba_skip": TensorSpec("mamba_num_heads", keeps_float32=True),
        "mamba_step_bias": TensorSpec("mamba_num_heads"),
        "mamba_norm": TensorSpec("mamba_inner_size", never_centred=True),
        "mamba_o": TensorSpec("hidden_size", "mamba_inner_size"),
    }
    hf = HfMapping(
        tensors={
            "norm.weight": "attention_norm",
            "mixer.in_proj.weight": _PROJECTIONS,
            **with_biases({"mixer.conv1d.weight": _FILTERS}),
            "mixer.A_log": "mamba_log_rate",
            "mixer.D": "mamba_skip",
            "mixer.dt_bias": "mamba_step_bias",
            "mixer.norm.weight": "mamba_norm",
            "mixer.out_proj.weight": "mamba_o",
        },
        config={
            "mamba_num_heads": "mamba_num_heads",
            "mamba_head_dim": "mamba_head_dim",
            "mamba_num_groups": "n_groups",
            "mamba_state_dim": "ssm_state_size",
            "mamba_conv_size": "conv_kernel",
        },
    )
    megatron = _MambaInMegatron(
        tensors={
            "mixer.in_proj.weight": Rule(_PROJECTIONS, ROWS, interleave=RANKS),
            **with_biases({"mixer.conv1d.weight": Rule(_FILTERS, ROWS, interleave=RANKS)}),
            "mixer.A_log": Rule("mamba_log_rate", ROWS),
            "mixer.D": Rule("mamba_skip", ROWS),
            "mixer.dt_bias": Rule("mamba_step_bias", ROWS),
            "mixer.norm.weight": Rule("mamba_norm", ROWS, no_extra_state=True),
            "mixer.out_proj.weight": Rule("mamba_o", COLUMNS),
        },
        input_norm=InputNorm("attention_norm", "norm", "mixer.in_proj"),
        marker="mixer.A_log",
        args={name: name for name in _SIZES},
        switch={"is_hybrid_model": True},
        other_settings=("layer_pattern",),
        other_args=(*_PATTERN_ARGS, _REPEATED_MTP),
        hybrid_symbol="M",
        needs_hybrid_model=True,
        has_own_layer_spec=True,
        te_modules=("in_proj", "out_proj"),
        torch_dist_suffixes={
            "mixer.in_proj.weight": ("z", "x", "B", "C", "dt"),
            "mixer.conv1d.weight": ("x", "B", "C"),
            "mixer.conv1d.bias": ("x", "B", "C"),
        },
        keys_in_rank_files={
            "mixer.conv1d.weight": "mixer.conv1d_weight",
            "mixer.conv1d.bias": "mixer.conv1d_bias",
        },
    )
    # ms-swift does not fuse the input norm into in_proj.
    megatron_by_stack = {
        SWIFT: replace(
            megatron,
            input_norm=InputNorm("attention_norm", "norm"),
            te_modules=(*megatron.te_modules, "norm"),
        )
    }

    mamba_num_heads: CountOrZero = 0
    mamba_head_dim: SizeOrZero = 0
    mamba_num_groups: CountOrZero = 0  # of heads, which share B and C
    mamba_state_dim: SizeOrZero = 0
    mamba_conv_size: Size = 4
    # Each layer is one block: M is Mamba, * attention, - an MLP and E experts.
    layer_pattern: Annotated[str, Meta(pattern=r"^[M*E-]*\Z", max_length=limits.REPEATS)] = ""

    @property
    def mamba_inner_size(self) -> int:
        return self.mamba_num_heads * self.mamba_head_dim

    @property
    def mamba_states_size(self) -> int:
        return self.mamba_num_groups * self.mamba_state_dim

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        """Give ``layer_pattern`` a letter for each layer. It alone then says which have experts."""
        pattern = settings.get("layer_pattern")
        if not pattern:
            return settings
        pattern = repeat_pattern(pattern, settings.get("num_layers") or len(pattern))
        kept = {
            name: settings[name] for name in settings if name not in ("dense_layers", "mlp_pattern")
        }
        if "-" not in pattern or "E" not in pattern:
            kept["dense_ffn_size"] = 0
        if "E" not in pattern:
            kept |= _WITHOUT_A_ROUTER
        return kept | {"layer_pattern": pattern}

    def check(self) -> None:
        self.require(*_SIZES)
        if self.mamba_num_heads % self.mamba_num_groups:
            raise ValueError("Mamba's groups do not divide its heads")

    def tp_dimensions(self) -> dict[str, int]:
        return {"groups of Mamba": self.mamba_num_groups}
