"""A checkpoint's stored tensors as a forward pass uses them: by role, and streamed from disk."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ckptflow.base.errors import CkptflowError, VerificationError
from ckptflow.base.runner import Tick
from ckptflow.checks.reference.functions import concatenate_features, rms_normalize
from ckptflow.families import Decoder
from ckptflow.families.vision_family import VISION
from ckptflow.layouts import LAYOUTS
from ckptflow.layouts.checkpoint import Checkpoint
from ckptflow.tensors.dtypes import Array, values
from ckptflow.tensors.operations import cast, select, transpose
from ckptflow.tensors.recipes import Tensor
from ckptflow.tensors.stream import Reader

# The key under a layer for each role, or several of which the first that exists is taken.
Keys = Mapping[str, str | tuple[str, ...]]
RankTensors = dict[str, Tensor]


class Transposed(str):
    """The key of a matrix that is stored as inputs x outputs."""


class StoredModel:
    """A checkpoint in which every tensor rank has all layers. Megatron's is a subclass."""

    def __init__(self, checkpoint: Checkpoint, dtype: str, reader: Reader, tick: Tick) -> None:
        description = checkpoint.description
        arch = description.stored_arch.without(VISION)
        assert isinstance(arch, Decoder)
        self.arch, self.stored = arch, checkpoint.stored
        self.layout, self.stack = LAYOUTS[description.layout].group, description.options.stack
        self.dtype, self._reader, self._tick = dtype, reader, tick
        self.rounds_like = self  # another model, while it is compared with that one

    def layer_ranks(self, layer: int, expert: int | None = None) -> list[RankTensors]:
        """Return the tensors of each tensor rank that has a layer, or an expert in it."""
        return list(self.stored.values())

    def ranks_with(self, key: str) -> list[RankTensors]:
        """Return the tensors of each tensor rank that has a key outside the layers."""
        return [rank for rank in self.stored.values() if key in rank]

    def local_layer(self, layer: int) -> int:
        """Return the number that a layer has in its keys."""
        return layer

    def local_expert(self, expert: int) -> int:
        """Return the number that an expert has in its keys."""
        return expert

    def read(self, tensor: Tensor) -> Array:
        return values(self._reader.read(tensor), tensor.dtype).astype(np.float32)

    def multiply(self, x: Array, weight: Tensor) -> Array:
        """Return ``x @ weight.T``, reading the weight a few rows at a time."""
        if weight.shape[1:] != x.shape[-1:]:
            raise VerificationError(
                f"Verification failed: a weight of the shape {list(weight.shape)} cannot take "
                f"{x.shape[-1]} features, so it is split or stored wrongly."
                f"{self.arch.plugin_advice()}"
            )
        flat, outputs = x.reshape(-1, x.shape[-1]), []
        for rows in self._reader.stream(weight):
            outputs.append(flat @ values(rows, weight.dtype).astype(np.float32, copy=False).T)
            self._tick(rows.nbytes)
        return concatenate_features(outputs).reshape(*x.shape[:-1], -1)


