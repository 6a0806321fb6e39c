"""A mixture of experts (MoE): gated MLPs, of which a router chooses a few for each token."""

from collections.abc import Iterator
from typing import Literal, Self

from ckptflow.blocks.mlp import (
    MEGATRON_POST_NORM,
    MLP_NORMS,
    GatedMlp,
    MlpBase,
    MlpInMegatron,
    hf_mlp_names,
    megatron_mlp_rules,
    mlp_tensors,
)
from ckptflow.blocks.patterns import DENSE, EXPERTS, has_experts
from ckptflow.model.block import TensorSpec
from ckptflow.model.config import as_config, config_value, is_enabled, pick_settings
from ckptflow.model.mappings import (
    ARGS_IN_MESSAGES,
    Args,
    FoundBlock,
    HfMapping,
    InputNorm,
    ModelView,
    pick_optional_args,
    read_layer_mask,
    refuse_args,
    write_layer_mask,
)
from ckptflow.model.rule import with_biases
from ckptflow.model.settings import Count, CountOrZero, Positive, Settings, SizeOrZero

EXPERT, SHARED = "experts.{expert}.", "shared."  # what their tensors' logical names begin with
_SIZE_ARGS = {
    "num_experts": "num_experts",
    "ffn_size": "moe_ffn_hidden_size",
    "experts_per_token": "moe_router_topk",
}
# Megatron has None for the neutral value of these.
_OPTIONAL_ARGS = {
    "router_scale": "moe_router_topk_scaling_factor",
    "expert_groups": "moe_router_num_groups",
    "chosen_groups": "moe_router_group_topk",
    "shared_ffn_size": "moe_shared_expert_intermediate_size",
    "shared_gate": "moe_shared_expert_gate",
}
_SCORE, _EXPERT_BIAS = "moe_router_score_function", "moe_router_enable_expert_bias"
_LAYER_MASK = "moe_layer_freq"


def _mlp_pattern_setting(in_layers: list[bool]) -> Settings:
    """Return the ``mlp_pattern`` setting, given whether each layer has experts."""
    return {"mlp_pattern": "".join(EXPERTS if present else DENSE for present in in_layers)}


class ExpertsInMegatron(MlpInMegatron["Experts"]):
    def write_args(self, block: "Experts", model: ModelView) -> Args:
        args = super().write_args(block, model)
        if not block.num_experts:
            return args
        args |= as_config(block.settings, _SIZE_ARGS)
        args["moe_router_pre_softmax"] = not block.normalize_router
        neutral = block.neutral_settings()
        for name, key in _OPTIONAL_ARGS.items():
            if block.settings[name] != neutral[name]:
                args[key] = block.settings[name]
        if block.expert_groups > 1:
            args["moe_router_group_topk"] = block.chosen_groups
        if block.has_sigmoid_router:
            args |= {_SCORE: "sigmoid", _EXPERT_BIAS: True}
            args["moe_router_dtype"] = "fp32"  # as transformers computes it
        if dense_ffn_size := model.settings["dense_ffn_size"]:
            args["ffn_hidden_size"] = dense_ffn_size
            args[_LAYER_MASK] = write_layer_mask(model, block)
        return args

    def read_args(self, args: Args) -> Settings:
        """Return the MoE settings in Megatron's args. A run without experts has no MoE args."""
        settings = super().read_args(args) | pick_settings(args, _SIZE_ARGS)
        settings |= pick_optional_args(args, _OPTIONAL_ARGS, Experts.neutral_settings())
        settings |= _read_router_args(args)
        if not args.get("moe_router_group_topk") and "expert_groups" in settings:
            settings |= {"expert_groups": 1, "chosen_groups": 1}
        if is_enabled(args.get(_LAYER_MASK)):
            mask = read_layer_mask(args, _LAYER_MASK, odd_one_out=0)
            # An integer N means that the first of every N layers has experts. read_layer_mask
            # gives that layer the False, so the mask is inverted.
            if not isinstance(args[_LAYER_MASK], list | tuple):
                mask = [not present for present in mask]
            settings |= _mlp_pattern_setting(mask)
            settings |= pick_settings(args, {"dense_ffn_size": "ffn_hidden_size"})
        return settings

    def measure(self, found: FoundBlock, measured: Settings) -> Settings:
        """Return the settings measured so far, plus those that the MoE tensors show.

        ``ffn_size`` becomes the experts' size, and a dense MLP's moves to ``dense_ffn_size``.
        """
        settings = found.sizes | measured | _mlp_pattern_setting(found.in_layers)
        if expert_ffn_size := found.expert_sizes.get("ffn_size"):
            settings |= {"dense_ffn_size": measured.get("ffn_size", 0), "ffn_size": expert_ffn_size}
        if "mlp.router.expert_bias" in found.shapes:
            settings["router_score"] = "sigmoid"
        return settings

    def unsupported_values(self, block: "Experts") -> Iterator[str]:
        top_k = block.experts_per_token
        if top_k == 1 and block.normalize_router:
            yield "one expert per token with normalised routing"
        if block.has_sigmoid_router and top_k > 1 and not block.normalize_router:
            yield "a sigmoid router that is not normalised (norm_topk_prob=false)"
        if block.expert_groups > 1 and top_k // block.chosen_groups != block.group_top_k:
            yield (
                f"grouped routing that ranks a group by its best {block.group_top_k} "
                f"(n_group={block.expert_groups}, topk_group={block.chosen_groups})"
            )

    def warnings(
        self, block: "Experts", model: ModelView, tp: int, norms: str | None
    ) -> Iterator[str]:
        if block.num_experts and not any(write_layer_mask(model, block)):
            yield (
                f"The config gives {block.num_experts} experts, but every layer is dense, and "
                "Megatron-LM 0.21 then fails after its first step. To train this model, set the "
                "number of experts in the source's config.json to 0."
            )


