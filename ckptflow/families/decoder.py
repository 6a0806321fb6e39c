"""A decoder-only language model: text, and maybe MTP layers, a score head or a vision encoder."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

from ckptflow.base import limits
from ckptflow.blocks.embedding import Embedding, FinalNorm, LmHead, ScoreHead
from ckptflow.blocks.mtp import MtpProjection
from ckptflow.blocks.vision import VisionBlock
from ckptflow.families import registry
from ckptflow.families.family import Family
from ckptflow.families.matching import choose_family, invisible_settings, list_mismatches
from ckptflow.families.registry import FAMILIES, VISION_FAMILIES
from ckptflow.families.stack_support import StackSupport
from ckptflow.families.vision_family import VISION, VISION_SETTINGS, VisionFamily
from ckptflow.model.architecture import Architecture
from ckptflow.model.block import Block, NormType
from ckptflow.model.component import Component
from ckptflow.model.rope import LLAMA3_BANDS, Rope
from ckptflow.model.rule import TEXT
from ckptflow.model.settings import (
    NOT_A_SETTING,
    Count,
    CountOrZero,
    Length,
    Positive,
    SettingGroup,
    Settings,
    Size,
    SizeOrZero,
)

MTP, SCORE = "mtp", "score"  # the names of components
# What a decoder may have outside its layers, by component.
OUTER_BLOCKS: dict[str, tuple[type[Block], ...]] = {
    TEXT: (Embedding, FinalNorm, LmHead),
    SCORE: (ScoreHead,),
}


@dataclass(frozen=True, kw_only=True)
class ModelWideSettings(SettingGroup):
    """What every decoder has, whatever its blocks."""

    num_layers: Count
    hidden_size: Size
    vocab_size: Size
    model_type: str
    norm_eps: Positive
    context_length: Length
    rope: Rope
    tied_embeddings: bool = False
    norm_type: NormType = "rms"
    parallel_residual: bool = False  # a layer's blocks all get the layer's input
    learned_positions: bool = False
    num_labels: SizeOrZero = 0
    mtp_layers: CountOrZero = 0
    mtp_repeats_vocabulary: bool = True  # DeepSeek's files store the embedding and head again


def setting_table(*families: Family) -> registry.SettingTable:
    """Return the settings of these families or, with none, of any family."""
    groups = registry.setting_groups(families) if families else _groups_of_any_model()
    return registry.combine_settings((ModelWideSettings, *groups))


def _groups_of_any_model() -> tuple[Any, ...]:
    return (*registry.setting_groups(), VisionBlock)


def _list_vision_settings(settings: Settings) -> tuple[str, ...]:
    """Return the names of the vision encoder's settings. A text model has none of them."""
    vision = VISION_FAMILIES.get(settings.get("vision_type", ""))
    return vision.setting_names if vision else ()


