"""Lays out the zip that ``torch.save`` would write, with holes for the tensors' bytes."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from ckptflow.containers import pickling, zip_frame
from ckptflow.containers.base import FileSpec, Frame, Hole, Item
from ckptflow.containers.torch_file import UNTYPED_STORAGE
from ckptflow.containers.unpickling import StandIn
from ckptflow.containers.zip_frame import Member
from ckptflow.tensors.dtypes import DTYPES, ITEM_SIZE
from ckptflow.tensors.recipes import Shape, dense_strides


def pickled_tensor(item: Item, storage_key: int) -> pickling.Raw:
    """Return the pickle opcodes that rebuild a contiguous tensor from the storage of this key."""
    before_key, after_key = _pickled_around_key(item.dtype, item.shape)
    return pickling.Raw(before_key + pickling.encode(str(storage_key)) + after_key)


@lru_cache(1024)  # a model has few distinct shapes, and its ranks may have a million tensors
def _pickled_around_key(dtype: str, shape: Shape) -> tuple[bytes, bytes]:
    """Return a tensor's pickle opcodes before its storage's key, and those after it."""
    storage_class = DTYPES[dtype].torch_storage
    if storage_class:
        kind, length = f"torch.{storage_class}", math.prod(shape)
    else:
        kind, length = UNTYPED_STORAGE, math.prod(shape) * ITEM_SIZE[dtype]
    storage = pickling.persistent(("storage", StandIn(kind), "KEY", "cpu", length))
    hooks = StandIn("collections.OrderedDict", ())
    # storage, storage_offset, size, stride, requires_grad, backward_hooks
    args = (storage, 0, shape, dense_strides(shape), False, hooks)
    if storage_class:
        call = StandIn("torch._utils._rebuild_tensor_v2", args)
    else:
        call = StandIn("torch._utils._rebuild_tensor_v3", (*args, StandIn(f"torch.{dtype}")))
    before_key, _, after_key = pickling.encode(call).partition(pickling.encode("KEY"))
    return before_key, after_key


def archive(value: Any, storages: Sequence[Hole] = ()) -> Frame:
    """Yield the pieces of the zip that ``torch.save(value)`` would write.

    ``storages`` has, for each tensor storage, a placeholder for its bytes.
    """

    def members() -> Iterator[Member]:
        yield Member("archive/data.pkl", pickling.dumps(value))
        yield Member("archive/byteorder", b"little")
        for key, hole in enumerate(storages):
            yield Member(f"archive/data/{key}", hole)
        yield Member("archive/version", b"3\n")

    return zip_frame.frame(members())


def saved(value: Any) -> bytes:
    """Return the bytes of a torch file that stores a value with no tensors in it."""
    return b"".join(piece for piece in archive(value) if isinstance(piece, bytes))


def frame(file: FileSpec) -> Frame:
    """Yield the pieces of a ``torch.save`` file: header bytes, and a ``Hole`` for each tensor."""
    tree: dict[str, Any] = {}
    tensors = [(item.key, pickled_tensor(item, i)) for i, item in enumerate(file.items)]
    nones = [(key, None) for key in file.nones]
    for key, leaf in (*tensors, *nones):
        branch = tree
        for name in key[:-1]:
            branch = branch.setdefault(name, {})
        branch[key[-1]] = leaf
    tree |= {alias: tree[original] for alias, original in file.aliases.items()}
    storages = [Hole(i, item.nbytes) for i, item in enumerate(file.items)]
    # ``extras`` holds further top-level entries, which are already pickled.
    return archive(pickling.dict_of(pickling.pairs(tree) + file.extras), storages)
