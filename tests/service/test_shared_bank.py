"""Two real nodes on one real Qdrant server."""

from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event

import pytest

from easylens_cli.main import main
from qdrant_server import reserve_bank_url, wait_until
from service_nodes import Node, zip_directory
from spot_studies import WINDOW, write_series
from spots import write_cases


def run_command(*arguments):
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, arguments)))


@pytest.mark.slow
def test_two_nodes_pick_up_an_add_under_load(tiny_bank, tmp_path):
    upload, stopping = zip_directory(write_series(tmp_path / "ct")), Event()
    all_versions = [[], []]

    def send_studies(node, versions):
        while not stopping.wait(0.5):
            job = node.scan_upload(upload, window=WINDOW)
            assert job["state"] == "succeeded", job["error"]
            assert job["result"]["status"] == "flagged"
            versions.append(job["result"]["bank_version"])

    with reserve_bank_url() as bank_url:
        run_command("copy", tiny_bank(), bank_url)
        with (
            Node(bank_url, tmp_path / "cached", "--lookup", "cached") as cached_node,
            Node(bank_url, tmp_path / "database", "--lookup", "database") as database_node,
            ThreadPoolExecutor() as executor,
        ):
            cached_node.wait_until_ready()
            database_node.wait_until_ready()
            clients = [
                executor.submit(send_studies, node, versions)
                for node, versions in zip((cached_node, database_node), all_versions, strict=True)
            ]

            def wait_for_version(number):
                wait_until(
                    lambda: all(number in versions for versions in all_versions) or any(map(Future.done, clients)),
                    f"version {number}",
                )

            try:
                wait_for_version(1)
                run_command("add", write_cases(tmp_path / "more", 3, seed=5), "--bank", bank_url)
                wait_for_version(2)
            finally:
                stopping.set()
            for client in clients:
                client.result()
    for versions in all_versions:
        assert (versions, set(versions)) == (sorted(versions), {1, 2})
