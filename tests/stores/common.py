"""What the tests of shards share."""

import shutil

import pytest

import ckptflow
from tests import models
from tests.stores.producers.kinds import TORCH_ALONE


def case(kind, *more, **options):
    """Parameters of a test, marked if the kind needs a trainer."""
    name = "-".join([kind, *(f"{key}={value}" for key, value in options.items())])
    marks = () if kind in TORCH_ALONE else pytest.mark.trainers
    return pytest.param(kind, options, *more, marks=marks, id=name)


def copied(run, tmp_path):
    """The checkpoint, to be changed."""
    return shutil.copytree(run.ckpt, tmp_path / "run")


def only(folder, pattern):
    (path,) = folder.rglob(pattern)
    return path


def assert_converts_to(expected, source, tmp_path, **settings):
    """Returns the manifest."""
    out = ckptflow.convert(source, tmp_path / "out", overwrite=True, **settings)
    models.assert_same_tensors(models.saved_tensors(out.path), models.saved_tensors(expected))
    return out.manifest


def notes_of(manifest):
    return " ".join(manifest["notes"])
