"""File systems that lack a lock, a folder's fsync, positioned writes or renames."""

import errno
import fcntl
import os
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ckptflow
from ckptflow import CkptflowError, steps
from ckptflow.storage import lease, locks
from tests import support
from tests.flows.harness import sums


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def no_flock(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    monkeypatch.setattr(lease, "SECONDS_TO_EXPIRE", 3)


def test_with_no_flock_there_is_still_one_writer(no_flock, llama, tmp_path, after_writing):
    def second_run(_):
        with pytest.raises(CkptflowError, match="Another run is writing"):
            ckptflow.convert(llama, tmp_path / "out", "meta")

    after_writing(second_run)
    assert support.verify_folder(ckptflow.convert(llama, tmp_path / "out").path)[1] == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["llama", "out"]


def test_of_those_that_outwait_a_dead_lease_one_gets_it(no_flock, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/lease-41").touch()
    all_tried = threading.Barrier(6)

    def got_it(_):
        try:
            with locks.hold_lock(tmp_path / "work", tmp_path / "out"):
                all_tried.wait(30)
        except CkptflowError:
            all_tried.wait(30)
            return False
        return True

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(got_it, range(6))) == 1


def test_a_run_that_lost_its_lease_publishes_nothing(no_flock, llama, tmp_path, after_writing):
    after_writing(lambda staging: (staging.parent / "lease-999").touch())
    with pytest.raises(CkptflowError, match="another took over"):
        ckptflow.convert(llama, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_history_needs_no_flock(shell, history):
    job = ("convert", "source.path=model")
    assert (
        "verified"
        in shell.run(*job, fault=("no_locks", 0), PREFECT_API_URL=f"{history.url}/api").stdout
    )


@pytest.mark.parametrize("of_folders", [True, False])
def test_only_a_folders_fsync_may_be_missing(llama, tmp_path, monkeypatch, of_folders):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) == of_folders:
            failing(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", fsync)
    if of_folders:
        assert support.verify_folder(ckptflow.convert(llama, tmp_path / "out").path)[1] == []
    else:
        assert "Invalid argument" in support.refusal(llama, tmp_path)


@pytest.mark.parametrize(
    ("owner", "name", "code", "named"),
    [
        (os, "pwrite", errno.EINVAL, "write in the middle"),
        (os, "truncate", errno.EPERM, "write in the middle"),
        (Path, "rename", errno.ENOSYS, "rename a folder"),
    ],
)
def test_a_mounted_bucket_is_found_out_before_any_work(
    llama, tmp_path, monkeypatch, owner, name, code, named
):
    monkeypatch.setattr(owner, name, failing(code))
    monkeypatch.setattr(steps, "check_source", None)
    message = support.refusal(llama, tmp_path)
    assert named in message and "s3://" in message


def test_a_failed_second_rename_puts_the_old_output_back(llama, tmp_path, monkeypatch):
    before, rename = sums(ckptflow.convert(llama, tmp_path / "out", "meta").path), Path.rename

    def rename_all_but_staging(path, target):
        return failing(errno.EIO)() if path.name.startswith("staging-") else rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_all_but_staging)
    with pytest.raises(OSError, match="Input/output"):
        ckptflow.convert(llama, tmp_path / "out", overwrite=True)
    assert sums(tmp_path / "out") == before
    assert support.verify_folder(tmp_path / "out")[1] == []


def test_a_bucket_without_the_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(CkptflowError, match=r"pip install '\.\[s3\]'"):
        ckptflow.open_checkpoint("s3://models/llama")