def _read_router_args(args: Args) -> Settings:
    """Return the router's settings from Megatron's args, or refuse an unsupported router."""
    score = args.get(_SCORE)
    if score not in (None, "softmax", "sigmoid"):
        refuse_args(args, _SCORE)
    is_sigmoid = score == "sigmoid"
    if bool(args.get(_EXPERT_BIAS)) != is_sigmoid:
        refuse_args(args, _SCORE, _EXPERT_BIAS)
    settings: Settings = {"router_score": score} if score else {}
    top_k = config_value(args, "moe_router_topk", CountOrZero, 0, ARGS_IN_MESSAGES)
    chosen_groups = config_value(args, "moe_router_group_topk", CountOrZero, 0, ARGS_IN_MESSAGES)
    if is_sigmoid:
        settings["normalize_router"] = top_k != 1
    elif "moe_router_pre_softmax" in args:
        settings["normalize_router"] = not args["moe_router_pre_softmax"]
    is_grouped = chosen_groups and chosen_groups != args.get("moe_router_num_groups")
    # Megatron ranks a group by its best top_k // chosen_groups experts. transformers always uses
    # the best 2 with a sigmoid router, and the best 1 with softmax.
    if is_grouped and top_k // chosen_groups != (2 if is_sigmoid else 1):
        refuse_args(args, "moe_router_topk", "moe_router_group_topk")
    return settings


