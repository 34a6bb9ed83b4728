from functools import cache

import pytest
import torch

from easylens.loading import ModelSource
from easylens_indexer.building import index
from easylens_indexer.cases import read_cases
from easylens_indexer.options import IndexOptions
from models.model_fixture import SQUARE_SIZE, TALL_SIZE, WIDE_SIZE, ModelFixture
from spots import write_cases
from tiny_models import FAMILIES


@pytest.fixture(scope="package")
def bank_factory(tmp_path_factory):
    """Return a function that indexes spots in images of three shapes, and returns the bank's directory.

    The bank scores block 3, so a rewrite replays two blocks.
    """
    cases_directory = tmp_path_factory.mktemp("shapes")
    cases = [
        case
        for seed, size in enumerate((SQUARE_SIZE, WIDE_SIZE, TALL_SIZE))
        for case in read_cases(write_cases(cases_directory, 14, seed=seed, size=size))
    ]
    options = {"contrast": IndexOptions(score_layers=(3,), copies=False), "paper": IndexOptions(method="paper")}

    def build_bank(source, method="contrast"):
        bank_directory = tmp_path_factory.mktemp("bank") / method
        index(bank_directory, cases if method == "contrast" else cases[::7], source, options=options[method])
        return bank_directory

    return build_bank


@pytest.fixture(scope="package")
def model_fixture_factory(tiny_model, bank_factory):
    """Return a function from a family, a method and a device to a cached `ModelFixture`."""

    @cache
    def build_fixture(family, method, device):
        checkpoint = tiny_model(family)
        bank_directory = bank_factory(ModelSource(checkpoint, "cpu", "float32"), method)
        return ModelFixture(checkpoint, bank_directory, device_map=device)

    return lambda family, method="contrast", device="cpu": build_fixture(family, method, device)


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
)
def device(request):
    return request.param


@pytest.fixture
def model_fixture(model_fixture_factory, family, device):
    """A `ModelFixture` for each family on each device."""
    return model_fixture_factory(family, device=device)


@pytest.fixture
def idefics3(model_fixture_factory):
    """A single `ModelFixture`, for behavior that doesn't depend on the family."""
    return model_fixture_factory("idefics3")
