import os

# Before Prefect or transformers is imported by any test.
os.environ |= {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import pytest

from tests import models


@pytest.fixture(scope="session")
def hf_model(tmp_path_factory):
    """``hf_model("qwen3")`` is that tiny model's shared folder: copy it before changing it."""
    folders = {}

    def folder(name="llama"):
        if name not in folders:
            folders[name] = tmp_path_factory.mktemp("hf") / name
            models.decoder(name).save_pretrained(folders[name])
        return folders[name]

    return folder
