"""An unsupported architecture. It keeps its own keys, so it can only be re-sharded and cast."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from ckptflow.blocks import COMMON_BLOCKS
from ckptflow.model.architecture import Architecture
from ckptflow.model.rule import as_rules
from ckptflow.model.settings import NOT_A_SETTING, Settings
from ckptflow.tensors.recipes import Shape

_EXPERT_BIAS = "e_score_correction_bias"
# The ends of the keys under which transformers has the tensors that known blocks keep in float32.
_FLOAT32_SUFFIXES = tuple(
    f".{key}"
    for block in COMMON_BLOCKS
    for key, rule in as_rules(block.hf.tensors).items()
    if rule.names[0] in block.TENSORS and block.TENSORS[rule.names[0]].keeps_float32 is True
)


@dataclass(frozen=True, kw_only=True)
class Unsupported(Architecture):
    TITLE: ClassVar[str] = "model of an unsupported architecture"
    ADVICE: ClassVar[str] = (
        "If it is a supported architecture under another name, set source.treat_as to that "
        "model_type, such as llama. To add a new one, see docs/plugins.md."
    )

    category: str = field(default="opaque", metadata=NOT_A_SETTING)
    model_type: str
    tensors: dict[str, Shape]
    shared: dict[str, str]  # name -> the name whose storage it shares

    @cached_property
    def settings(self) -> Settings:
        return {"model_type": self.model_type, "shared": self.shared}

    def shapes(self) -> dict[str, Shape]:
        return dict(self.tensors)

    def ties(self) -> dict[str, str]:
        return self.shared

    def keeps_float32(self, name: str) -> bool:
        # A sigmoid router's weight is recognised by the expert bias in the same module.
        is_sigmoid_router = name.removesuffix("weight") + _EXPERT_BIAS in self.tensors
        return is_sigmoid_router or name.endswith((f".{_EXPERT_BIAS}", *_FLOAT32_SUFFIXES))

    def summary(self) -> str:
        return f"{self.model_type} (unsupported architecture)"
