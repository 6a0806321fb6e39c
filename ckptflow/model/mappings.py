"""How a block is stored by Hugging Face and by Megatron. Those two layouts follow these."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar

from ckptflow.base.errors import UnsupportedError
from ckptflow.model.config import as_config, config_value, format_setting, get_typed, pick_settings
from ckptflow.model.rule import ShortTable, Table, as_rules
from ckptflow.model.settings import Count, SettingGroup, Settings
from ckptflow.tensors.recipes import Shape

Args = dict[str, Any]  # Megatron-LM's arguments
ARGS_IN_MESSAGES = "Its record of training"
B = TypeVar("B", bound=SettingGroup)
BRIDGE, VERL, SWIFT, SLIME = "bridge", "verl", "swift", "slime"  # the values of target.stack
MBRIDGE = "mbridge"  # verl's other way of building a model, which is only read


@dataclass(frozen=True, kw_only=True)
class HfMapping:
    """A block's usual names in transformers. A family may override any of them."""

    tensors: ShortTable = field(default_factory=dict)  # by key under the layer
    config: Mapping[str, str] = field(default_factory=dict)  # setting -> key of config.json
    # Config keys that change no tensor of this block -> the key whose value they must have.
    redundant_keys: Mapping[str, str] = field(default_factory=dict)


class InputNorm(NamedTuple):
    """The norm before a block, which Transformer Engine keeps inside the next linear layer."""

    tensor: str  # its logical name
    module: str  # its own module: input_layernorm or pre_mlp_layernorm
    fused_into: str = ""  # that linear layer, if there is just one


class ModelView(Protocol):
    """What a mapping may ask about the whole model."""

    @property
    def settings(self) -> Settings: ...

    def blocks_by_layer(self, block_class: type[B]) -> list[B | None]: ...


class FoundBlock(NamedTuple):
    """What a Megatron checkpoint's tensors show of one class of block."""

    in_layers: list[bool]  # whether each layer has it
    layer_keys: list[set[str]]  # of each layer, whatever its blocks
    shapes: dict[str, Shape]  # on the first rank, by key under a layer
    tp: int
    sizes: Settings  # by the names of its tensors' axes
    expert_sizes: Settings  # the same, from the tensors that it has for each expert
    recorded: Settings  # what the records of training say, unchecked


