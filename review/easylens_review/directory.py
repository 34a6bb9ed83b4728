"""The review directory: one JSON record per study, and the cases file that is derived from the records."""

import logging
from itertools import count
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from pydantic import ValidationError

from easylens.errors import InputError
from easylens.private_files import write_private_file
from easylens.temporary_directories import remove_abandoned_directories
from easylens_review.cases_file import format_cases_csv
from easylens_review.decisions import StudyRecord

logger = logging.getLogger("easylens")


class ReviewDirectory:
    """A review directory, locked to one process. It is not thread-safe: callers serialize `save_record`."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.cases_path = self.path / "cases.csv"
        self._records_directory = self.path / "decisions"
        if self.cases_path.exists() and not self._records_directory.is_dir():
            raise InputError(
                f"{self.cases_path} wasn't written by a review, and would be overwritten. Pass another --out."
            )
        self.path.mkdir(0o750, parents=True, exist_ok=True)
        self._records_directory.mkdir(0o750, exist_ok=True)
        self._lock = FileLock(self._records_directory / "lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another review is using {path}. Stop it, or pass another --out.") from None
        try:
            for directory in (self.path, *self.path.glob("*/")):
                remove_abandoned_directories(directory)
            records = map(_read_record, self._records_directory.glob("*.json"))
            self.records = {record.case_id: record for record in records}
            self._last_written_csv = format_cases_csv(self.records.values())
            self._write_cases_file(self._last_written_csv)
        except BaseException:
            self.close()
            raise

    def save_record(self, record: StudyRecord) -> None:
        """Write `record`, then the cases file. After a crash between the two, the next start regenerates the latter."""
        write_private_text(self._records_directory / f"{record.case_id:016x}.json", record.model_dump_json())
        self.records = self.records | {record.case_id: record}  # a new dict, since other threads iterate over the old
        self._write_cases_file(format_cases_csv(self.records.values()))

    def _write_cases_file(self, csv_text: str) -> None:
        """Write the cases file. One that was modified outside this review is renamed, not overwritten."""
        existing_content = self.cases_path.read_bytes() if self.cases_path.exists() else None
        if existing_content not in (None, self._last_written_csv.encode(), csv_text.encode()):
            backup_paths = (self.path / f"cases-{number}.csv" for number in count(1))
            backup_path = next(path for path in backup_paths if not path.exists())
            self.cases_path.rename(backup_path)
            logger.warning(
                "%s differed from the stored decisions. Renamed it to %s.", self.cases_path, backup_path.name
            )
        if existing_content != csv_text.encode():
            write_private_text(self.cases_path, csv_text)
        self._last_written_csv = csv_text

    def close(self) -> None:
        self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()


def write_private_text(path: Path, text: str) -> None:
    with write_private_file(path) as temporary_path:
        temporary_path.write_bytes(text.encode())


def _read_record(path: Path) -> StudyRecord:
    try:
        return StudyRecord.model_validate_json(path.read_bytes())
    except ValidationError:
        raise InputError(f"{path} is damaged. Restore it, or move it elsewhere to review that study again.") from None
