import shutil

import pytest

from tests.flows.harness import Shell


@pytest.fixture(scope="session")
def prefect_home(tmp_path_factory):
    return tmp_path_factory.mktemp("prefect")


@pytest.fixture(scope="session")
def history(prefect_home):
    with Shell(prefect_home, prefect_home).serving("ui") as server:
        yield server


@pytest.fixture
def alone(tmp_path, hf_model):
    """A shell with the tiny Llama in ``model/``, and a Prefect home of its own with no server."""
    shutil.copytree(hf_model(), tmp_path / "model")
    return Shell(tmp_path, tmp_path / "prefect")


@pytest.fixture
def shell(alone, prefect_home, history):
    """The same, with the UI's server running."""
    return Shell(alone.folder, prefect_home)
