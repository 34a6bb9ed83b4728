"""The study service against `scan_study`, its memory over many studies, and its effect on chat requests.

It starts a node on BANK and uploads STUDY, a zip of DICOM or a volume file. Times are CPU seconds, which other load on
the machine affects least. --chat starts vLLM too, and needs more cores than vLLM and one scan use together.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import psutil

from easylens import Lens, read_study, scan_study


@contextmanager
def run_node(arguments: list[str]) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with TemporaryDirectory() as directory, httpx.Client(timeout=None, trust_env=False) as client:
        client.base_url = httpx.URL(f"http://127.0.0.1:{port}")
        command = [sys.executable, "-m", "easylens_cli", "serve", "--port", str(port), "--data-dir", directory]
        with subprocess.Popen(command + arguments, env=os.environ | {"VLLM_API_KEY": ""}, stdout=sys.stderr) as process:
            try:
                while not _is_healthy(client):
                    if process.poll() is not None:
                        raise SystemExit("The node didn't start.")
                    time.sleep(1)
                yield client, psutil.Process(process.pid)
            finally:
                process.terminate()


def _is_healthy(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def upload_study(client: httpx.Client, path: Path, wait_seconds: int = 3600) -> str:
    with path.open("rb") as file:
        job = client.post("/v1/studies", params={"wait": wait_seconds}, content=file).raise_for_status().json()
    if job["error"]:
        raise SystemExit(job["error"]["message"])
    return job["id"]


def read_usage(process: psutil.Process) -> tuple[float, float]:
    """Return the CPU seconds and the resident MiB of a process with its descendants."""
    processes = [process, *process.children(recursive=True)]
    cpu_seconds = sum(sum(member.cpu_times()[:2]) for member in processes)
    return cpu_seconds, sum(member.memory_info().rss for member in processes) / 2**20


def measure_time(client: httpx.Client, node: psutil.Process, args: argparse.Namespace) -> None:
    seconds = []  # per round: the node, reading, and scanning
    with Lens.open(args.bank) as lens:
        encoder, window = lens.encoder(), lens.description.recipe.resolve_window(args.window)
        for _ in range(args.rounds + 1):
            node_start, _ = read_usage(node)
            upload_study(client, args.study)
            node_seconds, read_start = read_usage(node)[0] - node_start, time.process_time()
            study = read_study(args.study, window)
            scan_start = time.process_time()
            scan_study(lens, study, encoder)
            seconds.append((node_seconds, scan_start - read_start, time.process_time() - scan_start))
    node_total, read_total, scan_total = np.mean(seconds[1:], axis=0)  # the first round warms both up
    print(
        f"A study takes {node_total:.2f} s on the node; read_study {read_total:.2f} s, scan_study {scan_total:.2f} s."
    )
    print(f"Ratio: {node_total / scan_total:.2f}x, or {node_total / (read_total + scan_total):.2f}x with reading.")


def measure_memory(client: httpx.Client, node: psutil.Process, args: argparse.Namespace) -> None:
    for study_count in range(1, args.studies + 1):
        upload_study(client, args.memory_study or args.study)
        if study_count % max(args.studies // 10, 1) == 0:
            print(f"After {study_count} studies: {read_usage(node)[1]:.1f} MiB", flush=True)


def measure_chat_slowdown(client: httpx.Client, args: argparse.Namespace) -> None:
    body = {"messages": [{"role": "user", "content": "Count to 100."}], "max_tokens": 32, "ignore_eos": True}

    def time_chat() -> float:
        start = time.perf_counter()
        client.post("/v1/chat/completions", json=body).raise_for_status()
        return time.perf_counter() - start

    idle_seconds, busy_seconds = [], []
    for _ in range(args.rounds):
        idle_seconds += [time_chat() for _ in range(5)]
        job_path = f"/v1/studies/{upload_study(client, args.study, wait_seconds=0)}"
        while not client.get(job_path).json()["expires_at"]:
            busy_seconds.append(time_chat())
    print(f"A chat request takes {np.median(busy_seconds) / np.median(idle_seconds):.2f}x as long during a scan.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.study_service", description=__doc__)
    parser.add_argument("bank")
    parser.add_argument("study", type=Path)
    parser.add_argument("--window")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--studies", type=int, default=200, help="the number of uploads for the memory series")
    parser.add_argument("--memory-study", type=Path, help="a smaller study for those uploads")
    parser.add_argument("--chat", action="store_true", help="measure only the slowdown; other options go to vLLM")
    args, serve_arguments = parser.parse_known_args()
    serve_arguments += ["--bank", args.bank, *([f"--window={args.window}"] if args.window else [])]
    with run_node(serve_arguments + ([] if args.chat else ["--scan-only"])) as (client, node):
        if args.chat:
            measure_chat_slowdown(client, args)
        else:
            measure_time(client, node, args)
            measure_memory(client, node, args)


if __name__ == "__main__":
    main()
