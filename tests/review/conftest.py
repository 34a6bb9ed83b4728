import shutil

import pytest

from easylens.loading import ModelSource
from review_client import InProcessReview
from spot_studies import write_series


@pytest.fixture
def bank(tiny_bank, tmp_path):
    return shutil.copytree(tiny_bank(), tmp_path / "bank")


@pytest.fixture
def model_source(tiny_model):
    return ModelSource(str(tiny_model()), "cpu", "float32")


@pytest.fixture
def ct_directory(tmp_path):
    return write_series(tmp_path / "ct")


@pytest.fixture
def start_review(bank, model_source, tmp_path):
    """Return a function that starts a review of the given studies in one directory, after closing the previous one."""
    open_reviews = []

    def restart_review(*studies, **options):
        while open_reviews:
            open_reviews.pop().close()
        open_reviews.append(InProcessReview(bank, model_source, tmp_path / "out", studies, **options))
        return open_reviews[0]

    yield restart_review
    for review in open_reviews:
        review.close()
