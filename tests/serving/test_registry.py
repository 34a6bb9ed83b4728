"""The registry's cache keys, bank versions and failures, with the real lens in a tiny vision encoder."""

import shutil
from threading import Event

import pytest
import torch

from easylens import Lens
from easylens.bank.bank import Bank
from easylens.errors import BankUnavailableError, InputError
from easylens.retrieval.tables import DatabaseTable
from easylens.serving.images import PromptImage
from easylens.serving.worker import registry as registry_module
from easylens.serving.worker.registry import RequestState
from easylens_indexer.updating import remove
from spots import spot_image

SPOT_IMAGE = spot_image(900, spots=[(0.3, 0.7)])[0]
HEALTHY_IMAGE = spot_image(901)[0]


def start_request(worker, hashes=("spot",), **options):
    """Return a new request's state, and the cache keys of the images with `hashes`."""
    request = RequestState(worker.registry)
    return request, request.register_images(list(map(PromptImage, hashes)), options)


@pytest.fixture
def bank_copy(tiny_bank, tmp_path):
    return str(shutil.copytree(tiny_bank("llava"), tmp_path / "bank"))


def publish_new_version(location, worker):
    with Bank.open(location) as bank:
        remove(bank, patient="P0-3")
    worker.registry.poller.refresh()


def test_encode_images_matches_library_for_each_request_in_mixed_batch(start_worker, tiny_bank):
    worker = start_worker()
    choices = [(SPOT_IMAGE, {}), (HEALTHY_IMAGE, {}), (SPOT_IMAGE, {"preset": "count", "cue": False})]
    requests = [start_request(worker, [str(id(image))], **options) for image, options in choices]
    images = [image for image, _ in choices]
    features = worker.encode_images([keys[0] for _, keys in requests], images)
    for (image, options), (request, keys), served_features in zip(choices, requests, features, strict=True):
        with Lens.open(tiny_bank("llava"), lookup="cached", **options) as lens, torch.no_grad():
            model, backbone = worker.model, worker.backbone
            with lens.apply(model, backbone.processor) as run:
                (expected,) = backbone.projected(backbone.features(model, backbone.prepare(image)))
        torch.testing.assert_close(served_features, expected, atol=1e-4, rtol=1e-4)
        (scan,) = request.build_report(keys)["images"]
        assert (scan["status"], scan["cued"]) == (run.scans[0].status, [finding.cue for finding in run.scans[0].cued])
    plain_features = worker.encode_images([], images)
    assert [torch.equal(*pair) for pair in zip(features, plain_features, strict=True)] == [False, True, False]


def test_cache_key_depends_on_image_and_edit_parameters(start_worker):
    worker = start_worker()
    (key,) = start_request(worker)[1]
    assert start_request(worker, preset="report", study_size=1, cue=True)[1] == [key]
    changes = [
        {"hashes": ["other"]},
        {"hashes": ["spot", "other"]},
        {"preset": "count"},
        {"study_size": 2},
        {"cue": False},
    ]
    assert all(start_request(worker, **change)[1][0] != key for change in changes)


def test_cache_keys_are_stable_with_fixed_study_size(start_worker):
    worker = start_worker(study_size=8)
    assert start_request(worker, ["a", "b", "c"])[1][:2] == start_request(worker, ["a", "b"])[1]


def test_cache_key_is_stable_when_later_turns_add_images(start_worker):
    worker = start_worker()
    turn_token_ids = worker.backbone.encode("Is there a spot?\nAssistant: Yes\nUser: ")
    request = RequestState(worker.registry)
    keys = request.register_images(
        [PromptImage("a"), PromptImage("b", turn_token_ids), PromptImage("c", turn_token_ids[:3])], {}
    )
    assert keys[:1] == start_request(worker, ["a"])[1]
    worker.encode_images(keys, [SPOT_IMAGE] * 3)
    assert [scan["study_size"] for scan in request.build_report(keys)["images"]] == [1, 2, 2]


def test_build_report_includes_unseen_and_window_verified(start_worker, tiny_bank):
    worker = start_worker(bank=str(tiny_bank("llava", window="lung")))
    request = RequestState(worker.registry)
    keys = request.register_images([PromptImage("a", (), "lung", (200, 100)), PromptImage("a", (), None, (96, 96))], {})
    worker.encode_images(keys, [SPOT_IMAGE] * 2)
    scans = request.build_report(keys)["images"]
    assert [(scan["window_verified"], scan["unseen"]) for scan in scans] == [(True, 0.5), (False, 0)]


