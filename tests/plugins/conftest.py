import pytest

from tests.plugins import common


@pytest.fixture(autouse=True)
def unload_plugins():
    """Calling it takes out all that the test has loaded, as also happens when the test ends."""
    with common.restoring_registries() as restore:
        yield restore


@pytest.fixture(scope="session")
def apertus(tmp_path_factory):
    return common.save_apertus(tmp_path_factory.mktemp("hf") / "apertus")


@pytest.fixture
def apertus_plugin(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(common.EXAMPLE)
    common.load(tmp_path, apertus="from ckptflow_apertus import PLUGIN")
