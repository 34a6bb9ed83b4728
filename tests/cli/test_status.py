"""The status that commands print while they work."""

import subprocess
import sys
import time

import pytest

from easylens_cli import output


@pytest.mark.parametrize("command", ["scan", "ask", "review", "compare"])
def test_command_imports_no_numerical_library_before_it_runs(command):
    script = f"import sys; from easylens_cli.main import create_app; create_app({command!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "torch"} & set(modules)


def test_show_progress_repeats_latest_status_during_long_step(monkeypatch):
    lines = []
    monkeypatch.setattr(output, "SHORT_LOG_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(output, "print_notice", lambda text, style: lines.append(text))
    with output.show_progress() as progress:
        progress("Scanning", 1, 9)
        progress("Scanning", 2, 9)
        for _ in range(1000):
            if lines.count("Scanning: 2 of 9") < 2:
                time.sleep(0.01)
    assert (lines[0], lines[-2:]) == ("Scanning: 1 of 9", ["Scanning: 2 of 9"] * 2)