@pytest.mark.parametrize(
    ("fault", "expected_message"), [({"window": "-1350:150"}, "window lung"), ({"grid": (32, 32)}, "32x32")]
)
def test_register_images_rejects_other_window_or_grid(start_worker, tiny_bank, fault, expected_message):
    request = RequestState(start_worker(bank=str(tiny_bank("llava", window="lung"))).registry)
    with pytest.raises(InputError, match=expected_message):
        request.register_images([PromptImage("a", **fault)], {})


def test_evicted_entry_gets_new_key_and_outlives_pending_request(start_worker, monkeypatch):
    monkeypatch.setattr(registry_module, "MAX_ENTRY_COUNT", 1)
    worker = start_worker()
    request, keys = start_request(worker)
    start_request(worker, ["other"])
    worker.encode_images(keys, [SPOT_IMAGE])
    assert request.build_report(keys)["images"][0]["flagged"]
    assert start_request(worker)[1] != keys


def test_new_bank_version_applies_only_to_new_requests(start_worker, bank_copy):
    worker = start_worker(bank=bank_copy)
    old_request, old_keys = start_request(worker)
    publish_new_version(bank_copy, worker)
    new_request, new_keys = start_request(worker)
    worker.encode_images(old_keys + new_keys, [SPOT_IMAGE, SPOT_IMAGE])
    reports = old_request.build_report(old_keys), new_request.build_report(new_keys)
    assert [(report["bank_version"], report["images"][0]["bank_version"]) for report in reports] == [(1, 1), (2, 2)]
    del old_request
    assert worker.registry.find_entry(old_keys[0]) is None


def test_registry_stays_on_pinned_or_last_matching_version(start_worker, bank_copy, caplog):
    pinned_worker, mismatched_worker = start_worker(bank=bank_copy, version=1), start_worker(bank=bank_copy)
    mismatched_worker.matches_recipe = False
    publish_new_version(bank_copy, mismatched_worker)
    pinned_worker.registry.poller.refresh()
    assert [
        RequestState(worker.registry).describe_bank()["bank_version"] for worker in (pinned_worker, mismatched_worker)
    ] == [1, 1]
    assert "Staying on version 1" in caplog.text


@pytest.mark.parametrize("fault", ["error", "timeout"])
def test_failed_lookup_is_reported_and_key_is_not_reused(start_worker, monkeypatch, fault):
    worker = start_worker(lookup="database", lookup_timeout=0.05 if fault == "timeout" else 60)
    release_lookup = Event()
    request, keys = start_request(worker)

    def fail_lookup(*arguments):
        release_lookup.wait(60 if fault == "timeout" else 0)
        raise BankUnavailableError("The bank didn't answer.")

    with monkeypatch.context() as patch:
        patch.setattr(DatabaseTable, "find_nearest", fail_lookup)
        patch.setattr(worker.registry.poller, "refresh", lambda: None)
        assert torch.equal(worker.encode_images(keys, [SPOT_IMAGE]), worker.encode_images([], [SPOT_IMAGE]))
        assert "didn't answer" in request.build_report(keys)["failure"]
        with pytest.raises(BankUnavailableError, match="didn't answer"):
            start_request(worker, ["other"])
        release_lookup.set()
    worker.registry.poller.refresh()
    assert start_request(worker)[1] != keys


def test_encode_images_returns_plain_features_on_unexpected_error(start_worker, caplog):
    worker = start_worker()
    worker.editor.embed_tokens = lambda token_ids: 1 / 0
    request, keys = start_request(worker)
    assert torch.equal(worker.encode_images(keys, [SPOT_IMAGE]), worker.encode_images([], [SPOT_IMAGE]))
    assert "ZeroDivisionError" in request.build_report(keys)["failure"]
    assert "division by zero" in caplog.text


def test_build_report_fails_for_image_that_bypassed_lens(start_worker):
    request, keys = start_request(start_worker())
    assert request.build_report([])["failure"] is None
    assert "never" in request.build_report(keys)["failure"]
