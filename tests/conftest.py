"""Session-scoped tiny models and their banks. A test must copy a bank before modifying it."""

from functools import cache

import pytest
from hypothesis import settings

from spots import write_cases

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    """Redirect EasyLens's cache to a temporary directory, and keep the user's Hugging Face cache."""
    from huggingface_hub.constants import HF_HOME

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Return a function from a family's name to the directory of its tiny checkpoint."""
    from tiny_models import save_tiny

    save_checkpoint = cache(lambda family: save_tiny(family, tmp_path_factory.mktemp(family)))
    return lambda family="idefics3": save_checkpoint(family)


@pytest.fixture(scope="session")
def tiny_bank(tiny_model, tmp_path_factory):
    """Return a function from a family, a method and a window to a bank of `write_cases(directory, 40)`."""
    from easylens.loading import ModelSource
    from easylens_indexer.building import index
    from easylens_indexer.cases import read_cases
    from easylens_indexer.options import IndexOptions

    cases = read_cases(write_cases(tmp_path_factory.mktemp("cases"), 40))

    @cache
    def build_bank(family, method, window):
        bank_directory = tmp_path_factory.mktemp("banks") / f"{family}-{method}"
        source = ModelSource(str(tiny_model(family)), "cpu", "float32")
        index(bank_directory, cases, source, window=window, options=IndexOptions(method=method))
        return bank_directory

    return lambda family="idefics3", method="contrast", window=None: build_bank(family, method, window)
