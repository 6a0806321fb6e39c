"""What every family shares."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import MISSING, Field, fields
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple, get_type_hints

from msgspec import Meta

from ckptflow.base import limits
from ckptflow.tensors.recipes import Shape, Tensor, cast

Settings = dict[str, Any]  # fields of an architecture, as far as they are known

Size = Annotated[int, Meta(ge=1, le=limits.AXIS)]
SizeOrZero = Annotated[int, Meta(ge=0, le=limits.AXIS)]  # 0: the model has no such part
Repeats = Annotated[int, Meta(ge=1, le=limits.REPEATS)]
RepeatsOrZero = Annotated[int, Meta(ge=0, le=limits.REPEATS)]
Length = Annotated[int, Meta(ge=1, le=1 << 31)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
PositiveOrZero = Annotated[float, Meta(ge=0, le=1e30)]
Share = Annotated[float, Meta(gt=0, le=1)]

# The placeholders of name templates, and the field that says how far each counts.
COUNTERS = {"layer": "num_layers", "text_layer": "text_num_layers", "expert": "num_experts"}


class Kind(NamedTuple):
    """One logical tensor, or one for each layer or expert."""

    template: str
    axes: tuple[str, ...]  # attributes of the architecture
    when: str | None  # present only if this attribute is true


def kinds(
    prefix: str, axes: dict[str, str], when: str | None = None, alias: str = ""
) -> dict[str, Kind]:
    """Tensors named ``prefix + name``, which layout tables call ``alias + name``."""
    return {alias + name: Kind(prefix + name, tuple(a.split()), when) for name, a in axes.items()}


def name_pattern(name: str) -> str:
    """A name with its layer and expert numbers blanked."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "N", name)


def _fields(family: Any) -> list[Field[Any]]:
    return [field for field in fields(family) if field.name != "category"]


class Architecture:
    """The facts that give a model's weights their meaning. Each subclass is a frozen dataclass."""

    TITLE: ClassVar[str]
    KINDS: ClassVar[dict[str, Kind]] = {}
    # Stand-ins for facts that change outputs but no shape. Files that lack them can be inspected
    # and compared, but not converted.
    PLACEHOLDERS: ClassVar[Settings] = {}
    IN_WORDS: ClassVar[dict[str, str]] = {}  # for messages, by ``name`` or ``name=value``

    category: str

    @classmethod
    @cache
    def setting_types(cls) -> dict[str, Any]:
        hints = get_type_hints(cls, include_extras=True)
        return {field.name: hints[field.name] for field in _fields(cls)}

    @classmethod
    def neutral_settings(cls) -> Settings:
        return {field.name: field.default for field in _fields(cls) if field.default is not MISSING}

    @property
    def settings(self) -> Settings:
        return {name: getattr(self, name) for name in self.setting_types() if name != "tensors"}

    @classmethod
    def derive(cls, settings: Settings) -> Settings:
        """The facts that follow from these."""
        return {}

    @classmethod
    def normalize_settings(cls, settings: Settings) -> Settings:
        """The same facts, with each neutral spelling of a setting replaced by no setting."""
        return settings

    @classmethod
    def taken_for_granted(cls, settings: Settings) -> dict[str, str]:
        """Facts that these leave open, and that are then assumed to be neutral, in words."""
        return {}

    @classmethod
    def unknown_without_a_config(cls, settings: Settings) -> Settings:
        """Stand-ins for what a model with these facts must state besides."""
        return cls.PLACEHOLDERS

    def settings_beyond(self, allowed: Collection[str]) -> list[str]:
        """Each fact that is not neutral, and is allowed neither as ``name`` nor ``name=value``.

        A fact's neutral value is its default. So a new fact, or a new choice for an old one, is
        refused by every layout and check until it is listed there.
        """
        beyond, neutral = [], self.neutral_settings()
        for name, value in self.settings.items():
            setting = f"{name}={value}"
            if value == neutral.get(name, MISSING) or name in allowed or setting in allowed:
                continue
            words = self.IN_WORDS.get(setting) or self.IN_WORDS.get(name)
            beyond.append(f"{words} ({setting})" if words else setting)
        return beyond

    def has(self, kind: str) -> bool:
        when = self.KINDS[kind].when
        return when is None or bool(getattr(self, when))

    def layers_with(self, kind: str) -> Iterable[int]:
        return range(getattr(self, COUNTERS["layer"]))

    def indices(self, kind: str) -> Iterator[dict[str, int]]:
        names = re.findall(r"{(\w+)}", self.KINDS[kind].template)
        ranges = [
            self.layers_with(kind) if name == "layer" else range(getattr(self, COUNTERS[name]))
            for name in names
        ]
        for numbers in itertools.product(*ranges):
            yield dict(zip(names, numbers, strict=True))

    def shape(self, kind: str) -> Shape:
        return tuple(getattr(self, axis) for axis in self.KINDS[kind].axes)

    def shapes(self) -> dict[str, Shape]:
        """Every logical tensor that this model must have, in a layer-by-layer order."""
        found = [
            (tuple(index.values()), self.KINDS[kind].template.format_map(index), shape)
            for kind in filter(self.has, self.KINDS)
            for shape in [self.shape(kind)]
            for index in self.indices(kind)
        ]
        return {name: shape for _, name, shape in sorted(found, key=lambda entry: entry[0])}

    def ties(self) -> dict[str, str]:
        """Logical tensors that are by definition equal to another."""
        return {}

    def keeps_float32(self, name: str) -> bool:
        """Whether a logical tensor that is float32 is exempt from a cast."""
        return False

    def rotary_tensors(self) -> dict[str, int]:
        """Logical tensors whose rows have a rotary order, with their head size."""
        return {}

    def split_counts(self) -> dict[str, int]:
        """What a tensor-parallel size must divide."""
        return {}

    def cast(self, name: str, tensor: Tensor, dtype: str) -> Tensor:
        exempt = tensor.dtype == "float32" and self.keeps_float32(name)
        return tensor if exempt else cast(tensor, dtype, name)

    def summary(self) -> str:
        raise NotImplementedError
