import pytest

from tests.serving import serve


@pytest.fixture(scope="package")
def server():
    with serve("--api-key", "key", "--device", "cpu") as running:
        yield running
