"""Assembly of all the DICOM objects of one result."""

from pydicom import Dataset, config

from easylens.errors import InputError
from easylens.export.dicom.identity import DicomIdentity
from easylens.export.dicom.report import build_report
from easylens.export.dicom.segmentation import build_segmentation
from easylens.export.revisions import Revision
from easylens.results.study_scan import StudyScan


def build_dicom_objects(result: StudyScan, revision: Revision) -> list[Dataset]:
    """Return the SEG, followed by the SR. Without findings there is no SEG: an empty one would mean "lesion-free"."""
    identity = DicomIdentity(result, revision)
    try:
        with config.disable_value_validation():  # its warnings would log a malformed patient identifier
            if not result.findings:
                return [build_report(result, identity, None)]
            segmentation = build_segmentation(result.study, result.findings, identity)
            return [segmentation, build_report(result, identity, segmentation)]
    except (KeyError, ValueError) as error:
        raise InputError(f"No DICOM results can be made from the header of {result.study.path}: {error}") from error
