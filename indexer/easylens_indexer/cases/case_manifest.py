"""The case manifest: the hashes of a bank version's cases and patients. It is stored as the group "ledger"."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from easylens.bank.schema import State
from easylens.bank.snapshot import Snapshot
from easylens_indexer.cases import Case
from easylens_indexer.cases.patients import compute_patient_hashes, hash_patient


class ManifestEntry(NamedTuple):
    """A case with its salted patient hash."""

    case: Case
    patient: int  # the case id, if the case has no patient id

    @property
    def signature(self) -> tuple[int, int, int]:
        """The stored (case id, patient hash, labels hash). A different signature for one case id is a correction."""
        return self.case.id, self.patient, self.case.labels_hash

    @property
    def holdout_group(self) -> int:
        """The key shared by cases that must be held out together: the patient or, without an id, the DICOM study."""
        return self.case.study_uid_hash if self.case.study_uid_hash and not self.case.patient else self.patient

    def is_withdrawn(self, state: State) -> bool:
        """Return whether the case or its patient has been withdrawn."""
        is_patient_withdrawn = not self.compute_patient_hashes(state.salt).isdisjoint(state.withdrawn_patients)
        return is_patient_withdrawn or self.case.id in state.withdrawn_cases

    def compute_patient_hashes(self, salt: str) -> set[int]:
        """Return every hash under which a bank may have stored this patient."""
        return compute_patient_hashes(salt, self.case.patient) if self.case.patient else {self.patient}


def build_manifest_entries(cases: Iterable[Case], salt: str) -> list[ManifestEntry]:
    """Return one entry per case, sorted by case id so that results don't depend on the input order."""
    cases = sorted(cases, key=lambda case: case.id)
    patient_ids = list({case.patient for case in cases if case.patient})
    with ThreadPoolExecutor(4) as pool:
        hashes = dict(zip(patient_ids, pool.map(partial(hash_patient, salt), patient_ids), strict=True))
    return [ManifestEntry(case, hashes[case.patient] if case.patient else case.id) for case in cases]


def read_case_signatures(snapshot: Snapshot) -> set[tuple[int, int, int]]:
    """Return the `ManifestEntry.signature` of each case in a version."""
    manifest = snapshot.read_group("ledger")
    columns = (manifest[column].tolist() for column in ("case", "patient", "labels"))
    return set(zip(*columns, strict=True))


def find_overlapping_cases(snapshot: Snapshot, cases: Sequence[Case]) -> list[Case]:
    """Return the `cases` whose patient, or any of whose images, was used to build the version."""
    manifest = snapshot.read_group("ledger")
    stored_patients = {*manifest["patient"].tolist(), *manifest["trace_patient"].tolist()}
    stored_ids = {
        *manifest["case"].tolist(),
        *manifest["trace_case"].tolist(),
        *snapshot.read_group("images")["image"].tolist(),
    }
    salt = snapshot.state.salt
    overlapping_ids = {
        entry.case.id
        for entry in build_manifest_entries(cases, salt)
        if stored_patients & entry.compute_patient_hashes(salt) or stored_ids & {entry.case.id, *entry.case.image_ids}
    }
    return [case for case in cases if case.id in overlapping_ids]
