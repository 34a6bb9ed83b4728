"""A sample too large for the disk keeps every image, and fewer tokens of each. The limits are scaled down here."""

import numpy as np
import pytest
import torch

from easylens import Lens
from easylens.backbones.encoder import Encoder
from easylens.loading import ModelSource
from easylens.progress import ignore_progress
from easylens_indexer.building import index
from easylens_indexer.cases import read_cases
from easylens_indexer.cases.case_manifest import build_manifest_entries
from easylens_indexer.features import sample, token_subsampling
from easylens_indexer.features.encoding import CaseEncoder
from easylens_indexer.options import IndexOptions
from spots import spot_image, write_cases

IMAGE_COUNT, LAYERS = 40, (1, 3)
FULL_SAMPLE_BYTES = IMAGE_COUNT * len(LAYERS) * 256 * 64 * 4


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return read_cases(write_cases(tmp_path_factory.mktemp("cases"), IMAGE_COUNT))


@pytest.fixture
def gemma_source(tiny_model):
    return ModelSource(tiny_model("gemma3"), "cpu", "float32")


def limit_sample_bytes(monkeypatch, fraction):
    monkeypatch.setattr(sample, "MAX_BYTES", int(FULL_SAMPLE_BYTES * fraction))
    monkeypatch.setattr(sample, "MIN_PATCH_COUNT", 32)
    monkeypatch.setattr(token_subsampling, "TILE_SIZE", 4)


def draw_images(cases, source, directory, repeat_count=1):
    directory.mkdir()
    encoder = CaseEncoder(Encoder(source.load(4), source.backbone), directory, 0)
    return sample.draw_sample(
        build_manifest_entries(cases, "salt") * repeat_count, encoder, LAYERS, IMAGE_COUNT, ignore_progress
    )


def test_draw_sample_retains_every_image_and_lesion_within_limit(cases, gemma_source, tmp_path, monkeypatch):
    full_images = draw_images(cases, gemma_source, tmp_path / "whole")
    limit_sample_bytes(monkeypatch, 1 / 4)
    subsampled_images = draw_images(cases, gemma_source, tmp_path / "thin")

    assert len(subsampled_images) == IMAGE_COUNT
    assert sum(file.stat().st_size for file in (tmp_path / "thin").iterdir()) <= 1.01 * FULL_SAMPLE_BYTES / 4
    for image, expected in zip(subsampled_images, full_images, strict=True):
        assert np.array_equal(image.lesions["bright spot"], expected.lesions["bright spot"])
        assert not (image.compute_normal_mask(1) & ~expected.compute_normal_mask(1)).any()
        is_used = torch.from_numpy(image.compute_normal_mask(1) | (image.lesions["bright spot"] > 0).ravel())
        assert all(torch.equal(image.tokens[layer][is_used], expected.tokens[layer][is_used]) for layer in LAYERS)
    assert (
        sum(~image.ignored for image in subsampled_images).min() >= IMAGE_COUNT // 8
    )  # each is seen in about a quarter


@pytest.mark.parametrize("method", ["contrast", "paper"])
def test_bank_fitted_on_subsampled_images_detects_spots(cases, gemma_source, tmp_path, monkeypatch, method):
    limit_sample_bytes(monkeypatch, 1 / 4)
    index(tmp_path / "bank", cases, gemma_source, options=IndexOptions(method=method))
    with Lens.open(tmp_path / "bank") as lens:
        scans = list(lens.scan([spot_image(seed, spots=[(0.35, 0.65)])[0] for seed in range(900, 908)], study_size=1))
        normal_scans = list(lens.scan([spot_image(seed)[0] for seed in range(910, 918)], study_size=1))
    assert all(scan.peak[:2] == pytest.approx((0.32, 0.62), abs=0.1) for scan in scans)
    assert min(scan.score for scan in scans) > max(scan.score for scan in normal_scans)
    if method == "contrast":
        assert all(scan.flagged for scan in scans)
        assert sum(scan.flagged for scan in normal_scans) <= 1


def test_draw_sample_subsamples_equal_images_from_shared_file(cases, gemma_source, tmp_path, monkeypatch):
    limit_sample_bytes(monkeypatch, 2 / IMAGE_COUNT)
    filler, *copies = draw_images(cases[:1], gemma_source, tmp_path / "thin", repeat_count=4)
    assert [torch.equal(image.tokens[1], filler.tokens[1]) for image in copies] == [True] * 3


def test_draw_sample_warns_when_sample_is_truncated(cases, gemma_source, tmp_path, monkeypatch):
    limit_sample_bytes(monkeypatch, 1 / 16)
    with pytest.warns(UserWarning, match="a sample of 13 images, not 40"):
        assert len(draw_images(cases, gemma_source, tmp_path / "thin")) == 13
