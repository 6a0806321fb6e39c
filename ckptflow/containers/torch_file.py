"""What ``torch.save`` writes: the zip, the older plain form, and TorchScript archives."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import msgspec

from ckptflow.base import limits
from ckptflow.base.errors import CkptflowError
from ckptflow.containers.base import (
    MalformedError,
    checked_shape,
    damage_reported,
    whole_numbers,
)
from ckptflow.containers.unpickling import StandIn, unpickle
from ckptflow.containers.zip_reading import Archive
from ckptflow.storage import Place
from ckptflow.tensors.dtypes import DTYPES, ITEM_SIZE
from ckptflow.tensors.recipes import Extent, Remote, Stored, remote_of

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
UNTYPED_STORAGE = "torch.storage.UntypedStorage"
_STORAGE_DTYPES = {UNTYPED_STORAGE: "uint8"} | {
    f"torch.{dtype.torch_storage}": name for name, dtype in DTYPES.items() if dtype.torch_storage
}
_REBUILD_TENSOR = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_REBUILD_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
_REBUILD_SUBCLASS = "torch._utils._rebuild_wrapper_subclass"
_REBUILD_PARAMETER = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
)


class _Storage(NamedTuple):
    dtype: str
    extent: Extent
    remote: Remote | None


class _Reference(NamedTuple):
    """A pickle's description of a storage."""

    kind: str
    key: str
    elements: int


def read(path: Place) -> Any:
    """Return what ``torch.load`` would, with each tensor as a ``Stored``: its place on disk."""
    with damage_reported(path, "torch file"), path.open() as file:
        if file.read(2) == b"PK":
            return read_zip(file, path, 0, path.size())
        return _read_legacy(file, path)


def saved_as(path: Place) -> str:
    """Return a zip's top folder: the stem of the name that it was saved under, or ``archive``."""
    with path.open() as file:
        head = file.read(512)
    if not head.startswith(b"PK"):
        return ""
    first_member = head[30:]  # its name follows the fixed part of the local header
    return first_member.partition(b"/")[0].decode(errors="replace")


def read_zip(file: BinaryIO, path: Place, start: int, length: int) -> Any:
    """Return the value in the torch zip at this byte range, with its tensors left unread."""
    archive = open_zip(file, path, start, length)
    return read_pickle(archive.read("data.pkl"), path, archive.locate)


def open_zip(file: BinaryIO, path: Place, start: int, length: int) -> Archive:
    archive = Archive(file, path, start, length)
    if "data.pkl" not in archive:
        raise CkptflowError(f"{path} is a zip archive, but no torch checkpoint. Unpack it first.")
    if "byteorder" in archive and archive.read("byteorder") != b"little":
        raise CkptflowError(f"{path} is big-endian, which is not supported.")
    return archive


def read_pickle(
    pickle: bytes,
    path: Place,
    locate: Callable[[str], tuple[Extent, Remote | None]],
    on_tensor: Callable[[Stored], None] = lambda _: None,
) -> Any:
    """Return the value in a torch zip's pickle. ``locate`` finds a member of that zip."""

    def rebuild(record: StandIn) -> Any:
        if isinstance(value := _rebuild(path, record), Stored):
            on_tensor(value)
        return value

    load_storage = partial(_load_storage, lambda key: locate(f"data/{key}"))
    value, _ = unpickle(pickle, 0, load_storage, rebuild)
    return value


def _read_legacy(file: BinaryIO, path: Place) -> Any:
    """Read the pre-zip format. Nothing says where its pickles end, so try ever longer prefixes."""
    for length in (1 << 20, 1 << 24):
        if length < min(path.size(), limits.HEADER_BYTES):
            with suppress(MalformedError):
                return _parse_legacy(file, path, length)
    return _parse_legacy(file, path, min(path.size(), limits.HEADER_BYTES))


def _parse_legacy(file: BinaryIO, path: Place, length: int) -> Any:
    """Parse the pre-zip format: five pickles, then each storage preceded by its length.

    The pickles must lie within the first ``length`` bytes. The main pickle is read twice, because
    the storages' offsets depend on all their sizes.
    """
    references: dict[str, _Reference] = {}

    def record_reference(persistent_id: Any) -> StandIn:
        reference = _parse_reference(persistent_id)
        if reference.kind not in _STORAGE_DTYPES:
            raise CkptflowError(f"{path} holds a {reference.kind}, which is not supported.")
        references[reference.key] = reference
        return StandIn("storage")

    size = path.size()
    file.seek(0)
    data = file.read(length)
    magic, position = unpickle(data)
    if magic != _LEGACY_MAGIC:
        raise CkptflowError(
            f"{path} is a plain pickle, not a file that torch.save wrote. "
            "Save its state dict with torch.save."
        )
    _protocol_version, position = unpickle(data, position)
    system_info, main_start = unpickle(data, position)
    if not isinstance(system_info, dict) or "little_endian" not in system_info:
        raise MalformedError("it does not record its byte order")
    if not system_info["little_endian"]:
        raise CkptflowError(f"{path} is big-endian, which is not supported.")
    _, position = unpickle(data, main_start, record_reference)
    keys, position = unpickle(data, position)
    if sorted(msgspec.convert(keys, list[str])) != sorted(references):
        raise MalformedError("its list of storages is not that of its tensors")
    extents = _legacy_extents(file, position, size, [references[key] for key in keys])
    load_storage = partial(_load_storage, lambda key: (extents[key], remote_of(path)))
    value, _ = unpickle(data, main_start, load_storage, partial(_rebuild, path))
    return value


