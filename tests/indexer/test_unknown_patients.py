"""Cases without a patient id."""

import numpy as np

from easylens_indexer.cases import read_cases
from easylens_indexer.updating import add
from spot_studies import WINDOW, write_series


def test_add_counts_slices_of_one_anonymized_study_as_one_patient(bank, source, tmp_path):
    series_paths = [
        sorted(write_series(tmp_path / name, seed, "Anonymous").iterdir()) for seed, name in enumerate("ab")
    ]
    (tmp_path / "cases.csv").write_text(
        "image,mask\n" + "".join(f"{path},\n" for paths in series_paths for path in paths)
    )
    cases = read_cases(tmp_path / "cases.csv", window=WINDOW)
    assert (len(cases), {case.patient for case in cases}) == (24, {None})
    (note,) = add(bank, cases, source).notes
    assert note.startswith("24 of the cases have no patient id")

    normals = bank.open_snapshot().read_group("normals_0")
    for name in "ab":
        is_in_study = np.isin(normals["case"], [case.id for case in cases if case.source.parent.name == name])
        assert len(set(normals["patient"][is_in_study])) == 1
    before, after = (1 / bank.open_snapshot(number).read_group("detector_0")["gate_finest"][0] for number in (1, 2))
    assert round(after - before) == 2  # the calibration's effective patient count
