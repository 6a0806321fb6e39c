"""Writes weight files to a bucket, as the parts of a fixed grid.

A slab sends the parts that it can fill alone. What it has of the others goes into small objects,
the fragments, which are joined with the frame once every slab is done.
"""

import bisect
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from mmap import mmap

from msgspec import Struct
from zlib_ng import zlib_ng

from ckptflow import containers
from ckptflow.base.errors import TransientError
from ckptflow.base.runner import Tick
from ckptflow.base.threads import on_threads
from ckptflow.containers.base import Crc, Frame, length_of
from ckptflow.output.plan import Plan, Write, writes_of
from ckptflow.storage import Place
from ckptflow.storage.place import remote_storage
from ckptflow.storage.remote import buffer_of, requests
from ckptflow.storage.s3 import uploads
from ckptflow.storage.s3.client import call
from ckptflow.storage.s3.destination import FRAGMENTS
from ckptflow.storage.s3.uploads import Upload, part_size

HELD_BYTES = 88 << 20  # at TP 8, each file has a part that waits for a CRC and one that fills
_IN_FLIGHT = 3
PartName = tuple[str, int]  # a file, and a number in its grid
Segments = list[tuple[int, bytes]]  # each with its offset in the file


class Margin(Struct, frozen=True, array_like=True):
    """Bytes of a frame, or the place in it of an item's CRC."""

    file: str
    offset: int
    data: bytes
    crc_of: tuple[int, int] | None = None  # the item, and its length


class Grid(Struct, frozen=True):
    """What one slab needs to know of the files."""

    sizes: dict[str, int]
    margins: list[Margin]  # in the parts that no other slab writes to


class Fragment(Struct, frozen=True, array_like=True):
    path: str
    file: str
    part: int
    stretches: list[tuple[int, int]]  # offsets in the file and lengths; the object has their bytes


class Sent(Struct, frozen=True):
    parts: list[tuple[str, int, str]] = []  # file, number and ETag
    fragments: list[Fragment] = []