@dataclass(frozen=True)
class RankWeights:
    """One tensor rank's share of a layer."""

    model: StoredModel
    tensors: RankTensors
    prefix: str
    keys: Keys
    expert: int | None = None

    def _find_name(self, role: str) -> str:
        """Return the key, without the layer's prefix, of a role such as "q" or "mlp_norm".

        If the layout has several keys for the role, return the first that this rank has.
        """
        if role not in self.keys:
            raise CkptflowError(
                f"verify=logits has no key for {role} in the {self.model.layout} layout. "
                "Add it to the keys of the block's Reference, or use verify=exact."
            )
        names = self.keys[role]
        if isinstance(names, str):
            return names
        return next((name for name in names if self._full_key(name) in self.tensors), names[0])

    def _full_key(self, name: str) -> str:
        return self.prefix + name.format(expert=self.expert)

    def _get(self, name: str, keep_float32: bool) -> Tensor:
        """Return the tensor with this key: cast, cut to this expert, and as outputs x inputs."""
        key = self._full_key(name)
        if key not in self.tensors:
            advice = self.model.arch.plugin_advice()
            raise CkptflowError(f"verify=logits needs {key}, which is not there.{advice}")
        tensor = self.tensors[key]
        if not (keep_float32 and tensor.dtype == "float32"):
            tensor = cast(tensor, self.model.dtype, key)
        if self.expert is not None and "{expert}" not in name:  # all experts are stacked in it
            tensor = select(tensor, self.expert)
        return transpose(tensor) if isinstance(name, Transposed) else tensor

    def has(self, role: str) -> bool:
        return role in self.keys and self._full_key(self._find_name(role)) in self.tensors

    def tensor(self, role: str, keep_float32: bool = False) -> Tensor:
        """Return a tensor without reading it, cast as the conversion would cast it."""
        return self._get(self._find_name(role), keep_float32)

    def parts(self, role: str, parts: tuple[str, ...]) -> list[Tensor]:
        """Return a fused tensor, or the parts that torch_dist stores apart and loads in order."""
        roles = [role] if self.has(role) else [f"{role}_{part}" for part in parts]
        return list(map(self.tensor, roles))

    def read(self, role: str, keep_float32: bool = False) -> Array:
        """Read a whole tensor in float32."""
        return self.model.read(self.tensor(role, keep_float32))

    def bias(self, role: str) -> Array | float:
        """Read the bias that goes with a weight, or return 0 if it has none."""
        name = self._find_name(role)
        name = name.removesuffix("weight") + "bias" if name.endswith("weight") else f"{name}_bias"
        if self._full_key(name) not in self.tensors:
            return 0.0
        return self.model.read(self._get(name, keep_float32=False))

    def linear(self, x: Array, role: str, keep_float32: bool = False) -> Array:
        return self.model.multiply(x, self.tensor(role, keep_float32)) + self.bias(role)


@dataclass(frozen=True)
class LayerWeights:
    """One layer, over all of its tensor ranks."""

    model: StoredModel
    ranks: list[RankWeights]
    number: int
    positions: Array  # of the tokens
    carried: dict[str, Array] = field(default_factory=dict)  # what layers leave for later ones

    def defines(self, role: str) -> bool:
        """Return whether this layout has a key for the role, such as one for a fused tensor."""
        return role in self.ranks[0].keys

    def for_expert(self, expert: int) -> "LayerWeights":
        """Return one expert's weights, on the ranks that have that expert."""
        local = self.model.local_expert(expert)
        ranks = [
            replace(self.ranks[0], tensors=tensors, expert=local)
            for tensors in self.model.layer_ranks(self.number, expert)
        ]
        return replace(self, ranks=ranks)

    def norm(self, x: Array, role: str, eps: float | None = None) -> Array:
        """Apply a norm of the model's kind, by default with the model's epsilon."""
        arch, rank = self.model.arch, self.ranks[0]
        weight = rank.read(role)
        if arch.norm_type == "layer":
            x = x - x.mean(-1, keepdims=True)
        if arch.norm_type == "zero_centred":
            weight = weight + 1
        result: Array = rms_normalize(x, eps or arch.norm_eps) * weight + rank.bias(role)
        return result

    def column_parallel(self, x: Array, role: str) -> Array:
        """Apply a linear layer of which each rank gives its own share of the outputs."""
        return concatenate_features(rank.linear(x, role) for rank in self.ranks)

    def row_parallel(self, inputs: list[Array], role: str) -> Array:
        """Apply a linear layer in which each rank multiplies its own share of the inputs."""
        products = [
            self.model.multiply(x, rank.tensor(role))
            for x, rank in zip(inputs, self.ranks, strict=True)
        ]
        total: Array = np.sum(products, axis=0) + self.ranks[0].bias(role)
        return total
