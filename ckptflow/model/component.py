"""A component: one named part of a model, such as the text model or a vision encoder."""

from collections.abc import Iterator
from typing import NamedTuple

from ckptflow.model.block import Block, TensorSpec

Layer = tuple[Block, ...]


class PlacedBlock(NamedTuple):
    """A block, and its place in the model."""

    block: Block
    layer: int | None  # None outside the layers
    prefix: str  # of its tensors' logical names

    def tensors(self) -> Iterator[tuple[str, TensorSpec, tuple[int, ...]]]:
        """Yield each tensor's logical name, spec and shape. The experts' come last."""
        block = self.block
        of_experts = [name for name in block.shapes if "{expert}" in name]
        for name, shape in block.shapes.items():
            if name not in of_experts:
                yield self.prefix + name, block.TENSORS[name], shape
        for expert in range(block.settings["num_experts"] if of_experts else 0):
            for name in of_experts:
                logical_name = self.prefix + name.format(expert=expert)
                yield logical_name, block.TENSORS[name], block.shapes[name]


class Component(NamedTuple):
    blocks: tuple[Block, ...] = ()  # outside the layers
    layers: tuple[Layer, ...] = ()
    prefix: str = ""  # of its tensors' logical names
    first_layer: int = 0  # MTP's layers are numbered on from the text model's
    layer_prefix: str = "layers.{layer}."  # after ``prefix``

    def placed_blocks(self) -> list[PlacedBlock]:
        placed = [PlacedBlock(block, None, self.prefix) for block in self.blocks]
        for number, layer in enumerate(self.layers, self.first_layer):
            prefix = self.prefix + self.layer_prefix.format(layer=number)
            placed += [PlacedBlock(block, number, prefix) for block in layer]
        return placed
