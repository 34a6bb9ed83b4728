"""The identity of one export, and its relation to the earlier export that it supersedes."""

from dataclasses import dataclass

from pydicom.uid import UID, generate_uid

from easylens.export.contents import compute_result_fingerprint
from easylens.results.study_scan import StudyScan


@dataclass(frozen=True)
class ReportReference:
    """The SR of an earlier export of the same series. Review directories store these fields by name."""

    series_uid: str
    instance_uid: str
    revision_number: int  # from 1


@dataclass(frozen=True)
class Revision:
    """One export of a study. Review directories store these fields by name."""

    fingerprint: str  # from `compute_result_fingerprint`
    predecessor: ReportReference | None

    @classmethod
    def from_result(cls, result: StudyScan, predecessor: ReportReference | None = None) -> Revision:
        return cls(compute_result_fingerprint(result), predecessor)

    @property
    def number(self) -> int:
        return self.predecessor.revision_number + 1 if self.predecessor else 1

    @property
    def digest(self) -> str:
        """The entropy of every UID. With the predecessor in it, returning to an earlier result is a new revision."""
        return self.fingerprint + (self.predecessor.instance_uid if self.predecessor else "")

    @property
    def report_reference(self) -> ReportReference:
        return ReportReference(self.derive_uid("series", "SR"), self.derive_uid("instance", "SR"), self.number)

    def derive_uid(self, *purpose: object) -> UID:
        """Return the UID that this revision always has for `purpose`."""
        return generate_uid(entropy_srcs=[self.digest, repr(purpose)])

    def derive_successor(self, result: StudyScan) -> Revision:
        """Return the revision that exports `result` after this one, which is this one if nothing has changed."""
        successor = Revision.from_result(result, self.report_reference)
        return self if successor.fingerprint == self.fingerprint else successor
