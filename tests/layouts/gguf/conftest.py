import pytest

from tests.layouts.gguf import judge


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """The compiled logits.c."""
    return judge.build(tmp_path_factory.mktemp("llama_cpp"))
