"""MLPs and experts with a squared ReLU and no gate, as in Nemotron-H and Nemotron 3."""

from typing import Literal

from ckptflow.blocks.experts import EXPERT, Experts, ExpertsInMegatron
from ckptflow.blocks.mlp import MLP_NORMS, DenseMlp, MlpInMegatron, mlp_tensors
from ckptflow.model.block import TensorSpec
from ckptflow.model.mappings import (
    Args,
    ModelView,
    pick_optional_args,
    read_hybrid_pattern,
    refuse_args,
)
from ckptflow.model.settings import Settings, SizeOrZero

_LATENT_SIZE = "moe_latent_size"  # transformers and Megatron have the same name for it


class _SquaredReluMlpInMegatron(MlpInMegatron["SquaredReluMlp"]):
    def is_selected(self, args: Args) -> bool:
        return bool(read_hybrid_pattern(args)) and not args.get("swiglu")


class SquaredReluMlp(DenseMlp):
    TENSORS = MLP_NORMS | mlp_tensors(inputs=("up",))
    megatron = _SquaredReluMlpInMegatron(
        tensors=DenseMlp.megatron.tensors,
        input_norm=DenseMlp.megatron.input_norm,
        other_args=("squared_relu",),
        hybrid_symbol="-",
    )

    mlp_activation: Literal["squared_relu"] = "squared_relu"  # type: ignore[assignment]


class _SquaredReluExpertsInMegatron(ExpertsInMegatron):
    def write_args(self, block: Experts, model: ModelView) -> Args:
        latent_size = block.settings[_LATENT_SIZE]
        return super().write_args(block, model) | (
            {_LATENT_SIZE: latent_size} if latent_size else {}
        )

    def is_selected(self, args: Args) -> bool:
        return bool(read_hybrid_pattern(args))

    def read_args(self, args: Args) -> Settings:
        """Return the latent size. ``Experts`` reads the rest, which it shares."""
        if not self.is_selected(args):
            return {}
        if args.get(_LATENT_SIZE) and args.get("moe_use_norm_before_up_proj"):
            refuse_args(args, "moe_use_norm_before_up_proj")
        return pick_optional_args(args, {_LATENT_SIZE: _LATENT_SIZE}, {_LATENT_SIZE: 0})


class SquaredReluExperts(Experts):
    """Its routed experts may work in a latent space that is narrower than the model."""

    TENSORS = {
        **{
            name: spec
            for name, spec in Experts.TENSORS.items()
            if not name.startswith(EXPERT) and name != "shared.gate"
        },
        f"{EXPERT}up": TensorSpec("ffn_size", "expert_width"),
        f"{EXPERT}down": TensorSpec("expert_width", "ffn_size"),
        "to_latent": TensorSpec(_LATENT_SIZE, "hidden_size", when=_LATENT_SIZE),
        "from_latent": TensorSpec("hidden_size", _LATENT_SIZE, when=_LATENT_SIZE),
    }
    megatron = _SquaredReluExpertsInMegatron(
        tensors={
            **Experts.megatron.tensors,
            "mlp.fc1_latent_proj.weight": "to_latent",
            "mlp.fc2_latent_proj.weight": "from_latent",
        },
        input_norm=Experts.megatron.input_norm,
        marker="mlp.fc1_latent_proj.weight",
        other_args=(_LATENT_SIZE,),
        hybrid_symbol="E",
        te_modules=("fc1_latent_proj", "fc2_latent_proj"),
    )

    mlp_activation: Literal["squared_relu"] = "squared_relu"  # type: ignore[assignment]
    moe_latent_size: SizeOrZero = 0

    @property
    def expert_width(self) -> int:
        return self.moe_latent_size or self.hidden_size
