"""What runs in the render worker: a scanned job's files, and the images for its prompts. It needs no bank."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from easylens.export.exporting import iterate_file_writers
from easylens.export.revisions import Revision
from easylens.results.study_scan import StudyScan
from easylens_service.jobs import load_scan, load_series_results

REPORT_FILE_NAME = "report.html"


class RenderWorker:
    """Reads the study again for each call, so that no pixels outlive a deleted job."""

    def write_file(self, job_directory: Path, series_index: int, path: Path) -> list[str]:
        """Write the series' file that has the name of `path`, if there is one. Return the names of all its files."""
        scan, name = _load_scan(job_directory, series_index), job_directory.name
        if path.name == REPORT_FILE_NAME:
            from easylens_reports.scan_page import build_stored_section, write_report

            introduction = f"Bank version {scan.bank_version}."
            write_report(path, "EasyLens scan", introduction, [build_stored_section(name, scan)])
            return [REPORT_FILE_NAME]
        file_names = []
        for file_name, write_file in iterate_file_writers(scan, Revision.from_result(scan), name, include_masks=True):
            file_names.append(file_name)
            if file_name == path.name:
                write_file(path)
                break
        return [*file_names, REPORT_FILE_NAME]

    def render_slices(self, job_directory: Path, series_index: int, slice_indices: Sequence[int]) -> list[Image.Image]:
        return list(map(_load_scan(job_directory, series_index).study.image, slice_indices))


def _load_scan(job_directory: Path, series_index: int) -> StudyScan:
    return load_scan(job_directory, load_series_results(job_directory)[series_index])
