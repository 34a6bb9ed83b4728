"""The routes and the queue, in this process, with a stub in a real worker process."""

import logging
from contextlib import closing, contextmanager
from http import HTTPStatus

import pytest
from fastapi.testclient import TestClient
from pydicom import dcmread

from easylens.errors import InputError
from easylens.serving.options import ServerOptions
from easylens.worker_process import WorkerCrashError, WorkerProcess
from easylens_service.access import check_bind_address
from easylens_service.config import ServiceConfig
from easylens_service.job_queue import JobQueue
from easylens_service.jobs import Job
from easylens_service.runner import StudyService
from easylens_service.scan_only import create_scan_only_app
from qdrant_server import wait_until
from service_nodes import API_KEY, NIFTI_PREFIX, StubWorker, build_stow_request
from spot_studies import write_series

STOW_PATH = "/v1/dicom-web/studies"
MHA_HEADER = b"ObjectType = Image\nNDims = 3\n"


def build_config(directory, **settings):
    return ServiceConfig(lens=ServerOptions(bank="unused"), data_directory=directory / "data", **settings)


@contextmanager
def open_client(directory, api_keys=(API_KEY,), **settings):
    """Yield a client of a service that has no worker unless `worker_count` is given, so that jobs stay queued."""
    with closing(StudyService(build_config(directory, **{"worker_count": 0} | settings), StubWorker)) as service:
        service.start()
        headers = {"Authorization": f"Bearer {API_KEY}"}
        with TestClient(create_scan_only_app(service, api_keys), "http://127.0.0.1", headers=headers) as client:
            client.queue = service.queue
            yield client


def submit_command(client, command, wait=0):
    return client.post("/v1/studies", content=NIFTI_PREFIX + command.encode(), params={"wait": wait})


def list_stored_files(directory):
    return [path for path in (directory / "data").glob("*/**/*") if path.is_file()]


@pytest.fixture
def instances(tmp_path):
    return [path.read_bytes() for path in sorted(write_series(tmp_path / "ct").iterdir())]


def test_failed_job_affects_no_other_and_logs_no_identifier(tmp_path, caplog):
    with open_client(tmp_path, worker_count=1) as client, caplog.at_level(logging.WARNING):
        job_ids = [submit_command(client, command).json()["id"] for command in ("refuse", "die")]
        response = submit_command(client, "succeed", wait=300)
        errors = [client.get(f"/v1/studies/{job_id}").json()["error"] for job_id in job_ids]
        assert 'easylens_study_failures_total{code="worker_crash"}' in client.get("/metrics").text
        assert client.get(f"/v1/studies/{job_ids[0]}/findings.csv").status_code == HTTPStatus.CONFLICT
    assert (response.status_code, response.json()["result"]["status"]) == (200, "not_flagged")
    assert [error["code"] for error in errors] == ["invalid_input", "worker_crash"]
    assert "signal 9" in caplog.text
    assert "Secret" not in caplog.text


def test_delete_cancels_running_job_and_erases_its_data(tmp_path):
    with open_client(tmp_path, worker_count=1) as client:
        response = submit_command(client, "hang")
        assert response.status_code == HTTPStatus.ACCEPTED
        job_path = response.headers["Location"]
        wait_until(lambda: client.get(job_path, params={"wait": 0.2}).json()["progress"] == 0.5, "progress")
        assert client.delete(job_path).status_code == HTTPStatus.NO_CONTENT
        assert client.get(job_path).status_code == HTTPStatus.NOT_FOUND
        assert not list_stored_files(tmp_path)


def test_worker_process_is_replaced_after_timeout_and_hides_exception_text():
    with closing(WorkerProcess(StubWorker)) as worker:
        with pytest.raises(WorkerCrashError, match="timeout"):
            worker.call("run_command", "hang", timeout_seconds=0.1)
        process_id = worker.call("run_command", "")
        with pytest.raises(InputError):
            worker.call("run_command", "refuse")
        assert worker.call("run_command", "") == process_id
        with pytest.raises(WorkerCrashError, match=r"raised KeyError in run_command\.$"):
            worker.call("run_command", "raise")


def test_job_is_requeued_after_one_crash_of_the_node_and_fails_after_two(tmp_path):
    with open_client(tmp_path) as client:
        job_id = submit_command(client, "hang").json()["id"]
        with pytest.raises(InputError, match="Another node"):
            JobQueue(build_config(tmp_path)).open()
    states = []
    for _ in range(3):
        queue = JobQueue(build_config(tmp_path))
        queue.open()
        states.append((job := queue.get_entry(job_id).job).state)
        if not job.is_finished:
            queue.take_job()
        queue.store.close()
    assert (states, job.error.code) == (["queued", "queued", "failed"], "interrupted")


def test_finished_job_expires_and_queued_job_does_not(tmp_path):
    with open_client(tmp_path, retention_seconds=0) as client:
        _, queued_id = (submit_command(client, "").json()["id"] for _ in range(2))
        client.queue.finish_job(client.queue.take_job(), None)
        wait_until(lambda: len(list_stored_files(tmp_path)) == 2, "the expiry")
        assert [job["id"] for job in client.get("/v1/studies").json()] == [queued_id]
    assert all(path.stat().st_mode & 0o077 == 0 for path in (tmp_path / "data").glob("easylens-*"))


