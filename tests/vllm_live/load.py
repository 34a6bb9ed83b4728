"""Background requests to servers while their bank changes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby
from threading import Event


@contextmanager
def generate_load(servers, image):
    """Yield, for each server, a growing list of its responses' reports. A failed request fails the test."""
    stop_event, reports_per_server = Event(), [[] for _ in servers]

    def send_requests(server, reports):
        while not stop_event.wait(0.2):
            reports.append(server.ask_question(image).report)

    with ThreadPoolExecutor(len(servers)) as executor:
        futures = [executor.submit(send_requests, *pair) for pair in zip(servers, reports_per_server, strict=True)]
        try:
            yield reports_per_server
        finally:
            stop_event.set()
        for future in futures:
            future.result()


def get_version_sequence(reports):
    """Return the reports' bank versions without consecutive repeats. Assert that no image has a stale version."""
    assert all(image["bank_version"] == report["bank_version"] for report in reports for image in report["images"])
    return [version for version, _ in groupby(report["bank_version"] for report in reports)]
