"""Hashing that follows the writing gives the checksums of the finished files."""

import hashlib
import random

import pytest

import ckptflow
from ckptflow import conversion
from ckptflow.base.runner import Runner, no_tick
from ckptflow.checks import early_hashing
from ckptflow.checks.early_hashing import EarlyHashing
from ckptflow.output import slabs
from ckptflow.output.settings import Request, make_target
from ckptflow.source.settings import Source
from ckptflow.storage import Place
from tests import support


def wait_for(hashing):
    for thread in hashing._threads:
        thread.submit(int).result()


def staged(tmp_path, target):
    """A plan of many slabs, its staging folder, and its jobs."""
    model_settings, layout, settings = support.TARGETS[target]
    source = Source(path=str(support.write_sample(tmp_path / "in", model_settings, layout)))
    request = Request(
        source=source,
        target=make_target(target, **settings),
        output=str(tmp_path / "out"),
        slab_bytes=30_000,
    )
    planned = conversion.Conversion(request, Runner(), conversion.read(source))
    with planned.destination.locked():
        folder = planned.stage().staging
    return planned.plan, folder, slabs.jobs_of(planned.plan, folder, slabs.save, no_tick)


@pytest.mark.parametrize("target", support.TARGETS)
def test_in_any_order_of_slabs_only_final_bytes_are_hashed(tmp_path, target):
    plan, folder, jobs = staged(tmp_path, target)
    order = random.Random(target).sample(range(len(jobs)), len(jobs))
    assert len(order) > 3
    hashing, receipts = EarlyHashing(plan, folder, "sha256"), {}
    for index in order:
        receipts[index] = jobs[index].run(no_tick)
        hashing.add_slab(plan.slabs[index], receipts[index])
        wait_for(hashing)
    hashes = hashing.finish()
    in_order = [receipts[index] for index in range(len(jobs))]
    slabs.write_headers_and_small_files(plan, in_order, Place(folder), no_tick)
    for file in plan.weights:
        state, length = hashes.take(file.name)
        assert length == plan.sizes[file.name]
        assert state.digest() == hashlib.sha256(Place(folder, file.name).read_bytes()).digest()
        assert hashes.take(file.name) is None


def test_bytes_that_read_back_wrongly_are_left_to_the_final_pass(tmp_path):
    plan, folder, jobs = staged(tmp_path, "meta")
    receipts = [job.run(no_tick) for job in jobs]
    write = plan.slabs[-1][-1].writes[0]
    support.overwrite(f"{folder}/{write.file}", write.offset, b"\xff\xfe\xfd")
    hashing = EarlyHashing(plan, folder, "sha256")
    for slab, receipt in zip(plan.slabs, receipts, strict=True):
        hashing.add_slab(slab, receipt)
    wait_for(hashing)
    hashes = hashing.finish()
    assert [file.name for file in plan.weights if not hashes.take(file.name)] == [write.file]


@pytest.fixture
def following(monkeypatch):
    """Hash early whatever the size, but only the slabs that ``following.count`` allows."""
    monkeypatch.setattr(early_hashing, "MIN_MEAN_TENSOR_BYTES", 0)
    add_slab, added = EarlyHashing.add_slab, []

    def add_and_wait(hashing, slab, receipt):
        added.append(slab)
        if len(added) <= add_and_wait.count:
            add_slab(hashing, slab, receipt)
            wait_for(hashing)
            add_and_wait.after(slab)

    add_and_wait.count, add_and_wait.after, add_and_wait.added = 1000, lambda _: None, added
    monkeypatch.setattr(EarlyHashing, "add_slab", add_and_wait)
    return add_and_wait


def convert(source, output, **settings):
    request = Request(
        source=Source(path=str(source)),
        target=make_target("megatron", tp=2),
        output=str(output),
        slab_bytes=30_000,
        **settings,
    )
    return conversion.convert(request, Runner(1))


@pytest.mark.parametrize("checksum", ["sha256", "blake3"])
@pytest.mark.parametrize("count", [3, 1000])
def test_the_checksum_step_goes_on_from_wherever_it_got(tmp_path, following, count, checksum):
    source = support.write_sample(tmp_path / "in", support.DECODER)
    following.count = count
    following.added.clear()
    convert(source, tmp_path / "out", checksum=checksum)
    assert len(following.added) > 3
    assert support.verify_folder(tmp_path / "out")[1] == []


def test_a_weight_that_changes_after_it_was_hashed_is_not_verified(tmp_path, following):
    source = support.write_sample(tmp_path / "in", support.DECODER)

    def damage(slab):
        write = slab[0].writes[0]
        (folder,) = tmp_path.glob(".out.ckptflow/staging-*")
        support.overwrite(folder / write.file, write.offset, b"\x01\x02\x03")

    following.after = damage
    with pytest.raises(ckptflow.CkptflowError, match="differs from the source"):
        convert(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
