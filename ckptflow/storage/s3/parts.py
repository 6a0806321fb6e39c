"""Writes weight files to a bucket as multipart uploads, with parts of a fixed size.

A slab uploads the parts that it can fill alone. Its share of any other part goes into a small
object, a fragment. Once every slab is done, the fragments are joined with the frame's bytes.
"""

import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

import msgspec
from msgspec import Struct
from zlib_ng import zlib_ng

from ckptflow.base.runner import Tick
from ckptflow.storage.remote import allocate_buffer, request_pool
from ckptflow.storage.s3 import client as s3_client
from ckptflow.storage.s3.uploads import Upload, part_size
from ckptflow.storage.staging import Range

FRAGMENTS_SUFFIX = ".fragments"  # after the name of a staging folder
HELD_BYTES = 88 << 20  # at TP 8, each file has a part that waits for a CRC and one that fills
MAX_IN_FLIGHT = 3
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
    upload_ids: dict[str, str | None]  # None for a file that an earlier run completed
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


def split_by_part(offset: int, length: int, file_size: int) -> Iterator[tuple[int, int, slice]]:
    """Split a byte range by part. Yield each part's number, file offset and slice of the data."""
    size, start = part_size(file_size), offset
    while start < offset + length:
        stop = min((start // size + 1) * size, offset + length)
        yield start // size, start, slice(start - offset, stop - offset)
        start = stop


def _part_length(part: int, file_size: int) -> int:
    return min(part_size(file_size), file_size - part * part_size(file_size))


class Part:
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
        self._uploads = {
            file: Upload(f"{folder}/{file}", upload_id) if upload_id else None
            for file, upload_id in grid.upload_ids.items()
        }
        # Each file has a part that waits for a CRC and one that fills, and fusing needs more.
        largest_part = part_size(max(grid.sizes.values(), default=0))
        self._held_bytes = min((2 * len(grid.sizes) + 2) * largest_part, HELD_BYTES)
        self.buffer_bytes = self._held_bytes + MAX_IN_FLIGHT * largest_part
        self._folder, self._sizes = folder, grid.sizes
        self._parts: dict[PartName, Part] = {}  # the least recently written comes first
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
        for number, start, within in split_by_part(offset, len(data), self._sizes[file]):
            part = self._parts.pop((file, number), None) or Part(number, self._sizes[file])
            self._parts[file, number] = part  # now the most recently written
            part.fill(start, data[within])
            part.weight_ranges.append((start, len(data[within])))
            self._buffered_bytes += len(data[within])
            self._send_if_complete((file, number))
        while self._buffered_bytes > self._held_bytes:
            self._spill(next(iter(self._parts)))

    def written(self, write: Range, crc: int) -> None:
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

    def _submit(self, send: Callable[[PartName, Part], None], name: PartName) -> None:
        """Take a part out of the buffer and ``send`` it on a thread, waiting if too many run."""
        if len(self._in_flight) == MAX_IN_FLIGHT:
            self._in_flight.popleft().result()
        part = self._parts.pop(name)
        self._buffered_bytes -= sum(length for _, length in part.weight_ranges)
        self._in_flight.append(request_pool.submit(send, name, part))

    def _send(self, name: PartName, part: Part) -> None:
        file, number = name
        if upload := self._uploads[file]:
            etag = upload.send(number, part.body)
            self.sent.parts.append((file, number, etag))

    def _put_fragment(self, name: PartName, part: Part) -> None:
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

    def finish(self, tick: Tick) -> str:
        """Upload the incomplete parts as fragments, wait for all uploads, and return them."""
        for name in list(self._parts):
            self._spill(name)
            tick(0)
        while self._in_flight:
            self._in_flight.popleft().result()
        return msgspec.json.encode(self.sent).decode()

    def close(self) -> None:
        wait(self._in_flight)
