"""A model of no known family. It keeps its own names, so it can only be re-sharded and re-typed."""

import re
from dataclasses import dataclass
from typing import ClassVar

from ckptflow.families.base import Architecture
from ckptflow.tensors.recipes import Shape

_FLOAT32 = re.compile(r".*\.(e_score_correction_bias|linear_attn\.(A_log|norm\.weight))")


@dataclass(frozen=True, kw_only=True)
class Unsupported(Architecture):
    TITLE: ClassVar[str] = "model of no known family"

    category: str = "opaque"
    model_type: str
    tensors: dict[str, Shape]
    shared: dict[str, str]  # name -> the name whose storage it shares

    def shapes(self) -> dict[str, Shape]:
        return dict(self.tensors)

    def ties(self) -> dict[str, str]:
        return self.shared

    def keeps_float32(self, name: str) -> bool:
        balance = name.removesuffix("weight") + "e_score_correction_bias"
        return bool(_FLOAT32.fullmatch(name)) or balance in self.tensors

    def summary(self) -> str:
        return f"{self.model_type} (no known family)"
