"""Whole studies against a bank on a real server."""

import numpy as np
import pytest

from easylens import Lens, read_study, scan_study
from easylens.bank.bank import Bank
from easylens_cli.phantoms import FINDING_NAME, write_phantoms, write_volume
from easylens_indexer.cases import read_cases
from easylens_indexer.updating import add, remove
from easylens_indexer.versions.maintenance import copy, rollback, verify
from qdrant_server import server_bank  # noqa: F401

LOOKUPS = ("database", "cached")


@pytest.fixture(scope="module")
def slab(held_out, tmp_path_factory):
    """The 16 slices around a nodule."""
    phantom, _ = held_out
    center_index = int(phantom.mask.sum((1, 2)).argmax())
    return read_study(
        write_volume(tmp_path_factory.mktemp("slab") / "slab.nii", phantom.voxels[center_index - 8 :][:16])
    )


def scan_slab(lens, study, encoder, progress=None):
    return scan_study(lens, study, encoder, candidates=0, similar=2, progress=progress)


def assert_results_close(actual, expected):
    """Compare to within the rounding of lookups, which may swap findings that nearly tie."""
    assert [item.bank_version for item in actual.scans] == [item.bank_version for item in expected.scans]
    assert [item.score for item in actual.scans] == pytest.approx([item.score for item in expected.scans], abs=0.01)
    finding_lists = (sorted(result.findings, key=lambda item: item.position_mm) for result in (actual, expected))
    for finding, expected_finding in zip(*finding_lists, strict=True):
        assert (finding.name, finding.position_mm) == (expected_finding.name, expected_finding.position_mm)
        assert (finding.score, finding.diameter_mm) == pytest.approx(
            (expected_finding.score, expected_finding.diameter_mm), abs=1e-3
        )
        similarities = ([item.similarity for item in result.similar] for result in (finding, expected_finding))
        np.testing.assert_allclose(*similarities, atol=1e-3)
        assert {item.case for item in finding.similar} & {item.case for item in expected_finding.similar}


def test_scan_study_on_server_matches_directory(study_bank, server_bank, source, encoder, slab, tmp_path):  # noqa: F811
    added, digests = read_cases(write_phantoms(tmp_path, (), studies=[4])), []
    for location in (tmp_path / "bank", server_bank):
        copy(study_bank, location)
        with Bank.open(location) as bank:
            changes = add(bank, added, source), remove(bank, patient="study-0")
            digests.append([change.version.digest for change in changes])
            assert verify(bank) == []
    assert digests[0] == digests[1]

    with Lens.open(tmp_path / "bank") as lens:
        expected = scan_slab(lens, slab, encoder)
    assert expected.second_look == (FINDING_NAME,)
    assert {len(finding.similar) for finding in expected.findings} == {4}
    for lookup in LOOKUPS:
        with Lens.open(server_bank, lookup=lookup) as lens:
            assert_results_close(scan_slab(lens, slab, encoder), expected)


def test_scan_study_uses_one_version_for_both_detectors(
    study_bank,
    study_cases,
    server_bank,  # noqa: F811
    source,
    encoder,
    slab,
    tmp_path,
):
    """The second finding has only slices, so it is detected slice by slice, and the first in 3-D."""
    cases_path = write_phantoms(tmp_path, range(10))
    cases_path.write_text(cases_path.read_text().replace(FINDING_NAME, "spot"))
    copy(study_bank, server_bank)
    with Bank.open(server_bank) as bank:
        old = add(bank, read_cases(cases_path), source).version.number
        new = remove(bank, case=study_cases[0].id).version.number
        with Lens.open(server_bank, version=old, lookup="cached") as lens:
            expected = scan_slab(lens, slab, encoder)
        with Lens.open(server_bank, lookup="cached") as lens:
            later = scan_slab(lens, slab, encoder)
        assert expected.second_look == (FINDING_NAME,) and any(scan.score for scan in expected.scans)
        scores = [
            [finding.score for finding in result.findings if finding.name == FINDING_NAME]
            for result in (expected, later)
        ]
        assert scores[0] != pytest.approx(scores[1], abs=2e-3)

        for lookup in LOOKUPS:
            rollback(bank, old)
            with Lens.open(server_bank, lookup=lookup) as lens:

                def switch_version(done, total, lens=lens):
                    if lens.version == old:
                        rollback(bank, new)
                        lens.refresh()

                assert_results_close(scan_slab(lens, slab, encoder, switch_version), expected)
                assert lens.version == new