class Experts(MlpBase):
    """Routed experts, and maybe a shared expert that gets every token."""

    TITLE = "MLP"
    TENSORS = {
        **MLP_NORMS,
        # Rounding a sigmoid router changes which experts it chooses, so publishers keep float32.
        "router": TensorSpec(
            "num_experts", "hidden_size", keeps_float32="has_sigmoid_router", never_quantized=True
        ),
        "router_bias": TensorSpec("num_experts", when="mlp_bias"),
        "router_balance": TensorSpec("num_experts", when="has_sigmoid_router", keeps_float32=True),
        **mlp_tensors(EXPERT),
        "shared.gate": TensorSpec("shared_ffn_size", "hidden_size", when="shared_ffn_size"),
        "shared.up": TensorSpec("shared_ffn_size", "hidden_size", when="shared_ffn_size"),
        "shared.down": TensorSpec("hidden_size", "shared_ffn_size", when="shared_ffn_size"),
        "shared_router": TensorSpec(1, "hidden_size", when="shared_gate", never_quantized=True),
    }
    hf = HfMapping(
        tensors={
            "post_attention_layernorm.weight": "mlp_norm",
            "mlp.gate.weight": "router",
            "mlp.gate.e_score_correction_bias": "router_balance",
            **hf_mlp_names("mlp.experts.{expert}", EXPERT),
            **hf_mlp_names("mlp.shared_experts", SHARED),
            "mlp.shared_expert_gate.weight": "shared_router",
        },
        config={
            "ffn_size": "moe_intermediate_size",
            "num_experts": "num_experts",
            "experts_per_token": "num_experts_per_tok",
        },
    )
    megatron = ExpertsInMegatron(
        tensors={
            **with_biases({"mlp.router.weight": "router"}),
            **MEGATRON_POST_NORM,
            "mlp.router.expert_bias": "router_balance",
            **with_biases(megatron_mlp_rules("mlp.experts.local_experts.{expert}", EXPERT)),
            **megatron_mlp_rules("mlp.shared_experts", SHARED),
            "mlp.shared_experts.gate_weight": "shared_router",
        },
        input_norm=InputNorm("mlp_norm", "pre_mlp_layernorm"),
        marker="mlp.router.weight",
        other_settings=(
            *_SIZE_ARGS, *_OPTIONAL_ARGS, "normalize_router", "router_score", "dense_ffn_size",
            "dense_layers", "mlp_pattern",
        ),
        other_args=(*_SIZE_ARGS.values(), *_OPTIONAL_ARGS.values()),
        llama_values={
            "num_experts": None, _LAYER_MASK: 1, _SCORE: "softmax", _EXPERT_BIAS: None,
            "moe_router_pre_softmax": None, "moe_router_group_topk": None,
            "moe_router_topk_scaling_factor": 1, "moe_shared_expert_gate": None,
            "moe_shared_expert_intermediate_size": None,
        },
        flags=(_SCORE, _EXPERT_BIAS, "moe_router_dtype", *_OPTIONAL_ARGS.values()),
        layer_mask_arg=_LAYER_MASK,
        hybrid_symbol="E",
    )  # fmt: skip

    num_experts: CountOrZero = 0
    experts_per_token: CountOrZero = 0
    normalize_router: bool = True  # whether the chosen experts' weights are scaled to sum to 1
    # A sigmoid router adds a bias to the scores, which only affects the choice of experts.
    router_score: Literal["softmax", "sigmoid"] = "softmax"
    router_scale: Positive = 1.0
    expert_groups: Count = 1
    chosen_groups: Count = 1
    shared_ffn_size: SizeOrZero = 0
    shared_gate: bool = False

    @property
    def has_sigmoid_router(self) -> bool:
        return self.router_score == "sigmoid"

    @property
    def group_top_k(self) -> int:
        """How many of a group's best scores are summed to rank it: 2 in DeepSeek-V3, 1 in V2."""
        return 2 if self.has_sigmoid_router else 1

    @classmethod
    def for_layer(cls, settings: Settings, layer: int) -> Self:
        has_dense_layers = settings["dense_layers"] or settings["mlp_pattern"]
        if has_dense_layers and not settings["dense_ffn_size"]:
            raise ValueError("it needs source.base, or model.dense_ffn_size")
        return cls.from_settings(settings)

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        if settings.get("expert_groups", 0) == settings.get("chosen_groups"):  # all are chosen
            return settings | {"expert_groups": 1, "chosen_groups": 1}
        return settings

    def check(self) -> None:
        if not 1 <= self.experts_per_token <= self.num_experts:
            raise ValueError(f"model.experts_per_token must be from 1 to {self.num_experts}")
        per_group, rest = divmod(self.num_experts, self.expert_groups)
        has_enough_experts = self.experts_per_token <= per_group * self.chosen_groups
        if rest or not has_enough_experts or self.chosen_groups > self.expert_groups:
            raise ValueError(
                f"{self.chosen_groups} of {self.expert_groups} groups cannot be chosen"
            )
        if self.shared_gate:
            self.require("shared_ffn_size")

    def tp_dimensions(self) -> dict[str, int]:
        """Return only the shared expert's size: routed experts have a TP size of their own."""
        return {"rows of the shared expert": self.shared_ffn_size} if self.shared_ffn_size else {}


def choose_mlp(settings: Settings, layer: int) -> type[Experts | GatedMlp]:
    """Return the class of a layer's MLP, in a family that mixes dense and expert layers."""
    return Experts if has_experts(settings, layer) else GatedMlp
