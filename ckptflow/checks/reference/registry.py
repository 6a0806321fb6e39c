"""Which blocks have a reference forward pass, and under which keys it finds their tensors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptflow.checks.reference.weights import Keys, LayerWeights
from ckptflow.model.block import Block
from ckptflow.tensors.dtypes import Array


@dataclass(frozen=True, kw_only=True)
class Reference:
    """A block's forward pass in numpy."""

    block: type[Block]
    # Given the block, its layer's weights and the input, returns what is added to the residual.
    forward: Callable[[Any, LayerWeights, Array], Array]
    # By layout ("hf", "megatron", "meta", "mindspore" or "gguf"), or by a stack with other keys.
    keys: Mapping[str, Keys]
    # The settings that it follows, as ``name`` or ``name=value``. By default, all of the block's.
    settings: tuple[str, ...] | None = None
    # By title: inner values that a short input does not let reach the output. They are called like
    # ``forward``, and compared too.
    probes: Mapping[str, Callable[[Any, LayerWeights, Array], Array]] = field(default_factory=dict)
    rounds_by_layout: bool = False  # some layout stores one of its tensors with a rounding error


@dataclass(frozen=True, kw_only=True)
class FamilyKeys:
    """The keys in which a family's Hugging Face files differ from the references' own."""

    model_types: tuple[str, ...]
    keys: Keys


BY_BLOCK: dict[type[Block], Reference] = {}
KEYS_BY_MODEL_TYPE: dict[str, Keys] = {}


def register_references(references: Iterable[Reference | FamilyKeys]) -> None:
    for each in references:
        if isinstance(each, Reference):
            BY_BLOCK[each.block] = each
            continue
        for model_type in each.model_types:
            KEYS_BY_MODEL_TYPE[model_type] = {**KEYS_BY_MODEL_TYPE.get(model_type, {}), **each.keys}
