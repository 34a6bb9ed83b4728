"""`location` and `bank` run a test twice: in a directory, and on a real Qdrant server."""

import pytest

from easylens_migrations import open_or_create_bank
from qdrant_server import reserve_bank_url


@pytest.fixture(params=["directory", "server"])
def location(request, tmp_path):
    if request.param == "directory":
        yield str(tmp_path / "bank")
    else:
        with reserve_bank_url() as url:
            yield url


@pytest.fixture
def bank(location):
    with open_or_create_bank(location) as bank:
        yield bank


@pytest.fixture
def directory_bank(tmp_path):
    """An empty bank, for tests of logic that doesn't depend on the store."""
    with open_or_create_bank(tmp_path / "directory") as bank:
        yield bank
