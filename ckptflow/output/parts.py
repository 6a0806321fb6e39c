"""Writes weight files to a bucket as multipart uploads, with parts of a fixed size.

A slab uploads the parts that it can fill alone. Its share of any other part goes into a small
object, a fragment. Once every slab is done, the fragments are joined with the frame's bytes.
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
from ckptflow.base.threads import map_on_threads
from ckptflow.containers.base import Crc, Frame, length_of
from ckptflow.output.plan import Plan, Write, writes_of
from ckptflow.storage import Place
from ckptflow.storage.place import remote_storage
from ckptflow.storage.remote import allocate_buffer, request_pool
from ckptflow.storage.s3 import client as s3_client
from ckptflow.storage.s3 import uploads
from ckptflow.storage.s3.destination import FRAGMENTS_SUFFIX
from ckptflow.storage.s3.uploads import Upload, part_size

HELD_BYTES = 88 << 20  # at TP 8, each file has a part that waits for a CRC and one that fills
_MAX_IN_FLIGHT = 3
PartName = tuple[str, int]  # a file, and the number of one of its parts
Segments = list[tuple[int, bytes]]  # each with its offset in the file


class FramePiece(Struct, frozen=True, array_like=True):
    """Some bytes of a file's frame, or the position in it of an item's CRC."""

    file: str
    offset: int
    data: bytes
    crc_of: tuple[int, int] | None = None  # the item, and its length


class Grid(Struct, frozen=True):
    """The sizes of the files that one slab writes to, and the frame's bytes that it must upload."""

    sizes: dict[str, int]
    frame_pieces: list[FramePiece]  # in the parts that no other slab writes to


class Fragment(Struct, frozen=True, array_like=True):
    """A temporary object with one slab's share of a part."""

    path: str
    file: str
    part: int
    ranges: list[tuple[int, int]]  # offsets in the file and lengths; the object has their bytes


class Sent(Struct, frozen=True):
    """What one slab has uploaded."""

    parts: list[tuple[str, int, str]] = []  # file, number and ETag
    fragments: list[Fragment] = []