@dataclass(frozen=True, kw_only=True)
class Decoder(ModelWideSettings, Architecture):
    TITLE: ClassVar[str] = "decoder"
    SETTINGS_IN_WORDS: ClassVar[dict[str, str]] = {
        "rope_type=linear": "this linear RoPE scaling",
        "rope_type=llama3": "llama3 RoPE scaling",
        "rope_type=yarn": "YaRN",
        "parallel_residual": "use_parallel_residual",
        **dict.fromkeys(LLAMA3_BANDS[:2], "RoPE scaling with other bands than Llama 3's"),
    }

    category: str = field(default="decoder", metadata=NOT_A_SETTING)
    # The rest of its settings. Its family builds each layer's blocks from them.
    block_settings: Settings = field(hash=False, metadata=NOT_A_SETTING)

    def __post_init__(self) -> None:
        # Each expert has three matrices: gate, up and down.
        if 3 * (self.num_layers + self.mtp_layers) * self.num_experts > limits.TENSORS:
            raise ValueError(f"it has more tensors than the limit of {limits.TENSORS:,}")
        ScoreHead.from_settings(self.settings).check()
        for block in self.distinct_blocks():
            block.check()

    @classmethod
    def from_settings(cls, settings: Settings, **other_fields: Any) -> Self:
        family = FAMILIES.get(model_type := settings["model_type"])
        if family is None:
            raise ValueError(f"it is not of model_type {model_type}")
        table = setting_table(family)
        settings = table.neutral | settings
        if mismatches := list_mismatches(family, settings):
            raise ValueError(f"it is not of model_type {model_type}, by {', '.join(mismatches)}")
        model_wide = ModelWideSettings.setting_types()
        of_blocks = {name: settings[name] for name in table.types if name not in model_wide}
        if vision_type := settings.get("vision_type"):
            vision = VISION_FAMILIES.get(vision_type)
            if vision is None or model_type not in vision.text_types:
                raise ValueError(f"a {model_type} is not the text model of a {vision_type:.40}")
            of_blocks |= {name: settings[name] for name in vision.setting_names}
        return super().from_settings(settings, block_settings=of_blocks)

    @cached_property
    def settings(self) -> Settings:
        # After a trip through JSON, as in Prefect's cache, a tuple is a list.
        return super().settings | {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in self.block_settings.items()
        }

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def vision_family(self) -> VisionFamily | None:
        return VISION_FAMILIES.get(self.block_settings.get("vision_type", ""))

    @property
    def hf_model_type(self) -> str:
        """The model_type of the whole model, with any vision encoder."""
        return (self.vision_family or self.family).model_type

    def support_in(self, stack: str | None) -> StackSupport | None:
        """Return how a training stack has this model, or None if it does not."""
        return (self.vision_family or self.family).stacks.get(stack or "")

    def without(self, *components: str) -> Self:
        settings = self.settings
        if VISION in components:
            settings = {name: settings[name] for name in settings if name not in VISION_SETTINGS}
        if MTP in components:
            settings = self.normalize_settings(settings | {"mtp_layers": 0})
        return self if settings == self.settings else self.from_settings(settings)

    @property
    def num_experts(self) -> int:
        return int(self.block_settings["num_experts"])

    def build_components(self) -> dict[str, Component]:
        settings, text_layers = self.settings, self.num_layers
        layers = [
            self.family.build_layer(settings, number)
            for number in range(text_layers + self.mtp_layers)
        ]
        head: tuple[type[Block], ...] = () if self.num_labels else (LmHead,)
        outer_classes: tuple[type[Block], ...] = (
            Embedding,
            FinalNorm,
            *head,
            *self.family.outer_blocks,
        )
        outer = tuple(block_class.from_settings(settings) for block_class in outer_classes)
        components = {TEXT: Component(outer, tuple(layers[:text_layers]))}
        if self.num_labels:
            components[SCORE] = Component((ScoreHead.from_settings(settings),))
        if self.mtp_layers:
            projection_class = self.family.mtp.projection if self.family.mtp else MtpProjection
            projection = projection_class.from_settings(settings)
            mtp_layers = tuple((projection, *layer) for layer in layers[text_layers:])
            components[MTP] = Component(layers=mtp_layers, first_layer=text_layers)
        if self.vision_family:
            components |= self.vision_family.build_components(settings)
        return components

    @property
    def plugin(self) -> str:
        return self.family.plugin

    def ties(self) -> dict[str, str]:
        return {"head": "embed"} if self.tied_embeddings else {}

    def tp_dimensions(self) -> dict[str, int]:
        return {"attention heads": self.settings["num_heads"]} | super().tp_dimensions()

    def summary(self) -> str:
        parts = [
            f"{self.model_type}, {self.num_layers} layers, hidden size {self.hidden_size}",
            f"{self.settings['num_heads']} heads, {self.settings['num_kv_heads']} KV heads",
        ]
        if self.num_experts:
            parts.append(f"{self.num_experts} experts")
        if self.mtp_layers:
            parts.append("MTP")
        if self.num_labels:
            parts.append("a score head")
        if self.vision_family:
            parts.append(f"the vision encoder of {self.hf_model_type}")
        return ", ".join(parts)

    # Working out the settings, before the family is known

    @classmethod
    def setting_types(cls) -> dict[str, Any]:
        return setting_table().types

    @classmethod
    def neutral_settings(cls) -> Settings:
        return setting_table().neutral

    @classmethod
    def block_classes(cls, component: str) -> Collection[type[Block]]:
        return registry.block_classes()

    @classmethod
    def required_settings(cls, settings: Settings) -> list[str]:
        table = setting_table(choose_family(settings))
        of_text = [name for name in table.types if name not in table.neutral]
        return [*of_text, *_list_vision_settings(settings)]

    @classmethod
    def derive_settings(cls, settings: Settings) -> Settings:
        family = choose_family(settings)
        derived = {"model_type": family.model_type, **family.fixed_settings}
        for block in registry.block_classes([family]):
            derived |= block.derive_settings(dict(family.fixed_settings) | settings)
        # A score head with a bias is taken for a token classifier, and one without for a sequence
        # classifier.
        return derived | {"scores_tokens": settings.get("score_bias", False)}

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        for group in (Rope, *registry.setting_groups()):
            settings = group.normalize_settings(settings)
        if settings.get("mtp_layers") == 0:
            settings = settings | {"mtp_repeats_vocabulary": True}
        if settings.get("num_labels"):  # there is no LM head to tie
            settings = settings | {"tied_embeddings": False}
        return settings

    @classmethod
    def assumptions_about(cls, settings: Settings) -> dict[str, str]:
        """Describe the default that is assumed for each setting that the checkpoint leaves out.

        Defaults are assumed only in Llama-like families.
        """
        if not choose_family(settings).is_llama_like:
            return {}
        named_family = FAMILIES.get(settings.get("model_type", ""))
        possible_settings = named_family.config_settings if named_family else cls.setting_types()
        descriptions = {"rope_type": "no RoPE scaling"}
        if settings.get("rope_type") == "linear":
            descriptions["rope_factor"] = "a RoPE factor of 1"
        if "sliding_window" in possible_settings:
            descriptions["sliding_window"] = "no sliding window"
        if settings.get("num_experts") and "normalize_router" in possible_settings:
            descriptions["normalize_router"] = "a normalised router"
        return {name: text for name, text in descriptions.items() if name not in settings}

    @classmethod
    def placeholders_for(cls, settings: Settings) -> Settings:
        family = choose_family(settings)
        placeholders: Settings = {"norm_eps": 1e-5, "rope_theta": 1e4}
        if settings.get("rope_type") in ("llama3", "yarn"):
            placeholders["rope_factor"] = 8.0
        if settings.get("rope_type") == "yarn":
            placeholders["rope_original_context"] = 4096
            if "kv_rank" in family.config_settings:  # it scales latent attention's scores
                placeholders["yarn_mscale_all_dim"] = 0.0
        if family.is_llama_like:
            return placeholders
        return placeholders | _invisible_placeholders(family, settings)


def _invisible_placeholders(family: Family, settings: Settings) -> Settings:
    """Return placeholders for the family's config settings that tensor shapes do not reveal."""
    neutral = Decoder.neutral_settings()
    names = sorted(family.config_settings & invisible_settings(family))
    placeholders = {name: neutral[name] for name in names} | {"rope_type": "default"}
    if "model_type" not in settings:
        placeholders |= {name: family.fixed_settings[name] for name in family.never_guessed}
    if settings.get("num_experts"):
        placeholders["experts_per_token"] = 1
    elif "kv_rank" in family.config_settings:  # DeepSeek with dense MLPs has no router
        placeholders.pop("normalize_router", None)
    if not settings.get("sliding_window", True):
        placeholders.pop("attention_pattern", None)
    if "mlp_activation" in placeholders:
        placeholders["mlp_activation"] = "gelu"
    return placeholders
