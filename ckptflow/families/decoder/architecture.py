"""A decoder's facts are those of all the blocks; its tensors, those of the blocks that it has."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from ckptflow.base import limits
from ckptflow.base.errors import UnsupportedError
from ckptflow.families.base import Architecture, Kind, Settings
from ckptflow.families.decoder.blocks import (
    LLAMA3_BANDS,
    Attention,
    Block,
    DeltaNet,
    Experts,
    GatedMlp,
    LatentAttention,
    Mtp,
    Trunk,
)
from ckptflow.families.decoder.blocks.attention import LINEAR
from ckptflow.families.decoder.blocks.rope import simplified_rope
from ckptflow.families.decoder.family import FAMILIES, FIRST_FAMILIES, Family
from ckptflow.families.decoder.patterns import simplified_attention, simplified_mlps
from ckptflow.tensors.recipes import Shape

# Facts that no tensor shows.
_UNSEEN = frozenset({
    "attention_gate", "attention_pattern", "chosen_groups", "expert_groups", "mlp_activation",
    "norm_type", "normalize_router", "parallel_residual", "query_scalar", "router_scale",
    "rotary_fraction", "scaled_embeddings", "sliding_window", "swiglu_limit", "window_rope_theta",
})  # fmt: skip
_FLOAT32 = ("router_balance", "delta_log_rate", "delta_norm")


@dataclass(frozen=True, kw_only=True)
class Decoder(Mtp, Experts, DeltaNet, LatentAttention, Attention, Architecture):
    TITLE = "decoder"
    KINDS: ClassVar[dict[str, Kind]] = {
        name: kind
        for block in (Trunk, Attention, LatentAttention, DeltaNet, GatedMlp, Experts, Mtp)
        for name, kind in block.KINDS.items()
    }
    PLACEHOLDERS: ClassVar[Settings] = {"norm_eps": 1e-5, "rope_theta": 1e4}
    IN_WORDS: ClassVar[dict[str, str]] = {
        "rope_type=linear": "this linear RoPE scaling",
        "rope_type=llama3": "llama3 RoPE scaling",
        "rope_type=yarn": "YaRN",
        "parallel_residual": "use_parallel_residual",
        **dict.fromkeys(LLAMA3_BANDS[:2], "RoPE scaling with other bands than Llama 3's"),
    }

    category: str = "decoder"

    def __post_init__(self) -> None:
        if 3 * (self.num_layers + self.mtp_layers) * self.num_experts > limits.TENSORS:
            raise ValueError(f"it has more tensors than the limit of {limits.TENSORS:,}")
        if self.model_type not in FAMILIES:
            raise ValueError(f"it is not of model_type {self.model_type}")
        if misfits := _misfits(FAMILIES[self.model_type], self.settings):
            raise ValueError(f"it is not of model_type {self.model_type}, by {', '.join(misfits)}")
        for block in self.all_blocks():
            block.check(self)

    def mixer_at(self, layer: int) -> type[Block]:
        return DeltaNet if self.attention_at(layer) == LINEAR else Attention

    def mlp_at(self, layer: int) -> type[Block]:
        return Experts if self.has_experts_at(layer) else GatedMlp

    @cached_property
    def _layers(self) -> list[tuple[type[Block], ...]]:
        """MTP's are numbered on from the others."""
        layer, count = FAMILIES[self.model_type].layer, self.num_layers
        layers = [layer(self, number) for number in range(count + self.mtp_layers)]
        return layers[:count] + [(Mtp, *blocks) for blocks in layers[count:]]

    def blocks(self, layer: int) -> tuple[type[Block], ...]:
        return self._layers[layer]

    def all_blocks(self) -> list[type[Block]]:
        return [Trunk, *dict.fromkeys(block for blocks in self._layers for block in blocks)]

    def has(self, kind: str) -> bool:
        return super().has(kind) and any(kind in block.KINDS for block in self.all_blocks())

    def layers_with(self, kind: str) -> list[int]:
        layers = enumerate(self._layers)
        return [number for number, blocks in layers if any(kind in b.KINDS for b in blocks)]

    def shape(self, kind: str) -> Shape:
        axes = self.KINDS[kind].axes
        if self.dense_ffn_size and kind in GatedMlp.KINDS:
            axes = tuple("dense_ffn_size" if axis == "ffn_size" else axis for axis in axes)
        return tuple(getattr(self, axis) for axis in axes)

    @classmethod
    def derive(cls, settings: Settings) -> Settings:
        family = family_of(settings)
        derived = {"model_type": family.model_type, **family.implied}
        if heads := settings.get("num_heads"):
            width = settings.get("q_size") or settings.get("hidden_size") or 0
            derived["head_dim"] = head_dim = settings.get("head_dim") or width // heads
            kv_size = settings.get("kv_size")
            derived["num_kv_heads"] = kv_size // head_dim if kv_size and head_dim else heads
        return derived | {"scores_tokens": settings.get("score_bias", False)}

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        settings = simplified_mlps(simplified_attention(simplified_rope(settings)))
        if settings.get("sliding_window") == 0:
            settings["sliding_window"] = None
        if settings.get("query_scalar", 0) == settings.get("head_dim"):
            settings["query_scalar"] = 0.0
        if settings.get("expert_groups", 0) == settings.get("chosen_groups"):
            settings |= {"expert_groups": 1, "chosen_groups": 1}
        if settings.get("mtp_layers") == 0:
            settings["mtp_repeats_vocabulary"] = True
        if settings.get("num_labels"):  # there is no head to tie
            settings["tied_embeddings"] = False
        return settings

    @classmethod
    def taken_for_granted(cls, settings: Settings) -> dict[str, str]:
        if family_of(settings).model_type not in FIRST_FAMILIES:
            return {}
        family = FAMILIES.get(settings.get("model_type", ""))
        words = {"rope_type": "no RoPE scaling"}
        if settings.get("rope_type") == "linear":
            words["rope_factor"] = "a RoPE factor of 1"
        if not family or "sliding_window" in family.states:
            words["sliding_window"] = "no sliding window"
        if settings.get("num_experts") and (not family or "normalize_router" in family.states):
            words["normalize_router"] = "a normalised router"
        return {name: text for name, text in words.items() if name not in settings}

    @classmethod
    def unknown_without_a_config(cls, settings: Settings) -> Settings:
        family, neutral = family_of(settings), cls.neutral_settings()
        needed = dict(cls.PLACEHOLDERS)
        if settings.get("rope_type") in ("llama3", "yarn"):
            needed["rope_factor"] = 8.0
        if settings.get("rope_type") == "yarn":
            needed["rope_original_context"] = 4096
            if settings.get("kv_rank"):
                needed["yarn_mscale_all_dim"] = 0.0
        if family.model_type not in FIRST_FAMILIES:
            needed |= {name: neutral[name] for name in sorted(family.states & _UNSEEN)}
            needed["rope_type"] = "default"
            if settings.get("num_experts"):
                needed["experts_per_token"] = 1
            elif settings.get("kv_rank"):  # latent attention with dense MLPs has no router
                needed.pop("normalize_router", None)
            if not settings.get("sliding_window", True):
                needed.pop("attention_pattern", None)
            if "mlp_activation" in needed:
                needed["mlp_activation"] = "gelu"
        return needed

    def ties(self) -> dict[str, str]:
        return {"head": "embed"} if self.tied_embeddings else {}

    def keeps_float32(self, name: str) -> bool:
        """As transformers and the publishers keep them: rounding these changes what is chosen."""
        kind = name.rpartition(".")[2]
        return kind in _FLOAT32 or (kind == "router" and self.has_sigmoid_router)

    def rotary_tensors(self) -> dict[str, int]:
        rotated = (kind for block in self.all_blocks() for kind in block.ROTATED if self.has(kind))
        return {f"layers.{i}.{k}": self.head_dim for k in rotated for i in self.layers_with(k)}

    def split_counts(self) -> dict[str, int]:
        counts = {"attention heads": self.num_heads}
        for block in self.all_blocks():
            counts |= block.divided(self)
        return counts

    def summary(self) -> str:
        parts = [
            f"{self.model_type}, {self.num_layers} layers, width {self.hidden_size}",
            f"{self.num_heads}/{self.num_kv_heads} heads",
        ]
        if self.num_experts:
            parts.append(f"{self.num_experts} experts")
        if self.mtp_layers:
            parts.append("MTP")
        if self.num_labels:
            parts.append("a score head")
        return ", ".join(parts)


