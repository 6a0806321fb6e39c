import pytest

from tests.flows.harness import Shell


@pytest.fixture
def shells(release, tmp_path):
    """The release's commands and today's, in one folder and with one history."""
    then, now = (Shell(tmp_path, tmp_path / "prefect") for _ in range(2))
    then.env["PYTHONPATH"] = str(release.code)
    return then, now
