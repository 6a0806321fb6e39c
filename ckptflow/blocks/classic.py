"""The classic transformer layer, with LayerNorms and biases, that CLIP and CodeGeeX have."""

from ckptflow.model.block import Block, TensorSpec
from ckptflow.model.settings import Count, Size


def layer_norm_tensors(name: str, when: str = "") -> dict[str, TensorSpec]:
    return dict.fromkeys((name, f"{name}_bias"), TensorSpec("hidden_size", when=when))


class ClassicAttention(Block):
    TITLE = "attention"
    TENSORS = {
        **layer_norm_tensors("attention_norm"),
        **{name: TensorSpec("hidden_size", "hidden_size") for name in "qkvo"},
        **{f"{name}_bias": TensorSpec("hidden_size") for name in "qkvo"},
    }

    num_heads: Count

    def check(self) -> None:
        if self.hidden_size % self.num_heads:
            raise ValueError(
                f"{self.num_heads} heads do not divide a hidden size of {self.hidden_size}"
            )

    def tp_dimensions(self) -> dict[str, int]:
        return {"attention heads": self.num_heads}


class ClassicMlp(Block):
    TITLE = "MLP"
    TENSORS = {
        **layer_norm_tensors("mlp_norm"),
        "up": TensorSpec("ffn_size", "hidden_size"),
        "up_bias": TensorSpec("ffn_size"),
        "down": TensorSpec("hidden_size", "ffn_size"),
        "down_bias": TensorSpec("hidden_size"),
    }

    ffn_size: Size

    def tp_dimensions(self) -> dict[str, int]:
        return {"MLP rows": self.ffn_size}
