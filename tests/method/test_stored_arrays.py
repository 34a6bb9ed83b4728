"""The stored keys of the typed array groups. Changing one makes existing banks unreadable."""

import numpy as np
import pytest

from easylens.detection.image_arrays import DetectorArrays, OodReference, ProjectionArrays
from easylens.numerics.calibration import ImageCalibration, LengthCalibration
from easylens.numerics.stored_arrays import format_group_name
from easylens_indexer.detection.paper_fitter import NormalCenters

CALIBRATION_KEYS = {
    "gate_scores": "scores",
    "gate_log_chances": "log_rates",
    "gate_finest": ("min_empirical_rate",),
}
# By stored key: the name of an array field, or a tuple of the scalar fields in that array.
STORED_KEYS = {
    ProjectionArrays: {
        "screen_weights": "screen_weights",
        "screen_offsets": "screen_offsets",
        "key_weights": "key_weights",
        "key_offsets": "key_offsets",
        "weights": ("pooling_weight", "margin_weight"),
        "lesion_images": ("lesion_image_count",),
        "probe": "color_probe",
    },
    DetectorArrays: {
        "landmarks": "landmarks",
        "coefficients": "coefficients",
        "scale": ("score_center", "score_spread"),
        "growth": ("growth_factor",),
    },
    OodReference: {
        "familiar": "image_descriptors",
        "familiar_centre": "image_center",
        "familiar_scale": "image_scale",
        "surroundings": "surroundings_descriptors",
        "surroundings_scale": "surroundings_scale",
    },
    NormalCenters: {"centres": "centers"},
    ImageCalibration: CALIBRATION_KEYS,
    LengthCalibration: CALIBRATION_KEYS,
}


@pytest.mark.parametrize("record_type", STORED_KEYS)
def test_record_reads_and_writes_pinned_keys(record_type):
    generator = np.random.default_rng(0)
    fields_by_key = STORED_KEYS[record_type]
    arrays = {key: generator.random(len(fields)) for key, fields in fields_by_key.items()}
    record = record_type.from_arrays(arrays)
    for key, fields in fields_by_key.items():
        values = getattr(record, fields) if isinstance(fields, str) else [getattr(record, name) for name in fields]
        np.testing.assert_array_equal(values, arrays[key])
    np.testing.assert_equal(record.to_arrays(), arrays)


def test_record_omits_absent_optional_keys():
    arrays = dict.fromkeys(("familiar", "familiar_centre", "familiar_scale"), np.ones(2))
    record = OodReference.from_arrays(arrays)
    assert record.surroundings_descriptors is None
    assert record.to_arrays().keys() == arrays.keys()


def test_format_group_name_appends_finding_index():
    assert format_group_name("lesions_3d", 12) == "lesions_3d_12"
