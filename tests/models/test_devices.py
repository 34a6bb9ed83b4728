"""Rules for the accelerators that CI lacks."""

import os
from functools import partial

import numpy as np
import pytest
import torch

from easylens import Lens
from easylens.asking import prompt
from easylens.devices import disable_tf32
from easylens_indexer.building import index
from easylens_indexer.cases import read_cases
from easylens_indexer.options import IndexOptions
from models.model_fixture import create_spot_image
from simulated_mps import MPS, SimulatedMps, load_on_simulated_mps
from spots import write_cases


@pytest.fixture
def mps_source(tiny_model):
    with load_on_simulated_mps(tiny_model()) as source:
        yield source


@pytest.mark.parametrize(
    "operation",
    [
        lambda: torch.tensor(np.zeros(2), device=MPS),
        lambda: torch.from_numpy(np.zeros(2)).to(MPS),
        lambda: (torch.zeros(2, device=MPS) + 1).double(),
        lambda: torch.zeros(2).to(MPS).numpy(),
    ],
)
def test_simulated_mps_rejects_unsupported_operation(operation):
    with SimulatedMps(), pytest.raises(TypeError, match="MPS"):
        operation()


@pytest.mark.parametrize(("method", "case_count"), [("contrast", 28), ("paper", 4)])
def test_index_and_apply_run_on_mps(mps_source, tmp_path, method, case_count):
    cases = read_cases(write_cases(tmp_path, case_count))
    index(tmp_path / "bank", cases, mps_source, options=IndexOptions(method=method, copies=False))
    model, processor, image = mps_source.load(), mps_source.backbone.processor, create_spot_image()
    with Lens.open(tmp_path / "bank") as lens:
        (direct_scan,) = lens.scan([image], encoder=lens.encoder(mps_source))
        with lens.apply(model, processor) as run, torch.no_grad():
            model.model.get_image_features(prompt(processor, [image], "What?")["pixel_values"].to(MPS))
    assert mps_source.device == MPS
    assert run.scans[0].edited
    assert run.scans[0].peak == direct_scan.peak


@pytest.mark.parametrize(("device_type", "expected_tf32"), [("cuda", False), ("cpu", True)])
def test_disable_tf32_affects_only_cuda(monkeypatch, request, device_type, expected_tf32):
    for backend in (torch.backends.cudnn, torch.backends.cuda.matmul):
        request.addfinalizer(partial(setattr, backend, "allow_tf32", backend.allow_tf32))
        backend.allow_tf32 = True
    monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32")
    disable_tf32(torch.device(device_type))
    assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == expected_tf32
    assert os.environ["TRITON_F32_DEFAULT"] == ("tf32" if expected_tf32 else "ieee")
