import pytest


@pytest.fixture(scope="session", autouse=True)
def private_data_folder(tmp_path_factory):
    """Servers keep their batch store in the user's data folder; tests must not touch it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield
