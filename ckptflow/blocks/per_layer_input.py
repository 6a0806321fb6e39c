"""Per-layer embeddings (PLE), as in Gemma 4's E2B and E4B: each layer gets an input of its own."""

from dataclasses import replace

from ckptflow.model.block import Block, TensorSpec
from ckptflow.model.config import as_config
from ckptflow.model.mappings import SWIFT, Args, HfMapping, MegatronMapping, ModelView
from ckptflow.model.rule import COLUMNS, ROWS, Rule
from ckptflow.model.settings import Count, Settings, SizeOrZero

_SIZE = "per_layer_input_size"
_ARGS = {_SIZE: "per_layer_embed_dim", "per_layer_vocab_size": "per_layer_embed_vocab_size"}
_HF_OUTER_KEYS = {
    "embed_tokens_per_layer.weight": Rule("per_layer_embed", ROWS),
    "per_layer_model_projection.weight": Rule("per_layer_proj", ROWS),
    "per_layer_projection_norm.weight": Rule("per_layer_norm"),
}
_LAYER_KEYS = {
    "per_layer_input_gate.weight": "input_gate",
    "per_layer_projection.weight": "input_proj",
    "post_per_layer_input_norm.weight": "input_post_norm",
}


class _PerLayerEmbeddingInMegatron(MegatronMapping["PerLayerEmbedding"]):
    def write_args(self, block: "PerLayerEmbedding", model: ModelView) -> Args:
        return as_config(block.settings, _ARGS)


class PerLayerEmbedding(Block):
    """What lies outside the layers. It has no tensors if the model has no such inputs."""

    TITLE = "per-layer embedding"
    TENSORS = {
        "per_layer_embed": TensorSpec("per_layer_vocab_size", "size_of_all_layers", when=_SIZE),
        "per_layer_proj": TensorSpec("size_of_all_layers", "hidden_size", when=_SIZE),
        "per_layer_norm": TensorSpec(_SIZE, when=_SIZE),
    }
    hf = HfMapping(
        tensors={f"model.{key}": rule.tensors for key, rule in _HF_OUTER_KEYS.items()},
    )
    megatron = _PerLayerEmbeddingInMegatron(
        tensors={
            "per_layer_embedding.weight": Rule("per_layer_embed", ROWS),
            "per_layer_model_proj.weight": Rule("per_layer_proj", ROWS),
            "per_layer_proj_norm.weight": "per_layer_norm",
        },
        args=_ARGS,
        te_modules=("per_layer_model_proj",),
    )
    megatron_by_stack = {
        SWIFT: replace(
            megatron,
            tensors=_HF_OUTER_KEYS,
            te_modules=("per_layer_model_projection", "per_layer_projection_norm"),
        )
    }

    num_layers: Count
    per_layer_input_size: SizeOrZero = 0
    per_layer_vocab_size: SizeOrZero = 0

    @property
    def size_of_all_layers(self) -> int:
        return self.num_layers * self.per_layer_input_size

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        return settings | {"per_layer_vocab_size": 0} if settings.get(_SIZE) == 0 else settings

    def check(self) -> None:
        if self.per_layer_input_size:
            self.require("per_layer_vocab_size")

    def tp_dimensions(self) -> dict[str, int]:
        if not self.per_layer_input_size:
            return {}
        return {
            "rows of the per-layer embedding": self.per_layer_vocab_size,
            "features of a layer's own input": self.per_layer_input_size,
        }


class PerLayerInput(Block):
    """Adds a layer's own input, gated by the hidden state."""

    TITLE = "per-layer input"
    TENSORS = {
        "input_gate": TensorSpec(_SIZE, "hidden_size"),
        "input_proj": TensorSpec("hidden_size", _SIZE),
        "input_post_norm": TensorSpec("hidden_size"),
    }
    hf = HfMapping(tensors=_LAYER_KEYS)
    megatron = MegatronMapping(tensors=_LAYER_KEYS, marker="per_layer_input_gate.weight")
    megatron_by_stack = {
        SWIFT: replace(
            megatron,
            tensors={
                **_LAYER_KEYS,
                "per_layer_input_gate.weight": Rule("input_gate", ROWS),
                "per_layer_projection.weight": Rule("input_proj", COLUMNS),
            },
            te_modules=tuple(key.removesuffix(".weight") for key in _LAYER_KEYS),
        )
    }

    per_layer_input_size: SizeOrZero = 0
