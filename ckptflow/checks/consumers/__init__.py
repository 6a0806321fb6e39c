"""How each layout's real consumer uses its stored tensors, for the logits check.

Names and arithmetic are written out here on purpose. Nothing comes from the layout tables, so a
mistake in a table cannot repeat itself here.
"""

from ckptflow.checks.consumers.base import Consumer
from ckptflow.checks.consumers.hf import BY_MODEL_TYPE, Transformers
from ckptflow.checks.consumers.llama_cpp import LlamaCpp, LlamaCppQwen
from ckptflow.checks.consumers.megatron import MegatronCore
from ckptflow.checks.consumers.meta import MetaCode, MindFormers

__all__ = ["Consumer"]


def consumer_for(source: str, model_type: str) -> type[Consumer]:
    by_source: dict[str, type[Consumer]] = {
        "hf": BY_MODEL_TYPE.get(model_type, Transformers),
        "meta": MetaCode,
        "mindspore": MindFormers,
        "megatron": MegatronCore,
        "gguf": LlamaCppQwen if model_type.startswith("qwen") else LlamaCpp,
    }
    return by_source[source]
