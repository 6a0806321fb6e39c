"""Meta's model code, Mistral's, and MindFormers."""

from ckptflow.checks.consumers.base import Consumer, Owner


class MetaCode(Consumer):
    adjacent_pairs = True
    embedding, final_norm, head = "tok_embeddings.weight", "norm.", "output."
    layer, attention = "layers.{}.", "attention.w{}."
    names = {  # noqa: RUF012
        "attention": ("attention_norm.",),
        "mlp": ("ffn_norm.",),
        "router": ("feed_forward.gate.",),
    }

    def mlp_names(self, owner: Owner) -> list[str]:
        module = "feed_forward" if owner == "dense" else f"feed_forward.experts.{owner}"
        return [f"{module}.{name}." for name in ("w1", "w3", "w2")]


class MindFormers(MetaCode):
    adjacent_pairs = False
    embedding, final_norm = "model.tok_embeddings.embedding_weight", "model.norm_out."
    head, layer = "lm_head.", "model.layers.{}."
