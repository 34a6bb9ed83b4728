import math
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import highdicom
import numpy as np
import pytest
from pydicom import dcmread
from pydicom.sr.codedict import codes
from pydicom.uid import DigitalXRayImageStorageForPresentation

from easylens.export.exporting import open_destination
from easylens.export.revisions import Revision
from easylens.imaging import read_study
from easylens.imaging.masks import read_mask
from easylens.results.study_findings import SimilarCase
from export.results import DIRECTIONS, LESIONS, PIXEL_SPACING, VALUES, extract_lesion_masks, make_result, write_scan
from imaging.scan_files import ORIGIN, REAL_DATA_DIRECTORY, make_dataset, needs_real_files, to_dense_mask, write_dicom

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
STACKS = [{"direction": direction} for direction in DIRECTIONS]
STACKS += [{"direction": "oblique", "frames": 6}, {"direction": "flipped", "frames": 3}, {"depths": [0, 3, 6, 7, 8, 9]}]


def export_result(tmp_path, result):
    return Path(open_destination(tmp_path / "out").export(result, str(result.study.path)))


def read_measurement_groups(output_directory):
    return highdicom.sr.srread(output_directory / "sr.dcm").content.get_volumetric_roi_measurement_groups()


def write_radiograph(tmp_path):
    pixels = np.array([0, 255, 99], np.uint8)[LESIONS[1] + LESIONS[5]]
    return write_dicom(
        tmp_path / "xray.dcm",
        pixels,
        Modality="DX",
        SOPClassUID=DigitalXRayImageStorageForPresentation,
        FrameOfReferenceUID=None,
    )


def list_dciodvfy_errors(output_directory):
    """Return the errors that dciodvfy reports for the DICOM files in `output_directory`."""
    if not shutil.which("dciodvfy"):
        pytest.skip("No dciodvfy: install dicom3tools.")
    runs = [
        subprocess.run(["dciodvfy", file], capture_output=True, text=True)
        for file in sorted(output_directory.glob("*.dcm"))
    ]
    assert runs
    assert all("Segmentation" in run.stderr or "Comprehensive3DSR" in run.stderr for run in runs)
    return [line for run in runs for line in run.stderr.splitlines() if "Error" in line]


@pytest.mark.parametrize("stack", STACKS, ids=str)
def test_seg_aligns_with_referenced_source_frames(tmp_path, stack):
    study = read_study(write_scan(tmp_path / "ct", **stack), "lung")
    regions = extract_lesion_masks(study)
    path = export_result(tmp_path, make_result(study, regions)) / "seg.dcm"
    for label, mask in zip("12", regions, strict=True):
        assert np.array_equal(to_dense_mask(read_mask(path, study, (label,)), mask.shape), mask)
    seg = highdicom.seg.segread(path)
    options = {"combine_segments": True, "assert_missing_frames_are_empty": True}
    for source in map(dcmread, (tmp_path / "ct").iterdir()):
        expected = (source.pixel_array == 400) + 2 * (source.pixel_array == -300)
        if "frames" in stack:
            actual = seg.get_pixels_by_source_frame(source.SOPInstanceUID, range(1, stack["frames"] + 1), **options)
        else:
            (actual,) = seg.get_pixels_by_source_instance([source.SOPInstanceUID], **options)
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("direction", ["flipped", "oblique"])
def test_sr_has_measurement_group_for_each_finding(tmp_path, direction):
    study = read_study(write_scan(tmp_path / "ct", direction), "lung")
    output_directory = export_result(tmp_path, make_result(study, extract_lesion_masks(study)))
    seg, (first, second) = dcmread(output_directory / "seg.dcm"), read_measurement_groups(output_directory)
    assert (first.tracking_identifier, second.tracking_identifier) == ("1. nodule", "2. nodule")
    assert second.tracking_uid == seg.SegmentSequence[1].TrackingUID
    segment = second.referenced_segment
    assert (segment.referenced_sop_instance_uid, segment.referenced_segment_numbers) == (seg.SOPInstanceUID, [2])
    measurements = [(item.name.value, item.value, item.unit.value) for item in second.get_measurements()]
    assert measurements == [  # 3 rows of 0.9 mm by 2 columns of 0.75 mm, on one slice of 1 mm
        ("81827009", 2.4, "mm"),
        ("103339001", 2.4, "mm"),
        ("103340004", pytest.approx(1.3, abs=0.4), "mm"),
        ("118565006", pytest.approx(4.05, abs=0.06), "mm3"),
        ("112031", -300, "[hnsf'U]"),
        ("score", 1.5, "1"),
        ("false-findings", 0.06, "1"),
    ]
    assert second.get_measurements()[4].derivation == codes.SCT.Mean
    assert second.finding_sites[0].laterality == codes.SCT.Left
    along, down = DIRECTIONS[direction]
    center = ORIGIN + 5 * np.cross(along, down) + 9 * PIXEL_SPACING[0] * down + 10.5 * PIXEL_SPACING[1] * along
    assert second[0].ContentSequence[-2].GraphicData == pytest.approx(center, abs=0.01)


