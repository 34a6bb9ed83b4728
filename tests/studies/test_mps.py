"""3-D detection with Gemma 4, on a simulated MPS device that rejects float64. One build serves both checks."""

import pytest
import torch

from easylens import Lens, scan_study
from easylens.backbones.crops import encode_crops
from easylens.backbones.encoder import Encoder
from easylens_indexer.building import index
from easylens_indexer.options import IndexOptions
from simulated_mps import MPS, load_on_simulated_mps


def test_index_and_scan_study_find_nodules_with_gemma4_on_mps(tiny_model, study_cases, held_out, tmp_path):
    _, study = held_out
    with load_on_simulated_mps(tiny_model("gemma4")) as source:
        index(tmp_path / "bank", study_cases, source, options=IndexOptions(score_layers=(1,), copies=False, sample=8))
        with Lens.open(tmp_path / "bank") as lens:
            scan = scan_study(lens, study, lens.encoder(source))
    assert scan.status == "flagged"  # four patients are too few for a 2-D threshold, so this is 3-D detection
    assert len(scan.findings) == 3


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_encode_crops_accepts_crops_on_mps(tiny_model, family):
    with load_on_simulated_mps(tiny_model(family)) as source:
        crops = torch.full((1, 6, 40, 40), 0.2, device=MPS)
        assert encode_crops(Encoder(source.load(), source.backbone), crops, 1).is_cpu
