import gc
import logging

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slower sweeps too")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares the collector from scanning torch and every test module again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def private_data_folder(tmp_path_factory):
    """Servers keep their batch store in the user's data folder; tests must not touch it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(autouse=True)
def restore_log_level():
    """A command that runs in this process sets it."""
    yield
    logging.getLogger("rorqual").setLevel(logging.NOTSET)
