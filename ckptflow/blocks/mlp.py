"""Dense MLPs, with or without a gate, and their activations."""

from typing import Any, ClassVar, Literal, Self, TypeVar

from ckptflow.model.block import NormedBlock, TensorSpec, norm_tensors
from ckptflow.model.mappings import (
    Args,
    HfMapping,
    InputNorm,
    MegatronMapping,
    ModelView,
    refuse_args,
)
from ckptflow.model.rule import COLUMNS, RANKS, ROWS, Rule, Table, with_biases
from ckptflow.model.settings import Positive, Settings, Size

MLP_NORMS = norm_tensors("mlp_norm") | {
    "mlp_post_norm": TensorSpec("hidden_size", when="post_norms")
}
MEGATRON_POST_NORM = {"mlp.linear_fc2.post_layernorm.weight": Rule("mlp_post_norm")}
_TANH_GELUS = ("fast_gelu", "openai_gelu")
_OFFSET, _CLAMP = "glu_linear_offset", "activation_func_clamp_value"


class MlpBase(NormedBlock):
    """The settings that dense MLPs and experts share."""

    ffn_size: Size  # of each expert, in a model that has them
    mlp_bias: bool = False  # the router's too
    mlp_activation: Literal["swiglu", "clamped_swiglu", "geglu", "gelu", "gelu_tanh"] = "swiglu"
    swiglu_limit: Positive = 7.0  # of clamped_swiglu
    post_norms: bool = False  # a second norm, on the block's result


M = TypeVar("M", bound=MlpBase)


def mlp_tensors(
    prefix: str = "", inputs: tuple[str, ...] = ("gate", "up")
) -> dict[str, TensorSpec]:
    """Return the specs of one MLP's matrices and biases. ``inputs`` names its input matrices."""
    tensors = {prefix + name: TensorSpec("ffn_size", "hidden_size") for name in inputs}
    tensors[f"{prefix}down"] = TensorSpec("hidden_size", "ffn_size")
    biases = {
        f"{name}_bias": TensorSpec(spec.axes[0], when="mlp_bias") for name, spec in tensors.items()
    }
    return tensors | biases


def hf_mlp_names(module: str, prefix: str = "") -> dict[str, str]:
    """Return the keys of a gated MLP's matrices in transformers, with their logical names."""
    return {f"{module}.{name}_proj.weight": prefix + name for name in ("gate", "up", "down")}


def megatron_mlp_rules(module: str, prefix: str = "") -> Table:
    """Return the rules for an MLP's matrices. Each rank fuses its own share of gate and up."""
    fused = (f"{prefix}gate", f"{prefix}up")
    return {
        f"{module}.linear_fc1.weight": Rule(fused, ROWS, interleave=RANKS),
        f"{module}.linear_fc2.weight": Rule(f"{prefix}down", COLUMNS),
    }


class MlpInMegatron(MegatronMapping[M]):
    """Writes and reads the arguments of the activation."""

    def write_args(self, block: M, model: ModelView) -> Args:
        activation: str = block.mlp_activation
        args: Args = {
            "swiglu": activation == "swiglu",
            "squared_relu": activation == "squared_relu",
        }
        if activation == "clamped_swiglu":
            # The fused activation clamps before it adds the bias, and the model clamps after.
            args |= {"quick_geglu": True, "bias_gelu_fusion": False}
            args |= {_CLAMP: block.swiglu_limit, _OFFSET: 1.0}
        elif activation == "squared_relu":
            args["bias_gelu_fusion"] = False
        elif activation != "swiglu":  # only the fused GELU is the tanh approximation
            args["bias_gelu_fusion"] = activation != "gelu"
        if activation == "geglu":
            args["gated_linear_unit"] = True
        return args | super().write_args(block, model)

    def read_args(self, args: Args) -> Settings:
        return _read_activation(args) | super().read_args(args)


def _read_activation(args: Args) -> Settings:
    """Return the activation's settings from Megatron's args, or {} if the args do not record it.

    Args that come from a TransformerConfig name the function in ``activation``, and have its
    ``gated_linear_unit`` under ``swiglu``. So ``swiglu`` may only mean that the MLP is gated.
    """
    function, gated = args.get("activation"), args.get("swiglu")
    if args.get("quick_geglu") or function == "quick_gelu":
        if args.get(_OFFSET) != 1 or not args.get(_CLAMP):
            refuse_args(args, "quick_geglu", "activation", _OFFSET, _CLAMP)
        return {"mlp_activation": "clamped_swiglu", "swiglu_limit": args[_CLAMP]}
    if unsupported := [key for key in (_OFFSET, _CLAMP, "openai_gelu") if args.get(key)]:
        refuse_args(args, *unsupported)
    if not gated and (args.get("squared_relu") or function == "squared_relu"):
        return {"mlp_activation": "squared_relu"}
    if gated is None and function in (None, "silu"):
        return {}
    if gated and function in (None, "silu"):
        return {"mlp_activation": "swiglu"}
    if function not in (None, "gelu", *_TANH_GELUS):
        refuse_args(args, "activation", "swiglu")
    is_fused = args.get("bias_gelu_fusion", args.get("bias_activation_fusion", True))
    # Megatron's fused GELU is the tanh approximation.
    is_tanh = function in _TANH_GELUS or bool(is_fused)
    if not gated and not args.get("gated_linear_unit"):
        return {"mlp_activation": "gelu_tanh" if is_tanh else "gelu"}
    if not is_tanh:
        refuse_args(args, "activation", "swiglu", "gated_linear_unit")
    return {"mlp_activation": "geglu"}


class DenseMlp(MlpBase):
    TITLE = "MLP"
    hf = HfMapping(
        tensors={"post_attention_layernorm.weight": "mlp_norm", **with_biases(hf_mlp_names("mlp"))},
        config={"ffn_size": "intermediate_size"},
    )
    megatron: ClassVar[MegatronMapping[Any]] = MlpInMegatron(
        tensors=with_biases(megatron_mlp_rules("mlp")) | MEGATRON_POST_NORM,
        input_norm=InputNorm("mlp_norm", "pre_mlp_layernorm", "mlp.linear_fc1"),
        marker="mlp.linear_fc1.weight",
        other_settings=("mlp_activation", "swiglu_limit"),
        other_args=("gated_linear_unit",),
        llama_values={
            "activation": "silu",
            "swiglu": True,
            **dict.fromkeys((_CLAMP, _OFFSET, "openai_gelu", "quick_geglu")),
        },
        flags=("quick_geglu", _OFFSET, _CLAMP),
        hybrid_symbol="-",
    )

    @classmethod
    def for_layer(cls, settings: Settings, layer: int) -> Self:
        ffn_size = settings["dense_ffn_size"] or settings["ffn_size"]
        return cls.from_settings(settings | {"ffn_size": ffn_size})

    def tp_dimensions(self) -> dict[str, int]:
        return {"MLP rows": self.ffn_size}


class GatedMlp(DenseMlp):
    TENSORS = MLP_NORMS | mlp_tensors()


class PlainMlp(DenseMlp):
    TENSORS = MLP_NORMS | mlp_tensors(inputs=("up",))

    def check(self) -> None:
        if self.mlp_activation not in ("gelu", "gelu_tanh"):
            raise ValueError("an MLP with no gate needs model.mlp_activation=gelu or gelu_tanh")
