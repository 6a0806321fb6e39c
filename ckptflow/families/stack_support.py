"""How a training stack built on Megatron has the models of one family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from ckptflow.model.mappings import BRIDGE, VERL
from ckptflow.model.settings import Settings

Fields = dict[str, Any]  # of Megatron's TransformerConfig, or of a stack's subclass


class IgnoredSetting(NamedTuple):
    """A setting that a stack does not take from config.json."""

    name: str
    stack_value: Any  # what the stack uses, or a function that gives it from the model's settings
    # The field of the stack's model config that takes the right value, or a function that gives
    # fields and their values. With none, the model is refused.
    field: str | Callable[[Settings], Fields] = ""

    def value_in_stack(self, settings: Settings) -> Any:
        return self.stack_value(settings) if callable(self.stack_value) else self.stack_value

    def overrides(self, settings: Settings) -> Fields:
        if callable(self.field):
            return self.field(settings)
        return {self.field: settings[self.name]} if self.field else {}


@dataclass(frozen=True, kw_only=True)
class StackSupport:
    """Every field says how the stack differs from megatron-core's GPTModel."""

    ignored_settings: tuple[IgnoredSetting, ...] = ()
    is_hybrid: bool = False  # it is a HybridModel, with a layer for each block
    has_mtp: bool = True
    has_tp: bool = True
    lists_layers: bool = False  # its config lists the layers' kinds, so torch_dist stacks none
    flags: tuple[str, ...] = ()  # that select the model
    # Given the settings, returns the keys that it needs in config.json and transformers does not.
    extra_config: Callable[[Settings], dict[str, Any]] | None = None
    # A pattern for the classes and layer specs, under megatron.bridge.models, that build it.
    bridge_code: str = ""
    needed_file: str = ""  # of the publisher's Python files, if it builds a part from one
    # For the verdict, if the stack computes slightly otherwise. It may depend on the settings.
    assumption: str | Callable[[Settings], str] = ""

    # Each prefix of a vision encoder's keys, the longest first, with the stack's own for it.
    prefixes: Mapping[str, str] = field(default_factory=dict)
    # The components that it builds from Megatron's modules. The others are transformers' own.
    rebuilt: tuple[str, ...] = ()

    def ignoring(self, *more: IgnoredSetting) -> Self:
        return replace(self, ignored_settings=(*self.ignored_settings, *more))

    def list_ignored(self, settings: Settings) -> list[IgnoredSetting]:
        """Return the settings in which the stack's model would differ from this one."""
        return [
            each
            for each in self.ignored_settings
            if each.value_in_stack(settings) != settings[each.name]
        ]


Stacks = Mapping[str, StackSupport]  # by the stack's name
AS_IN_MEGATRON = StackSupport()
WITH_LISTED_LAYERS = StackSupport(lists_layers=True)


def in_swift(model_type: str, **differences: Any) -> StackSupport:
    """Return ms-swift's support. It would guess its name for the model from the folder's name."""
    return StackSupport(flags=(f"--model_type {model_type}",), **differences)


def in_bridge_and_verl(support: StackSupport) -> dict[str, StackSupport]:
    """Return the same support for both, since verl builds its models with an older Bridge."""
    return {BRIDGE: support, VERL: support}
