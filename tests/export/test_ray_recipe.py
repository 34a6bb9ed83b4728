"""The Ray recipe in docs/archives.md, run unchanged."""

import json
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from easylens import BankUnavailableError, Lens
from namespaces import build_isolated_command
from spots import spot_image

RECIPE = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/archives.md").read_text(), re.S)[0]
SPOT_NAMES = [f"{index}.png" for index in range(6)]
# Some of Ray's processes listen on every interface, so the job has its own network namespace, with only loopback.
DRIVER = """
import json, os
from easylens_cli.main import create_app

class Scanner(Scanner):
    def scan_source(self, source):
        if source.endswith("fatal.png"):
            os.kill(os.getpid(), 9)
        return super().scan_source(source)

MAX_ATTEMPTS = 2
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8, _node_ip_address="127.0.0.1")
job = scan_archive("list.txt", "bank", workers=2)
rows = [next(job)]
create_app()(["add", "more.csv", "--bank", "bank"], standalone_mode=False)
with open_lens("bank") as lens:
    assert lens.version == 2
Path("rows.json").write_text(json.dumps([*rows, *job]))
ray.shutdown()
"""


@pytest.fixture
def job_directory(tiny_bank, tmp_path):
    shutil.copytree(tiny_bank(), tmp_path / "bank")
    for index, name in enumerate([*SPOT_NAMES, "fatal.png"]):
        spot_image(900 + index, spots=[(0.28, 0.72)])[0].save(tmp_path / name)
    (tmp_path / "broken.png").write_text("not an image")
    (tmp_path / "list.txt").write_text("\n".join([*SPOT_NAMES[:2], "fatal.png", *SPOT_NAMES[2:], "broken.png"]))
    return tmp_path


def assert_rows_complete(rows):
    assert [row["bank_version"] for row in rows] == [1] * 8
    rows_by_name = {Path(row["image"]).name: row for row in rows}
    assert "broken.png is damaged" in rows_by_name["broken.png"]["error"]
    assert "The worker died in each of" in rows_by_name["fatal.png"]["error"]
    for name in SPOT_NAMES:
        assert rows_by_name[name]["result"]["study_findings"][0]["name"] == "bright spot"
        assert rows_by_name[name]["result"]["unexamined"] == []


def test_scan_archive_survives_outage_and_killed_worker_with_stub_ray(job_directory, monkeypatch):
    devices, outages = [], [BankUnavailableError()] * 2

    def create_actor(actor_class, *arguments):
        scanner = actor_class(*arguments)
        devices.append(scanner.device)
        return SimpleNamespace(scan_source=SimpleNamespace(remote=lambda source: (scanner, source)))

    def get_task_result(task):
        scanner, source = task
        if source.endswith("fatal.png"):
            raise ChildProcessError
        return scanner.scan_source(source)

    def open_lens(bank, **options):
        if options["version"] and outages:
            raise outages.pop()
        return Lens.open(bank, **options)

    stub_ray = SimpleNamespace(
        remote=lambda **_: lambda actor_class: SimpleNamespace(remote=partial(create_actor, actor_class)),
        wait=lambda tasks: (tasks[:1], tasks[1:]),
        get=get_task_result,
        kill=lambda actor: None,
        RayActorError=ChildProcessError,
        OutOfMemoryError=MemoryError,
    )
    for module_name in ("ray", "ray.exceptions"):
        monkeypatch.setitem(sys.modules, module_name, stub_ray)
    exec(RECIPE, recipe := {})
    recipe.update(Lens=SimpleNamespace(open=open_lens), time=SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: None))
    assert_rows_complete(list(recipe["scan_archive"](job_directory / "list.txt", job_directory / "bank", workers=2)))
    assert devices == ["cpu"] * (2 + recipe["MAX_ATTEMPTS"])
    assert not outages


@pytest.mark.slow
def test_scan_archive_stays_on_one_bank_version_with_real_ray(job_directory, monkeypatch):
    pytest.importorskip("ray", reason="Ray is an optional extra.")
    (job_directory / "more.csv").write_text("image,mask\nclear.png,\n")
    spot_image(950)[0].save(job_directory / "clear.png")
    (job_directory / "job.py").write_text(RECIPE + DRIVER)
    monkeypatch.setenv("HOME", str(job_directory))  # Ray writes a token there
    command = build_isolated_command('exec "$@"', sys.executable, "job.py")
    process = subprocess.run(command, cwd=job_directory, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr[-5000:]
    assert_rows_complete(json.loads((job_directory / "rows.json").read_text()))
