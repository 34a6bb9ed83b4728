"""Export of a study's findings to a directory or to a DICOMweb server."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import Dataset

from easylens.errors import InputError
from easylens.export.contents import build_label_map, split_into_layers
from easylens.export.dicom.identity import find_dicom_obstacle
from easylens.export.dicom.objects import build_dicom_objects
from easylens.export.nifti import write_labels
from easylens.export.revisions import ReportReference, Revision
from easylens.export.tables import write_csv, write_markups
from easylens.imaging.dicom import web
from easylens.imaging.sources import is_url, normalize_server_url
from easylens.imaging.study import Study
from easylens.private_files import describe_os_error, write_private_file
from easylens.results.study_scan import StudyScan

DIRECTORY_MODE = 0o750
MAX_STEM_LENGTH = 50  # of the source's name, within the name of a study's directory

type Destination = DirectoryDestination | DicomwebDestination


def open_destination(target: str | os.PathLike[str]) -> Destination:
    """Return the destination for a directory, which is created if needed, or for a DICOMweb root URL.

    Raises `InputError` for an unusable `target`, so that callers can check it before they scan.
    """
    if is_url(target):
        url = normalize_server_url(target)
        if re.search(r"/studies(/[0-9.]+(/series/.*)?)?$", url):
            raise InputError("To export to a server, give its DICOMweb root, like https://host/dicom-web.")
        web.check_server(url)
        return DicomwebDestination(url)
    if not os.fspath(target):
        raise InputError("The export target is empty. Give a directory or a URL.")
    if "://" in os.fspath(target):  # not quoted, since it may contain a password
        raise InputError("The export target's URL must start with https:// or http://.")
    _create_directory(Path(target))
    return DirectoryDestination(Path(target).absolute())


@dataclass(frozen=True)
class DicomwebDestination:
    """A DICOMweb server, which receives results by STOW-RS."""

    url: str

    def check_study(self, study: Study, name: str) -> None:
        """Raise `InputError` if no DICOM object can reference `study`, which was read from `name`."""
        if obstacle := find_dicom_obstacle(study):
            raise InputError(f"{name} {obstacle}, so its results can't go to a DICOMweb server. Export to a directory.")

    def export(self, result: StudyScan, name: str, predecessor: ReportReference | None = None) -> str:
        """Store the SEG and the SR of the study that was read from `name`, and return the study's URL.

        `predecessor` is the SR of an earlier export that this one supersedes.
        """
        self.check_study(result.study, name)
        datasets = build_dicom_objects(result, Revision.from_result(result, predecessor))
        web.store_instances(self.url, datasets, name)
        return f"{self.url}/studies/{datasets[0].StudyInstanceUID}"


@dataclass(frozen=True)
class DirectoryDestination:
    """A directory with a subdirectory for each study and each distinct result. No file is ever overwritten."""

    path: Path

    def check_study(self, study: Study, name: str) -> None:
        """Accept any study."""

    def export(self, result: StudyScan, name: str, predecessor: ReportReference | None = None) -> str:
        """Write the files of the study that was read from `name`, and return the path of their subdirectory.

        `predecessor` is the SR of an earlier export that this one supersedes.
        """
        source = normalize_server_url(name) if is_url(name) else str(Path(name).resolve())
        revision = Revision.from_result(result, predecessor)
        output_directory = self.path / _build_directory_name(revision, source)
        writers = dict(iterate_file_writers(result, revision, source))  # an invalid header fails before any write
        _create_directory(output_directory)
        for file_name, write_file in writers.items():
            if not (output_directory / file_name).exists():
                write_file(output_directory / file_name)
        return str(output_directory)


def _build_directory_name(revision: Revision, source: str) -> str:
    stem = "series" if is_url(source) else re.sub(r"(\.nii\.gz|\.[a-zA-Z]+)$", "", Path(source).name)
    safe_stem = re.sub(r"\W+", "-", stem)[:MAX_STEM_LENGTH].strip("-") or "study"
    digest = sha256(os.fsencode(source + revision.digest)).hexdigest()
    return f"{safe_stem}-{digest[:12]}"


def iterate_file_writers(
    result: StudyScan, revision: Revision, source: str, *, include_masks: bool = False
) -> Iterator[tuple[str, Callable[[Path], None]]]:
    """Yield each file's name, with the function that writes it to a path. `include_masks` adds them beside a SEG."""
    study = result.study
    is_dicom = not find_dicom_obstacle(study)
    if include_masks or not is_dicom:
        for number, layer in enumerate(split_into_layers(result.findings), 1):
            label_map = build_label_map(study, layer)
            if study.geometry or study.is_volume:
                yield _build_mask_name(number, "nii.gz"), partial(write_labels, labels=label_map, study=study)
            else:
                yield _build_mask_name(number, "png"), partial(_write_png, labels=label_map[0])
    if is_dicom:
        for dataset in build_dicom_objects(result, revision):
            yield f"{dataset.Modality.lower()}.dcm", partial(_write_dicom, dataset=dataset)
    if study.geometry:
        yield "findings.mrk.json", partial(write_markups, result=result)
    yield "findings.csv", partial(write_csv, result=result, source=source)


def _build_mask_name(number: int, extension: str) -> str:
    return f"mask.{extension}" if number == 1 else f"mask-{number}.{extension}"


def _write_dicom(path: Path, dataset: Dataset) -> None:
    with write_private_file(path) as temporary_path:
        dataset.save_as(temporary_path, enforce_file_format=True)


def _write_png(path: Path, labels: np.ndarray) -> None:
    with write_private_file(path) as temporary_path:
        Image.fromarray(labels).save(temporary_path)


def _create_directory(directory: Path) -> None:
    try:
        directory.mkdir(DIRECTORY_MODE, parents=True, exist_ok=True)
    except FileExistsError:
        raise InputError(f"{directory} is a file, but results are exported to a directory.") from None
    except OSError as error:
        raise InputError(f"{directory} can't be created: {describe_os_error(error)}.") from error
    if not os.access(directory, os.W_OK):
        raise InputError(f"{directory} can't be written.")
