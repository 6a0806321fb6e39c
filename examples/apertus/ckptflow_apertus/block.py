"""Apertus' MLP: its settings, its tensors, and their keys in transformers and in Megatron."""

from collections.abc import Iterator
from typing import Any, Literal

from ckptflow.plugins import (
    COLUMNS,
    ROWS,
    Block,
    HfMapping,
    InputNorm,
    MegatronMapping,
    ModelView,
    Rule,
    Settings,
    Size,
    TensorSpec,
)

ACTIVATION_TENSORS = ("alpha_p", "alpha_n", "beta", "eps")


class XieluInMegatron(MegatronMapping["XieluMlp"]):
    def read_args(self, args: dict[str, Any]) -> Settings:
        return {"mlp_activation": "xielu"} if self.is_selected(args) else {}

    def warnings(
        self, block: "XieluMlp", model: ModelView, tp: int, norms: str | None
    ) -> Iterator[str]:
        yield (
            "Megatron-LM has no xIELU. Your training script must take --xielu, and make "
            "mlp.activation_func a MegatronModule with alpha_p, alpha_n, beta and eps."
        )


class XieluMlp(Block):
    ffn_size: Size
    mlp_activation: Literal["xielu"]

    TITLE = "xIELU MLP"
    TENSORS = {
        "mlp_norm": TensorSpec("hidden_size"),
        "up": TensorSpec("ffn_size", "hidden_size"),
        "down": TensorSpec("hidden_size", "ffn_size"),
        "alpha_p": TensorSpec(1),
        "alpha_n": TensorSpec(1),
        "beta": TensorSpec(),
        "eps": TensorSpec(),
    }
    hf = HfMapping(
        tensors={
            "feedforward_layernorm.weight": "mlp_norm",
            "mlp.up_proj.weight": "up",
            "mlp.down_proj.weight": "down",
            **{f"mlp.act_fn.{name}": name for name in ACTIVATION_TENSORS},
        },
        config={"ffn_size": "intermediate_size"},
    )
    megatron = XieluInMegatron(
        tensors={
            "mlp.linear_fc1.weight": Rule("up", split=ROWS),
            "mlp.linear_fc2.weight": Rule("down", split=COLUMNS),
            **{f"mlp.activation_func.{name}": name for name in ACTIVATION_TENSORS},
        },
        input_norm=InputNorm("mlp_norm", "pre_mlp_layernorm", fused_into="mlp.linear_fc1"),
        marker="mlp.activation_func.alpha_p",
        switch={"xielu": True, "swiglu": False},
        flags=("xielu",),
    )

    def tp_dimensions(self) -> dict[str, int]:
        return {"MLP rows": self.ffn_size}
