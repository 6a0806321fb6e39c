"""A fault at the Nth request or system call, for N across a whole conversion.

Each run must end verified, or fail as retryable and then go on with its finished slabs.
"""

import errno
import io
import itertools
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

from ckptflow import conversion, steps
from ckptflow.base.errors import CkptflowError
from ckptflow.base.runner import Runner
from ckptflow.containers.zip_reading import Archive
from ckptflow.output.settings import Request, make_target
from ckptflow.source.settings import Source
from ckptflow.storage import Place, lease, remote
from flows.cli.results import error_document
from tests import models, support
from tests.flows.harness import sums

SYSTEM_CALLS = ("preadv", "pwrite", "fsync", "truncate", "rename", "stat")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Rank files, with replicas and CRCs to check, and with a tokenizer to copy."""
    home = tmp_path_factory.mktemp("sweep")
    models.save_tokenizer(models.save("llama", home / "hf", num_hidden_layers=1))
    return support.convert(home / "hf", home, "megatron", tp=2)


class Sweep:
    def __init__(self, source, monkeypatch):
        self.source, self.saved, self.results = str(source), [], Counter()
        self.calls, self.failing = itertools.count(1), range(0)
        save = steps.save

        def save_and_note(slab, *others):
            receipt = save(slab, *others)
            self.saved.append(slab[0].writes[0])
            return receipt

        monkeypatch.setattr(steps, "save", save_and_note)

    def is_faulty(self):
        return next(self.calls) in self.failing

    def convert(self, output, failing=range(0)):
        self.calls, self.failing = itertools.count(1), failing
        target = make_target("hf", shards=2)
        request = Request(
            source=Source(path=self.source), target=target, output=output, slab_bytes=200_000
        )
        try:
            return conversion.convert(request, Runner(1))
        finally:
            self.failing = range(0)

    def list_faults(self, output, stride=1):
        """Every moment of a clean run, for a fault that lasts and for one that passes at once."""
        self.convert(output)
        moments = range(1, next(self.calls), stride)
        faults = [range(first, first + length) for first in moments for length in (1 << 30, 1)]
        return [each for each in faults if support.is_drawn(each, one_in=support.SPREAD**2)]

    def try_fault(self, output, failing):
        self.saved.clear()
        try:
            outcome = self.convert(output, failing)
            self.results["verified at once"] += 1
        except (CkptflowError, OSError) as error:
            assert error_document(error)["retryable"], (failing, error)
            outcome = self.convert(output)
            self.results["retryable, then verified"] += 1
        assert outcome.manifest.verification.verdict == "verified"
        assert len(self.saved) == len(set(self.saved)) > 2, failing  # no slab was saved twice


def test_an_io_error_at_any_moment(source, tmp_path, monkeypatch):
    sweep = Sweep(source, monkeypatch)

    def unreliable(call):
        def maybe_fail(*arguments, **options):
            is_ours = isinstance(arguments[0], int) or str(tmp_path.parent) in str(arguments[0])
            if is_ours and sweep.is_faulty():
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return call(*arguments, **options)

        return maybe_fail

    for name in SYSTEM_CALLS:
        monkeypatch.setattr(os, name, unreliable(getattr(os, name)))
    for failing in sweep.list_faults(str(tmp_path / "clean"), stride=2):
        sweep.try_fault(str(out := tmp_path / "home/out"), failing)
        assert sums(out) == sums(tmp_path / "clean"), failing
        assert list(map(Path, out.parent.iterdir())) == [out], failing
        shutil.rmtree(out)
    print(sweep.results)
    assert sweep.results["retryable, then verified"] > 10


def test_an_io_error_in_a_zips_directory_is_not_taken_for_damage():
    class Failing(io.BytesIO):
        def read(self, _):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    with pytest.raises(OSError, match="Input/output error"):
        Archive(Failing(), Place("weights.pt"), 0, 1000)


@pytest.mark.s3
def test_a_503_at_any_request(source, bucket, relay, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(lease, "SECONDS_TO_EXPIRE", 1000)  # so that it is not renewed meanwhile
    monkeypatch.setattr(lease.Lease, "_wait_for_expiry", lambda self: self._store.read().version)
    sweep = Sweep(bucket.upload(source, "in"), monkeypatch)
    relay.meddle = lambda _: 503 if sweep.is_faulty() else None
    for number, failing in enumerate(sweep.list_faults(bucket / "clean")):
        remote._fetch_header_piece.cache_clear()
        sweep.try_fault(bucket / f"out{number}", failing)
        assert bucket.get(f"out{number}/SHA256SUMS") == bucket.get("clean/SHA256SUMS"), failing
        left = set(bucket.keys(f"out{number}")) - {".ckptflow/lease"}  # which expires
        assert left == set(bucket.keys("clean")), failing
    assert not bucket.open_uploads()
    print(sweep.results)
    assert sweep.results["retryable, then verified"] > 10