def test_full_queue_refuses_new_studies_but_not_the_rest_of_a_series(tmp_path, instances):
    other_instance = next(write_series(tmp_path / "other").iterdir()).read_bytes()
    with open_client(tmp_path, queue_size=1) as client:
        assert client.post(STOW_PATH, **build_stow_request(instances[:3])).status_code == HTTPStatus.OK
        for response in (submit_command(client, ""), client.post(STOW_PATH, **build_stow_request([other_instance]))):
            assert (response.status_code, response.headers["Retry-After"]) == (429, "10")
        assert client.post(STOW_PATH, **build_stow_request(instances[3:])).status_code == HTTPStatus.OK
        assert [job["state"] for job in client.get("/v1/studies").json()] == ["receiving"]


@pytest.mark.parametrize(
    ("arguments", "expected_status"),
    [
        ({"content": NIFTI_PREFIX + bytes(1000)}, 413),
        ({"content": iter([NIFTI_PREFIX, bytes(1000)])}, 413),
        ({"content": b""}, 415),
        ({"files": {"file": NIFTI_PREFIX}}, 415),
        ({"content": b"NRRD0004\ntype: short\nData File: other.raw\n\n"}, 415),
        ({"content": MHA_HEADER + b"ElementDataFile = other.raw\n"}, 415),
        ({"content": MHA_HEADER + b"Comment =\nElementDataFile = LOCAL\nElementDataFile = other.raw\n"}, 415),
        ({"json": {"study_uid": "1.2/../../system"}}, 422),
        ({"json": {"study_uid": ".."}}, 422),
        ({"json": {"study_uid": "1.2", "url": "x"}}, 422),
        ({"content": NIFTI_PREFIX, "params": {"wait": -1}}, 422),
        ({"content": NIFTI_PREFIX, "params": {"window": "nonesuch"}}, 400),
        ({"content": NIFTI_PREFIX, "headers": {"Authorization": "Bearer other"}}, 401),
    ],
)
def test_refused_request_stores_nothing(tmp_path, arguments, expected_status):
    with open_client(tmp_path, max_upload_bytes=1000, queue_size=1, dicomweb_url="unused") as client:
        response = client.post("/v1/studies", **arguments)
        assert response.status_code == response.json()["error"]["code"] == expected_status
        assert not list_stored_files(tmp_path)
        assert submit_command(client, "").status_code == HTTPStatus.ACCEPTED


def test_late_instance_starts_job_with_whole_series(tmp_path, instances):
    with open_client(tmp_path, settle_seconds=0) as client:
        client.post(STOW_PATH, **build_stow_request(instances[:8]))
        first_job = client.queue.take_job().job
        client.post(STOW_PATH, **build_stow_request(instances[6:]))
        second_job = client.queue.take_job().job
        directories = [client.queue.store.get_job_directory(job.id) for job in (first_job, second_job)]
        assert len(client.get("/v1/studies", params={"study_uid": first_job.study_uid}).json()) == 2
    assert [len(list(directory.glob("input/*"))) for directory in directories] == [8, 12]
    assert second_job.received_bytes == sum(map(len, instances))


def test_stow_acknowledges_each_part_and_keeps_only_images(tmp_path, instances):
    report = dcmread(tmp_path / "ct" / "0.dcm")
    report.Modality = "SR"
    report.save_as(tmp_path / "sr.dcm")
    with open_client(tmp_path) as client:
        response = client.post(STOW_PATH, **build_stow_request([(tmp_path / "sr.dcm").read_bytes(), b"text"]))
        assert response.status_code == HTTPStatus.ACCEPTED
        assert [len(response.json()[tag]["Value"]) for tag in ("00081199", "00081198")] == [1, 1]
        request = build_stow_request(instances)
        assert client.post(f"{STOW_PATH}/1.2.3", **request).status_code == HTTPStatus.CONFLICT
        assert client.post(STOW_PATH, **request | {"content": request["content"][:-500]}).status_code == 400
        assert not list_stored_files(tmp_path)


def test_node_without_key_refuses_web_pages(tmp_path):
    with open_client(tmp_path, api_keys=()) as client:
        all_headers = [{}, {"Origin": "http://127.0.0.1:1"}, {"Host": "page.invalid"}]
        assert [client.get("/v1/studies", headers=headers).status_code for headers in all_headers] == [200, 401, 401]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "node.invalid"])
def test_check_bind_address_requires_key_beyond_loopback(host):
    check_bind_address(host, [API_KEY])
    check_bind_address("127.0.0.1", [])
    with pytest.raises(InputError, match="without a key"):
        check_bind_address(host, [])


def test_scan_only_node_documents_its_routes_and_answers_no_question(tmp_path):
    with open_client(tmp_path) as client:
        document = client.get("/openapi.json").json()
        response = client.post(f"/v1/studies/{Job(origin='upload').id}/questions", json={"question": "Where?"})
    assert {"/v1/studies", "/v1/studies/{job_id}/questions", STOW_PATH} <= document["paths"].keys()
    assert "findings" in document["components"]["schemas"]["StudyRecord"]["properties"]
    assert response.status_code == HTTPStatus.NOT_IMPLEMENTED