def _misfits(family: Family, settings: Settings) -> list[str]:
    """The facts that set families apart, and that a model of this one cannot have so."""
    neutral = Decoder.neutral_settings()
    telling = {name for each in FAMILIES.values() for name in (*each.states, *each.implied)}
    open_to_it = family.states | (_UNSEEN - settings.keys())
    found = [
        name
        for name, value in neutral.items()
        if name in telling and name not in open_to_it
        if settings.get(name, value) != family.implied.get(name, value)
    ]
    if family.needs and not settings.get(family.needs):
        found.append(family.needs)
    for spelling in family.spellings:
        values = [settings.get(name, False) for name in spelling.settings]
        if spelling.alike and any(value != values[0] for value in values):
            found += [name for name in spelling.settings if settings.get(name)]
    return found


def fitting_families(settings: Settings) -> list[Family]:
    return [family for family in FAMILIES.values() if not _misfits(family, settings)]


def family_of(settings: Settings) -> Family:
    """The one that is named, or else the plainest that can have these facts."""
    if settings.get("model_type") in FAMILIES:
        return FAMILIES[settings["model_type"]]
    fitting = fitting_families(settings)
    if not fitting:
        traits = " and ".join(_misfits(FAMILIES["llama"], settings))
        raise UnsupportedError(f"a decoder with {traits} is of no known family")

    def strangeness(family: Family) -> tuple[bool, ...]:
        first = family.model_type in FIRST_FAMILIES
        with_experts = "num_experts" in family.states
        return not family.usual, with_experts, family.model_type != "llama", not first

    return min(fitting, key=strangeness)
