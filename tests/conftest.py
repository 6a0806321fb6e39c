import functools
import gc
import os
import shutil
from pathlib import Path

# Before Prefect or transformers is imported by any test.
os.environ |= {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import pytest

from ckptflow import steps
from tests import models, vision_models
from tests.release.releases import COMMITS, check_out


def pytest_collection_finish():
    """Keep the garbage collector from walking all of torch and transformers again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def hf_model(tmp_path_factory):
    """``hf_model("qwen3")`` is that tiny model's shared folder: copy it before changing it."""
    folders = {}

    def folder(name="llama"):
        if name not in folders:
            folders[name] = tmp_path_factory.mktemp("hf") / name
            models.save(name, folders[name])
        return folders[name]

    return folder


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Like ``hf_model``, for ``vision_models``. A name may end in ``_mtp``."""

    @functools.cache
    def folder(name):
        home, model_type = tmp_path_factory.mktemp("hf") / name, name.removesuffix("_mtp")
        return vision_models.save(model_type, home, mtp=name != model_type)

    return folder


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """Each release by its version."""
    return {version: check_out(version, tmp_path_factory.mktemp("release")) for version in COMMITS}


@pytest.fixture(scope="session", params=COMMITS)
def release(request, releases):
    """Runs the test once for each release."""
    return releases[request.param]


@pytest.fixture
def llama(hf_model, tmp_path):
    """A tiny Llama that the test may change."""
    return shutil.copytree(hf_model(), tmp_path / "llama")


@pytest.fixture
def after_writing(monkeypatch):
    """``after_writing(f)`` has ``f(staging)`` called between the writing and the verification."""
    seal = steps.seal

    def arrange(meddle):
        def seal_then_meddle(plan, model, checked, receipts, staging, tick):
            seal(plan, model, checked, receipts, staging, tick)
            meddle(Path(staging))

        monkeypatch.setattr(steps, "seal", seal_then_meddle)

    return arrange
