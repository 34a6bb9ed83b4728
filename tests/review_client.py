"""An API client that behaves like the review page, and an in-process review server for it."""

import time
from contextlib import ExitStack
from copy import replace
from threading import Thread

import httpx

from easylens.bank.bank import Bank
from easylens.lens import Lens
from easylens_indexer.cases import read_cases
from easylens_review.directory import ReviewDirectory
from easylens_review.priors import PriorScans
from easylens_review.scanner import VersionScanner
from easylens_review.server import ReviewServer
from easylens_review.session import ReviewSession
from easylens_review.worklist import Worklist
from spot_studies import WINDOW


class ReviewClient:
    """A client whose `http` has the review API as its base URL. With `wait`, construction waits for every scan."""

    def __init__(self, http, wait=True):
        self.http = http
        session = self.poll_until(
            "session", lambda view: not wait or {study["state"] for study in view["studies"]} <= {"ready", "failed"}
        )
        self.studies = session["studies"]

    def get(self, path, **query):
        response = self.http.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def post(self, path, status=200, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()

    def poll_until(self, path, predicate):
        for _ in range(3000):
            if predicate(value := self.get(path)):
                return value
            time.sleep(0.05)
        raise TimeoutError(value)

    def get_reading(self, study=0):
        return self.get(f"studies/{study}/reading")

    def post_edit(self, action, study=0, status=200, **fields):
        revision = self.get_reading(study)["revision"]
        return self.post(f"studies/{study}/edits", status, revision=revision, edit={"action": action, **fields})

    def find_finding_id(self, slice_index, study=0):
        return next(
            item["id"]
            for item in self.get_reading(study)["items"]
            if item["kind"] == "finding" and abs(item["slice"] - slice_index) <= 1
        )

    def stage_version(self):
        self.post("stage")
        return self.poll_until("session", lambda view: view["teaching"]["state"] != "running")["teaching"]


class FixedSimilarCasesScanner(VersionScanner):
    """Replaces each finding's similar cases with `fixed_similar_cases`, if there are any."""

    fixed_similar_cases = ()

    def scan_study(self, study, version, progress):
        result = super().scan_study(study, version, progress)
        return replace(
            result,
            findings=[
                replace(finding, similar=self.fixed_similar_cases or finding.similar) for finding in result.findings
            ],
        )


class InProcessReview(ReviewClient):
    """A client with its own review server, which runs in a thread of this process."""

    def __init__(
        self,
        bank,
        source,
        output_directory,
        studies,
        cases=(),
        held_out=None,
        export=None,
        similar=(),
        window=WINDOW,
        wait=True,
        priors=None,
    ):
        self._stack = stack = ExitStack()
        self.bank = stack.enter_context(Bank.open(bank))
        self.directory = stack.enter_context(ReviewDirectory(output_directory))

        def open_lens(version):
            return Lens.open(bank, version=version, lookup="cached").pin()

        scanner = FixedSimilarCasesScanner(self.bank, open_lens, source, window, 2, 2)
        scanner.fixed_similar_cases = tuple(similar)
        session = stack.enter_context(
            ReviewSession(Worklist(list(map(str, studies)), None, self.directory, scanner), cases, held_out)
        )
        server = stack.enter_context(ReviewServer())
        thread = Thread(
            target=server.run, args=(session, export, PriorScans(session.worklist, priors or {})), daemon=True
        )
        thread.start()
        stack.callback(thread.join)
        stack.callback(server.stop)
        self.url = server.url
        super().__init__(
            stack.enter_context(httpx.Client(base_url=f"{self.url}api", timeout=120, trust_env=False)), wait
        )

    def load_labels(self):
        """Return the labels of the only study in the cases file."""
        (case,) = read_cases(self.directory.cases_path, window=WINDOW)
        return case.load()[1]

    def close(self):
        self._stack.close()
