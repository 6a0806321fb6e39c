import os
import secrets
import shutil
from collections import defaultdict

import pytest

from tests import models, support
from tests.flows.conftest import alone, history, prefect_home, shell
from tests.storage import servers
from tests.stores.conftest import made

__all__ = ["alone", "history", "made", "prefect_home", "shell"]
# 66 MB, so that each of two rank files has several parts.
LARGE = {"hidden_size": 768, "head_dim": 64, "intermediate_size": 1024, "vocab_size": 1000}
SERVERS = ["minio", "seaweedfs"]


def pytest_collection_modifyitems(config, items):
    """Under SPREAD every test still runs on both servers, which take its cases in turn."""
    cases = defaultdict(list)
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if support.SPREAD > 1 and "s3_port" in parameters and len(parameters) > 1:
            cases[item.function, parameters["s3_port"]].append(item)
    left_to_the_other = [
        item for (_, server), own in cases.items() for item in own[1 - SERVERS.index(server) :: 2]
    ]
    config.hook.pytest_deselected(items=left_to_the_other)
    items[:] = [item for item in items if item not in left_to_the_other]


@pytest.fixture(scope="session", params=SERVERS)
def s3_port(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with getattr(servers, request.param)(folder) as port:
        yield port
    shutil.rmtree(folder)


@pytest.fixture
def relay(s3_port, monkeypatch):
    """This process, and those that it starts from here on, reach the server through it."""
    with servers.Relay(s3_port) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in (servers.ENVIRONMENT | {"AWS_ENDPOINT_URL": server.url}).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(s3_port, relay):
    return servers.Prefix(s3_port, secrets.token_hex(4))


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    return models.save("llama", tmp_path_factory.mktemp("large") / "llama", **LARGE)


@pytest.fixture(scope="session")
def large_at_tp2(large, tmp_path_factory):
    return support.convert(large, tmp_path_factory.mktemp("large"), "megatron", tp=2)
