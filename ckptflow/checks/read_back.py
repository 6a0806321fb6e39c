"""Reads an output back, to compute the checksums of its files and the digests of its tensors.

A file's hash needs its bytes in the file's order, and a tensor's digest in the tensor's. When the
two keep step, the second finds its bytes in the page cache, so the disk is read once even if the
output is larger than memory.
"""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct

from ckptflow.base.runner import Tick
from ckptflow.base.threads import balance_groups, split_into_batches
from ckptflow.checks import one_read
from ckptflow.checks.early_hashing import PartialHash
from ckptflow.checks.fingerprint import batch_for_digests, digest, pair_with_digests
from ckptflow.output.manifest import FileRecord
from ckptflow.output.settings import Checksum
from ckptflow.storage import Place, Stamp
from ckptflow.storage.files import new_hash, stream_range
from ckptflow.tensors.recipes import Stored, Tensor, stored_in

_SLICE_BYTES = 32 << 20  # bytes hashed of one file before the next file has its turn


class FileGroup(Struct, frozen=True):
    """The files that one job hashes, and the tensors that it digests along the way."""

    sizes: dict[str, int]
    tensors: list[Tensor]
    positions: list[float]  # how far into its file each tensor begins, from 0 to 1

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values()) + sum(tensor.nbytes for tensor in self.tensors)


class Checksums(Struct, frozen=True):
    files: dict[str, FileRecord]
    digests: list[str]  # one for each tensor of the file group


def divide_among_jobs(
    folder: str,
    sizes: dict[str, int],
    tensors: list[Tensor],
    parallel_jobs: int | None,
    bytes_per_job: int,
) -> tuple[list[FileGroup], list[Tensor]]:
    """Divide an output's files among checksum jobs. Also return the tensors that no job gets.

    Each tensor goes to a job that hashes one of its files, so that the disk is read only once.
    ``sizes`` has the size of each file. ``parallel_jobs`` is how many jobs run at once on one host,
    or None if there are several hosts.
    """
    name_by_path = {f"{folder}/{name}": name for name in sizes}
    shard_of: dict[Tensor, Stored] = {}
    split_over_files = False
    for number, tensor in enumerate(tensors):
        if shards := [shard for shard in stored_in(tensor) if shard.path in name_by_path]:
            # Rotate through the shards, so that the tensors are spread over all the ranks' files.
            shard_of[tensor] = shards[number % len(shards)]
            split_over_files |= any(shard.path != shards[0].path for shard in shards)
    largest_first = sorted(sizes, key=lambda name: -sizes[name])
    if Place(folder).is_remote:  # which has no page cache, so a tensor's files must share a job
        groups = [
            [name_by_path[path] for path in paths]
            for paths in one_read.group_files(name_by_path, shard_of)
        ]
        batches = split_into_batches(
            groups, lambda names: sum(map(sizes.__getitem__, names)), bytes_per_job
        )
        name_groups = [[name for group in batch for name in group] for batch in batches]
    elif split_over_files and parallel_jobs:  # then all files must be hashed at the same time
        name_groups = balance_groups(largest_first, sizes.__getitem__, parallel_jobs)
    else:
        name_groups = split_into_batches(largest_first, sizes.__getitem__, bytes_per_job)
    file_groups = [
        FileGroup({name: sizes[name] for name in group}, [], []) for group in name_groups
    ]
    group_of_file = {name: file_group for file_group in file_groups for name in file_group.sizes}
    for tensor, shard in shard_of.items():
        name = name_by_path[shard.path]
        group_of_file[name].tensors.append(tensor)
        group_of_file[name].positions.append(shard.offset / sizes[name])
    return file_groups, [tensor for tensor in tensors if tensor not in shard_of]


def checksum(
    folder: str,
    file_group: FileGroup,
    algorithm: Checksum,
    hashed_so_far: Callable[[str], PartialHash | None],
    tick: Tick,
) -> Checksums:
    """Compute the checksums of a group of files, and the digests of the tensors in them."""
    Place(folder).storage.forget()  # a cached listing may be from before the files were finished
    Place(folder).cache_listing()
    stamps = {name: Place(folder, name).stamp() for name in file_group.sizes}
    hashes = {name: hashed_so_far(name) or PartialHash(new_hash(algorithm), 0) for name in stamps}
    tick(sum(each.length for each in hashes.values()))
    if Place(folder).is_remote:
        stamp_of_path = {f"{folder}/{name}": stamps[name] for name in stamps}
        hash_of_path = {f"{folder}/{name}": hashes[name].state for name in stamps}
        digests = one_read.hash_and_digest(stamp_of_path, hash_of_path, file_group.tensors, tick)
    else:
        digests = _hash_in_rounds(folder, file_group, stamps, hashes, tick)
    return Checksums(
        {
            name: FileRecord(**{algorithm: hashes[name].state.hexdigest()}, stamp=stamps[name])
            for name in stamps
        },
        digests,
    )


def _hash_in_rounds(
    folder: str,
    file_group: FileGroup,
    stamps: dict[str, Stamp],
    hashes: dict[str, PartialHash],
    tick: Tick,
) -> list[str]:
    """Hash the files on a disk, and return the digests of the group's tensors.

    Each round hashes the next slice of every file, while a second thread digests the tensors in
    the slices before, whose bytes are still in the page cache.
    """
    rounds = max(file_group.sizes.values()) // _SLICE_BYTES + 1 if file_group.tensors else 1
    tensors_by_round = defaultdict(list)
    for tensor, fraction in zip(file_group.tensors, file_group.positions, strict=True):
        tensors_by_round[min(int(fraction * rounds), rounds - 1)].append(tensor)
    digest_thread = ThreadPoolExecutor(1)
    batches, futures = [], []
    try:
        for number in range(rounds):
            for name, stamp in stamps.items():
                start, stop = stamp.size * number // rounds, stamp.size * (number + 1) // rounds
                state, hashed = hashes[name]
                if stop > hashed:
                    stream_range(state.update, Place(folder, name), max(start, hashed), stop, tick)
            for batch in batch_for_digests(tensors_by_round[number], 2 * _SLICE_BYTES):
                batches.append(batch)
                futures.append(digest_thread.submit(digest, batch, tick))
        digests = pair_with_digests(batches, [future.result() for future in futures])
    finally:
        digest_thread.shutdown(cancel_futures=True)
    return [digests[tensor] for tensor in file_group.tensors]
