"""Staging in a bucket: divides files into parts among jobs, and joins what the jobs could not."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from mmap import mmap

import msgspec

from ckptflow.base.runner import Tick
from ckptflow.base.threads import map_on_threads
from ckptflow.storage.remote import RemoteStorage, request_pool
from ckptflow.storage.s3 import records
from ckptflow.storage.s3.parts import (
    FRAGMENTS_SUFFIX,
    Fragment,
    FramePiece,
    Grid,
    Part,
    PartName,
    PartWriter,
    Sent,
    split_by_part,
)
from ckptflow.storage.s3.uploads import Upload, part_size
from ckptflow.storage.staging import Header, Headers, Range

_PARTS_AT_ONCE = 8


class BucketStaging:
    def __init__(self, storage: RemoteStorage, folder: str) -> None:
        self._storage, self._folder = storage, folder
        self._parts_in_store: dict[str, set[tuple[int, str]]] = {}

    @cached_property
    def _upload_ids(self) -> dict[str, str | None]:
        return records.read_upload_ids(self._storage, self._folder)

    def _find_upload(self, file: str) -> Upload | None:
        """Return a file's multipart upload, or None if it is complete."""
        upload_id = self._upload_ids[file]
        return Upload(f"{self._folder}/{file}", upload_id) if upload_id else None

    def plan_jobs(
        self, sizes: dict[str, int], headers: Headers, jobs: Sequence[Iterable[Range]]
    ) -> list[Grid]:
        """Give each job the headers in the parts that it alone writes to, to fill those."""
        grids = [Grid({}, {}, []) for _ in jobs]
        owners: dict[PartName, Grid | None] = {}  # None for a part that several jobs write to
        for ranges, grid in zip(jobs, grids, strict=True):
            for each in ranges:
                grid.sizes[each.file] = sizes[each.file]
                grid.upload_ids[each.file] = self._upload_ids[each.file]
                for part, *_ in split_by_part(each.offset, each.length, sizes[each.file]):
                    if owners.setdefault((each.file, part), grid) is not grid:
                        owners[each.file, part] = None
        for file, list_headers in headers.items():
            for offset, header_bytes, crc_of in list_headers():
                for part, start, within in split_by_part(offset, len(header_bytes), sizes[file]):
                    owner, data = owners.get((file, part)), bytes(header_bytes[within])
                    is_split_crc = crc_of is not None and len(data) != 4  # left for ``complete``
                    if owner and not is_split_crc:
                        owner.frame_pieces.append(FramePiece(file, start, data, crc_of))
        return grids

    def open_writer(self, job_plan: Grid) -> PartWriter:
        return PartWriter(self._folder, job_plan)

    def still_has(self, written: Iterable[tuple[Range, int]], finished: str, tick: Tick) -> bool:
        """Return whether the store has the job's parts and fragments of each unfinished file."""
        sent, files = msgspec.json.decode(finished, type=Sent), {each.file for each, _ in written}
        unfinished = {file: upload for file in files if (upload := self._find_upload(file))}
        for file in unfinished.keys() - self._parts_in_store.keys():
            self._parts_in_store[file] = unfinished[file].parts()
            tick(0)
        fragments = self._storage.listing(self._folder + FRAGMENTS_SUFFIX)
        touched = {file for file, _, _ in sent.parts} | {each.file for each in sent.fragments}
        has_parts = all(
            (number, etag) in self._parts_in_store[file]
            for file, number, etag in sent.parts
            if file in unfinished
        )
        has_fragments = all(
            each.path.rpartition("/")[2] in fragments
            for each in sent.fragments
            if each.file in unfinished
        )
        return touched >= unfinished.keys() and has_parts and has_fragments

    def complete(
        self, sizes: dict[str, int], headers: Headers, finished: list[str], tick: Tick
    ) -> None:
        """Upload the parts that no single job could fill, and complete each file's upload."""
        etags: dict[str, dict[int, str]] = defaultdict(dict)
        fragments: dict[PartName, list[Fragment]] = defaultdict(list)
        for sent in (msgspec.json.decode(text, type=Sent) for text in finished):
            for file, number, etag in sent.parts:
                etags[file][number] = etag
            for fragment in sent.fragments:
                fragments[fragment.file, fragment.part].append(fragment)
        unfinished = {file: upload for file in headers if (upload := self._find_upload(file))}
        self._storage.listing(self._folder + FRAGMENTS_SUFFIX)  # which gives all their stamps

        def complete_file(file: str) -> None:
            upload, size, own_headers = unfinished[file], sizes[file], list(headers[file]())

            def join_and_send(number: int) -> str:
                tick(0)
                return upload.send(
                    number, self._join(Part(number, size), own_headers, fragments[file, number])
                )

            numbers = range(-(-size // part_size(size)))  # rounded up
            missing = [number for number in numbers if number not in etags[file]]
            joined = map_on_threads(
                join_and_send, missing, max(_PARTS_AT_ONCE // len(unfinished), 1)
            )
            etags[file] |= zip(missing, joined, strict=True)
            upload.complete(etags[file][number] for number in numbers)

        map_on_threads(complete_file, unfinished, _PARTS_AT_ONCE)
        self._storage.forget()

    def _join(self, part: Part, headers: list[Header], fragments: list[Fragment]) -> mmap:
        """Return a part's bytes, joined from headers and the fragments that jobs uploaded."""
        # Start one header early, since that one may reach into this part.
        first = max(bisect.bisect_left(headers, (part.start,)) - 1, 0)
        for header in headers[first : bisect.bisect_left(headers, (part.start + len(part.body),))]:
            part.fill(header.offset, header.data)
        for fragment, data in zip(fragments, request_pool.map(self._fetch, fragments), strict=True):
            for offset, length in fragment.ranges:
                part.fill(offset, data[:length])
                data = data[length:]
        assert not part.missing, f"{part.missing} bytes of a part were never written"
        return part.body

    def _fetch(self, fragment: Fragment) -> memoryview:
        stamp = self._storage.stamp(fragment.path)
        return self._storage.fetch(fragment.path, stamp.version, 0, stamp.size)
