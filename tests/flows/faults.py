"""``python -m tests.flows.faults FAULT N ARGS...`` is convert on a disk that misbehaves."""

import errno
import fcntl
import itertools
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

from ckptflow.checks import early_hashing, read_back
from ckptflow.containers import safetensors
from ckptflow.source import locate
from ckptflow.storage import files, lease
from flows.history import head_start
from tasks import meter

real_write, real_feed, real_rename, calls = (
    os.pwrite,
    files.stream_range,
    Path.rename,
    itertools.count(1),
)


def hold():
    if not Path("go").exists():
        Path("holding").touch()
    while not Path("go").exists():
        meter.tick(0)
        time.sleep(0.05)


def hash_then_hold(*arguments):
    real_feed(*arguments)
    hold()


def write(fault, number, descriptor, data, offset):
    call = next(calls)
    if fault == "hiccup" and call == number:
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    if fault == "full" and call >= number:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if fault == "kill" and call == number:
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hold" and call == number:
        hold()
    if fault == "hold_in_step":  # in the first tensor of that step's export
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        if f".checkpoint-{number}." in str(path) and path.suffix == ".safetensors":
            hold()
    return real_write(descriptor, data, offset)


def die_publishing(path, target):
    if path.name.startswith("staging-"):
        os.kill(os.getpid(), signal.SIGKILL)
    return real_rename(path, target)


def no_locks(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def forbidden_read(*_):
    raise AssertionError("weights were read")


def hash_no_weights(update, path, *stretch):
    if path.name.endswith((".pt", ".safetensors")):
        forbidden_read()
    real_feed(update, path, *stretch)


def give_a_head_start():
    head_start.MIN_SOURCE_BYTES = early_hashing.MIN_MEAN_TENSOR_BYTES = 0


def arrange(fault, number):
    if fault.startswith("early"):
        give_a_head_start()
        fault = fault.removeprefix("early_")
    os.pwrite = partial(write, fault, number)
    if fault == "kill_publishing":
        Path.rename = die_publishing
    if fault == "unreadable":
        files.stream_range = read_back.stream_range = hash_no_weights
        files.OpenFiles.__getitem__ = forbidden_read  # by which every tensor is read
    if fault == "hold_hashing":
        read_back.stream_range = hash_then_hold
    if fault == "short_lease":
        lease.SECONDS_TO_EXPIRE = number
    if fault == "no_locks":
        fcntl.flock = no_locks
    if fault == "talkative":
        from tasks import artifacts

        artifacts._SECONDS_BETWEEN_LINES, artifacts._SECONDS_BETWEEN_UPDATES = 0, 0.01
    if fault == "large_plan":
        from tasks import catalog

        catalog.MAX_CACHED_WRITES = number
    if fault == "searches":
        search = locate._search_folder
        locate._search_folder = lambda path, *rest: print("Searched", path) or search(path, *rest)
    if fault == "bug":
        safetensors.dense_strides = None


if __name__ == "__main__":
    from flows import convert

    arrange(sys.argv.pop(1), int(sys.argv.pop(1)))
    convert.main()