def _legacy_extents(
    file: BinaryIO, position: int, file_size: int, storages: list[_Reference]
) -> dict[str, Extent]:
    """Return the byte range of each storage in a pre-zip torch file, by its key.

    The storages follow one another from ``position``, each after an 8-byte count of its elements.
    """
    extents = {}
    for kind, key, elements in storages:
        nbytes = elements * ITEM_SIZE[_STORAGE_DTYPES[kind]]
        if position + 8 + nbytes > file_size:
            raise MalformedError(f"storage {key} reaches past its {file_size:,} bytes")
        file.seek(position)
        if int.from_bytes(file.read(8), "little") != elements:
            raise MalformedError(f"storage {key} is not where its header says")
        extents[key] = Extent(position + 8, nbytes)
        position += 8 + nbytes
    return extents


def _parse_reference(persistent_id: Any) -> _Reference:
    """Parse torch's persistent id: ``("storage", class, key, device, element count, ...)``."""
    match persistent_id:
        case ("storage", StandIn(name=kind), str(key), _, elements, *view):
            if any(view):  # before torch 0.4, a storage could be a slice of another
                raise MalformedError("it has storage views, which are not supported")
            return _Reference(kind, key, *whole_numbers([elements]))
    raise MalformedError("it refers to something that is no storage")


def _load_storage(
    locate: Callable[[str], tuple[Extent, Remote | None]], persistent_id: Any
) -> _Storage | StandIn:
    """Resolve a pickle's reference to a torch storage into its dtype and place in the file.

    ``locate`` finds a storage by its key. An unsupported storage class gives an inert stand-in.
    """
    kind, key, _ = _parse_reference(persistent_id)
    if kind not in _STORAGE_DTYPES:
        return StandIn(kind)
    return _Storage(_STORAGE_DTYPES[kind], *locate(key))


def _rebuild(path: Place, record: StandIn) -> Any:
    """Return the ``Stored`` tensor that a pickled call of torch's ``_rebuild_*`` would create.

    ``record`` is the call's function name and arguments. Any other call is returned unchanged.
    """
    match record.args:
        case (tensor, *_) if record.name in _REBUILD_PARAMETER:
            return tensor
        case (StandIn(name=constructor), _, tuple(args), *_) if (
            record.name == _REBUILD_WITH_ATTRIBUTES
        ):
            # A DTensor's data is among its attributes.
            if constructor in (_REBUILD_WITH_ATTRIBUTES, _REBUILD_SUBCLASS):
                return record
            return _rebuild(path, StandIn(constructor, args))
        case (_Storage() as storage, storage_offset, shape, strides, *rest) if (
            record.name in _REBUILD_TENSOR
        ):
            dtype = storage.dtype
            flags = rest[2:]  # what follows requires_grad and backward_hooks
            if record.name.endswith("v3"):  # the dtype comes before the flags
                if not flags or not isinstance(flags[0], StandIn):
                    raise MalformedError("a tensor has no dtype")
                dtype = flags.pop(0).name.removeprefix("torch.")
            # A flag marks a lazy negation or conjugation, so the stored bytes are not the values.
            if dtype in DTYPES and not any(flags):
                return _view_storage(path, storage, dtype, storage_offset, shape, strides)
    return record


def _view_storage(
    path: Place, storage: _Storage, dtype: str, storage_offset: Any, shape: Any, strides: Any
) -> Stored:
    """Return the tensor that is a strided view of a storage. Raise if it reaches outside."""
    extent, item_size = storage.extent, ITEM_SIZE[dtype]
    (first_element,) = whole_numbers([storage_offset])
    tensor = Stored(
        dtype,
        checked_shape(shape),
        str(path),
        extent.offset + first_element * item_size,
        whole_numbers(strides),
        checksummed=extent if extent.crc else None,
        remote=storage.remote,
    )
    if len(strides) != len(shape) or (
        tensor.size and (first_element + tensor.span) * item_size > extent.length
    ):
        raise MalformedError(f"a tensor of shape {tensor.shape} reaches outside its storage")
    if tensor.nbytes > extent.length:  # with a stride of 0, a few bytes can pose as terabytes
        limits.enforce(
            f"The size of an expanded view in {path}", tensor.nbytes, limits.EXPANDED_BYTES
        )
    return tensor