@pytest.mark.parametrize("kind", ["series", "frames", "radiograph", "no findings", "overlap"])
def test_export_passes_dciodvfy(tmp_path, kind):
    path = write_scan(tmp_path / "ct", "oblique", frames=3 if kind == "frames" else 1)
    study = read_study(write_radiograph(tmp_path) if kind == "radiograph" else path, "lung")
    regions = [] if kind == "no findings" else extract_lesion_masks(study) * (2 if kind == "overlap" else 1)
    assert list_dciodvfy_errors(export_result(tmp_path, make_result(study, regions))) == []


def test_seg_of_radiograph_matches_pixels(tmp_path):
    study = read_study(write_radiograph(tmp_path))
    output_directory = export_result(tmp_path, make_result(study, extract_lesion_masks(study)))
    assert np.array_equal(read_mask(output_directory / "seg.dcm", study, ("2",))[0], LESIONS[5] > 0)
    assert len(read_measurement_groups(output_directory)) == 2


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_seg_holds_overlapping_findings_in_one_instance(tmp_path, direction):
    study = read_study(write_scan(tmp_path / "ct", direction), "lung")
    first_mask, second_mask = extract_lesion_masks(study)
    regions = [first_mask, first_mask | second_mask, second_mask]
    output_directory = export_result(tmp_path, make_result(study, regions))
    (path,) = output_directory.glob("seg*")
    for label, mask in zip("123", regions, strict=True):
        assert np.array_equal(to_dense_mask(read_mask(path, study, (label,)), mask.shape), mask)
    segments = [group.referenced_segment for group in read_measurement_groups(output_directory)]
    assert [segment.referenced_segment_numbers for segment in segments] == [[1], [2], [3]]
    assert len({tuple(segment.RecommendedDisplayCIELabValue) for segment in dcmread(path).SegmentSequence}) == 3


def test_sr_names_predecessor_only_for_later_revision(tmp_path):
    study = read_study(write_scan(tmp_path / "ct"), "lung")
    first_result, second_result = make_result(study, extract_lesion_masks(study)), make_result(study, [])
    first_report = dcmread(export_result(tmp_path, first_result) / "sr.dcm")
    predecessor = Revision.from_result(first_result).report_reference
    output_directory = Path(open_destination(tmp_path / "out").export(second_result, "ct", predecessor))
    second_report = dcmread(output_directory / "sr.dcm")
    (series,) = second_report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    assert series.SeriesInstanceUID == first_report.SeriesInstanceUID
    assert series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID == first_report.SOPInstanceUID
    assert second_report.SeriesDescription.endswith("revision 2")
    assert "PredecessorDocumentsSequence" not in first_report
    assert list_dciodvfy_errors(output_directory) == []


def test_export_uids_depend_only_on_exported_content(tmp_path):
    study = read_study(write_scan(tmp_path / "ct"), "lung")
    first, second = make_result(study, extract_lesion_masks(study)).findings
    result = replace(make_result(study, []), findings=[first], second_look=("nodule",))
    similar = (SimilarCase("lesion", 0.9, 4.0, "0" * 16, None),)
    equivalent = replace(result, findings=[replace(first, similar=similar, cue="a cue")], candidates=[second])
    output_directory = export_result(tmp_path, result)
    assert export_result(tmp_path, equivalent) == output_directory
    assert export_result(tmp_path, replace(result, unexamined=("A gap.",))) != output_directory


@pytest.mark.parametrize("finding_count", [0, 1])
def test_export_states_what_was_not_examined(tmp_path, finding_count):
    study = read_study(write_scan(tmp_path / "ct", depths=[0, 1, 2, 14, 15, 16]), "lung")
    result = make_result(study, extract_lesion_masks(study)[:finding_count])
    output_directory = export_result(tmp_path, replace(result, unexamined=("No cyst was searched for.", *study.notes)))
    summary = dcmread(output_directory / "sr.dcm").ContentSequence[-1].ContentSequence[0].TextValue
    assert "No cyst was searched for." in summary
    assert "a gap of 12 mm" in summary
    assert summary in (output_directory / "findings.csv").read_text()


