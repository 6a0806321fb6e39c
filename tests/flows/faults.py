"""``python -m tests.flows.faults FAULT N ARGS...`` is convert on a disk that misbehaves."""

import errno
import fcntl
import itertools
import os
import signal
import sys
import time
from pathlib import Path

from ckptflow.containers import safetensors
from ckptflow.storage import files, lease
from flows import convert
from tasks import meter

FAULT, NUMBER = sys.argv.pop(1), int(sys.argv.pop(1))
real_write, real_rename, calls = os.pwrite, Path.rename, itertools.count(1)


def write(descriptor, data, offset):
    call = next(calls)
    if FAULT == "hiccup" and call == NUMBER:
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    if FAULT == "full" and call >= NUMBER:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if FAULT == "kill" and call == NUMBER:
        os.kill(os.getpid(), signal.SIGKILL)
    if FAULT == "hold" and call == NUMBER:
        Path("holding").touch()
        while not Path("go").exists():
            meter.tick(0)
            time.sleep(0.05)
    return real_write(descriptor, data, offset)


def rename(path, target):
    if FAULT == "kill_publishing" and path.name.startswith("staging-"):
        os.kill(os.getpid(), signal.SIGKILL)
    return real_rename(path, target)


def no_locks(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def forbidden_read(*_):
    raise AssertionError("weights were read")


def read_headers_only(descriptor, buffers, offset):
    """Hashing a file reads it in whole blocks."""
    name = Path(f"/proc/self/fd/{descriptor}").readlink()
    if name.suffix in (".pt", ".safetensors") and len(buffers[0]) >= files.BLOCK_BYTES:
        forbidden_read()
    return real_read(descriptor, buffers, offset)


os.pwrite, Path.rename = write, rename
if FAULT == "unreadable":
    real_read, os.preadv = os.preadv, read_headers_only
    files.OpenFiles.__getitem__ = forbidden_read  # by which every tensor is read
if FAULT == "short_lease":
    lease.SECONDS_TO_EXPIRE = NUMBER
if FAULT == "no_locks":
    fcntl.flock = no_locks
if FAULT == "bug":
    safetensors.dense_strides = None
convert.main()
