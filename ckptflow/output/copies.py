"""The writes of a plan, and their division into slabs."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from ckptflow.base.threads import split_into_batches
from ckptflow.tensors.dtypes import ITEM_SIZE
from ckptflow.tensors.operations import narrow, row_multiple
from ckptflow.tensors.recipes import Tensor, interned, rows

_COST_OF_A_WRITE = 8 << 10  # in bytes, so that a slab of tiny tensors stays small in memory too
_MAX_SLABS = 8192  # each is a task, on which Prefect's server spends some 45 ms
# Up to this many slabs' worth, a tensor stays whole: once cut, it is read again for its digest.
_MAX_SLABS_IN_ONE = 4


class Write(Struct, frozen=True, array_like=True, gc=False):
    """A range of a tensor's bytes, or of some of its columns, and where in a file it goes."""

    file: str
    item: int  # the index of the stored tensor in that file
    offset: int  # in the file
    start: int  # in the tensor's bytes, or in those of ``columns``
    length: int
    after: int  # the item's bytes that follow these
    columns: tuple[int, int] | None

    def __post_init__(self) -> None:
        # Rank files are framed alike, so half a million writes have a few thousand values.
        for name in self.__struct_fields__:
            force_setattr(self, name, interned(getattr(self, name)))


class Copy(Struct, frozen=True, array_like=True):
    """A tensor, read once, and every place that it is written to."""

    tensor: Tensor
    writes: list[Write]
    made_from: Tensor | None = None  # the source's logical tensor, unless that is ``tensor``
    parts: tuple[str, ...] = ()  # unless it is one whole logical tensor, those that may be in it
    name: str = ""  # if it is one


Slab = list[Copy]


def writes_of(slab: Slab) -> Iterator[Write]:
    return (write for copy in slab for write in copy.writes)


def divide_into_slabs(copies: list[Copy], slab_bytes: int) -> list[Slab]:
    """Group the copies so that each slab writes about ``slab_bytes``, and never five times that."""
    slab_bytes = max(slab_bytes, sum(map(_cost, copies)) // _MAX_SLABS)
    bounded = [piece for copy in copies for piece in _cut_by_rows(copy, slab_bytes)]
    return split_into_batches(bounded, _cost, slab_bytes, _MAX_SLABS)


def _cost(copy: Copy) -> int:
    return sum(write.length + _COST_OF_A_WRITE for write in copy.writes)


def _cut_by_rows(copy: Copy, slab_bytes: int) -> Iterator[Copy]:
    """Cut up a tensor that writes too much, such as an embedding that 32 expert ranks repeat."""
    written, tensor = sum(write.length for write in copy.writes), copy.tensor
    if written <= _MAX_SLABS_IN_ONE * slab_bytes or not tensor.shape:
        yield copy
        return
    multiple, total_rows = row_multiple(tensor), rows(tensor.shape)
    height = max(total_rows * slab_bytes // written // multiple, 1) * multiple
    for top in range(0, total_rows, height):
        bottom = min(top + height, total_rows)
        writes = [
            each for write in copy.writes if (each := _within_rows(write, tensor, top, bottom))
        ]
        yield Copy(
            narrow(tensor, 0, top, bottom), writes, parts=(copy.name,) if copy.name else copy.parts
        )


def _within_rows(write: Write, tensor: Tensor, top: int, bottom: int) -> Write | None:
    """Return the part of a write that takes these rows, as a write of a tensor of just those."""
    row_bytes = tensor.nbytes // rows(tensor.shape)
    if write.columns:
        row_bytes = (write.columns[1] - write.columns[0]) * ITEM_SIZE[tensor.dtype]
    end = write.start + write.length
    start, stop = max(write.start, top * row_bytes), min(end, bottom * row_bytes)
    if start >= stop:
        return None
    return replace(
        write,
        offset=write.offset + start - write.start,
        start=start - top * row_bytes,
        length=stop - start,
        after=write.after + end - stop,
    )
