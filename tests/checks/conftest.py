import shutil

import pytest

from ckptflow import conversion


@pytest.fixture
def llama(hf_model, tmp_path):
    """A tiny Llama that the test may change."""
    return shutil.copytree(hf_model(), tmp_path / "llama")


@pytest.fixture
def after_writing(monkeypatch):
    """``after_writing(f)`` has ``f(staging)`` called between the writing and the verification."""
    write = conversion.write

    def arrange(meddle):
        def write_then_meddle(plan, staging, *more):
            written = write(plan, staging, *more)
            meddle(staging)
            return written

        monkeypatch.setattr(conversion, "write", write_then_meddle)

    return arrange
