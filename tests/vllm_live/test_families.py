"""The other families in the live engine, on tiny random checkpoints. test_api.py has Idefics3."""

import pytest

from parity import Reference, check_server_matches_library
from servers import start_lens_server


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        pytest.param("gemma3", (), id="gemma3"),
        pytest.param("gemma4", (), id="gemma4"),
        pytest.param("llava", ("--lookup", "database", "--lookup-timeout", "60"), id="llava-database"),
        pytest.param("qwen2_5_vl", ("--tensor-parallel-size", "2"), id="qwen2_5_vl-two-ranks"),
        pytest.param("qwen3_vl", (), id="qwen3_vl"),
    ],
)
def test_server_matches_library(family, arguments, tiny_bank, tmp_path):
    bank = tiny_bank(family)
    with start_lens_server(bank, tmp_path / "log", "--dtype", "float32", *arguments) as server:
        check_server_matches_library(server, Reference(bank))
