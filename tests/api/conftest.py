import pytest

from tests.api.scripted import scripted
from tests.serving import eventually


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("storage"), served_model_name="pocket") as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.backend.reset()
    yield shared_server
    eventually(lambda: not shared_server.backend.running, 60)


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def backend(server):
    return server.backend
