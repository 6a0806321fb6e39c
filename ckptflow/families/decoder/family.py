"""A family of decoders: which blocks each layer has, and how Hugging Face spells it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ckptflow.families.decoder.blocks import Block


class Family(NamedTuple):
    model_type: str
    hf_class: str
    layer: Callable[[Any, int], tuple[type[Block], ...]]  # given the architecture and a number
    implied: Mapping[str, Any] = {}  # facts that all its models have
    # The rest are what differs from Llama in Hugging Face's files.
    keys: Mapping[str, str] = {}  # fact -> key of config.json
    defaults: Mapping[str, Any] = {}  # what transformers takes for a key that is absent
    names: Mapping[str, str] = {}  # key under a layer -> the kinds in it
    usual: bool = False  # whether files that name no family may be taken for this one


FAMILIES: dict[str, Family] = {}


def register(*families: Family) -> None:
    FAMILIES.update({family.model_type: family for family in families})