@dataclass(frozen=True, kw_only=True)
class MegatronMapping(Generic[B]):
    """A block in megatron-core. Subclass it for settings that are not one argument each."""

    tensors: ShortTable = field(default_factory=dict)  # by key under the layer
    input_norm: InputNorm | None = None
    marker: str = ""  # a key that shows that a layer has this block
    args: Mapping[str, str] = field(default_factory=dict)  # setting -> argument
    switch: Mapping[str, Any] = field(default_factory=dict)  # arguments that select this block
    # For a subclass: the other settings that it writes, and the other arguments that it reads.
    other_settings: tuple[str, ...] = ()
    other_args: tuple[str, ...] = ()
    # Arguments that have another meaning if it is selected. No other block then sees them.
    claimed_args: tuple[str, ...] = ()
    # A setting that a run's args seem to give -> the one that they give in a model with this block.
    renamed_settings: Mapping[str, str] = field(default_factory=dict)
    llama_values: Mapping[str, Any] = field(default_factory=dict)  # to name what is unlike Llama
    flags: tuple[str, ...] = ()  # arguments that --use-checkpoint-args does not restore
    negated_flags: tuple[str, ...] = ()  # those of them that are on unless a --no-... flag is given
    layer_mask_arg: str = ""  # the argument that lists which layers have the block
    hybrid_symbol: str = ""  # its character in a HybridModel's layer pattern, or each that it has
    # Only a HybridModel has it. Each layer is then one block, as the setting layer_pattern lists.
    needs_hybrid_model: bool = False
    # Only a HybridModel has it too, but a layer here is still two there: attention, and an MLP.
    needs_hybrid_pairs: bool = False
    has_own_layer_spec: bool = False  # Megatron's ordinary layer spec cannot build it
    supports_pp: bool = True
    # In torch_dist, self_attention is _sliding or _global, and each is stacked over its own layers.
    stacks_by_window: bool = False
    # Transformer Engine modules, besides linear_* and *_layernorm. Each has an ``_extra_state``.
    te_modules: tuple[str, ...] = ()
    # For fused keys whose logical tensors torch_dist stores apart: the suffix of each.
    torch_dist_suffixes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    keys_in_rank_files: Mapping[str, str] = field(default_factory=dict)  # where those differ
    # In place of ``tensors``: the block is transformers' own module, whole on every rank, and its
    # Hugging Face keys follow this prefix.
    hf_module_prefix: str = ""

    def rules(self, transformer_engine: bool) -> Table:
        """Return the rules for all of the block's tensors but its input norm."""
        return as_rules(self.tensors)

    def write_args(self, block: B, model: ModelView) -> Args:
        """Return the block's arguments. ``block`` has the model's settings, not a layer's."""
        if not any(model.blocks_by_layer(type(block))):
            return {}
        return as_config(block.settings, self.args) | dict(self.switch)

    def is_selected(self, args: Args) -> bool:
        """Return whether the args have every value that turns this block on."""
        return all(args.get(key) == value for key, value in self.switch.items())

    def read_args(self, args: Args) -> Settings:
        """Return the block's settings from Megatron's args, or raise UnsupportedError.

        This is called for every checkpoint, even one that does not have the block.
        """
        return pick_settings(args, self.args) if self.is_selected(args) else {}

    def measure(self, found: FoundBlock, measured: Settings) -> Settings:
        """Return the settings measured so far, with those that this block's tensors show."""
        return found.sizes | measured

    def hybrid_symbol_of(self, block: B) -> str:
        return self.hybrid_symbol

    def tp_dimensions(self, block: B, transformer_engine: bool) -> dict[str, int]:
        """Return the sizes that TP must divide in Megatron, besides the block's own."""
        return {}

    def has_same_spec(self, block: B, other: B) -> bool:
        """Return whether one layer spec builds both. An MTP layer gets the last layer's."""
        return block == other

    def needs_earlier_layer(self, block: B) -> str:
        """Return why a layer with this block cannot start a pipeline stage, or "" if it can."""
        return ""

    def unsupported_values(self, block: B) -> Iterator[str]:
        """Describe each setting whose value Megatron cannot express."""
        yield from ()

    def warnings(self, block: B, model: ModelView, tp: int, norms: str | None) -> Iterator[str]:
        """Say what the user must do to train this block, beyond the printed flags."""
        yield from ()


def refuse_args(args: Args, *keys: str) -> NoReturn:
    """Raise an error that names these arguments with their values."""
    raise UnsupportedError(", ".join(format_setting(key, args[key]) for key in keys if key in args))


def pick_optional_args(args: Args, keys: Mapping[str, str], neutral: Settings) -> Settings:
    """Return the settings that the args have, given the argument for each in ``keys``.

    An argument that is None, or otherwise false, gives the setting's default in ``neutral``.
    """
    return {name: args[key] or neutral[name] for name, key in keys.items() if key in args}


def read_layer_mask(args: Args, key: str, odd_one_out: int) -> list[bool]:
    """Read a Megatron argument such as ``moe_layer_freq`` as a list of booleans.

    A list of 1s and 0s gives one boolean for each layer. An integer N gives a repeating pattern of
    N booleans, all True but the one at index ``odd_one_out`` (0 is the first, and -1 the last).
    """
    value = config_value(args, key, Count | list[int | bool], where=ARGS_IN_MESSAGES)
    if isinstance(value, list):
        return [bool(each) for each in value]
    return [number != odd_one_out % value for number in range(value)]


def write_layer_mask(model: ModelView, block: SettingGroup) -> list[int]:
    """Return a 1 for each layer that has a block of this class, and a 0 for each other."""
    return [int(found is not None) for found in model.blocks_by_layer(type(block))]


def read_hybrid_pattern(args: Args) -> str:
    """Return a HybridModel's layer pattern without the bars between stages, or else ""."""
    key = "hybrid_layer_pattern" if args.get("hybrid_layer_pattern") else "hybrid_override_pattern"
    return get_typed(args, key, str, ARGS_IN_MESSAGES).replace("|", "")


def read_sliding_window(args: Args, where: str = ARGS_IN_MESSAGES) -> int | None:
    """Return the sliding window's size as transformers counts it, or None if there is none.

    Megatron's ``window_size`` starts with the number of tokens before the current one, or -1 for
    all. ``where`` names the args in errors.
    """
    sides = get_typed(args, "window_size", list, where) or [-1]
    before = config_value({"window_size": sides[0]}, "window_size", int, where=where)
    return before + 1 if before >= 0 else None
