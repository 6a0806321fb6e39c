"""Gemma 4's MLP, alone or beside experts. Each has the scalar on its layer's output."""

from dataclasses import replace
from typing import Self

from ckptflow.blocks.experts import EXPERT, SHARED, Experts, ExpertsInMegatron
from ckptflow.blocks.gemma4_attention import SWITCH, is_gemma4, shares_kv
from ckptflow.blocks.mlp import GatedMlp, hf_mlp_names, megatron_mlp_rules
from ckptflow.model.block import TensorSpec
from ckptflow.model.mappings import (
    SWIFT,
    Args,
    FoundBlock,
    HfMapping,
    InputNorm,
    MegatronMapping,
    ModelView,
)
from ckptflow.model.rule import Rule, ShortTable
from ckptflow.model.settings import Settings

_SCALAR = {"layer_scalar": "layer_scalar"}
_HF_NORMS = {
    "pre_feedforward_layernorm.weight": "mlp_norm",
    "post_feedforward_layernorm.weight": "mlp_post_norm",
}
_SWIFT_NORM = InputNorm("mlp_norm", "pre_mlp_layernorm", "mlp.linear_fc1")
_IN_SWIFT = _SCALAR | {"post_feedforward_layernorm.weight": "mlp_post_norm"}
_DOUBLE_WIDE = "use_double_wide_mlp"


def bridge_norms(names: dict[str, str]) -> ShortTable:
    """Return the rules for norms of Bridge's own class, given each module's logical name."""
    return {f"{module}.weight": Rule(name, no_extra_state=True) for module, name in names.items()}


class _Gemma4MlpInMegatron(MegatronMapping["Gemma4Mlp"]):
    def write_args(self, block: "Gemma4Mlp", model: ModelView) -> Args:
        is_wide = block.double_wide_mlp
        return {_DOUBLE_WIDE: is_wide, "hetereogenous_dist_checkpoint": is_wide}

    def read_args(self, args: Args) -> Settings:
        return {"double_wide_mlp": args.get(_DOUBLE_WIDE, False)} if is_gemma4(args) else {}


class Gemma4Mlp(GatedMlp):
    TENSORS = GatedMlp.TENSORS | {"layer_scalar": TensorSpec(1)}
    hf = HfMapping(tensors=_HF_NORMS | hf_mlp_names("mlp") | _SCALAR, config=GatedMlp.hf.config)
    megatron = _Gemma4MlpInMegatron(
        tensors={
            **bridge_norms(
                {"pre_mlp_layernorm": "mlp_norm", "post_mlp_layernorm": "mlp_post_norm"}
            ),
            **megatron_mlp_rules("mlp"),
            **_SCALAR,
        },
        other_settings=("double_wide_mlp",),
        other_args=(_DOUBLE_WIDE,),
    )
    megatron_by_stack = {
        SWIFT: replace(
            megatron, tensors={**megatron_mlp_rules("mlp"), **_IN_SWIFT}, input_norm=_SWIFT_NORM
        )
    }

    double_wide_mlp: bool = False  # in the layers that share KV

    @classmethod
    def for_layer(cls, settings: Settings, layer: int) -> Self:
        block = cls.from_settings(settings)
        is_wide = block.double_wide_mlp and shares_kv(settings, layer)
        return replace(block, ffn_size=2 * block.ffn_size) if is_wide else block


class _Gemma4ExpertsInMegatron(ExpertsInMegatron):
    def is_selected(self, args: Args) -> bool:
        return is_gemma4(args)

    def read_args(self, args: Args) -> Settings:
        """Return that the router is normalised, as it is whatever moe_router_pre_softmax says."""
        return {"normalize_router": True} if self.is_selected(args) else {}

    def measure(self, found: FoundBlock, measured: Settings) -> Settings:
        return super().measure(found, measured) | {"dense_ffn_size": 0}


class Gemma4Experts(Experts):
    """The dense MLP is the shared expert. It and the routed ones each have their own two norms."""

    TENSORS = Experts.TENSORS | {
        "shared_post_norm": TensorSpec("hidden_size"),
        "experts_norm": TensorSpec("hidden_size"),
        "experts_post_norm": TensorSpec("hidden_size"),
        "router_input_scale": TensorSpec("hidden_size"),
        "router_expert_scale": TensorSpec("num_experts"),
        "layer_scalar": TensorSpec(1),
    }
    hf = HfMapping(
        tensors={
            **_HF_NORMS,
            **hf_mlp_names("mlp", SHARED),
            "post_feedforward_layernorm_1.weight": "shared_post_norm",
            "pre_feedforward_layernorm_2.weight": "experts_norm",
            "post_feedforward_layernorm_2.weight": "experts_post_norm",
            "router.proj.weight": "router",
            "router.scale": "router_input_scale",
            "router.per_expert_scale": "router_expert_scale",
            "experts.gate_up_proj": Rule((f"{EXPERT}gate", f"{EXPERT}up"), stacked=True),
            "experts.down_proj": Rule(f"{EXPERT}down", stacked=True),
            **_SCALAR,
        }
    )
    megatron = _Gemma4ExpertsInMegatron(
        tensors={
            "pre_mlp_layernorm.weight": "experts_norm",
            **bridge_norms(
                {
                    "pre_shared_expert_layernorm": "mlp_norm",
                    "mlp.post_shared_expert_layernorm": "shared_post_norm",
                    "mlp.post_moe_layernorm": "experts_post_norm",
                    "post_ffn_layernorm": "mlp_post_norm",
                }
            ),
            "mlp.router.weight": "router",
            "mlp.router.scale": "router_input_scale",
            "mlp.router.per_expert_scale": "router_expert_scale",
            **megatron_mlp_rules("mlp.experts.local_experts.{expert}", EXPERT),
            **megatron_mlp_rules("mlp.shared_experts", SHARED),
            **_SCALAR,
        },
        marker="mlp.router.per_expert_scale",
        switch=SWITCH,
    )
    megatron_by_stack = {
        SWIFT: replace(
            megatron,
            tensors={
                **megatron_mlp_rules("mlp", SHARED),
                "post_feedforward_layernorm_1.weight": "shared_post_norm",
                "post_feedforward_layernorm_2.weight": "experts_post_norm",
                "experts_mlp.pre_feedforward_layernorm_2.weight": "experts_norm",
                "experts_mlp.router.weight": "router",
                "experts_mlp.scale": "router_input_scale",
                "experts_mlp.per_expert_scale": "router_expert_scale",
                **megatron_mlp_rules("experts_mlp.experts.local_experts.{expert}", EXPERT),
                **_IN_SWIFT,
            },
            input_norm=_SWIFT_NORM,
            marker="experts_mlp.per_expert_scale",
            te_modules=(
                "post_feedforward_layernorm_1",
                "post_feedforward_layernorm_2",
                "pre_feedforward_layernorm_2",
            ),
        )
    }

    def check(self) -> None:
        super().check()
        self.require("shared_ffn_size")
