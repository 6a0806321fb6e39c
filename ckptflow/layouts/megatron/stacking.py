"""How ``torch_dist`` stacks a weight over layers and experts, in both directions."""

import re
from collections.abc import Callable, Sequence

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.families import Decoder
from ckptflow.layouts.megatron import stacks, tables
from ckptflow.layouts.table import Entry
from ckptflow.model.mappings import Args
from ckptflow.model.rule import TEXT
from ckptflow.tensors.operations import select
from ckptflow.tensors.recipes import Shape, Tensor, rows

_MTP_LAYER = r"mtp\.layers\.\d+\.transformer_layer\."
_EXPERTS = r"\w*mlp\.experts\."
UNSTACKED = re.compile(
    rf"(decoder\.layers\.(\d+)\.|{_MTP_LAYER})(?:({_EXPERTS})local_experts\.(\d+)\.)?(.*)"
)
_STACKED = re.compile(
    rf"(decoder\.layers\.(?:\d+\.)?|{_MTP_LAYER})(?:({_EXPERTS})experts\.(?:(\d+)\.)?)?(.*)"
)
_ALL_LAYERS = "decoder.layers."
_ATTENTION = "self_attention."
_ATTENTION_BY_WINDOW = {True: "self_attention_sliding.", False: "self_attention_global."}
_BY_WINDOW = re.compile(r"decoder\.layers\.(\d+\.)?self_attention_(sliding|global)\.(.*)")
# The layers of a vision encoder that is built from Megatron's are always stacked.
_ENCODER_LAYERS = r"(vision_model\.decoder\.(?:layers|deepstack_merger_list)\.)"
_UNSTACKED_IN_ENCODER = re.compile(_ENCODER_LAYERS + r"(\d+)\.(.*)")
_STACKED_IN_ENCODER = re.compile(_ENCODER_LAYERS + r"(\D.*)")


class Stacker:
    """Finds the place of each of a model's weights in torch_dist's stacked tensors."""

    def __init__(self, arch: Decoder, args: Args, stack: str | None) -> None:
        self._arch = arch
        has_equal_layers = _has_equal_layers(arch, args, stack)
        self._stacks_layers = has_equal_layers and not stacks.lists_layers(arch, stack)
        self._windows = [
            bool(block.settings["sliding_window"])
            for layer in arch.components[TEXT].layers
            for block in layer
            if block.megatron_in(stack).stacks_by_window
        ]

    def locate(self, entry: Entry) -> tuple[str, Shape, Shape]:
        """Return the stack's key, the weight's index on the stacked axes, and their sizes."""
        arch = self._arch
        if in_encoder := _UNSTACKED_IN_ENCODER.fullmatch(entry.key):
            prefix, layer, name = in_encoder.groups()
            layers = arch.components[entry.rule.component].layers
            return prefix + name, (int(layer),), (len(layers),)
        match = UNSTACKED.fullmatch(entry.key)
        if not match:
            return entry.key, (), ()
        prefix, layer, experts_module, expert, name = match.groups()
        position, stack_shape = [], []
        stacked_with: Sequence[int] = range(arch.num_layers)
        if layer and self._windows and name.startswith(_ATTENTION):
            has_window = self._windows[int(layer)]
            name = _ATTENTION_BY_WINDOW[has_window] + name.removeprefix(_ATTENTION)
            stacked_with = _list_layers(self._windows, has_window)
        if layer and self._stacks_layers:
            prefix, position = _ALL_LAYERS, [stacked_with.index(int(layer))]
            stack_shape = [len(stacked_with)]
        if expert:
            prefix += f"{experts_module}experts."
            position, stack_shape = [*position, int(expert)], [*stack_shape, arch.num_experts]
        return prefix + name, tuple(position), tuple(stack_shape)


def _list_layers(windows: list[bool], has_window: bool) -> list[int]:
    return [number for number, own in enumerate(windows) if own == has_window]


