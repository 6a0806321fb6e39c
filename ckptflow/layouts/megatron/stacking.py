"""How ``torch_dist`` stacks a weight over layers and experts, in both directions."""

import re

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.families import Decoder
from ckptflow.layouts.megatron import stacks, tables
from ckptflow.layouts.table import Entry
from ckptflow.model.mappings import Args
from ckptflow.model.rule import TEXT
from ckptflow.tensors.operations import select
from ckptflow.tensors.recipes import Shape, Tensor

_MTP_LAYER = r"mtp\.layers\.\d+\.transformer_layer\."
UNSTACKED = re.compile(
    rf"(decoder\.layers\.(\d+)\.|{_MTP_LAYER})(?:mlp\.experts\.local_experts\.(\d+)\.)?(.*)"
)
_STACKED = re.compile(
    rf"(decoder\.layers\.(?:\d+\.)?|{_MTP_LAYER})(mlp\.experts\.experts\.(?:(\d+)\.)?)?(.*)"
)
_ALL_LAYERS = "decoder.layers."
# The layers of a vision encoder that is built from Megatron's are always stacked.
_ENCODER_LAYERS = r"(vision_model\.decoder\.(?:layers|deepstack_merger_list)\.)"
_UNSTACKED_IN_ENCODER = re.compile(_ENCODER_LAYERS + r"(\d+)\.(.*)")
_STACKED_IN_ENCODER = re.compile(_ENCODER_LAYERS + r"(\D.*)")


class Stacker:
    """Finds the place of each of a model's weights in torch_dist's stacked tensors."""

    def __init__(self, arch: Decoder, args: Args, stack: str | None) -> None:
        self._arch = arch
        self._stacks_layers = _has_equal_layers(arch, args) and not stacks.lists_layers(arch, stack)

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
        prefix, layer, expert, name = match.groups()
        position, stack_shape = [], []
        if layer and self._stacks_layers:
            prefix, position, stack_shape = _ALL_LAYERS, [int(layer)], [arch.num_layers]
        if expert:
            prefix += "mlp.experts.experts."
            position, stack_shape = [*position, int(expert)], [*stack_shape, arch.num_experts]
        return prefix + name, tuple(position), tuple(stack_shape)


def _has_equal_layers(arch: Decoder, args: Args) -> bool:
    """Return whether all layers have the same shapes, and no argument lists their kinds."""
    if any(block.megatron.layer_mask_arg in args for block in arch.family.blocks):
        return False
    layers = arch.components[TEXT].layers
    shapes_by_layer = [[block.shapes for block in layer] for layer in layers]
    return all(shapes == shapes_by_layer[0] for shapes in shapes_by_layer)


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
                tensors[prefix + tables.EXPERT.format(expert=expert) + name] = weight
    return tensors
