"""DeepSeek-V4's experts. In its first layers a table gives each token's, by the token's id."""

from dataclasses import replace
from typing import Literal, Self

from ckptflow.blocks.compressed_attention import VARIANT
from ckptflow.blocks.experts import EXPERT, SHARED, Experts, ExpertsInMegatron
from ckptflow.model.block import TensorSpec
from ckptflow.model.mappings import Args, FoundBlock, HfMapping, ModelView, refuse_args
from ckptflow.model.settings import CountOrZero, Settings, Size

FIXED_SETTINGS = {"router_score": "sqrtsoftplus", "mlp_activation": "limited_swiglu"}
_TABLE = "mlp.router.tid2eid"
_ROUTER_ARGS = {"moe_router_score_function": "sqrtsoftplus", "moe_router_enable_expert_bias": True}
_CLAMP, _HASH_LAYERS = "activation_func_clamp_value", "moe_num_hash_layers"


def _hf_mlp_names(module: str, prefix: str) -> dict[str, str]:
    names = {"w1": "gate", "w3": "up", "w2": "down"}
    return {f"{module}.{key}.weight": prefix + name for key, name in names.items()}


class _HashedExpertsInMegatron(ExpertsInMegatron):
    def write_args(self, block: Experts, model: ModelView) -> Args:
        args = super().write_args(block, model) | _ROUTER_ARGS | {"moe_router_dtype": "fp32"}
        args |= {"swiglu": True, _CLAMP: block.swiglu_limit}
        return args | {_HASH_LAYERS: block.settings["hash_layers"]}

    def read_args(self, args: Args) -> Settings:
        """Return the router's and the clamp's settings. The tensors show which layers hash."""
        if not self.is_selected(args) or "moe_router_score_function" not in args:
            return {}
        if any(args.get(key) != value for key, value in _ROUTER_ARGS.items()):
            refuse_args(args, *_ROUTER_ARGS)
        is_swiglu = args.get("swiglu") and args.get("activation", "silu") == "silu"
        if not is_swiglu or not args.get(_CLAMP):
            refuse_args(args, *VARIANT, "swiglu", "activation", _CLAMP)
        if args.get("moe_router_topk") == 1:  # Megatron then does not normalise
            refuse_args(args, "moe_router_score_function", "moe_router_topk")
        return FIXED_SETTINGS | {"swiglu_limit": args[_CLAMP], "normalize_router": True}

    def measure(self, found: FoundBlock, measured: Settings) -> Settings:
        hash_layers = sum(_TABLE in keys for keys in found.layer_keys)
        return measured | FIXED_SETTINGS | {"hash_layers": hash_layers}

    def hybrid_symbol_of(self, block: Experts) -> str:
        """Return that of any experts. As its ``hybrid_symbol``, each E would select this block."""
        return Experts.megatron.hybrid_symbol

    def needs_earlier_layer(self, block: Experts) -> str:
        if not block.settings["hash_layers"]:
            return ""
        return "chooses experts by the tokens' ids, and only the first stage has those"


class HashedExperts(Experts):
    """The scores are the root of a softplus, and SwiGLU's two inputs are clamped."""

    TENSORS = Experts.TENSORS | {
        "router_balance": TensorSpec("num_experts", when="chooses_by_score", keeps_float32=True),
        "router_table": TensorSpec(
            "table_rows", "experts_per_token", when="hash_layers", has_integers=True
        ),
    }
    hf = HfMapping(
        tensors={
            "ffn_norm.weight": "mlp_norm",
            "ffn.gate.weight": "router",
            "ffn.gate.bias": "router_balance",
            "ffn.gate.tid2eid": "router_table",
            **_hf_mlp_names("ffn.experts.{expert}", EXPERT),
            **_hf_mlp_names("ffn.shared_experts", SHARED),
        },
        config={
            **Experts.hf.config,
            "num_experts": "n_routed_experts",
            "router_scale": "routed_scaling_factor",
            "swiglu_limit": "swiglu_limit",
        },
    )
    megatron = _HashedExpertsInMegatron(
        tensors={**Experts.megatron.tensors, _TABLE: "router_table"},
        input_norm=Experts.megatron.input_norm,
        marker="mlp_hyper_connection.bias",  # no other family has that
        switch=VARIANT,
        other_settings=("hash_layers",),
        claimed_args=(*_ROUTER_ARGS, _CLAMP, _HASH_LAYERS),
        flags=(_HASH_LAYERS,),
    )

    vocab_size: Size
    router_score: Literal["softmax", "sqrtsoftplus"] = "softmax"  # type: ignore[assignment]
    mlp_activation: Literal["swiglu", "limited_swiglu"] = "swiglu"  # type: ignore[assignment]
    hash_layers: CountOrZero = 0  # the first ones. A layer's block has it only if it is one.

    @property
    def chooses_by_score(self) -> bool:
        return not self.hash_layers

    @property
    def table_rows(self) -> int:
        """One for each token, and none for the padding that an embedding has."""
        return self.vocab_size

    @classmethod
    def for_layer(cls, settings: Settings, layer: int) -> Self:
        block = cls.from_settings(settings)
        if block.hash_layers > settings["num_layers"]:
            raise ValueError(f"it has fewer layers than its {block.hash_layers} hash_layers")
        return block if layer < block.hash_layers else replace(block, hash_layers=0)
