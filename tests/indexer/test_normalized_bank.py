"""Banks of MRI, whose scans are normalized or shown with their headers' windows."""

import numpy as np
import pytest

from easylens import InputError, Lens, read_study, scan_study
from easylens.bank.bank import Bank
from easylens_indexer.building import index, rebuild
from easylens_indexer.cases import build_cases
from easylens_indexer.options import IndexOptions
from easylens_indexer.updating import add
from imaging.scan_files import make_ct_values, write_ct_series


def test_bank_reads_mri_as_it_was_built(source, tmp_path):
    records = []
    for seed in range(3):
        values = np.random.default_rng(seed).integers(100, 300, (2, 32, 32), np.int16)
        path = write_ct_series(tmp_path / str(seed), values, Modality="MR", WindowCenter=200, WindowWidth=300)
        point = {"x_mm": 0, "y_mm": -12, "z_mm": 30, "diameter_mm": 4}
        records.append({"image": path, "patient": f"P{seed}", "finding": "infarct"} | point)
    cases, native_cases = build_cases(records), build_cases(records, window="native")

    index(tmp_path / "bank", native_cases[:2], source, options=IndexOptions(method="paper"))
    with Bank.open(tmp_path / "bank") as bank, Lens.open(tmp_path / "bank") as lens:
        change = add(bank, cases, source)
        assert (change.added, change.unchanged) == (1, 2)
        stored_ids = bank.open_snapshot().read_group("images")["image"]
        assert set(stored_ids) == {image_id for case in native_cases for image_id in case.image_ids}
        assert scan_study(lens, read_study(path)).study.window is None

        rebuild(bank, cases, source)
        lens.refresh()
        assert lens.description.recipe.window == "auto"
        assert scan_study(lens, read_study(path)).window_verified
        with pytest.raises(InputError, match="built with the window auto"):
            scan_study(lens, read_study(write_ct_series(tmp_path / "ct", make_ct_values()), "lung"))
