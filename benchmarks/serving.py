"""Throughput on lesion-free slices: `easylens serve` against stock vLLM, both running, with interleaved equal batches.

Unrecognized options are passed to both servers. On one GPU, give each less than half of its memory.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import openai
from scipy import stats

from easylens.bank.bank import Bank
from easylens.serving.client import encode_image_part
from easylens_indexer.cases import read_cases

QUESTION = "Is there a lesion in this image?"
LOOPBACK_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: IO[bytes]) -> None:
        self._process, self._log = process, log
        self._client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
        self.statuses: Counter[str] = Counter()

    def wait_until_ready(self) -> None:
        while self._process.poll() is None:
            try:
                self._model = self._client.models.list().data[0].id
                return
            except openai.APIConnectionError:
                time.sleep(1)
        self._log.seek(0)
        sys.exit(f"A server didn't start:\n{self._log.read().decode()[-6000:]}")

    def time_requests(self, images: Sequence[dict[str, Any]], client_count: int, max_tokens: int) -> float:
        def send_request(image: dict[str, Any]) -> Any:
            messages: Any = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
            return self._client.chat.completions.create(
                model=self._model,
                messages=messages,
                max_tokens=max_tokens,
                temperature=0,
                extra_body={"ignore_eos": True},
            )

        start = time.perf_counter()
        with ThreadPoolExecutor(client_count) as pool:
            responses = list(pool.map(send_request, images))
        seconds = time.perf_counter() - start
        self.statuses.update(
            response.easylens["images"][0]["status"] for response in responses if hasattr(response, "easylens")
        )
        return seconds


@contextmanager
def start_server(command: Sequence[str | Path]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    with TemporaryFile() as log:
        address = ("--host", "127.0.0.1", "--port", str(port))
        process = subprocess.Popen([*command, *address], env=os.environ | LOOPBACK_ENVIRONMENT, stdout=log, stderr=log)
        try:
            yield Server(process, port, log)
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__, allow_abbrev=False)
    parser.add_argument("bank")
    parser.add_argument("cases", type=Path, help="only its lesion-free images are used, and each only once")
    parser.add_argument("--seconds", type=float, default=300, help="the maximum duration")
    parser.add_argument("--round", type=int, default=8, help="requests per round")
    parser.add_argument("--clients", type=int, default=4, help="concurrent requests")
    parser.add_argument("--tokens", type=int, default=8, help="in each answer; fewer make the lens's share larger")
    options, vllm_arguments = parser.parse_known_args()
    with Bank.open(options.bank) as bank:
        recipe = bank.open_snapshot().description.recipe
    slices = (labeled for case in read_cases(options.cases, window=recipe.window) for labeled in case.slices())
    images = (encode_image_part(labeled.image) for labeled in slices if not labeled.masks)
    commands: list[list[str | Path]] = [
        [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", recipe.model, *vllm_arguments],
        [Path(sys.executable).with_name("easylens"), "serve", "--bank", options.bank, *vllm_arguments],
    ]
    round_seconds: list[list[float]] = []
    with ExitStack() as stack:
        servers = [stack.enter_context(start_server(command)) for command in commands]
        for server in servers:
            server.wait_until_ready()
        deadline = time.monotonic() + options.seconds
        while time.monotonic() < deadline and len(batch := list(islice(images, options.round))) == options.round:
            direction = -1 if len(round_seconds) % 2 else 1
            round_seconds.append(
                [server.time_requests(batch, options.clients, options.tokens) for server in servers[::direction]][
                    ::direction
                ]
            )
    if len(round_seconds) < 3:
        sys.exit("Too few rounds to compare. Give more --seconds, or more lesion-free cases.")

    stock_seconds, lens_seconds = np.array(round_seconds[1:]).T  # the first round is a warm-up
    log_ratios = np.log(stock_seconds / lens_seconds)
    low, high = np.exp(stats.t.interval(0.95, len(log_ratios) - 1, log_ratios.mean(), stats.sem(log_ratios)))
    print(f"Throughput against stock vLLM: {np.exp(log_ratios.mean()):.3f} (95% interval {low:.3f} to {high:.3f})")
    lens_rate, stock_rate = options.round / lens_seconds.mean(), options.round / stock_seconds.mean()
    print(f"Requests a second: {lens_rate:.2f} against {stock_rate:.2f}")
    print(f"{len(log_ratios)} rounds of {options.round} requests; lens statuses: {dict(servers[1].statuses)}")


if __name__ == "__main__":
    main()
