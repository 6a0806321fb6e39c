"""What all containers share: the description of a file to write, and errors for damaged files."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError, IncompleteError
from ckptflow.storage import Place
from ckptflow.tensors.dtypes import ITEM_SIZE
from ckptflow.tensors.recipes import Shape

KeyPath = tuple[str, ...]  # keys of nested dicts, outermost first

SAFETENSORS_MARK = b"\0\0\0\0{"  # bytes 4 to 8; those before can look like any signature
_OTHER_SIGNATURES: dict[tuple[bytes, ...], str] = {
    (b"GGUF",): "a GGUF file under another name. Rename it to end in .gguf",
    (
        b"\x1f\x8b\x08",
        b"\x28\xb5\x2f\xfd",
        b"\xfd7zXZ",
        b"7z\xbc\xaf",
    ): "compressed. Unpack it first",
    (b'{"', b"Entry not found", b"Access to model", b"Invalid user"): (
        "a server's reply, as a refused download leaves. Download it again"
    ),
}


class Item(Struct, frozen=True, array_like=True, gc=False):
    """A tensor's place in a file."""

    key: KeyPath
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZE[self.dtype]


class FileSpec(Struct, frozen=True):
    """Everything in a weight file but the weights. Some fields are for one container alone."""

    name: str
    container: str
    items: list[Item]
    aliases: dict[str, str] = {}  # further top-level key -> the key whose storage it shares
    nones: list[KeyPath] = []
    extras: bytes = b""  # further top-level keys, from ``pickling.pairs`` or ``gguf.encoded``
    vectors: dict[str, bytes] = {}  # GGUF: float32 tensors that store settings, not weights


def group_alike(files: Iterable[FileSpec]) -> Iterator[list[FileSpec]]:
    """Group neighbouring files that differ only in name, and so have the same frame."""
    groups = itertools.groupby(files, lambda file: replace(file, name=""))
    return (list(alike) for _, alike in groups)


class Hole(NamedTuple):
    """A placeholder in a frame for the next ``length`` bytes of an item."""

    item: int
    length: int


class Crc(bytes):
    """The four bytes of a frame that hold an item's CRC."""

    item: int

    def __new__(cls, item: int, value: int) -> Self:
        piece = super().__new__(cls, value.to_bytes(4, "little"))
        piece.item = item
        return piece


# A whole file in order: header bytes, and holes for tensors. No length depends on the items' CRCs.
Frame = Iterator[bytes | Hole]


def length_of(piece: bytes | Hole) -> int:
    """Return the bytes that a piece of a file takes: header bytes, or a tensor's placeholder."""
    return piece.length if isinstance(piece, Hole) else len(piece)


class MalformedError(Exception):
    """What a parser found wrong in a file's bytes."""


@contextmanager
def damage_reported(path: Place | str, kind: str) -> Iterator[None]:
    """Report a parser's errors as a damaged file. Any other error is a bug, and passes through."""
    try:
        yield
    except (MalformedError, msgspec.ValidationError, UnicodeError) as error:
        raise damaged(path, kind, str(error)) from None


def damaged(path: Place | str, kind: str, finding: str) -> CkptflowError:
    """Return the error for a damaged file. ``kind`` names its format, such as "torch file"."""
    return IncompleteError(
        f"{path} is a damaged or cut-off {kind} ({finding[:200]}). Download or copy it again."
    )


def reject_other_formats(path: Place, head: bytes) -> None:
    """Refuse a weight file whose first bytes show it to be something else."""
    if path.suffix == ".gguf" and head.startswith(b"GGUF"):
        return
    # A safetensors file begins with its header's length, which can equal a signature by chance.
    is_safetensors = head[4:9] == SAFETENSORS_MARK
    for signatures, description in _OTHER_SIGNATURES.items():
        if head.startswith(signatures) and not is_safetensors:
            raise CkptflowError(f"{path} is {description}.")


def whole_numbers(numbers: object) -> Shape:
    """Validate sizes, strides or offsets that were read from a file, and return a tuple."""
    if not isinstance(numbers, (list, tuple)) or len(numbers) > limits.DIMENSIONS:
        raise MalformedError(f"a shape is not a list of at most {limits.DIMENSIONS} numbers")
    for number in numbers:
        if type(number) is not int or not 0 <= number < 1 << 62:
            raise MalformedError("a size or offset is not a whole number")
    return tuple(numbers)


def checked_shape(numbers: object) -> Shape:
    """Validate a shape that was read from a file, and return it as a tuple."""
    shape = whole_numbers(numbers)
    # Count an empty axis as 1, so that it cannot hide huge lengths on the other axes.
    if math.prod(length or 1 for length in shape) > limits.ELEMENTS:
        raise MalformedError(f"shape {shape} is above the limit of {limits.ELEMENTS:,} elements")
    return shape
