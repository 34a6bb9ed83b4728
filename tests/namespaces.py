"""A loopback-only network namespace, for servers that can't be configured to bind to loopback."""

import shutil
import subprocess

import pytest

_UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]


def build_isolated_command(script: str, *arguments: str) -> list[str]:
    """Return a command that runs the shell `script` in the namespace. Killing it kills all its descendants."""
    shell_command = [*_UNSHARE_COMMAND, "sh", "-ec"]
    if not shutil.which("unshare") or subprocess.run([*shell_command, "ip link"], capture_output=True).returncode:
        pytest.skip("This test needs iproute2, and permission to create a network namespace.")
    return [*shell_command, f"ip link set lo up; {script}", "sh", *arguments]
