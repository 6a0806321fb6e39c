"""Writes a plan: slabs of weights in place, in any order and on any host, then all the rest."""

import itertools
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct
from zlib_ng import zlib_ng

from ckptflow import containers
from ckptflow.base.runner import Tick, WorkItem
from ckptflow.base.threads import map_on_threads
from ckptflow.containers import tiktoken
from ckptflow.containers.base import Crc, FileSpec, group_alike, length_of
from ckptflow.layouts.checkpoint import ExtraFile
from ckptflow.output.copies import Copy, Slab, Write, writes_of
from ckptflow.output.plan import Plan
from ckptflow.storage import Place, budget
from ckptflow.storage.engine_version import engine_version
from ckptflow.storage.files import hash_of, pieces_of, write_small
from ckptflow.storage.in_place import staging_at
from ckptflow.storage.staging import Header, Writer, records_folder
from ckptflow.tensors import prefetch
from ckptflow.tensors.crc_log import CrcLog
from ckptflow.tensors.digest import Digest, Digests
from ckptflow.tensors.dtypes import Array, as_bytes
from ckptflow.tensors.non_finite import Counts, count_non_finite
from ckptflow.tensors.padding import pad
from ckptflow.tensors.recipes import Extent, Tensor, rows, stored_in
from ckptflow.tensors.stream import Reader

_PAGE = 64 << 10  # the largest that a Linux host uses


class Receipt(Struct, frozen=True):
    """Proof that a slab is stored."""

    crcs: bytes  # four bytes for each write
    digests: list[str]  # of each tensor as it was read, so that verifying need not read it again
    underflows: int
    source_crcs: dict[str, list[Extent]]  # of what was read from files that have CRCs
    finished: str  # what the storage needs to know of it
    non_finite: dict[int, dict[str, int]] = {}  # the counts, by the index of each copy that has any


def save(slab: Slab, folder: str, job_plan: Any, record: str, tick: Tick) -> Receipt:
    """Stream one slab of the source into all the files that it belongs to."""
    writer = staging_at(folder).open_writer(job_plan)
    reads_remote = any(leaf.remote for copy in slab for leaf in stored_in(copy.tensor))
    buffer_bytes = writer.buffer_bytes + (prefetch.BUFFER_BYTES if reads_remote else 0)
    with budget.reserved(buffer_bytes, tick), closing(writer):
        receipt = _stream(slab, writer, tick)
    Place(record).storage.put(record, [msgspec.json.encode(receipt)])  # for a later run to resume
    return receipt


def _stream(slab: Slab, writer: Writer, tick: Tick) -> Receipt:
    # A slab is one job's tensors. Each write's CRC and each tensor's digest are computed along the
    # way, for the receipt.
    log, crcs = CrcLog(), [[0] * len(copy.writes) for copy in slab]
    digests = [list(map(Digest, _tensors_to_digest(copy))) for copy in slab]
    non_finite: dict[int, Counts] = defaultdict(Counter)
    with Reader(log) as reader:
        steps = reader.in_blocks([_tensors_to_read(copy) for copy in slab])
        for copy_index, copy_steps in itertools.groupby(steps, key=lambda step: step[0]):
            copy, elements_before = slab[copy_index], 0
            for _, (recipe, *logical_recipe) in copy_steps:
                # A second block is the source's tensor before its cast or permutation, to digest.
                if logical_recipe:
                    block, logical = reader.borrow_both(recipe, *logical_recipe)
                else:
                    block = logical = reader.borrow(recipe, "copy")
                for digest, bits in zip(digests[copy_index], (block, logical), strict=False):
                    digest.update(bits)
                counted = copy.made_from or copy.tensor
                without_padding = logical.reshape(-1)[: max(counted.size - elements_before, 0)]
                if counts := count_non_finite(without_padding, counted.dtype):
                    non_finite[copy_index] += counts
                for write_index, data, offset in _split_block(copy, block, elements_before, reader):
                    crcs[copy_index][write_index] = zlib_ng.crc32(
                        data, crcs[copy_index][write_index]
                    )
                    writer.write(copy.writes[write_index].file, data, offset)
                    tick(len(data))
                elements_before += block.size
            for write, crc in zip(copy.writes, crcs[copy_index], strict=True):
                writer.written(write, crc)
        finished = writer.finish(tick)
    packed_crcs = array("I", itertools.chain(*crcs)).tobytes()
    digest_texts = [digest.text() for digest in itertools.chain(*digests)]
    return Receipt(
        packed_crcs,
        digest_texts,
        reader.underflows,
        log.by_file(),
        finished,
        {index: dict(each) for index, each in non_finite.items()},
    )


