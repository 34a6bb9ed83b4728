"""A running `Lens` while its bank's versions change."""

import gc
import shutil
import threading
from pathlib import Path

import pytest

from easylens import BankError, BankUnavailableError, InputError, Lens, read_study, scan_study
from easylens.bank.bank import Bank
from easylens.bank.withdrawal_tracker import WithdrawalTracker
from easylens.injection import version_poller
from easylens_indexer.building import index, rebuild
from easylens_indexer.cases import read_cases
from easylens_indexer.options import IndexOptions
from easylens_indexer.updating import remove
from easylens_indexer.versions.maintenance import copy, promote, prune, rollback
from easylens_indexer.versions.publish import publish_version
from qdrant_server import Server, server_bank, wait_until  # noqa: F401
from spots import spot_image, write_cases

SPOT_IMAGES = [spot_image(1, spots=[(0.3, 0.6)])[0]]


@pytest.fixture(autouse=True)
def short_poll_interval(monkeypatch):
    monkeypatch.setattr(version_poller, "POLL_INTERVAL_SECONDS", 0.02)


def remove_first_case(bank, stage=False):
    return remove(bank, case=int(bank.open_snapshot().read_group("ledger")["case"][0]), stage=stage)


def test_lens_switches_version_between_studies_unless_pinned(bank):
    with Lens.open(bank.location) as lens, Lens.open(bank.location, version=1) as pinned:
        remove_first_case(bank, stage=True)
        lens.refresh()
        study = lens.scan(SPOT_IMAGES * 2)
        assert next(study).bank_version == 1
        promote(bank)
        wait_until(lambda: lens.version == 2, "the new version", 30)
        assert [next(scans).bank_version for scans in (study, lens.scan(SPOT_IMAGES), pinned.scan(SPOT_IMAGES))] == [
            1,
            2,
            1,
        ]
        rollback(bank)
        wait_until(lambda: lens.version == 1, "the rollback", 30)


def test_pinned_lens_survives_prune(bank, server_bank):  # noqa: F811
    copy(bank, server_bank)
    with Bank.open(server_bank) as remote, Lens.open(server_bank).pin() as lens:
        (before,) = lens.scan(SPOT_IMAGES)
        remove_first_case(remote)
        assert prune(remote, keep=0, grace=3).removed == (1,)
        (after,) = lens.scan(SPOT_IMAGES)
        assert (after.bank_version, after.peak, after.score) == (1, before.peak, pytest.approx(before.score, abs=1e-3))


def test_outage_fails_database_lookups_but_not_cached_lookups(bank, tmp_path):
    with Server(tmp_path / "server") as server:
        copy(bank, url := f"{server.url}/bank")
        database, cached = Lens.open(url), Lens.open(url, lookup="cached", restart_from=tmp_path / "restart")
        assert next(database.scan(SPOT_IMAGES)).flagged
    with database, cached, Lens.open(url, lookup="cached", restart_from=tmp_path / "restart") as restarted:
        with pytest.raises(BankUnavailableError):
            next(database.scan(SPOT_IMAGES))
        assert next(cached.scan(SPOT_IMAGES)) == next(restarted.scan(SPOT_IMAGES))
        with server, Bank.open(url) as remote:
            remove_first_case(remote)
            wait_until(lambda: restarted.version == database.version == 2, "the nodes to follow again", 60)


def test_lens_retains_observed_withdrawals(bank, tmp_path):
    shutil.copytree(bank.location, tmp_path / "backup")
    remove(bank, patient="P0-3")
    with Lens.open(bank.location, restart_from=tmp_path / "restart", lookup="cached") as lens:
        publish_version(bank, "remove", lambda base, state: None, withdraw_patients=[7])
        lens.refresh()
        assert 7 in Bank.open(tmp_path / "restart").read_state().withdrawn_patients

        Path(bank.location).rename(tmp_path / "lost")
        (tmp_path / "backup").rename(bank.location)
        with pytest.raises(BankError, match="lost a withdrawal"):
            lens.refresh()
        assert lens.version == 2


@pytest.mark.parametrize("store", ["directory", "server"])
def test_similar_cases_exclude_patient_immediately_after_withdrawal(request, bank, tmp_path, monkeypatch, store):
    monkeypatch.setattr(version_poller, "POLL_INTERVAL_SECONDS", 3600)
    location = request.getfixturevalue("server_bank") if store == "server" else tmp_path / "shared"
    copy(bank, location)
    SPOT_IMAGES[0].save(tmp_path / "spot.png")
    database, cached = Lens.open(location), Lens.open(location, lookup="cached")
    lenses, encoder = [database, cached, cached.held(), Lens.open(location, version=1)], database.encoder()

    def list_similar_cases(lens):
        (finding,) = scan_study(lens, read_study(tmp_path / "spot.png"), encoder, candidates=0, similar=3).findings
        return [similar.case for similar in finding.similar]

    nearest_id = list_similar_cases(database)[0]
    cases = read_cases(write_cases(tmp_path, 40))
    with Bank.open(location) as shared:
        remove(shared, patient=next(case.patient for case in cases if f"{case.id:016x}" == nearest_id))
    for lens in lenses:
        case_ids = list_similar_cases(lens)
        assert (lens.version, len(case_ids), nearest_id in case_ids) == (1, 6, False)
    for lens in lenses:
        lens.close()


def test_withdrawal_tracker_survives_outage_and_older_backup(bank, tmp_path):
    shutil.copytree(bank.location, tmp_path / "backup")
    tracker, columns = WithdrawalTracker(bank.location), bank.open_snapshot().read_columns("lesions")
    remove(bank, patient="P0-3")
    tracker.refresh()
    withdrawn_mask = tracker.get_withdrawn_mask(columns).tolist()
    assert 0 < sum(withdrawn_mask) < len(withdrawn_mask)
    shutil.rmtree(bank.location)
    tracker.refresh()
    (tmp_path / "backup").rename(bank.location)
    assert not tracker.read_state().withdrawn_patients
    assert tracker.get_withdrawn_mask(columns).tolist() == withdrawn_mask


def test_garbage_collected_lens_stops_polling(bank):
    before = set(threading.enumerate())
    lens = Lens.open(bank.location)
    (thread,) = {thread for thread in threading.enumerate() if thread.name == "easylens-version-poller"} - before
    del lens
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.parametrize("setting", [{"lookup": "fast"}, {"preset": "loud"}, {"strenght": 1}, {"strength": -1}])
def test_lens_open_rejects_invalid_setting(bank, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Lens.open(bank.location, **setting)


def test_lens_scans_after_rebuild_with_deeper_layers(source, tmp_path):
    cases = read_cases(write_cases(tmp_path / "cases", 12))
    index(tmp_path / "bank", cases, source, options=IndexOptions(score_layers=(1,), copies=False))
    with Bank.open(tmp_path / "bank") as bank, Lens.open(tmp_path / "bank") as lens:
        assert next(lens.scan(SPOT_IMAGES)).bank_version == 1
        rebuild(bank, cases, source, options=IndexOptions(score_layers=(3,)))
        lens.refresh()
        with Lens.open(tmp_path / "bank") as reopened:
            scan, expected = next(lens.scan(SPOT_IMAGES)), next(reopened.scan(SPOT_IMAGES))
    assert (scan.bank_version, scan.peak, scan.score) == (2, expected.peak, expected.score)
