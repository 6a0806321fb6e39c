"""A model of no known family. It keeps its own names, so it can only be re-sharded and re-typed."""

from dataclasses import dataclass
from typing import ClassVar

from ckptflow.families.base import Architecture
from ckptflow.tensors.recipes import Shape


@dataclass(frozen=True, kw_only=True)
class Opaque(Architecture):
    TITLE: ClassVar[str] = "model of no known family"

    family: str = "opaque"
    model_type: str
    tensors: dict[str, Shape]
    shared: dict[str, str]  # name -> the name whose storage it shares

    def shapes(self) -> dict[str, Shape]:
        return dict(self.tensors)

    def ties(self) -> dict[str, str]:
        return self.shared

    def summary(self) -> str:
        return f"{self.model_type} (no known family)"