def _has_equal_layers(arch: Decoder, args: Args, stack: str | None) -> bool:
    """Return whether all layers have the same shapes, and no argument lists their kinds."""
    if any(block.megatron.layer_mask_arg in args for block in arch.family.blocks):
        return False
    if args.get("hetereogenous_dist_checkpoint"):  # as Megatron spells it
        return False
    shapes_by_layer = [
        [block.shapes for block in layer if not block.megatron_in(stack).stacks_by_window]
        for layer in arch.components[TEXT].layers
    ]
    return all(shapes == shapes_by_layer[0] for shapes in shapes_by_layer)


def unstack_by_window(
    stacked: dict[str, Tensor], read_pattern: Callable[[], str]
) -> dict[str, Tensor]:
    """Give each layer its attention, where that is stacked by whether it has a sliding window.

    No tensor shows which layers have one. ``read_pattern`` returns the ``attention_pattern``.
    """
    matches = {key: match for key in stacked if (match := _BY_WINDOW.fullmatch(key))}
    tensors = {key: tensor for key, tensor in stacked.items() if key not in matches}
    windows: list[bool] = []
    if any(not match[1] for match in matches.values()):
        scalars = stacked.get(f"{_ALL_LAYERS}layer_scalar")
        layers = rows(scalars.shape) if scalars else 0
        limits.enforce("The length of a stack", layers, limits.REPEATS)
        windows = [letter == "W" for letter in (read_pattern() * layers)[:layers]]
    for key, match in matches.items():
        number, kind, name = match.groups()
        if number:
            parts = {int(number.rstrip(".")): stacked[key]}
        else:
            numbers = _list_layers(windows, kind == "sliding")
            if stacked[key].shape[:1] != (len(numbers),):
                raise CkptflowError(
                    f"{key} does not have the {len(numbers)} layers that its settings call for. "
                    "Set source.base, or model.attention_pattern."
                )
            parts = {layer: select(stacked[key], index) for index, layer in enumerate(numbers)}
        for layer, part in parts.items():
            new_key = tables.LAYER.format(layer=layer) + _ATTENTION + name
            tensors[key if new_key in tensors else new_key] = part  # a spare one is reported later
    return tensors


def unstack(stacked: dict[str, Tensor]) -> dict[str, Tensor]:
    """Split tensors that are stacked over layers or experts, and give each its key in a rank file.

    A key that has its layer's or expert's number is not stacked over those.
    """
    tensors: dict[str, Tensor] = {}

    def slices(tensor: Tensor, number: str | None) -> list[tuple[int, Tensor]]:
        """Return each index and slice of the first axis, unless the key gave a ``number``."""
        if number:
            return [(int(number), tensor)]
        if not tensor.shape:
            raise CkptflowError(f"{key} is a single number, where layers should be stacked.")
        limits.enforce("The length of a stack", tensor.shape[0], limits.REPEATS)
        limits.enforce("The number of tensors", len(tensors), limits.TENSORS)
        return [(index, select(tensor, index)) for index in range(tensor.shape[0])]

    for key, tensor in stacked.items():
        if in_encoder := _STACKED_IN_ENCODER.fullmatch(key):
            prefix, name = in_encoder.groups()
            tensors |= {f"{prefix}{n}.{name}": part for n, part in slices(tensor, None)}
            continue
        match = _STACKED.fullmatch(key)
        if not match:
            tensors[key] = tensor
            continue
        layer_prefix, expert_prefix, expert_number, name = match.groups()
        layers = {layer_prefix: tensor}
        if layer_prefix == _ALL_LAYERS:
            layers = {tables.LAYER.format(layer=n): part for n, part in slices(tensor, None)}
        for prefix, part in layers.items():
            if not expert_prefix:
                tensors[prefix + name] = part
                continue
            for expert, weight in slices(part, expert_number):
                tensors[f"{prefix}{expert_prefix}local_experts.{expert}.{name}"] = weight
    return tensors
