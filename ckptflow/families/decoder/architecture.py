"""A decoder's facts are those of all the blocks; its tensors, those of the blocks that it has."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from ckptflow.base import limits
from ckptflow.base.errors import UnsupportedError
from ckptflow.families.base import Architecture, Facts, Kind
from ckptflow.families.decoder.blocks import (
    LLAMA3_BANDS,
    Attention,
    Block,
    Experts,
    GatedMlp,
    Trunk,
)
from ckptflow.families.decoder.family import FAMILIES, Family


@dataclass(frozen=True, kw_only=True)
class Decoder(Experts, GatedMlp, Attention, Trunk, Architecture):
    TITLE = "Llama-like decoder"
    KINDS: ClassVar[dict[str, Kind]] = (
        Trunk.KINDS | Attention.KINDS | GatedMlp.KINDS | Experts.KINDS
    )
    PLACEHOLDERS: ClassVar[Facts] = {"norm_eps": 1e-5, "rope_theta": 1e4}
    IN_WORDS: ClassVar[dict[str, str]] = {
        "rope_type=linear": "this linear RoPE scaling",
        "rope_type=llama3": "llama3 RoPE scaling",
        **dict.fromkeys(LLAMA3_BANDS, "RoPE scaling with other bands than Llama 3's"),
    }

    family: str = "decoder"

    def __post_init__(self) -> None:
        if 3 * self.num_layers * self.num_experts > limits.TENSORS:
            raise ValueError(f"it has more tensors than the limit of {limits.TENSORS:,}")
        if self.model_type not in FAMILIES or _misfits(FAMILIES[self.model_type], self.facts()):
            raise ValueError(f"it is not of model_type {self.model_type}")
        for block in self.all_blocks():
            block.check(self)

    @cached_property
    def _layers(self) -> list[tuple[type[Block], ...]]:
        return [FAMILIES[self.model_type].layer(self, i) for i in range(self.num_layers)]

    def blocks(self, layer: int) -> tuple[type[Block], ...]:
        return self._layers[layer]

    def all_blocks(self) -> list[type[Block]]:
        return [Trunk, *dict.fromkeys(block for blocks in self._layers for block in blocks)]

    @property
    def mixes_layers(self) -> bool:
        return len(set(self._layers)) > 1

    def has(self, kind: str) -> bool:
        return super().has(kind) and any(kind in block.KINDS for block in self.all_blocks())

    def layers_with(self, kind: str) -> list[int]:
        layers = enumerate(self._layers)
        return [number for number, blocks in layers if any(kind in b.KINDS for b in blocks)]

    @classmethod
    def derive(cls, facts: Facts) -> Facts:
        family = FAMILIES.get(facts.get("model_type", "")) or _usual_family(facts)
        derived = {"model_type": family.model_type, **family.implied}
        if heads := facts.get("num_heads"):
            width = facts.get("q_size") or facts.get("hidden_size") or 0
            derived["head_dim"] = head_dim = facts.get("head_dim") or width // heads
            kv_size = facts.get("kv_size")
            derived["num_kv_heads"] = kv_size // head_dim if kv_size and head_dim else heads
        return derived

    @classmethod
    def simplified(cls, facts: Facts) -> Facts:
        facts = dict(facts)
        if facts.get("sliding_window") == 0:
            facts["sliding_window"] = None
        if facts.get("rope_type") in ("linear", "llama3") and facts.get("rope_factor") == 1:
            facts["rope_type"] = "default"
        if facts.get("rope_type") == "default":
            facts.pop("rope_factor", None)
        if facts.get("rope_type") in ("default", "linear"):
            facts = {name: value for name, value in facts.items() if name not in LLAMA3_BANDS}
        return facts

    @classmethod
    def taken_for_granted(cls, facts: Facts) -> dict[str, str]:
        family = FAMILIES.get(facts.get("model_type", ""))
        words = {"rope_type": "no RoPE scaling"}
        if facts.get("rope_type") == "linear":
            words["rope_factor"] = "a RoPE factor of 1"
        if not family or "sliding_window" in family.keys:
            words["sliding_window"] = "no sliding window"
        if facts.get("num_experts") and (not family or "normalize_router" in family.keys):
            words["normalize_router"] = "a normalised router"
        return {name: text for name, text in words.items() if name not in facts}

    def ties(self) -> dict[str, str]:
        return {"head": "embed"} if self.tied_embeddings else {}

    def rotary_tensors(self) -> dict[str, int]:
        rotated = (kind for block in self.all_blocks() for kind in block.ROTATED if self.has(kind))
        return {f"layers.{i}.{k}": self.head_dim for k in rotated for i in self.layers_with(k)}

    def split_counts(self) -> dict[str, int]:
        return {"attention heads": self.num_heads, "MLP rows": self.ffn_size}

    def summary(self) -> str:
        experts = f", {self.num_experts} experts" if self.num_experts else ""
        return (
            f"{self.model_type}, {self.num_layers} layers, width {self.hidden_size}, "
            f"{self.num_heads}/{self.num_kv_heads} heads{experts}"
        )


def _misfits(family: Family, facts: Facts) -> list[str]:
    """The facts that set families apart, and that a model of this one cannot have so."""
    neutral = Decoder.neutral_facts()
    telling = {name for each in FAMILIES.values() for name in (*each.keys, *each.implied)}
    return [
        name
        for name, value in neutral.items()
        if name in telling and name not in family.keys
        if facts.get(name, value) != family.implied.get(name, value)
    ]


def _usual_family(facts: Facts) -> Family:
    """The plainest that can have these facts."""
    fitting = [each for each in FAMILIES.values() if each.usual and not _misfits(each, facts)]
    if not fitting:
        traits = " and ".join(_misfits(FAMILIES["llama"], facts))
        raise UnsupportedError(f"a decoder with {traits} is of no known family")
    return min(fitting, key=lambda family: len(family.keys))