def test_sr_gives_no_hounsfield_unit_for_mri(tmp_path):
    study = read_study(write_scan(tmp_path / "mr", Modality="MR", values=VALUES + 1000), "0:1400")
    (group,) = read_measurement_groups(export_result(tmp_path, make_result(study, extract_lesion_masks(study)[:1])))
    intensity = group.get_measurements()[4]
    assert (intensity.value, intensity.unit.value) == (1400, "[arb'U]")


def test_export_omits_score_of_reader_added_lesion(tmp_path):
    study = read_study(write_scan(tmp_path / "ct"), "lung")
    result = make_result(study, extract_lesion_masks(study)[:1])
    output_directory = export_result(
        tmp_path, replace(result, findings=[replace(result.findings[0], score=math.nan, false_findings=None)])
    )
    measurements = read_measurement_groups(output_directory)[0].get_measurements()
    assert {measurement.name.scheme_designator for measurement in measurements} == {"SCT", "DCM"}
    assert "nan" not in (output_directory / "findings.csv").read_text().splitlines()[1].split(",")


@pytest.mark.parametrize(
    ("status", "expected_text"), [("not_flagged", "No finding is listed"), ("foreign", "6 of 6 images")]
)
def test_export_without_findings_does_not_claim_normal(tmp_path, status, expected_text):
    output_directory = export_result(
        tmp_path, make_result(read_study(write_scan(tmp_path / "ct"), "lung"), [], status=status)
    )
    assert {file.name for file in output_directory.iterdir()} == {"sr.dcm", "findings.csv", "findings.mrk.json"}
    assert read_measurement_groups(output_directory) == []
    summary = dcmread(output_directory / "sr.dcm").ContentSequence[-1].ContentSequence[0].TextValue
    assert expected_text in summary
    assert "does not rule out disease" in summary
    assert summary in (output_directory / "findings.csv").read_text()


def test_export_copies_malformed_patient_attributes_without_logging(tmp_path, caplog):
    patient = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller", "PatientSex": "U", "StudyID": None}
    patient |= {"OtherPatientIDsSequence": [make_dataset(PatientID="Zoë")], "FrameOfReferenceUID": None}
    with pytest.warns(UserWarning, match="Invalid value"):
        write_scan(tmp_path / "ct", StudyInstanceUID="1.02.3", PatientBirthDate="00000000", **patient)
    study = read_study(tmp_path / "ct", "lung")
    caplog.clear()
    output_directory = export_result(tmp_path, make_result(study, extract_lesion_masks(study), name="結節"))
    assert not caplog.text
    for dataset in map(dcmread, output_directory.glob("*.dcm")):
        assert (dataset.PatientName, dataset.PatientID, dataset.PatientSex) == ("Müller", "secret-id", "U")
        assert dataset.OtherPatientIDsSequence[0].PatientID == "Zoë"
        assert dataset.get_item("StudyInstanceUID").value == b"1.02.3"
        assert dataset.ContentQualification == "RESEARCH"
        assert "research only" in dataset.SeriesDescription
    assert dcmread(output_directory / "seg.dcm").SegmentSequence[0].SegmentLabel == "1. 結節"


def test_export_accepts_header_with_decimal_commas(tmp_path):
    for file in write_scan(tmp_path / "ct", PatientWeight="70.5").iterdir():
        file.write_bytes(file.read_bytes().replace(b"70.5", b"70,5").replace(b"0.75", b"0,75"))
    study = read_study(tmp_path / "ct", "lung")
    output_directory = export_result(tmp_path, make_result(study, extract_lesion_masks(study)))
    assert np.array_equal(
        to_dense_mask(read_mask(output_directory / "seg.dcm", study, ("1",))), extract_lesion_masks(study)[0]
    )


@needs_real_files
def test_seg_round_trips_radiologist_mask_on_real_scan(tmp_path):
    study = read_study(REAL_DATA_DIRECTORY / "formats/lidc-0001/ct", "lung")
    shape = (len(study), *study.size[::-1])
    mask = to_dense_mask(read_mask(min((REAL_DATA_DIRECTORY / "formats/lidc-0001/seg").iterdir()), study), shape)
    output_directory = export_result(tmp_path, make_result(study, [mask]))
    assert np.array_equal(to_dense_mask(read_mask(output_directory / "seg.dcm", study), shape), mask)
    assert highdicom.seg.segread(output_directory / "seg.dcm").get_volume().array.sum() == mask.sum() > 1000
    assert list_dciodvfy_errors(output_directory) == []
