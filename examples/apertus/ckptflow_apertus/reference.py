"""The forward pass for ``verify=logits``. It names the keys again, to catch a wrong mapping."""

import numpy as np
from numpy.typing import NDArray

from ckptflow.plugins import FamilyKeys, LayerWeights, Reference
from ckptflow_apertus.block import XieluMlp

Array = NDArray[np.float32]


def forward(block: XieluMlp, layer: LayerWeights, x: Array) -> Array:
    x = layer.norm(x, "mlp_norm")
    hidden = []
    for rank in layer.ranks:  # one for each tensor-parallel rank
        up, beta = rank.linear(x, "up"), rank.read("beta")
        alpha_p = np.logaddexp(0, rank.read("alpha_p"))  # softplus
        alpha_n = np.logaddexp(0, rank.read("alpha_n")) + beta
        negative = alpha_n * (np.expm1(np.minimum(up, rank.read("eps"))) - up)
        hidden.append(np.where(up > 0, alpha_p * up**2, negative) + beta * up)
    return layer.row_parallel(hidden, "down")


XIELU_MLP = Reference(
    block=XieluMlp,
    forward=forward,
    keys={
        "hf": {
            "mlp_norm": "feedforward_layernorm.weight",
            "up": "mlp.up_proj.weight",
            "down": "mlp.down_proj.weight",
            "alpha_p": "mlp.act_fn.alpha_p",
            "alpha_n": "mlp.act_fn.alpha_n",
            "beta": "mlp.act_fn.beta",
            "eps": "mlp.act_fn.eps",
        },
        "megatron": {
            "mlp_norm": ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"),
            "up": "mlp.linear_fc1.weight",
            "down": "mlp.linear_fc2.weight",
            "alpha_p": "mlp.activation_func.alpha_p",
            "alpha_n": "mlp.activation_func.alpha_n",
            "beta": "mlp.activation_func.beta",
            "eps": "mlp.activation_func.eps",
        },
    },
)
ATTENTION_KEYS = FamilyKeys(
    model_types=("apertus",), keys={"attention_norm": "attention_layernorm.weight"}
)
