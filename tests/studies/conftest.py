"""A bank of phantom chest studies with 3-D detection, on the tiny vision encoder."""

import pytest

from easylens import Lens, read_study
from easylens.loading import ModelSource
from easylens_cli.phantoms import generate_phantom_study, write_phantoms, write_volume
from easylens_indexer.building import index
from easylens_indexer.cases import read_cases
from easylens_indexer.options import IndexOptions


@pytest.fixture(scope="session")
def source(tiny_model):
    return ModelSource(str(tiny_model()), "cpu", "float32")


@pytest.fixture(scope="session")
def study_cases(tmp_path_factory):
    return read_cases(write_phantoms(tmp_path_factory.mktemp("studies"), (), studies=range(4)))


@pytest.fixture(scope="session")
def study_bank(study_cases, source, tmp_path_factory):
    directory = tmp_path_factory.mktemp("banks") / "studies"
    index(directory, study_cases, source, options=IndexOptions(copies=False))
    return directory


@pytest.fixture(scope="session")
def lens(study_bank):
    with Lens.open(study_bank) as opened:
        yield opened


@pytest.fixture(scope="session")
def encoder(lens):
    return lens.encoder()


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    """A phantom with three nodules that is in no bank, and the study read from its file."""
    phantom = generate_phantom_study(100, 3)
    return phantom, read_study(write_volume(tmp_path_factory.mktemp("held_out") / "study.nii", phantom.voxels))