def _cut(offset: int, length: int, file_size: int) -> Iterator[tuple[int, int, slice]]:
    """For each part that a stretch lies in: its number, the offset, and which of the bytes."""
    size, start = part_size(file_size), offset
    while start < offset + length:
        stop = min((start // size + 1) * size, offset + length)
        yield start // size, start, slice(start - offset, stop - offset)
        start = stop


def _length_of(part: int, file_size: int) -> int:
    return min(part_size(file_size), file_size - part * part_size(file_size))


def _bytes_of(frame: Frame) -> Iterator[tuple[int, bytes]]:
    offset = 0
    for piece in frame:
        if isinstance(piece, bytes):
            yield offset, piece
        offset += length_of(piece)


def grids(plan: Plan) -> list[Grid]:
    """One for each slab."""
    found = [Grid({}, []) for _ in plan.slabs]
    owners: dict[PartName, Grid | None] = {}
    for slab, grid in zip(plan.slabs, found, strict=True):
        for write in writes_of(slab):
            size = grid.sizes[write.file] = plan.sizes[write.file]
            for part, *_ in _cut(write.offset, write.length, size):
                if owners.setdefault((write.file, part), grid) is not grid:
                    owners[write.file, part] = None
    for file in plan.weights:
        for offset, piece in _bytes_of(containers.frame(file)):
            crc_of = (piece.item, file.items[piece.item].nbytes) if isinstance(piece, Crc) else None
            for part, start, some in _cut(offset, len(piece), plan.sizes[file.name]):
                owner = owners.get((file.name, part))
                if owner and (not crc_of or len(piece[some]) == 4):  # a cut CRC is left for last
                    owner.margins.append(Margin(file.name, start, bytes(piece[some]), crc_of))
    return found


def _open_uploads(folder: str) -> dict[str, Upload | None]:
    """By file. None for one that an earlier run completed."""
    place = Place(folder)
    # In this order, since an upload that completes between the two must not be missed.
    found = {each.path.removeprefix(f"{folder}/"): each for each in uploads.open_under(folder)}
    place.storage.forget()
    return found | dict.fromkeys(place.listing())


def _upload_of(file: str, folder: str, found: dict[str, Upload | None]) -> Upload | None:
    if file not in found:
        raise TransientError(f"The upload of {folder}/{file} was aborted. Run the same command.")
    return found[file]


class _Part:
    def __init__(self, number: int, file_size: int) -> None:
        self.start, self.body = (
            number * part_size(file_size),
            buffer_of(_length_of(number, file_size)),
        )
        self.missing = len(self.body)
        self.weights: list[tuple[int, int]] = []  # offsets in the file, and lengths

    def place(self, offset: int, data: bytes | memoryview) -> None:
        """Whatever of these bytes of the file lies in this part."""
        inside = data[max(self.start - offset, 0) : self.start + len(self.body) - offset]
        self.body.seek(max(offset - self.start, 0))
        self.missing -= self.body.write(inside)
        self.body.seek(0)


class PartWriter:
    """For one slab."""

    def __init__(self, folder: str, grid: Grid) -> None:
        found = _open_uploads(folder)
        self._uploads = {file: _upload_of(file, folder, found) for file in grid.sizes}
        self._folder, self._sizes = folder, grid.sizes
        self._parts: dict[PartName, _Part] = {}  # the one that was written to last is last
        self._held = 0
        self._crcs: dict[tuple[str, int], tuple[int, int]] = {}  # so far, and of how many bytes
        self._margins: dict[PartName, Segments] = defaultdict(list)
        self._crc_places: dict[tuple[str, int, int], list[int]] = defaultdict(list)
        for each in grid.margins:
            if each.crc_of:
                self._crc_places[each.file, *each.crc_of].append(each.offset)
            else:
                self._margins[self._name(each.file, each.offset)].append((each.offset, each.data))
        self._in_flight: deque[Future[None]] = deque()
        self.sent = Sent()

    def _name(self, file: str, offset: int) -> PartName:
        return file, offset // part_size(self._sizes[file])

    def write(self, file: str, data: memoryview, offset: int) -> None:
        if not self._uploads[file]:
            return
        for number, start, some in _cut(offset, len(data), self._sizes[file]):
            known = (file, number) in self._parts
            part = self._parts.pop((file, number)) if known else _Part(number, self._sizes[file])
            self._parts[file, number] = part
            part.place(start, data[some])
            part.weights.append((start, len(data[some])))
            self._held += len(data[some])
            self._send_if_whole((file, number))
        while self._held > HELD_BYTES:
            self._spill(next(iter(self._parts)))

    def written(self, write: Write, crc: int) -> None:
        """Once all of an item is written, its CRC fills its places in the frame."""
        so_far, length = self._crcs.get((write.file, write.item), (0, 0))
        so_far, length = so_far ^ zlib_ng.crc32_combine(crc, 0, write.after), length + write.length
        self._crcs[write.file, write.item] = so_far, length
        for offset in self._crc_places.pop((write.file, write.item, length), []):
            name = self._name(write.file, offset)
            self._margins[name].append((offset, so_far.to_bytes(4, "little")))
            self._send_if_whole(name)

    def _send_if_whole(self, name: PartName) -> None:
        if (part := self._parts.get(name)) is None:
            return
        while self._margins.get(name):
            part.place(*self._margins[name].pop())
        if not part.missing:
            self._start(self._send, name)

    def _spill(self, name: PartName) -> None:
        self._start(self._put_fragment, name)

    def _start(self, sending: Callable[[PartName, _Part], None], name: PartName) -> None:
        if len(self._in_flight) == _IN_FLIGHT:
            self._in_flight.popleft().result()
        part = self._parts.pop(name)
        self._held -= sum(length for _, length in part.weights)
        self._in_flight.append(requests.submit(sending, name, part))

    def _send(self, name: PartName, part: _Part) -> None:
        if upload := self._uploads[name[0]]:
            self.sent.parts.append((*name, upload.send(name[1], part.body)))

    def _put_fragment(self, name: PartName, part: _Part) -> None:
        stretches: list[tuple[int, int]] = []
        body = buffer_of(sum(length for _, length in part.weights))
        for offset, length in sorted(part.weights):
            body.write(memoryview(part.body)[offset - part.start :][:length])
            if stretches and sum(stretches[-1]) == offset:
                stretches[-1] = stretches[-1][0], stretches[-1][1] + length
            else:
                stretches.append((offset, length))
        body.seek(0)
        path = f"{self._folder}{FRAGMENTS}/{secrets.token_hex(8)}"
        call("put_object", path, Body=body)
        self.sent.fragments.append(Fragment(path, *name, stretches))

    def finish(self, tick: Tick) -> Sent:
        for name in list(self._parts):
            self._spill(name)
            tick(0)
        while self._in_flight:
            self._in_flight.popleft().result()
        return self.sent

    def close(self) -> None:
        wait(self._in_flight)


class Survey:
    """What the store still has of an earlier run's parts. Each thing is asked once."""

    def __init__(self, folder: str) -> None:
        self._uploads = _open_uploads(folder)
        self._fragments = set(map(str, Place(folder + FRAGMENTS).iterdir()))
        self._parts: dict[str, set[tuple[int, str]]] = {}

    def holds(self, files: Iterable[str], sent: Sent) -> bool:
        unfinished = {file: upload for file in files if (upload := self._uploads.get(file))}
        for file in unfinished.keys() - self._parts.keys():
            self._parts[file] = unfinished[file].parts()
        touched = {each[0] for each in sent.parts} | {each.file for each in sent.fragments}
        return (
            touched >= unfinished.keys()
            and all((n, etag) in self._parts[f] for f, n, etag in sent.parts if f in unfinished)
            and all(f.path in self._fragments for f in sent.fragments if f.file in unfinished)
        )


def complete(
    folder: str,
    sizes: dict[str, int],
    frames: Mapping[str, Callable[[], Frame]],
    sent: list[Sent],
    tick: Tick,
) -> None:
    """Send the parts that no slab could, and make an object of each file."""
    found = _open_uploads(folder)
    etags: dict[str, dict[int, str]] = defaultdict(dict)
    fragments: dict[PartName, list[Fragment]] = defaultdict(list)
    for each in sent:
        for file, number, etag in each.parts:
            etags[file][number] = etag
        for fragment in each.fragments:
            fragments[fragment.file, fragment.part].append(fragment)
    Place(folder + FRAGMENTS).kind()  # one listing for all their stamps

    def complete_file(file: str) -> None:
        if not (upload := _upload_of(file, folder, found)):
            return
        numbers = range(-(-sizes[file] // part_size(sizes[file])))
        margins = list(_bytes_of(frames[file]()))
        for number in (number for number in numbers if number not in etags[file]):
            body = _joined(number, sizes[file], margins, fragments[file, number])
            etags[file][number] = upload.send(number, body)
            tick(0)
        upload.complete(etags[file][number] for number in numbers)

    on_threads(complete_file, frames, 2 * _IN_FLIGHT)
    Place(folder).storage.forget()


def _joined(number: int, file_size: int, margins: Segments, fragments: list[Fragment]) -> mmap:
    part = _Part(number, file_size)
    first = max(bisect.bisect_left(margins, (part.start,)) - 1, 0)
    for offset, data in margins[
        first : bisect.bisect_left(margins, (part.start + len(part.body),))
    ]:
        part.place(offset, data)
    for fragment, rest in zip(fragments, requests.map(_fetched, fragments), strict=True):
        for offset, length in fragment.stretches:
            part.place(offset, rest[:length])
            rest = rest[length:]
    assert not part.missing, f"{part.missing} bytes of a part were never written"
    return part.body


def _fetched(fragment: Fragment) -> memoryview:
    storage, stamp = remote_storage(fragment.path), Place(fragment.path).stamp()
    return storage.fetch(fragment.path, stamp.version, 0, stamp.size)
