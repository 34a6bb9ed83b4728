import numpy as np

from easylens_indexer.features.feature_tables import merge_tables

ROWS_PER_IMAGE = 32


def make_normals(patients, images_per_patient):
    image_patients = np.repeat(patients, images_per_patient)
    priorities = np.random.default_rng(patients[0]).random(len(image_patients))
    columns = {"case": image_patients, "patient": image_patients, "priority": priorities}
    return {"normals_0": {name: np.repeat(column, ROWS_PER_IMAGE) for name, column in columns.items()}}


def test_merge_tables_keeps_every_patient_when_whole_studies_fill_table():
    slices, studies = make_normals(range(30), 1), make_normals(range(30, 34), 19)
    merged = merge_tables([slices, studies], capacity=256)["normals_0"]
    assert len(merged["case"]) == 6 * 256
    assert set(merged["patient"]) == set(range(34))
    assert (np.diff(merged["priority"]) >= 0).all()

    grown = merge_tables([merge_tables([studies], 256), slices], 256)["normals_0"]
    assert np.array_equal(grown["priority"], merged["priority"])