def _tensors_to_digest(copy: Copy) -> list[Tensor]:
    """Return the tensor that is written and, if there is one, the logical tensor it came from."""
    return [copy.tensor, copy.made_from] if copy.made_from else [copy.tensor]


def _tensors_to_read(copy: Copy) -> tuple[Tensor, ...]:
    """Return the distinct tensors to digest, padded to the same number of rows.

    They are read together, so that hashing the logical tensor needs no second read of the source.
    """
    return tuple(
        dict.fromkeys(pad(tensor, rows(copy.tensor.shape)) for tensor in _tensors_to_digest(copy))
    )


def _split_block(
    copy: Copy, block: Array, elements_before: int, reader: Reader
) -> Iterator[tuple[int, memoryview, int]]:
    """Yield the index, bytes and file offset of each write that takes some of the block.

    ``block`` is some rows of the tensor, and ``elements_before`` counts the elements above them.
    """
    for index, write in enumerate(copy.writes):
        selected = block[:, slice(*write.columns)] if write.columns else block
        # Where this block starts, in bytes of the columns that the write takes.
        selected_start = elements_before * selected.nbytes // block.size
        start = max(write.start, selected_start)
        stop = min(write.start + write.length, selected_start + selected.nbytes)
        if start >= stop:
            continue
        if write.columns:
            dense = reader.scratch("band", copy.tensor.dtype, selected.shape)
            dense[...] = selected
            selected = dense
        data = as_bytes(selected)[start - selected_start : stop - selected_start]
        yield index, data, write.offset + start - write.start


def source_digests(slabs: list[Slab], receipts: list[Receipt]) -> Digests:
    """Return the digest of each tensor that was read, from the slabs' receipts."""
    tensors = (tensor for slab in slabs for copy in slab for tensor in _tensors_to_digest(copy))
    texts = (text for receipt in receipts for text in receipt.digests)
    return dict(zip(tensors, texts, strict=True))


def jobs_of(plan: Plan, folder: str, step: Callable[..., Receipt], tick: Tick) -> list[WorkItem]:
    """Return a job for each slab of the plan. ``step`` is ``save``, or a wrapper of it.

    A job that an earlier run finished has that run's receipt, if its bytes are still there.
    """
    staging, records = staging_at(folder), Place(records_folder(folder))
    headers = {file.name: partial(list_headers, file) for file in plan.weights}
    job_plans = staging.plan_jobs(plan.sizes, headers, list(map(writes_of, plan.slabs)))
    earlier = set(records.iterdir()) if records.is_dir() else set()

    def build_job(number: int) -> WorkItem:
        slab, record = plan.slabs[number], records / f"slab-{number}-{engine_version()[:16]}.json"
        receipt = _read_receipt(record) if record in earlier else None
        if receipt and not staging.still_has(
            writes_with_crcs(slab, receipt), receipt.finished, tick
        ):
            receipt = None
        nbytes = sum(write.length for write in writes_of(slab))
        return WorkItem(
            step, (slab, folder, job_plans[number], str(record)), nbytes, earlier_result=receipt
        )

    return map_on_threads(build_job, range(len(plan.slabs)))


def _read_receipt(record: Place) -> Receipt | None:
    with suppress(msgspec.DecodeError):  # the run was killed while it wrote this
        return msgspec.json.decode(record.read_bytes(), type=Receipt)
    return None


