"""Real `--scan-only` nodes on loopback, a stub for their workers, and request bodies."""

import io
import os
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import httpx

from easylens.errors import InputError

API_KEY = "a-key-for-tests"
NIFTI_PREFIX = bytes(344) + b"n+1\0"  # followed by a command, it is an upload for `StubWorker`


class StubWorker:
    """Executes the command at the end of a job's upload, in place of a scan."""

    def __init__(self, config=None):
        pass

    def run_job(self, directory, job, stored_revision, progress):
        progress(1, 2)
        self.run_command((directory / job.upload_name).read_bytes().removeprefix(NIFTI_PREFIX).decode())
        (directory / "result.json").write_text('{"status": "not_flagged", "bank_version": 1}')

    def run_command(self, command):
        if command == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif command == "hang":
            time.sleep(600)
        elif command == "refuse":
            raise InputError("Secret-id is unreadable.")
        elif command == "raise":
            raise KeyError("Secret-id")
        return os.getpid()


def create_killable_processor(job, options):
    """Return `scan`'s processor, which dies on any source that has "fatal" in its name."""
    from easylens_cli.study_processor import StudyProcessor

    class KillableProcessor(StudyProcessor):
        def scan_source(self, source_index, source, progress):
            StubWorker().run_command("die" if "fatal" in source else "")
            return super().scan_source(source_index, source, progress)

    return KillableProcessor(job, options)


def zip_directory(directory):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(directory.rglob("*")):
            archive.write(path, path.relative_to(directory))
    return buffer.getvalue()


def build_stow_request(parts):
    """Return httpx's arguments for a STOW-RS request with these file contents."""
    content = b"".join(b"--edge\r\nContent-Type: application/dicom\r\n\r\n" + part + b"\r\n" for part in parts)
    content_type = 'multipart/related; type="application/dicom"; boundary=edge'
    return {"content": content + b"--edge--\r\n", "headers": {"Content-Type": content_type}}


class Node:
    """An `easylens serve --scan-only` process, with its data and its log in `directory`."""

    def __init__(self, bank, directory, *arguments):
        from qdrant_server import find_free_ports

        directory.mkdir(exist_ok=True)
        self.port, self.log_path = find_free_ports(1), Path(directory, "log")
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {API_KEY}"}
        self.client = httpx.Client(base_url=self.url, headers=headers, timeout=900, trust_env=False)
        options = ["--bank", bank, "--scan-only", "--port", self.port, "--data-dir", directory / "data", *arguments]
        with self.log_path.open("w") as log_file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "easylens_cli", "serve", *map(str, options)],
                env=os.environ | {"VLLM_API_KEY": API_KEY},
                stdout=log_file,
                stderr=log_file,
            )

    def wait_until_ready(self):
        from qdrant_server import wait_until

        def is_ready():
            assert self.process.poll() is None, self.log_path.read_text()
            time.sleep(0.3)
            with suppress(httpx.TransportError):
                return self.client.get("/health").is_success

        wait_until(is_ready, "the node", 900)

    def scan_upload(self, content, **parameters):
        return self.client.post("/v1/studies", content=content, params={"wait": 600} | parameters).json()

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.client.close()
        self.process.terminate()
        self.process.wait()
