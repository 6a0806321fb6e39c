"""``transform=``: runs the user's function on each logical tensor."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Tick
from ckptflow.layouts.checkpoint import Model
from ckptflow.source.rename import permute_heads
from ckptflow.storage import Place
from ckptflow.tensors.digest import Digest
from ckptflow.tensors.dtypes import Array, as_bytes
from ckptflow.tensors.recipes import Stored, Tensor, dense_strides
from ckptflow.tensors.stream import Reader

if TYPE_CHECKING:
    import torch

Transform = Callable[[str, Any], Any]  # from a logical tensor's name and value to its new value


def require_torch(feature: str) -> None:
    if not find_spec("torch"):
        raise CkptflowError(f"{feature} needs torch, which a lean install lacks: pip install torch")


def as_torch(bits: Array, dtype: str) -> "torch.Tensor":
    import torch

    return torch.from_numpy(bits).view(getattr(torch, dtype))


@contextmanager
def transformed(model: Model, function: Transform, output: Place, tick: Tick) -> Iterator[Model]:
    """Call the function once for each tensor, and yield the model with its results.

    The tensors that it changed wait in a temporary file near the ``output``. So a function may be
    random, or keep a state, and every rank and every check still sees the same values.
    """
    model, changed = permute_heads(model, "halves"), dict[str, Tensor]()
    ties = model.description.arch.ties()
    folder = next(each for each in output.parents if each.is_dir()) if output.is_local else None
    with tempfile.NamedTemporaryFile(
        prefix=".ckptflow-transform-", dir=folder and str(folder)
    ) as file:
        with Reader() as reader:
            for name, tensor in model.tensors.items():
                if (
                    name not in ties
                    and (data := _apply(function, name, tensor, reader)) is not None
                ):
                    strides = dense_strides(tensor.shape)
                    changed[name] = Stored(
                        tensor.dtype, tensor.shape, file.name, file.tell(), strides
                    )
                    file.write(as_bytes(data))
                tick(tensor.nbytes)
        file.flush()
        tensors = model.tensors | changed
        tensors |= {name: tensors[original] for name, original in ties.items()}
        computed = replace(model.description.computed, transformed=len(changed))
        yield replace(
            model,
            description=replace(model.description, computed=computed),
            tensors=tensors,
            replaced={name: model.tensors[name] for name in changed},
        )


def _apply(function: Transform, name: str, tensor: Tensor, reader: Reader) -> Array | None:
    """Return the bytes of the function's result, or None if they are the tensor's own."""
    import torch

    bits = reader.read(tensor)
    before = _digest(tensor, bits)  # the function may change it in place
    result = function(name, as_torch(bits, tensor.dtype))
    expected = f"{list(tensor.shape)} of torch.{tensor.dtype}"
    is_tensor = isinstance(result, torch.Tensor)
    found = f"{list(result.shape)} of {result.dtype}" if is_tensor else f"a {type(result).__name__}"
    if found != expected:
        raise CkptflowError(
            f"transform returned {found} for {name}. It must return a tensor of the same shape and "
            f"dtype, {expected}."
        )
    flat = result.detach().cpu().reshape(-1)
    if flat.stride() != (1,):  # contiguous() would keep the stride of a single value
        flat = flat.clone(memory_format=torch.contiguous_format)
    data: Array = flat.view(torch.uint8).numpy()
    return None if _digest(tensor, data) == before else data


def _digest(tensor: Tensor, data: Array) -> str:
    digest = Digest(tensor)
    digest.update(data)
    return digest.text()
