import os
from unittest import mock

import pytest

from tests.support.tinker_servers import running_session, server_on


@pytest.fixture(scope="module", autouse=True)
def no_vendor():
    """Without a URL, the SDK would go to its vendor. No test relies on this one."""
    variables = {"TINKER_BASE_URL": "http://127.0.0.1:9", "TINKER_API_KEY": "", "no_proxy": "*"}
    with mock.patch.dict(os.environ, variables | {"TINKER_TELEMETRY": "0"}):
        yield


@pytest.fixture(scope="module")
def session(tiny_model, tmp_path_factory, no_vendor):
    with running_session(tiny_model("qwen2"), tmp_path_factory.mktemp("session")) as session:
        yield session


@pytest.fixture(scope="module")
def server(session, tmp_path_factory):
    with server_on(session, tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(scope="module")
def service(server):
    with server.service() as service:
        yield service
