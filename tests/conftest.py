import gc
import logging
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from streammetrics.cli.startup import tune_process
from tests.programs import find_program
from tests.servers import kafka, redis  # noqa: F401

# Tests run the compiled kernels. tests/core/test_interpreter.py covers the others.
os.environ.setdefault("STREAMMETRICS_INTERPRET_SECONDS", "0")
tune_process()  # the workers and the processes that they start inherit its environment

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

PUBLIC_DATA = Path(os.environ.get("STREAMMETRICS_DATA", Path(__file__).parents[2] / "shared/data"))


@pytest.fixture(autouse=True)
def restore_process():
    """A command takes over the log and the signals, and a test may run one in this process."""
    log = logging.getLogger("streammetrics")
    level = log.level
    handlers = {
        each: signal.getsignal(each) for each in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
    }
    yield
    log.setLevel(level)
    for each, handler in handlers.items():
        signal.signal(each, handler)


@pytest.fixture(scope="session")
def public_data():
    """The folder of public prediction files, which the project does not ship."""
    if not PUBLIC_DATA.is_dir():
        pytest.skip("the public data files are absent; set STREAMMETRICS_DATA to their folder")
    return PUBLIC_DATA


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = find_program("chromium-headless-shell")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


# Files that take long go first, or one worker would be left to finish them alone.
SLOW_FILES = ("test_spark.py", "test_dashboard.py", "test_incidents.py", "test_examples.py")


def pytest_collection_modifyitems(items):
    items.sort(
        key=lambda item: (item.path.name not in SLOW_FILES, "monitor" not in item.path.parts)
    )


def pytest_collection_finish():
    gc.freeze()  # or each full collection searches every library that the tests import
