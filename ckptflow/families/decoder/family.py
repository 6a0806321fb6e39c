"""A family of decoders: which blocks each layer has, and how Hugging Face spells it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ckptflow.families.decoder.blocks import Block
from ckptflow.families.decoder.spellings import Spelling
from ckptflow.families.rule import Rule


class Family(NamedTuple):
    model_type: str
    hf_class: str
    layer: Callable[[Any, int], tuple[type[Block], ...]]  # given the architecture and a number
    implied: Mapping[str, Any] = {}  # facts that all its models have
    needs: str = ""  # a fact that they all have switched on
    usual: bool = False  # whether it is the first choice for files that name no family
    # The rest are what differs from Llama in Hugging Face's files. First, in config.json:
    keys: Mapping[str, str] = {}  # fact -> key; "" where Llama has a key and this has none
    spellings: tuple[Spelling, ...] = ()  # facts that are not simply one key each
    defaults: Mapping[str, Any] = {}  # what transformers takes for a key that is absent
    default_context_length: int = 2048  # the same, where nothing else gives one
    aliases: Mapping[str, str] = {}  # a key that transformers takes for another -> that setting
    fixed: Mapping[str, Any] = {}  # keys that change outputs, with the only value that is covered
    harmless: str = ""  # keys that change none
    scales_rope: bool = True
    scorers: tuple[str, ...] = ("Sequence", "Token")  # its ...Classification classes
    own_code: bool = False  # its publisher ships the class as code, under auto_map
    with_vision: str = ""  # the model_type that has this one as its text_config
    # Then in the tensors' keys:
    layers: str = "model.layers.{layer}."
    names: Mapping[str, str | Rule] = {}  # key under a layer -> the kinds in it
    outer_names: Mapping[str, str] = {}
    mtp: str = ""  # where its MTP layers are: "numbered on", or "apart"

    @property
    def states(self) -> set[str]:
        """The facts that its config has beyond Llama's sizes."""
        spelt = (name for spelling in self.spellings for name in spelling.settings)
        return {name for name, key in self.keys.items() if key}.union(spelt)


FAMILIES: dict[str, Family] = {}
# Release 0.1.0 knew these. What it took for granted about them is assumed, and not asked for.
FIRST_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")


def register(*families: Family) -> None:
    FAMILIES.update({family.model_type: family for family in families})


def known_family(model_type: object) -> Family | None:
    """Of a text model, or of one that has it under a vision tower."""
    names = {each.with_vision: each for each in FAMILIES.values() if each.with_vision} | FAMILIES
    return names.get(str(model_type))
