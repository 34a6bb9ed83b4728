"""Two servers on one bank on a real Qdrant server, with real CT. One caches the bank, and one queries it.

EASYLENS_LUNG_BANK may name a SmolVLM-256M bank of lidc/bank.csv, to save building a smaller one.
"""

import os
import signal
import time
from contextlib import closing
from pathlib import Path

import openai
import pytest
from PIL import Image

import qdrant_server
from easylens.bank.bank import Bank
from easylens.loading import ModelSource
from easylens.serving.client import study_request
from easylens_indexer.building import index
from easylens_indexer.cases import read_cases
from easylens_indexer.updating import add
from easylens_indexer.versions.maintenance import copy
from load import generate_load, get_version_sequence
from parity import extract_regions
from qdrant_server import wait_until
from servers import QUESTION, SINGLE_VIEW_FLAGS, SMOLVLM, build_messages, start_lens_server

DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason=f"The real scans are not in {DATA_DIRECTORY}.")


def write_case_subset(name, rows, directory):
    """Write the `rows` of the cases file `name` to `directory`. Return the new file's path and its images."""
    header, *lines = (DATA_DIRECTORY / "lidc" / name).read_text().splitlines()
    directory.mkdir()
    for subdirectory in DATA_DIRECTORY.glob("lidc/*/"):
        (directory / subdirectory.name).symlink_to(subdirectory)
    (directory / name).write_text("\n".join([header, *lines[rows]]))
    column = header.split(",").index("image")
    return directory / name, [Image.open(directory / line.split(",")[column]).convert("RGB") for line in lines[rows]]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def qdrant(directory):
    with qdrant_server.Server(directory / "qdrant") as server:
        yield server


@pytest.fixture(scope="module")
def bank(qdrant, directory):
    location = f"{qdrant.url}/lung"
    if prebuilt_bank := os.environ.get("EASYLENS_LUNG_BANK"):
        copy(prebuilt_bank, location)
    else:
        cases = read_cases(write_case_subset("bank.csv", slice(150), directory / "bank")[0], window="lung")
        index(location, cases, ModelSource(SMOLVLM, "cpu"), window="lung")
    return location


@pytest.fixture(scope="module")
def servers(bank, directory):
    cached = start_lens_server(bank, directory / "cached.log", "--dtype", "bfloat16", *SINGLE_VIEW_FLAGS)
    lookup = ("--lookup", "database", "--lookup-timeout", "15")
    database = start_lens_server(bank, directory / "database.log", "--dtype", "bfloat16", *SINGLE_VIEW_FLAGS, *lookup)
    with closing(database), cached:
        database.wait_until_ready()
        yield cached, database


@pytest.fixture(scope="module")
def slices(directory):
    return write_case_subset("test.csv", slice(0, 48, 8), directory / "asked")[1]


@pytest.fixture(scope="module")
def flagged_image(servers, slices):
    return next(image for image in slices if servers[0].ask_question(image).statuses == ["flagged"])


def test_cached_and_database_lookups_agree_on_real_slices(servers, slices):
    statuses = []
    for image in slices:
        cached, database = (server.ask_question(image, max_tokens=2) for server in servers)
        assert extract_regions(cached.report["images"]) == extract_regions(database.report["images"])
        assert cached.text == database.text
        statuses += cached.statuses
        print(cached.statuses, cached.text)
    assert "flagged" in statuses
    assert "foreign" not in statuses


def test_study_request_sends_dicom_series_in_bank_window(servers):
    client = servers[0].client
    request = study_request(client, DATA_DIRECTORY / "formats/lidc-0001/ct", QUESTION, slices=[13, 0])
    images = client.chat.completions.create(**request, max_tokens=2).easylens["images"]
    print([(image["status"], image["cued"]) for image in images])
    assert [image["study_size"] for image in images] == [26, 26]
    assert "foreign" not in [image["status"] for image in images]


def test_servers_follow_new_bank_version(servers, bank, flagged_image, directory):
    cases = read_cases(write_case_subset("test.csv", slice(200, 203), directory / "more")[0], window="lung")
    old_version = servers[0].fetch_bank_version()
    with Bank.open(bank) as open_bank, generate_load(servers, flagged_image) as reports:
        wait_until(lambda: all(reports), "answers")
        new_version = add(open_bank, cases, ModelSource(SMOLVLM, "cpu")).version.number
        start_time = time.monotonic()
        wait_until(lambda: all(server.fetch_bank_version() == new_version for server in servers), "both servers")
        print(f"Both servers had the new version after {time.monotonic() - start_time:.1f} s.")
        wait_until(
            lambda: all(server_reports[-1]["bank_version"] == new_version for server_reports in reports),
            "answers from the new version",
        )
    assert [get_version_sequence(server_reports) for server_reports in reports] == [[old_version, new_version]] * 2


def test_unresponsive_bank_fails_only_database_lookups_and_caches_no_failure(servers, qdrant, flagged_image):
    cached, database = servers
    qdrant.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(openai.APIError, match="could not examine"):
            list(
                database.client.chat.completions.create(
                    model=database.model,
                    messages=build_messages(flagged_image),
                    max_tokens=1,
                    stream=True,
                    extra_body={"easylens": {"preset": "count"}},
                )
            )
        with pytest.raises(openai.InternalServerError, match="didn't answer") as error:
            database.ask_question(flagged_image, preset="count")
        assert error.value.status_code == 503
        plain = database.ask_question(flagged_image, enabled=False, uncached=True)
        lens_answer = cached.ask_question(flagged_image, preset="count", uncached=True)
    finally:
        qdrant.process.send_signal(signal.SIGCONT)
    wait_until(lambda: database.fetch_metrics()["easylens_bank_contact_age_seconds"] < 2, "the bank")
    recovered = database.ask_question(flagged_image, preset="count", uncached=True)
    assert extract_regions(recovered.report["images"]) == extract_regions(lens_answer.report["images"])
    assert recovered.logprobs != plain.logprobs


def test_stopped_bank_fails_only_database_lookups(servers, qdrant, flagged_image):
    cached, database = servers
    qdrant.kill()
    assert cached.ask_question(flagged_image, preset="select").statuses == ["flagged"]
    with pytest.raises(openai.InternalServerError, match="could not examine"):
        database.ask_question(flagged_image, preset="select")
    assert database.ask_question(flagged_image, enabled=False).text
    assert database.fetch_metrics()["easylens_failures_total"] >= 1
