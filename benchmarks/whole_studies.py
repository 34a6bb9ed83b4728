"""Indexing and scanning of whole studies, including 3-D detection. The studies are CT-sized phantoms."""

import multiprocessing
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel
import numpy as np
import torch
from torch.nn import functional

from benchmarks.model_configs import ModelConfig
from benchmarks.stub_model import build_stub_model
from benchmarks.timing import ResultRow, time_interleaved
from easylens import Lens, read_study, scan_study
from easylens.backbones.encoder import Encoder
from easylens_cli.phantoms import IMAGE_SIZE, VOXEL_MM, generate_phantom_study, write_phantoms
from easylens_indexer.building import index
from easylens_indexer.cases import read_cases
from easylens_indexer.options import IndexOptions

STUDY_COUNT = 4
SLICE_COUNT, SLICE_SIZE, SPACING_MM = 300, 512, 1.25


def _write_long_study(path: Path) -> Path:
    slabs = np.concatenate([generate_phantom_study(100 + seed, 1).voxels for seed in range(5)])
    voxels = functional.interpolate(
        torch.tensor(slabs)[None, None].float(), (SLICE_COUNT, SLICE_SIZE, SLICE_SIZE), mode="trilinear"
    )
    pixel_mm = VOXEL_MM[1] * IMAGE_SIZE / SLICE_SIZE
    affine = np.diag([-pixel_mm, -pixel_mm, SPACING_MM, 1])
    nibabel.save(nibabel.Nifti1Image(voxels[0, 0].byte().numpy().T, affine), path)
    return path


def benchmark_gpu_volume_detection(config: ModelConfig) -> Iterator[ResultRow]:
    if not torch.cuda.is_available():
        return
    with TemporaryDirectory(dir=config.directory) as name:
        directory = Path(name)
        cases = read_cases(write_phantoms(directory, (), studies=range(STUDY_COUNT)))
        index(directory / "bank", cases, config.source, options=config.build_index_options("contrast"))
        path = _write_long_study(directory / "study.nii")
        with Lens.open(directory / "bank", lookup="cached") as lens:
            encoder = Encoder(config.model, config.source.backbone)
            result = scan_study(lens, read_study(path), encoder)
            assert result.second_look
            timings = time_interleaved({"scan": lambda: scan_study(lens, read_study(path), encoder)}, 5)
    measured, detail = f"{np.median(timings['scan']):.2f} s", f"{len(result.findings)} findings"
    yield ResultRow(f"A study of {SLICE_COUNT} slices with 3-D detection, on a GPU", measured, "3 s", detail)


def _index_phantom_studies(directory: Path, study_count: int, model_shape: tuple[int, int, int]) -> tuple[float, float]:
    """Return the CPU seconds per study, and the process's peak memory in GiB."""
    cases, start = read_cases(write_phantoms(directory, (), studies=range(study_count))), time.process_time()
    index(directory / f"bank-{study_count}", cases, build_stub_model(*model_shape), options=IndexOptions(copies=False))
    return (time.process_time() - start) / study_count, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def benchmark_study_scaling(config: ModelConfig) -> Iterator[ResultRow]:
    """Index 10x as many studies. The stub model isolates our own costs."""
    costs, model_shape = [], (config.grid_size, config.width, config.depth)
    for study_count in (STUDY_COUNT, 10 * STUDY_COUNT):
        context = multiprocessing.get_context("forkserver")
        with TemporaryDirectory(dir=config.directory) as name, ProcessPoolExecutor(1, context) as executor:
            costs.append(executor.submit(_index_phantom_studies, Path(name), study_count, model_shape).result())
    for metric, unit, (baseline, large) in zip(
        ("time per study", "peak memory"), ("s", "GiB"), zip(*costs, strict=True), strict=True
    ):
        detail = f"{large:.2f} {unit} against {baseline:.2f} {unit}"
        yield ResultRow(
            f"{10 * STUDY_COUNT} studies against {STUDY_COUNT}, {metric}", f"{large / baseline:.2f}x", "1x", detail
        )