def _split_by_part(offset: int, length: int, file_size: int) -> Iterator[tuple[int, int, slice]]:
    """Split a byte range by part. Yield each part's number, file offset and slice of the data."""
    size, start = part_size(file_size), offset
    while start < offset + length:
        stop = min((start // size + 1) * size, offset + length)
        yield start // size, start, slice(start - offset, stop - offset)
        start = stop


def _part_length(part: int, file_size: int) -> int:
    return min(part_size(file_size), file_size - part * part_size(file_size))


def _frame_segments(frame: Frame) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and bytes of each piece of a file that is not tensor data."""
    offset = 0
    for piece in frame:
        if isinstance(piece, bytes):
            yield offset, piece
        offset += length_of(piece)


def plan_grids(plan: Plan) -> list[Grid]:
    """Return, for each slab (one job's writes), the file sizes and header bytes that it needs.

    A slab uploads the header bytes in each part of a multipart upload that only it writes to.
    """
    grids = [Grid({}, []) for _ in plan.slabs]
    owners: dict[PartName, Grid | None] = {}  # None for a part that several slabs write to
    for slab, grid in zip(plan.slabs, grids, strict=True):
        for write in writes_of(slab):
            size = grid.sizes[write.file] = plan.sizes[write.file]
            for part, *_ in _split_by_part(write.offset, write.length, size):
                if owners.setdefault((write.file, part), grid) is not grid:
                    owners[write.file, part] = None
    for file in plan.weights:
        for offset, piece in _frame_segments(containers.frame(file)):
            crc_of = (piece.item, file.items[piece.item].nbytes) if isinstance(piece, Crc) else None
            for part, start, within in _split_by_part(offset, len(piece), plan.sizes[file.name]):
                owner = owners.get((file.name, part))
                data = bytes(piece[within])
                is_split_crc = crc_of is not None and len(data) != 4  # left for ``complete``
                if owner and not is_split_crc:
                    owner.frame_pieces.append(FramePiece(file.name, start, data, crc_of))
    return grids


def _find_uploads(folder: str) -> dict[str, Upload | None]:
    """Return the upload of each file in the folder: None if an earlier run completed it."""
    place = Place(folder)
    # In this order, since an upload that completes between the two must not be missed.
    unfinished = {
        upload.path.removeprefix(f"{folder}/"): upload for upload in uploads.list_unfinished(folder)
    }
    place.storage.forget()
    return unfinished | dict.fromkeys(place.listing())


def _require_upload(
    file: str, folder: str, upload_by_file: dict[str, Upload | None]
) -> Upload | None:
    """Return a file's multipart upload, or None if it is complete. Raise if it was aborted."""
    if file not in upload_by_file:
        raise TransientError(f"The upload of {folder}/{file} was aborted. Run the same command.")
    return upload_by_file[file]


class _Part:
    """The buffer of one part, while it is being filled."""

    def __init__(self, number: int, file_size: int) -> None:
        self.start = number * part_size(file_size)
        self.body = allocate_buffer(_part_length(number, file_size))
        self.missing = len(self.body)  # the number of bytes still to fill
        self.weight_ranges: list[tuple[int, int]] = []  # offsets in the file, and lengths

    def fill(self, offset: int, data: bytes | memoryview) -> None:
        """Copy in the bytes of ``data`` (at this file offset) that lie in this part."""
        inside = data[max(self.start - offset, 0) : self.start + len(self.body) - offset]
        self.body.seek(max(offset - self.start, 0))
        self.missing -= self.body.write(inside)
        self.body.seek(0)


class PartWriter:
    """Collects the writes of one slab into parts, and uploads them."""

    def __init__(self, folder: str, grid: Grid) -> None:
        upload_by_file = _find_uploads(folder)
        self._uploads = {file: _require_upload(file, folder, upload_by_file) for file in grid.sizes}
        self._folder, self._sizes = folder, grid.sizes
        self._parts: dict[PartName, _Part] = {}  # the least recently written comes first
        self._buffered_bytes = 0
        self._crcs: dict[tuple[str, int], tuple[int, int]] = {}  # by item: CRC and bytes so far
        self._frame_pieces: dict[PartName, Segments] = defaultdict(list)
        self._crc_offsets: dict[tuple[str, int, int], list[int]] = defaultdict(list)
        for piece in grid.frame_pieces:
            if piece.crc_of:
                self._crc_offsets[piece.file, *piece.crc_of].append(piece.offset)
            else:
                self._frame_pieces[self._part_at(piece.file, piece.offset)].append(
                    (piece.offset, piece.data)
                )
        self._in_flight: deque[Future[None]] = deque()
        self.sent = Sent()

    def _part_at(self, file: str, offset: int) -> PartName:
        return file, offset // part_size(self._sizes[file])

    def write(self, file: str, data: memoryview, offset: int) -> None:
        """Buffer data for a file offset, and upload each part that is then full.

        If too much is buffered, the least recently written parts are uploaded as fragments.
        """
        if not self._uploads[file]:  # an earlier run completed this file
            return
        for number, start, within in _split_by_part(offset, len(data), self._sizes[file]):
            part = self._parts.pop((file, number), None) or _Part(number, self._sizes[file])
            self._parts[file, number] = part  # now the most recently written
            part.fill(start, data[within])
            part.weight_ranges.append((start, len(data[within])))
            self._buffered_bytes += len(data[within])
            self._send_if_complete((file, number))
        while self._buffered_bytes > HELD_BYTES:
            self._spill(next(iter(self._parts)))

    def written(self, write: Write, crc: int) -> None:
        """Record a finished write's CRC. After a tensor's last write, fill in the tensor's CRC."""
        item_crc, length = self._crcs.get((write.file, write.item), (0, 0))
        # A tensor's CRC is the XOR of its writes' CRCs, each shifted past the bytes after it.
        item_crc ^= zlib_ng.crc32_combine(crc, 0, write.after)
        length += write.length
        self._crcs[write.file, write.item] = item_crc, length
        # The key has the tensor's full length, so it matches only after the last write.
        for offset in self._crc_offsets.pop((write.file, write.item, length), []):
            name = self._part_at(write.file, offset)
            self._frame_pieces[name].append((offset, item_crc.to_bytes(4, "little")))
            self._send_if_complete(name)

    def _send_if_complete(self, name: PartName) -> None:
        """Copy any pending header bytes into a buffered part, and upload the part if it is full."""
        part = self._parts.get(name)
        if part is None:
            return
        while self._frame_pieces.get(name):
            part.fill(*self._frame_pieces[name].pop())
        if not part.missing:
            self._submit(self._send, name)

    def _spill(self, name: PartName) -> None:
        """Upload an incomplete part as a fragment, to free its memory."""
        self._submit(self._put_fragment, name)

    def _submit(self, send: Callable[[PartName, _Part], None], name: PartName) -> None:
        """Take a part out of the buffer and ``send`` it on a thread, waiting if too many run."""
        if len(self._in_flight) == _MAX_IN_FLIGHT:
            self._in_flight.popleft().result()
        part = self._parts.pop(name)
        self._buffered_bytes -= sum(length for _, length in part.weight_ranges)
        self._in_flight.append(request_pool.submit(send, name, part))

    def _send(self, name: PartName, part: _Part) -> None:
        file, number = name
        if upload := self._uploads[file]:
            etag = upload.send(number, part.body)
            self.sent.parts.append((file, number, etag))

    def _put_fragment(self, name: PartName, part: _Part) -> None:
        """Store this slab's bytes of a multipart upload's part as a temporary S3 object.

        The slab cannot fill that part alone, or has no memory left to hold it. ``complete`` later
        joins such objects, and uploads the part.
        """
        ranges: list[tuple[int, int]] = []  # offsets in the file and lengths, neighbours merged
        body = allocate_buffer(sum(length for _, length in part.weight_ranges))
        end_of_last = None
        for offset, length in sorted(part.weight_ranges):
            start_in_part = offset - part.start
            body.write(memoryview(part.body)[start_in_part : start_in_part + length])
            if offset == end_of_last:
                last_offset, last_length = ranges[-1]
                ranges[-1] = last_offset, last_length + length
            else:
                ranges.append((offset, length))
            end_of_last = offset + length
        body.seek(0)
        path = f"{self._folder}{FRAGMENTS_SUFFIX}/{secrets.token_hex(8)}"
        s3_client.call("put_object", path, Body=body)
        file, part_number = name
        self.sent.fragments.append(Fragment(path, file, part_number, ranges))

    def finish(self, tick: Tick) -> Sent:
        """Upload the incomplete parts as fragments, wait for all uploads, and return them."""
        for name in list(self._parts):
            self._spill(name)
            tick(0)
        while self._in_flight:
            self._in_flight.popleft().result()
        return self.sent

    def close(self) -> None:
        wait(self._in_flight)


class UploadedParts:
    """The parts and fragments that the store still has from an earlier run, each listed once."""

    def __init__(self, folder: str) -> None:
        self._uploads = _find_uploads(folder)
        self._fragments = set(map(str, Place(folder + FRAGMENTS_SUFFIX).iterdir()))
        self._parts: dict[str, set[tuple[int, str]]] = {}

    def still_has(self, files: Iterable[str], sent: Sent) -> bool:
        """Return whether the bucket still has all that an earlier run of a job uploaded.

        ``files`` are those that the job writes to. Only files whose upload is unfinished count.
        """
        unfinished: dict[str, Upload] = {}
        for file in files:
            if upload := self._uploads.get(file):
                unfinished[file] = upload
        for file in unfinished.keys() - self._parts.keys():
            self._parts[file] = unfinished[file].parts()
        touched = {file for file, _, _ in sent.parts}
        touched |= {fragment.file for fragment in sent.fragments}
        has_parts = all(
            (number, etag) in self._parts[file]
            for file, number, etag in sent.parts
            if file in unfinished
        )
        has_fragments = all(
            fragment.path in self._fragments
            for fragment in sent.fragments
            if fragment.file in unfinished
        )
        return touched >= unfinished.keys() and has_parts and has_fragments


def complete(
    folder: str,
    sizes: dict[str, int],
    frames: Mapping[str, Callable[[], Frame]],
    sent: list[Sent],
    tick: Tick,
) -> None:
    """Upload the parts that no single job could fill, and complete each file's multipart upload.

    ``frames`` builds each file's header bytes, and ``sent`` has what each job uploaded.
    """
    upload_by_file = _find_uploads(folder)
    etags: dict[str, dict[int, str]] = defaultdict(dict)
    fragments: dict[PartName, list[Fragment]] = defaultdict(list)
    for from_slab in sent:
        for file, number, etag in from_slab.parts:
            etags[file][number] = etag
        for fragment in from_slab.fragments:
            fragments[fragment.file, fragment.part].append(fragment)
    Place(folder + FRAGMENTS_SUFFIX).cache_listing()

    def complete_file(file: str) -> None:
        upload = _require_upload(file, folder, upload_by_file)
        if not upload:
            return
        part_count = -(-sizes[file] // part_size(sizes[file]))  # rounded up
        numbers = range(part_count)
        frame_pieces = list(_frame_segments(frames[file]()))
        for number in numbers:
            if number in etags[file]:
                continue
            body = _assemble_part(number, sizes[file], frame_pieces, fragments[file, number])
            etags[file][number] = upload.send(number, body)
            tick(0)
        upload.complete(etags[file][number] for number in numbers)

    map_on_threads(complete_file, frames, 2 * _MAX_IN_FLIGHT)
    Place(folder).storage.forget()


def _assemble_part(
    number: int, file_size: int, frame_pieces: Segments, fragments: list[Fragment]
) -> mmap:
    """Return a part's bytes, joined from header pieces and the fragments that jobs uploaded."""
    part = _Part(number, file_size)
    # Start one piece early, since that piece may reach into this part.
    first = max(bisect.bisect_left(frame_pieces, (part.start,)) - 1, 0)
    stop = bisect.bisect_left(frame_pieces, (part.start + len(part.body),))
    for offset, data in frame_pieces[first:stop]:
        part.fill(offset, data)
    for fragment, fragment_bytes in zip(
        fragments, request_pool.map(_fetch_fragment, fragments), strict=True
    ):
        for offset, length in fragment.ranges:
            part.fill(offset, fragment_bytes[:length])
            fragment_bytes = fragment_bytes[length:]
    assert not part.missing, f"{part.missing} bytes of a part were never written"
    return part.body


def _fetch_fragment(fragment: Fragment) -> memoryview:
    storage, stamp = remote_storage(fragment.path), Place(fragment.path).stamp()
    return storage.fetch(fragment.path, stamp.version, 0, stamp.size)
