"""`easylens serve` with the real SmolVLM-256M and a bank of phantoms: on a Qdrant server, if `qdrant` is on PATH."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import combinations

import pytest
import torch

import qdrant_server
from easylens.bank.bank import Bank
from easylens.devices import has_bfloat16
from easylens.loading import ModelSource
from easylens_cli.phantoms import generate_phantom_slice, write_phantoms
from easylens_indexer.building import index
from easylens_indexer.cases import read_cases
from easylens_indexer.options import IndexOptions
from easylens_indexer.updating import add
from easylens_indexer.versions.maintenance import rollback
from load import generate_load, get_version_sequence
from parity import Reference, extract_regions, get_first_token_logprobs
from qdrant_server import wait_until
from servers import SINGLE_VIEW_FLAGS, SMOLVLM, start_lens_server, start_vllm_server

pytestmark = pytest.mark.smolvlm

# Wider than the tiny models' in parity.py, since rounding errors accumulate over a real model's blocks.
LOGPROB_TOLERANCE = 5e-3
DTYPE = "bfloat16" if has_bfloat16(torch.device("cpu")) else "float32"  # emulated bfloat16 is many times slower
MODEL_FLAGS = ("--dtype", DTYPE, *SINGLE_VIEW_FLAGS)
NODULE, OTHER_NODULE, HEALTHY = (
    generate_phantom_slice(seed, nodule).image.convert("RGB")
    for seed, nodule in ((1_000_001, True), (1_000_002, True), (1_000_003, False))
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("smolvlm")


@pytest.fixture(scope="module")
def qdrant(directory):
    if not shutil.which("qdrant"):
        yield None
        return
    with qdrant_server.Server(directory / "qdrant") as server:
        yield server


@pytest.fixture(scope="module")
def bank(directory, qdrant):
    location = f"{qdrant.url}/phantoms" if qdrant else str(directory / "bank")
    cases = read_cases(write_phantoms(directory / "cases", range(48)))
    index(location, cases, ModelSource(SMOLVLM, "cpu"), options=IndexOptions(score_layers=(2,), copies=False))
    return location


@pytest.fixture(scope="module")
def stock_answers(directory, request):
    """The answers of a server that has the plugin installed but not enabled."""
    with closing(start_vllm_server(SMOLVLM, directory / "stock.log", *MODEL_FLAGS)) as server:
        request.getfixturevalue("bank")  # built while the server starts
        server.wait_until_ready()
        assert not any(name.startswith("easylens") for name in server.fetch_metrics())
        return {
            "nodule": server.ask_question(NODULE, max_tokens=3, uncached=True),
            "healthy": server.ask_question(HEALTHY, max_tokens=3, uncached=True),
        }


@pytest.fixture(scope="module")
def server(stock_answers, bank, directory):
    with start_lens_server(bank, directory / "lens.log", *MODEL_FLAGS) as server:
        yield server


def compute_yes_log_odds(answer):
    logprobs = dict(answer.logprobs[0])
    return logprobs[" Yes"] - logprobs[" No"]


def test_lens_changes_answer_for_flagged_image(server, stock_answers):
    answer = server.ask_question(NODULE, max_tokens=3, uncached=True)
    assert answer.statuses == ["flagged"]
    assert answer.report["images"][0]["cued"] == ["lung nodule"]
    assert compute_yes_log_odds(answer) > max(compute_yes_log_odds(stock_answers["nodule"]), 0) + 0.5


def test_unflagged_image_logprobs_equal_stock_vllm(server, stock_answers):
    answer = server.ask_question(HEALTHY, max_tokens=3, uncached=True)
    assert answer.statuses == ["not_flagged"]
    assert answer.logprobs == stock_answers["healthy"].logprobs
    assert stock_answers["healthy"].report is None


def test_disabled_lens_logprobs_equal_stock_vllm(server, stock_answers):
    answer = server.ask_question(NODULE, max_tokens=3, uncached=True, enabled=False)
    assert answer.logprobs == stock_answers["nodule"].logprobs


def test_server_regions_equal_transformers_path(server, bank):
    reference = Reference(bank, None)
    for image in (NODULE, OTHER_NODULE, HEALTHY):
        _, expected_scans = reference.ask_question(image, tiles=False)
        assert extract_regions(server.ask_question(image).report["images"]) == extract_regions(expected_scans)


def test_mixed_presets_in_one_batch_match_library(bank, directory):
    """In float32: bfloat16's rounding moves this model's logprobs by more than the presets differ."""
    option_sets = [{"preset": "report"}, {"preset": "count"}, {"cue": False}, {"enabled": False}]
    server = start_lens_server(bank, directory / "float32.log", "--dtype", "float32", *SINGLE_VIEW_FLAGS)
    with closing(server):
        reference = Reference(bank)
        expected_results = [
            reference.ask_question(NODULE, tiles=False, **options) for options in (*option_sets[:-1], {"strength": 0})
        ]
        server.wait_until_ready()
        # The first request occupies the engine, so the others are batched into one step.
        with ThreadPoolExecutor(len(option_sets) + 1) as executor:
            executor.submit(server.ask_question, OTHER_NODULE, HEALTHY)
            batched_answers = list(executor.map(lambda options: server.ask_question(NODULE, **options), option_sets))
        assert server.fetch_metrics()["vllm:iteration_tokens_total_count"] <= len(option_sets), (
            "No two requests shared an engine step."
        )
    for (logprobs, _), (second_logprobs, _) in combinations(expected_results, 2):
        assert logprobs != pytest.approx(second_logprobs, abs=2 * LOGPROB_TOLERANCE), (
            "The test couldn't detect a swap of these two results."
        )
    for answer, (logprobs, _) in zip(batched_answers, expected_results, strict=True):
        assert get_first_token_logprobs(answer) == pytest.approx(logprobs, abs=LOGPROB_TOLERANCE)
    assert [extract_regions(answer.report["images"]) for answer in batched_answers] == [
        *(extract_regions(scans) for _, scans in expected_results[:-1]),
        [],
    ]
    assert [[image["cued"] for image in answer.report["images"]] for answer in batched_answers] == [
        [["lung nodule"]],
        [["lung nodule"]],
        [[]],
        [],
    ]


def test_server_follows_update_and_rollback_under_load(server, bank, directory):
    new_cases = read_cases(write_phantoms(directory / "more", range(48, 51)))
    with Bank.open(bank) as open_bank, generate_load([server], NODULE) as (reports,):
        wait_until(lambda: reports, "an answer")
        add(open_bank, new_cases, ModelSource(SMOLVLM, "cpu"))
        wait_until(lambda: reports[-1]["bank_version"] == 2, "version 2")
        rollback_version = rollback(open_bank).number
        wait_until(lambda: reports[-1]["bank_version"] == rollback_version, "the rollback")
    assert get_version_sequence(reports) == [1, 2, rollback_version]
    scores = {report["bank_version"]: report["images"][0]["score"] for report in reports}
    assert scores[2] != scores[1] == pytest.approx(scores[rollback_version])


def test_cached_server_answers_after_bank_stops(server, qdrant):
    qdrant_server.find_qdrant_binary()
    qdrant.kill()
    wait_until(lambda: server.fetch_metrics()["easylens_bank_contact_age_seconds"] > 3, "the outage to show")
    assert server.ask_question(OTHER_NODULE, preset="select").statuses == ["flagged"]
