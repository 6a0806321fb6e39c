"""Hashes the files of an output while they are still being written.

A file is hashed from its start, as far as its bytes are final. Every byte is read back from the
file, and must have the CRC that it was written with. The ``checksum`` step hashes the rest.
"""

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from ckptflow.base.threads import cores
from ckptflow.containers.base import Crc, FileSpec
from ckptflow.output.copies import Slab, Write
from ckptflow.output.plan import Plan
from ckptflow.output.slabs import Receipt, add_to_item_crc, list_headers, writes_with_crcs
from ckptflow.storage.base import File
from ckptflow.storage.files import BLOCK_BYTES, new_hash
from ckptflow.storage.in_place import join_neighbours
from ckptflow.storage.local import LocalFile
from ckptflow.storage.staging import Header

# With smaller tensors, listing each file's headers once more costs more than the overlap saves.
MIN_MEAN_TENSOR_BYTES = 256 << 10


class PartialHash(NamedTuple):
    state: Any  # a hash object
    length: int  # it has been given this many of the file's first bytes


class PartialHashes:
    def __init__(self, by_file: dict[str, PartialHash] | None = None) -> None:
        self._by_file = by_file or {}

    def take(self, name: str) -> PartialHash | None:
        """Return a file's hash so far. That works once, so a task that is retried starts anew."""
        return self._by_file.pop(name, None)


def is_worthwhile(plan: Plan) -> bool:
    return plan.nbytes >= MIN_MEAN_TENSOR_BYTES * sum(len(file.items) for file in plan.weights)


class EarlyHashing:
    """Follows the slabs of a plan as they are saved into a folder on a disk."""

    def __init__(self, plan: Plan, folder: str, algorithm: str) -> None:
        self._finishing, self._aborted = threading.Event(), threading.Event()
        has_spare_cores = len(plan.weights) < cores()
        self._hashers = {
            file.name: _FileHasher(
                file,
                f"{folder}/{file.name}",
                new_hash(algorithm, on_all_cores=has_spare_cores),
                self._finishing,
                self._aborted,
            )
            for file in plan.weights
        }
        # A file keeps to one thread, so its hasher needs no lock.
        self._threads = [ThreadPoolExecutor(1) for _ in range(min(cores(), len(plan.weights)))]
        self._thread_of = dict(zip(self._hashers, itertools.cycle(self._threads)))

    def add_slab(self, slab: Slab, receipt: Receipt) -> None:
        """Take note that a slab is saved, and hash in the background what that makes final."""
        by_file = defaultdict(list)
        for write, crc in writes_with_crcs(slab, receipt):
            by_file[write.file].append((write, crc))
        for name, writes in by_file.items():
            if not self._finishing.is_set():
                self._thread_of[name].submit(self._hashers[name].add_writes, writes)

    def finish(self) -> PartialHashes:
        """Stop after the ranges that are being read, and return how far each file got."""
        self._finishing.set()
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)
        hashers, self._hashers = self._hashers, {}
        return PartialHashes({name: each.result for name, each in hashers.items() if each.result})

    def abort(self) -> None:
        """Stop at once. Nothing reads or writes the files after this returns."""
        self._aborted.set()
        self.finish()


class _FileHasher:
    def __init__(
        self,
        file: FileSpec,
        path: str,
        state: Any,
        finishing: threading.Event,
        aborted: threading.Event,
    ) -> None:
        self._path, self._finishing, self._aborted = path, finishing, aborted
        self.result: PartialHash | None = PartialHash(state, 0)
        self._headers = list_headers(file)
        self._waiting_header: list[Header] = []  # the one, if any, that needs an unfinished tensor
        self._item_crcs, self._item_bytes = [0] * len(file.items), Counter[int]()
        self._final: dict[int, tuple[int, int]] = {}  # length and CRC by offset, yet to be hashed

    def add_writes(self, writes: list[tuple[Write, int]]) -> None:
        """Hash as far as these writes, with their CRCs, make the file's bytes final.

        After any failure ``result`` stays None. The ``checksum`` step then reads the whole file,
        and it or ``verify`` reports what is wrong.
        """
        if self.result is None:
            return
        (state, position), self.result = self.result, None
        for write, crc in writes:
            self._final[write.offset] = write.length, crc
            self._item_bytes[write.item] += write.length
            add_to_item_crc(self._item_crcs, write, crc)
        memory = memoryview(bytearray(BLOCK_BYTES))
        with closing(LocalFile(self._path, writing=True)) as file:
            for offset, data in join_neighbours(self._take_final_headers()):
                file.write_at(memoryview(data), offset)
                self._final[offset] = len(data), zlib_ng.crc32(data)
            while position in self._final and not self._finishing.is_set():
                length, crc = self._final.pop(position)
                if self._hash_range(file, state, memory, position, position + length) != crc:
                    return
                position += length
        self.result = PartialHash(state, position)

    def _take_final_headers(self) -> Iterator[Header]:
        """Yield the next headers, up to one that has the CRC of a tensor that is not yet saved."""
        waiting, self._waiting_header = self._waiting_header, []
        for header in itertools.chain(waiting, self._headers):
            if header.crc_of is None:
                yield header
                continue
            item, nbytes = header.crc_of
            if self._item_bytes[item] < nbytes:
                self._waiting_header = [header]
                return
            yield Header(header.offset, Crc(item, self._item_crcs[item]))

    def _hash_range(
        self, file: File, state: Any, memory: memoryview, start: int, stop: int
    ) -> int | None:
        """Read a range into the hash, and return its CRC, or None if it was not read to its end."""
        crc = 0
        while start < stop:
            length = file.read_into(memory[: stop - start], start)
            if not length or self._aborted.is_set():
                return None
            state.update(memory[:length])
            crc, start = zlib_ng.crc32(memory[:length], crc), start + length
        return crc
