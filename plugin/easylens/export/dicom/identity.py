"""The patient, source image and manufacturer attributes of exported DICOM objects."""

from collections.abc import Iterable
from typing import Any

from highdicom import SOPClass
from pydicom import Dataset
from pydicom.uid import UID, generate_uid

from easylens.export.contents import RELEASE
from easylens.export.revisions import Revision
from easylens.imaging.dicom.series import get_identifier
from easylens.imaging.study import InstanceRef, Study
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan

PRODUCT_NAME = "EasyLens"
_SERIES_NUMBERS = {"SEG": 9001, "SR": 9002}  # sorted after the scanner's series
_PATIENT_KEYWORDS = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex")
_STUDY_KEYWORDS = ("AccessionNumber", "StudyID", "StudyDate", "StudyTime")


def find_dicom_obstacle(study: Study) -> str | None:
    """Return why no SEG can reference `study`, as a predicate to follow its name; or None if one can."""
    if study.header is None:
        return "isn't DICOM"
    instances = study.stored_instances
    has_uids = all(instance.sop_class and instance.uid and instance.series for instance in instances)
    has_unique_frames = len({(instance.uid, instance.frame) for instance in instances}) == len(instances)
    if not (has_uids and has_unique_frames and get_identifier(study.header, "StudyInstanceUID")):
        return "lacks the UIDs that results must refer to"
    sop_class = UID(instances[0].sop_class)
    if sop_class.is_private or sop_class.is_retired:
        return "has a private or retired SOP class"
    if study.is_volume and study.geometry is None:
        return "has several frames, but no positions for them"
    return None


class DicomIdentity:
    """The identifiers of one result's DICOM objects. Equal revisions get equal UIDs."""

    def __init__(self, result: StudyScan, revision: Revision) -> None:
        study = result.study
        if study.header is None:
            raise ValueError(f"result.study must be DICOM, got {study.path}.")
        self.header = study.header
        self.source_series_uid = study.stored_instances[0].series
        # Positions need a frame of reference. If the source has none, one is derived from its series UID.
        self.frame_of_reference = study.frame_of_reference or generate_uid(entropy_srcs=[self.source_series_uid])
        self.algorithm_version = f"{RELEASE}, bank version {result.bank_version}"
        self.revision = revision

    def build_placeholder_image(self, sop_class_uid: str, sop_instance_uid: str) -> Dataset:
        """Return a source image for highdicom, with empty patient attributes: it rejects or logs malformed ones."""
        image = Dataset()
        for keyword in _PATIENT_KEYWORDS + _STUDY_KEYWORDS:
            setattr(image, keyword, None)
        image.SOPClassUID = sop_class_uid
        image.SOPInstanceUID = sop_instance_uid
        image.StudyInstanceUID = get_identifier(self.header, "StudyInstanceUID")
        image.SeriesInstanceUID = self.source_series_uid
        return image

    def build_instance_arguments(self, modality: str) -> dict[str, Any]:
        """Return highdicom's constructor arguments for the SEG or the SR, each the only instance of its series."""
        revision_suffix = f", revision {self.revision.number}" if self.revision.predecessor else ""
        return {
            "series_instance_uid": self.revision.derive_uid("series", modality),
            "series_number": _SERIES_NUMBERS[modality],
            "series_description": f"{PRODUCT_NAME} findings (research only){revision_suffix}",
            "sop_instance_uid": self.revision.derive_uid("instance", modality),
            "instance_number": 1,
            "manufacturer": PRODUCT_NAME,
            "manufacturer_model_name": PRODUCT_NAME,
            "software_versions": RELEASE,
            "device_serial_number": "0",
            "content_qualification": "RESEARCH",
            "specific_character_set": "ISO_IR 192",
        }

    def derive_tracking_uid(self, rank: int, finding: StudyFinding) -> UID:
        """Return the UID that a lesion has in every export, which after a comparison includes its other study's."""
        if finding.id is None:
            return self.revision.derive_uid("finding", rank)
        return generate_uid(entropy_srcs=[PRODUCT_NAME, finding.id])

    def copy_study_attributes(self, dataset: SOPClass) -> None:
        """Copy the source's patient and study attributes to `dataset`, unchanged."""
        dataset.copy_patient_and_study_information(self.header)
        list(dataset.iterall())  # decodes nested text, which would otherwise be written in the source's character set


def deduplicate_instances(frames: Iterable[InstanceRef]) -> list[InstanceRef]:
    """Return one reference for each SOP instance among `frames`."""
    return list({frame.uid: frame for frame in frames}.values())
