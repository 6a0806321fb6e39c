"""llama.cpp."""

from ckptflow.checks.consumers.base import Activation, Consumer, Owner
from ckptflow.tensors.dtypes import Array
from ckptflow.tensors.recipes import select


class LlamaCppQwen(Consumer):
    embedding, final_norm, head = "token_embd.weight", "output_norm.", "output."
    layer, attention = "blk.{}.", "attn_{}."
    names = {  # noqa: RUF012
        "attention": ("attn_norm.",),
        "q": ("attn_q_norm.",),
        "k": ("attn_k_norm.",),
        "mlp": ("ffn_norm.",),
        "router": ("ffn_gate_inp.",),
    }

    def attention_out(self, x: Array, layer: int) -> Array:
        return self.gathered(x, layer, self.prefix(layer) + "attn_output.")

    def mlp_names(self, owner: Owner) -> list[str]:
        return ["ffn_gate.", "ffn_up.", "ffn_down."]

    def mlp(self, x: Array, layer: int, owner: Owner, activation: Activation) -> Array:
        if not isinstance(owner, int):
            return super().mlp(x, layer, owner, activation)
        keys = (f"{self.prefix(layer)}ffn_{name}_exps.weight" for name in ("gate", "up", "down"))
        gate, up, down = (select(self.get(self.ranks(layer)[0], key), owner) for key in keys)
        return self.product(activation(self.product(x, gate), self.product(x, up)), down)


class LlamaCpp(LlamaCppQwen):
    adjacent_pairs = True
