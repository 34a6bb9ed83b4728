"""The default method, from cases to scores, against its oracle."""

import numpy as np
import pytest

from easylens import Lens
from easylens.bank.bank import Bank
from easylens.loading import ModelSource
from easylens_indexer.building import index
from easylens_indexer.cases import read_cases
from easylens_indexer.options import IndexOptions
from method import oracle
from method.contrast_oracle import ContrastOracle
from spots import spot_image, write_cases

LAYERS = (1, 3)


def test_contrast_scores_match_oracle_with_both_lookups(tiny_model, tmp_path):
    cases = read_cases(write_cases(tmp_path, 12, healthy_count=2))
    options = IndexOptions(score_layers=LAYERS, copies=False)
    index(tmp_path / "bank", cases, ModelSource(str(tiny_model()), "cpu", "float32"), options=options)
    with Bank.open(tmp_path / "bank") as bank:
        center, spread = bank.open_snapshot().read_group("detector_0")["scale"]
        grid = bank.open_snapshot().description.recipe.grid
    lenses = [Lens.open(tmp_path / "bank", lookup=lookup) for lookup in ("database", "cached")]
    encoder = lenses[0].encoder(ModelSource(str(tiny_model()), "cpu", "float32"))

    def encode_image(image):
        tokens, _ = encoder.encode(encoder.backbone.prepare(image), LAYERS)
        return np.stack([tokens[layer].view(*grid, -1).double().numpy() for layer in LAYERS])

    reference = ContrastOracle(
        [
            (
                encode_image(labeled.image),
                oracle.compute_occupancy(labeled.masks.get("bright spot", np.zeros((1, 1))), grid),
            )
            for case in cases
            for labeled in case.slices()
        ]
    )
    for image, _ in (spot_image(70, spots=[(0.3, 0.6)]), spot_image(71)):
        expected = {
            position: (score - center) / spread
            for position, score in reference.score_patches(encode_image(image)).items()
        }
        for lens in lenses:
            (scan,) = lens.scan([image], encoder=encoder)
            assert [scan.heat[position] for position in expected] == pytest.approx(
                list(expected.values()), abs=0.02, rel=0.005
            )