def _list_final_headers(
    file: FileSpec, crcs: Sequence[int], blank: list[Header] | None
) -> Iterator[Header]:
    """Yield a file's headers with its tensors' CRCs. ``blank`` has them without, if known."""
    for header in blank or list_headers(file):
        if header.crc_of:
            item, _ = header.crc_of
            header = Header(header.offset, Crc(item, crcs[item]), header.crc_of)
        yield header


def list_headers(file: FileSpec) -> Iterator[Header]:
    """Yield the pieces of a file that are not weights, with zeros for its tensors' CRCs."""
    offset = 0
    for piece in containers.frame(file):
        if isinstance(piece, Crc):
            yield Header(offset, piece, (piece.item, file.items[piece.item].nbytes))
        elif isinstance(piece, bytes):
            yield Header(offset, piece)
        offset += length_of(piece)


def writes_with_crcs(slab: Slab, receipt: Receipt) -> Iterator[tuple[Write, int]]:
    return zip(writes_of(slab), array("I", receipt.crcs), strict=True)


def add_to_item_crc(item_crcs: MutableSequence[int], write: Write, crc: int) -> None:
    """An item's CRC is the XOR of its writes' CRCs, each shifted past the bytes after it."""
    item_crcs[write.item] ^= zlib_ng.crc32_combine(crc, 0, write.after)


def in_file_order(plan: Plan) -> list[int]:
    """Return the slabs' indices in an order that fills every file from its start, side by side.

    Hashing can then follow the writing. And where slabs have files of their own, those that run
    together do not share one, which the kernel lets one thread write at a time.
    """

    def earliest_position(index: int) -> float:
        writes = writes_of(plan.slabs[index])
        return min((write.offset / plan.sizes[write.file] for write in writes), default=0)

    return sorted(range(len(plan.slabs)), key=earliest_position)


def waves(slabs: list[Slab]) -> list[list[int]]:
    """Group the slabs' indices so that no two slabs in a group touch the same page of a file.

    Hosts on a network file system write whole pages back, so two that write to one page at the same
    time would undo each other's bytes.
    """
    groups: list[tuple[list[int], set[tuple[str, int]]]] = []  # slab indices, and their pages
    for index, slab in enumerate(slabs):
        # Only a write's first and last page can be shared with another write.
        edge_pages = {
            (write.file, position // _PAGE)
            for write in writes_of(slab)
            for position in (write.offset, write.offset + write.length - 1)
        }
        for indices, pages in groups:
            if pages.isdisjoint(edge_pages):
                indices.append(index)
                pages.update(edge_pages)
                break
        else:
            groups.append(([index], edge_pages))
    return [indices for indices, _ in groups]


def write_headers_and_small_files(
    plan: Plan, receipts: list[Receipt], folder: Place, tick: Tick
) -> None:
    """Write headers, zip directories and small files. What is already right is left untouched."""
    crcs = {file.name: array("L", [0] * len(file.items)) for file in plan.weights}
    for slab, receipt in zip(plan.slabs, receipts, strict=True):
        for write, crc in writes_with_crcs(slab, receipt):
            add_to_item_crc(crcs[write.file], write, crc)
    headers = {}
    for alike in group_alike(plan.weights):
        shared = list(list_headers(alike[0])) if len(alike) > 1 else None
        for file in alike:
            headers[file.name] = partial(_list_final_headers, file, crcs[file.name], shared)
    finished = [receipt.finished for receipt in receipts]
    staging_at(str(folder)).complete(plan.sizes, headers, finished, tick)
    for name, extra_file in plan.output.attachments.extra_files.items():
        _write_extra_file(folder / name, extra_file)
    for name, data in plan.small_files.items():
        write_small(folder / name, data)


def _write_extra_file(path: Place, file: ExtraFile) -> None:
    if file.from_tiktoken:
        write_small(path, tiktoken.as_json(Place(file.path)))
    elif not file.path:
        write_small(path, file.text.encode())
    elif not path.is_file() or hash_of(path) != file.sha256:
        path.storage.put(str(path), pieces_of(Place(file.path)))
