"""A client for a node's study routes. It needs neither torch nor the bank."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from easylens.errors import InputError, ModelError
from easylens.imaging.dicom.directories import is_dicomdir, list_dicom_files
from easylens.imaging.files import translate_read_errors
from easylens.imaging.sources import is_url, parse_series_url
from easylens.progress import Progress, ignore_progress
from easylens.serving.remote import RemoteModel

POLL_INTERVAL_SECONDS = 2


@dataclass(frozen=True)
class RemoteStudy:
    """A study that a node has scanned."""

    server: RemoteModel
    job_id: str
    result: dict[str, Any]  # a `StudyRecord`

    def ask_question(self, question: str, **options: Any) -> dict[str, Any]:
        """Return the checked answer, with the keys of `ask --json`."""
        body = {"question": question, **options}
        return self.server.send_request("POST", f"studies/{self.job_id}/questions", json=body)


@contextmanager
def open_remote_study(
    server: RemoteModel, source: str, options: Mapping[str, Any], progress: Progress = ignore_progress
) -> Iterator[RemoteStudy]:
    """Send a study to the node, wait for its scan, and delete its job on exit.

    Args:
        server: The node.
        source: A path, which is uploaded; or the URL of a series on the node's own DICOMweb server.
        options: The query parameters of POST /v1/studies. None omits one.
        progress: Called with the percentage that has been scanned.
    """
    parameters = {name: value for name, value in options.items() if value is not None}
    with _open_request_body(source) as body_arguments:
        job = server.send_request("POST", "studies", params=parameters, **body_arguments)
    job_path = f"studies/{job['id']}"
    try:
        while job["state"] not in ("succeeded", "failed"):
            job = server.send_request("GET", job_path, params={"wait": POLL_INTERVAL_SECONDS})
            progress("Scanning", int(100 * job["progress"]), 100)
        if job["error"]:
            raise InputError(f"The node can't scan {source}: {job['error']['message']}")
        yield RemoteStudy(server, job["id"], job["result"])
    finally:
        with suppress(ModelError):  # the job expires anyway
            server.send_request("DELETE", job_path)


@contextmanager
def _open_request_body(source: str) -> Iterator[dict[str, Any]]:
    """Yield httpx's arguments for the body. Of a directory, only the DICOM files are sent."""
    path = Path(source)
    if is_url(source):
        url = parse_series_url(source)
        yield {"json": {"study_uid": url.study_uid, "series_uid": url.series_uid}}
    elif path.is_dir() or is_dicomdir(path):
        directory = path if path.is_dir() else path.parent
        with TemporaryFile() as file:
            with translate_read_errors(path), zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
                for index, file_path in enumerate(list_dicom_files(directory)):
                    archive.write(file_path, f"{index:05}.dcm")
            file.seek(0)
            yield {"content": file}
    else:
        with path.open("rb") as stream:
            yield {"content": stream}
