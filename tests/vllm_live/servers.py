"""Real vLLM servers on loopback, with a stock `openai` client for each."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from easylens.serving.client import encode_image_part
from qdrant_server import find_free_ports, wait_until

API_KEY = "a-key-for-tests"
QUESTION = "Is there a lung nodule in this CT slice? Answer yes or no."
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SINGLE_VIEW_FLAGS = ("--mm-processor-kwargs", '{"do_image_splitting": false}')
CPU_FLAGS = (
    *("--enforce-eager", "--max-model-len", "2048", "--max-num-seqs", "8"),
    *("--kv-cache-memory-bytes", "256M", "--gpu-memory-utilization", "0.05"),
)
# One thread, so that equal inputs give equal bits.
SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
LOOPBACK_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class Answer(NamedTuple):
    text: str
    logprobs: list[list[tuple[str, float]]]  # for each token, the 10 most likely
    report: dict | None

    @property
    def statuses(self):
        return [image["status"] for image in self.report["images"]]


class Server:
    def __init__(self, command, log_path, environment):
        self.port, self.log_path = find_free_ports(1), Path(log_path)
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=API_KEY, max_retries=0, timeout=600)
        with self.log_path.open("w") as log_file:
            self.process = subprocess.Popen(
                [*map(str, command), *CPU_FLAGS, "--port", str(self.port), "--api-key", API_KEY],
                env=os.environ | SINGLE_THREAD_ENVIRONMENT | environment,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )

    def wait_until_ready(self):
        assert self._wait_for_startup(), f"vLLM didn't start:\n{self.log_path.read_text()[-8000:]}"
        self.model = self.client.models.list().data[0].id

    def _wait_for_startup(self):
        """Wait until the server is healthy or has exited, and return whether it is running."""
        wait_until(lambda: time.sleep(1) or self.process.poll() is not None or self.is_healthy(), "vLLM", 1200)
        return self.process.poll() is None

    def __enter__(self):
        try:
            self.wait_until_ready()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception_info):
        self.close()

    def close(self):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait_for_startup_failure(self):
        """Assert that the server exits with an error during startup, and return its log."""
        with closing(self):
            assert not self._wait_for_startup()
        assert self.process.returncode
        return self.log_path.read_text()

    def is_healthy(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", verify=False, trust_env=False).is_success

    def post_json(self, path, body, key=API_KEY):
        headers = {"Authorization": f"Bearer {key}"}
        return httpx.post(self.url + path, json=body, headers=headers, timeout=600, trust_env=False)

    def fetch_metrics(self):
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics", trust_env=False).text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    def fetch_bank_version(self):
        return self.client.get("/easylens", cast_to=object)["bank_version"]

    def ask_question(self, *images, question=QUESTION, max_tokens=1, uncached=False, **options):
        """Return the answer. `uncached` bypasses the prefix cache, whose hits move logprobs."""
        extra_body = {"easylens": options} if options else {}
        if uncached:
            extra_body["cache_salt"] = os.urandom(8).hex()
        response = self.client.chat.completions.create(
            model=self.model,
            messages=build_messages(*images, question=question),
            max_tokens=max_tokens,
            temperature=0,
            logprobs=True,
            top_logprobs=10,
            extra_body=extra_body,
        )
        choice = response.choices[0]
        logprobs = [[(top.token, top.logprob) for top in token.top_logprobs] for token in choice.logprobs.content]
        return Answer(choice.message.content, logprobs, getattr(response, "easylens", None))


def build_messages(*images, question=QUESTION):
    return [{"role": "user", "content": [*map(encode_image_part, images), {"type": "text", "text": question}]}]


def start_lens_server(bank, log_path, *arguments):
    return Server([Path(sys.executable).with_name("easylens"), "serve", "--bank", bank, *arguments], log_path, {})


def start_vllm_server(model, log_path, *arguments):
    """Start vLLM's API server directly: `vllm serve` looks up the distribution `vllm`, not `vllm-cpu`."""
    entry = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"]
    return Server([*entry, "--model", model, "--host", "127.0.0.1", *arguments], log_path, LOOPBACK_ENVIRONMENT)


def build_lens_flags(architecture, **options):
    """Return the `vllm serve` flags that docs/serving.md gives."""
    return [
        *("--hf-overrides", json.dumps({"architectures": [f"EasyLens{architecture}"]})),
        *("--middleware", "easylens.serving.middleware.LensMiddleware"),
        *("--additional-config", json.dumps({"easylens": options})),
    ]
