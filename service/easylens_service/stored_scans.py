"""A finished job's scan in the API process, which holds no volume and gets single slices from the render worker."""

from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

from PIL import Image

from easylens.errors import InputError
from easylens.imaging import Study
from easylens.imaging.stamps import build_png_info
from easylens.private_files import write_private_file
from easylens.results.pixel_free_study import PixelFreeStudy
from easylens.results.series_results import select_primary_series
from easylens.results.study_scan import StudyScan
from easylens_service.errors import ServiceError
from easylens_service.jobs import SERIES_FILE_NAME, load_series_results
from easylens_service.runner import StudyService


class StoredSeries:
    """One scanned series of a finished job: that with `series_number`, or else the primary one."""

    def __init__(self, service: StudyService, job_id: str, series_number: int | None) -> None:
        self._service = service
        job = service.queue.get_entry(job_id).job
        self._job_directory = service.queue.store.get_job_directory(job.id)
        if not (job.is_finished and (self._job_directory / SERIES_FILE_NAME).exists()):
            raise ServiceError(HTTPStatus.CONFLICT, f"The job has no result: its state is {job.state}.")
        results = load_series_results(self._job_directory)
        selected = select_primary_series(results)
        if series_number is not None:
            selected = next((result for result in results if result.number == series_number and result.scan), selected)
            if selected.number != series_number:
                raise InputError(f"The job has no scanned series with the number {series_number}.")
        assert selected.scan
        self._index = next(index for index, result in enumerate(results) if result is selected)
        self._directory = self._job_directory / f"series-{self._index}"
        self._directory.mkdir(0o700, exist_ok=True)
        other_labels = [result.label for result in results if result is not selected]
        scope_notes = [f"This covers one series of the study, and not: {', '.join(other_labels)}."] * bool(other_labels)
        study, unexamined = _RenderedStudy(selected.scan.study, self), (*selected.scan.unexamined, *scope_notes)
        self.scan: StudyScan = replace(selected.scan, study=study, unexamined=unexamined)

    def get_file(self, file_name: str) -> Path:
        """Return an exported file, which is written on first use."""
        path = self._directory / file_name
        if not path.exists():
            file_names = self._service.call_render_worker("write_file", self._job_directory, self._index, path)
            if file_name not in file_names:
                message = f"This result has no {file_name}. It has {', '.join(file_names)}."
                raise ServiceError(HTTPStatus.NOT_FOUND, message)
        return path

    def render_slices(self, slice_indices: Sequence[int]) -> None:
        """Store the slices that aren't stored yet, with one read of the study."""
        if missing_indices := [index for index in slice_indices if not self._get_slice_path(index).exists()]:
            images = self._service.call_render_worker(
                "render_slices", self._job_directory, self._index, missing_indices
            )
            for slice_index, image in zip(missing_indices, images, strict=True):
                with write_private_file(self._get_slice_path(slice_index)) as temporary_path:
                    image.save(temporary_path, compress_level=1, pnginfo=build_png_info(image))

    def load_slice(self, slice_index: int) -> Image.Image:
        self.render_slices([slice_index])
        with Image.open(self._get_slice_path(slice_index)) as image:
            return image.copy()

    def _get_slice_path(self, slice_index: int) -> Path:
        return self._directory / f"slice-{slice_index}.png"


class _RenderedStudy(PixelFreeStudy):
    def __init__(self, layout: Study, series: StoredSeries) -> None:
        vars(self).update(vars(layout))
        self._series = series

    def image(self, index: int) -> Image.Image:  # type: ignore[override]
        return self._series.load_slice(index)
