"""The exported DICOM objects, as read by dcmqi, the converter that 3D Slicer uses."""

import json
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import SimpleITK

from easylens.export.exporting import open_destination
from easylens.imaging import read_study
from export.results import extract_lesion_masks, make_result, write_scan


def run_dcmqi(program, *arguments):
    subprocess.run([Path(sysconfig.get_path("scripts"), program), *arguments], check=True, capture_output=True)


def export_regions(tmp_path, study, regions):
    return Path(open_destination(tmp_path / "out").export(make_result(study, regions), "ct"))


def read_measurement_groups(output_directory):
    json_path = output_directory / "sr.json"
    run_dcmqi("tid1500reader", "--inputDICOM", output_directory / "sr.dcm", "--outputMetadata", json_path)
    return json.loads(json_path.read_text())["Measurements"]


def read_segments(output_directory):
    """Return an ITK image of each segment, in order."""
    run_dcmqi("segimage2itkimage", "--inputDICOM", output_directory / "seg.dcm", "--outputDirectory", output_directory)
    return [SimpleITK.ReadImage(path) for path in sorted(output_directory.glob("*.nrrd"))]


def list_segment_positions(image):
    indices = np.argwhere(SimpleITK.GetArrayViewFromImage(image))[:, ::-1].tolist()
    return np.array([image.TransformIndexToPhysicalPoint(index) for index in indices])


@pytest.mark.parametrize(
    ("stack", "expected_spacing"),
    [
        ({"direction": "oblique"}, 1),
        ({"depths": 1.25 * np.array([0, 1, 2, 4, 5, 6]), "SliceThickness": 2.5}, 1.25),  # one slice is missing
        ({"depths": [0, 3, 6, 7, 8, 9]}, 1),
    ],
    ids=["oblique", "overlapping with a gap", "uneven"],
)
def test_dcmqi_places_each_segment_on_its_voxels(tmp_path, stack, expected_spacing):
    study = read_study(write_scan(tmp_path / "ct", **stack), "lung")
    first_mask, second_mask = extract_lesion_masks(study)
    regions = [first_mask, first_mask | second_mask, second_mask]
    for image, mask in zip(read_segments(export_regions(tmp_path, study, regions)), regions, strict=True):
        assert image.GetSpacing()[2] == pytest.approx(expected_spacing, abs=1e-3)
        expected = np.array([study.geometry.voxel_to_position(*voxel) for voxel in np.argwhere(mask)])
        actual = list_segment_positions(image)
        assert len(actual) == len(expected)
        assert np.linalg.norm(actual[:, None] - expected, axis=-1).min(0).max() < 0.01


def test_dcmqi_pairs_measurements_of_overlapping_findings_with_one_seg(tmp_path):
    study = read_study(write_scan(tmp_path / "ct"), "lung")
    first_mask, second_mask = extract_lesion_masks(study)
    groups = read_measurement_groups(export_regions(tmp_path, study, [first_mask, first_mask, second_mask]))
    assert [group["ReferencedSegment"] for group in groups] == [1, 2, 3]
    assert len({group["segmentationSOPInstanceUID"] for group in groups}) == 1
    values = {item["quantity"]["CodeMeaning"]: float(item["value"]) for item in groups[0]["measurementItems"]}
    assert (values["Volume"], values["Attenuation Coefficient"]) == (10.8, 400)  # 16 voxels of 0.675 mm3
    assert "does not rule out disease" in str(groups[0]["qualitativeEvaluations"])


def test_dcmqi_reads_measurement_and_summary_without_findings(tmp_path):
    (group,) = read_measurement_groups(export_regions(tmp_path, read_study(write_scan(tmp_path / "ct"), "lung"), []))
    assert group["TrackingIdentifier"] == "No finding is listed"
    assert [float(item["value"]) for item in group["measurementItems"]] == [0]
    assert "does not rule out disease" in str(group["qualitativeEvaluations"])
