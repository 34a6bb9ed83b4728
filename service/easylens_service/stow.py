"""STOW-RS: splitting a multipart body into DICOM files by series, and the response that acknowledges them."""

import re
from collections import defaultdict
from hashlib import sha256
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from easylens.errors import InputError
from easylens.imaging.dicom.series import get_identifier, read_dataset, read_instance
from easylens.imaging.dicom.web_search import UID_PATTERN
from easylens.imaging.files import MAX_FILES, is_dicom, translate_read_errors
from easylens_service.errors import ServiceError

CANNOT_UNDERSTAND = 0xC000  # DICOM's FailureReason
_UID_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")


class StowReceiver:
    """Writes each part of one request to a file in `directory`.

    Args:
        content_type: The request's Content-Type.
        directory: An empty staging directory.
        study_uid: From the URL. Instances of another study fail.
    """

    def __init__(self, content_type: str, directory: Path, study_uid: str | None) -> None:
        media_type, parameters = parse_options_header(content_type)
        if media_type.lower() != b"multipart/related" or not 0 < len(parameters.get(b"boundary", b"")) <= 200:
            message = 'The Content-Type must be multipart/related; type="application/dicom", with a boundary.'
            raise ServiceError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
        self._directory, self._study_uid = directory, study_uid
        self._file: IO[bytes] | None = None
        self._is_complete = False
        self._accepted_items: list[dict[str, Any]] = []
        self._failed_items: list[dict[str, Any]] = []
        self.files_by_series: dict[tuple[str, str], set[Path]] = defaultdict(set)  # by study and series UID
        self._parser = MultipartParser(
            parameters[b"boundary"],
            {
                "on_part_begin": self._begin_part,
                "on_part_data": self._write_part,
                "on_part_end": self._end_part,
                "on_end": self._end_body,
            },
        )

    def write(self, block: bytes) -> None:
        try:
            self._parser.write(block)
        except FormParserError:
            raise InputError("The multipart body is malformed.") from None

    def check_complete(self) -> None:
        if not (self._is_complete and (self._accepted_items or self._failed_items)):
            raise InputError("The multipart body is empty, or ends before its closing boundary.")

    def build_response(self) -> tuple[dict[str, Any], HTTPStatus]:
        """Return the body in DICOM JSON, with ReferencedSOPSequence and FailedSOPSequence, and the status."""
        body = {"00081199": {"vr": "SQ", "Value": self._accepted_items}}
        if not self._failed_items:
            return body, HTTPStatus.OK
        body["00081198"] = {"vr": "SQ", "Value": self._failed_items}
        return body, HTTPStatus.ACCEPTED if self._accepted_items else HTTPStatus.CONFLICT

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _begin_part(self) -> None:
        if len(self._accepted_items) + len(self._failed_items) >= MAX_FILES:
            raise ServiceError(HTTPStatus.CONTENT_TOO_LARGE, f"A request may have up to {MAX_FILES:,} instances.")
        (self._directory / "part").touch(0o600)
        self._file = (self._directory / "part").open("wb")

    def _write_part(self, data: bytes, start: int, end: int) -> None:
        assert self._file
        self._file.write(data[start:end])

    def _end_part(self) -> None:
        """Keep an image. Anything else, such as this node's own SEG or SR coming back, is acknowledged and dropped."""
        self.close()
        path, item = self._directory / "part", {}
        try:
            with translate_read_errors(path), path.open("rb") as stream:
                if not is_dicom(path, stream):
                    raise InputError("The part isn't a DICOM file.")
                header = read_dataset(path, include_pixels=False)
                uids = [get_identifier(header, keyword) for keyword in _UID_KEYWORDS]
                study_uid, series_uid, class_uid, instance_uid = uids
                if not all(re.fullmatch(UID_PATTERN, uid) for uid in uids):
                    raise InputError("The instance lacks a valid UID.")
                item = {
                    "00081150": {"vr": "UI", "Value": [class_uid]},
                    "00081155": {"vr": "UI", "Value": [instance_uid]},
                }
                if self._study_uid not in (None, study_uid):
                    raise InputError("The instance belongs to another study.")
                instance = read_instance(path, header)
        except InputError:
            self._failed_items.append(item | {"00081197": {"vr": "US", "Value": [CANNOT_UNDERSTAND]}})
            return
        self._accepted_items.append(item)
        if instance and not instance.is_auxiliary:
            file_name = f"{sha256(repr(uids).encode()).hexdigest()[:32]}.dcm"  # a repeated instance replaces itself
            self.files_by_series[study_uid, series_uid].add(path.rename(path.with_name(file_name)))

    def _end_body(self) -> None:
        self._is_complete = True
