"""Tiny checkpoints from the real trainers, each beside the model that it must equal.

    @pytest.mark.trainers
    def test_something(made):
        run = made("lora-dora", tied=True, dtype="float32")

    run.ckpt    what the producer left
    run.hf      a plain folder: the live weights, peft's merge, or the library's own decoding
    run.base    the model before training; for kinds with an adapter, the one to merge it into
    run.hf16    for ZeRO, the working weights (``hf`` has the fp32 masters)

The kinds are in ``producers/kinds.py``, and the options in ``producers/options.py``. Mark a test
``trainers`` unless its kinds are among ``TORCH_ALONE``; `make test-trainers` installs the libraries
and runs those. The folders are shared between tests, so copy one before changing it. None has a
tokenizer. In another folder of tests, use ``from tests.stores.conftest import made``.
"""

import pytest

from tests.stores.producers.workshop import Workshop


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    with Workshop(tmp_path_factory.mktemp("made")) as workshop:
        yield workshop.make
