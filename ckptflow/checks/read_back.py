"""Reads an output back: the SHA-256 of its files, and close behind that its tensors' digests.

A file's hash needs its bytes in the file's order, and a tensor's digest in the tensor's. When the
two keep step, the second finds its bytes in the page cache, so the disk is read once even if the
output is larger than memory.
"""

import hashlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct

from ckptflow.base.runner import Tick
from ckptflow.base.threads import dealt, even_runs
from ckptflow.checks.fingerprint import digest, digest_groups, matched
from ckptflow.output.manifest import FileRecord
from ckptflow.storage import Place
from ckptflow.storage.files import feed
from ckptflow.tensors.recipes import Stored, Tensor, stored_in

_STRIDE = 32 << 20  # of a file, before the next file has its turn


class Share(Struct, frozen=True):
    """The files of one job, and the tensors that follow their hashes."""

    sizes: dict[str, int]
    tensors: list[Tensor]
    depths: list[float]  # how far into its file each tensor begins, from 0 to 1

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values()) + sum(tensor.nbytes for tensor in self.tensors)


class Sums(Struct, frozen=True):
    files: dict[str, FileRecord]
    digests: list[str]  # of the share's tensors


def shares(
    folder: str, sizes: dict[str, int], tensors: list[Tensor], lanes: int | None, run_bytes: int
) -> tuple[list[Share], list[Tensor]]:
    """Divide the files among jobs. Also returns the tensors that follow no file's hash.

    ``lanes`` jobs run at once on one host. It is None where there are several hosts.
    """
    # No cache keeps what was read from a bucket.
    names = {f"{folder}/{name}": name for name in sizes} if Place(folder).is_local else {}
    anchors: dict[Tensor, Stored] = {}
    split_over_files = False
    for number, tensor in enumerate(tensors):
        if leaves := [leaf for leaf in stored_in(tensor) if leaf.path in names]:
            anchors[tensor] = leaves[number % len(leaves)]  # so that each rank gets its part
            split_over_files |= any(leaf.path != leaves[0].path for leaf in leaves)
    largest_first = sorted(sizes, key=lambda name: -sizes[name])
    if split_over_files and lanes:  # then all the files must be under way together
        runs = dealt(largest_first, sizes.__getitem__, lanes)
    else:
        runs = even_runs(largest_first, sizes.__getitem__, run_bytes)
    found = [Share({name: sizes[name] for name in run}, [], []) for run in runs]
    share_of = {name: share for share in found for name in share.sizes}
    for tensor, leaf in anchors.items():
        name = names[leaf.path]
        share_of[name].tensors.append(tensor)
        share_of[name].depths.append(leaf.offset / sizes[name])
    return found, [tensor for tensor in tensors if tensor not in anchors]


def checksum(folder: str, share: Share, tick: Tick) -> Sums:
    """SHA-256 of some files, and digests of tensors in them."""
    Place(folder).storage.forget()  # a worker may have listed it before it was sealed
    Place(folder).kind()
    stamps = {name: Place(folder, name).stamp() for name in share.sizes}
    hashes = {name: hashlib.sha256() for name in share.sizes}
    turns = max(share.sizes.values()) // _STRIDE + 1 if share.tensors else 1
    due = defaultdict(list)
    for tensor, depth in zip(share.tensors, share.depths, strict=True):
        due[min(int(depth * turns), turns - 1)].append(tensor)
    follower, groups, following = ThreadPoolExecutor(1), [], []
    try:
        for turn in range(turns):
            for name, stamp in stamps.items():
                start, stop = stamp.size * turn // turns, stamp.size * (turn + 1) // turns
                feed(hashes[name].update, Place(folder, name), start, stop, tick)
            for group in digest_groups(due[turn], 2 * _STRIDE):
                groups.append(group)
                following.append(follower.submit(digest, group, tick))
        digests = matched(groups, [future.result() for future in following])
    finally:
        follower.shutdown(cancel_futures=True)
    files = {name: FileRecord(hashes[name].hexdigest(), stamps[name]) for name in stamps}
    return Sums(files, [digests[tensor] for tensor in share.tensors])
