import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from easylens.bank.schema import FORMAT
from easylens_cli.commands import maintenance
from spots import write_cases


def test_bank_commands_cover_full_lifecycle(run_cli, tiny_model, monkeypatch):
    monkeypatch.setenv("EASYLENS_BANK", "bank")
    initial_cases, additional_cases = write_cases(Path("first"), 4), write_cases(Path("more"), 2, seed=1)
    index = (
        "index",
        initial_cases,
        "--model",
        tiny_model(),
        "--method",
        "paper",
        "--window",
        "lung",
        "--set",
        "normal-prototypes=2",
    )
    indexed = run_cli(*index, "--json")
    assert (indexed.json["version"], indexed.json["added"]) == (1, 4)
    assert "Validating cases" in indexed.err
    assert "No new version. Cases: 4 unchanged" in run_cli(*index).out
    assert "built with the window lung" in run_cli("add", additional_cases, "--window", "0:100", code=1).err

    assert "Staged version 2, with 6 cases" in run_cli("add", additional_cases, "--stage", "--window=-1000:400").out
    assert run_cli("info", "--json").json["cases"] == 4
    assert run_cli("info", "--version", 2, "--json").json["staged"]
    assert run_cli("promote", "--json").json == {"version": 2, "cases": 6}
    assert run_cli("remove", "--case", "more/1-0.png", "--json").json["cases"] == 5
    assert "No case" in run_cli("remove", "--patient", "nobody", code=1).err
    assert run_cli("remove", "--patient", "P0-1", "--json").json["removed"] == 1
    assert run_cli("rollback", 2, "--json").json == {"version": 5, "cases": 5}

    assert "--drop-missing" in run_cli("rebuild", initial_cases, code=1).err
    assert run_cli("rebuild", initial_cases, "--drop-missing", "--json").json["withdrawn"] == 1
    info = run_cli("info", "--json").json
    assert (info["version"], info["cases"], info["method"], info["window"]) == (6, 3, "paper", "lung")
    assert info["indexing"]["normal_prototypes"] == 2
    assert run_cli("scan", "more/1-0.png", "--json", "--version", 2).json["status"] == "uncalibrated"
    assert run_cli("prune", "--keep", 0, "--grace", 0, "--json").json["kept"] == [6]
    assert run_cli("copy", "bank", "backup", "--json").json["version"] == 6
    assert run_cli("versions", "--bank", "backup", "--json").json == run_cli("versions", "--json").json


def test_index_validates_cases_before_loading_model_or_creating_bank(run_cli):
    Path("cases.csv").write_text("image,mask\na.png,\nb.png,\n")
    assert "2 problems" in run_cli("index", "cases.csv", "--model", "./none", "--bank", "bank", code=1).err
    assert not Path("bank").exists()


def test_verify_fails_on_missing_part(run_cli, bank):
    assert run_cli("verify", "--bank", bank, "--json").json["ok"]
    max((bank / "parts").iterdir(), key=lambda part: part.stat().st_size).unlink()
    assert "Version 1" in run_cli("verify", "--bank", bank, code=1).out


def test_repeated_promote_and_remove_report_no_change(run_cli, bank, monkeypatch):
    monkeypatch.setenv("EASYLENS_BANK", str(bank))
    write_cases(Path(), 1)
    run_cli("remove", "--case", "0-0.png", "--stage")
    assert "Version 2 is now current" in run_cli("promote").out
    assert "Version 2 is already current" in run_cli("promote").out
    assert "taken out already" in run_cli("remove", "--case", "0-0.png").err
    run_cli("remove", "--patient", "P0-1")
    assert "withdrawn already" in run_cli("remove", "--patient", "P0-1").err


def test_copy_reports_skipped_damaged_version(run_cli, bank):
    manifests = list(bank.glob("parts/*.json"))
    run_cli("remove", "--patient", "P0-1", "--bank", bank)
    manifests[0].write_bytes(b"")
    stdout = run_cli("copy", bank, "backup").out
    assert "Skipped: 1." in stdout and "equals" not in stdout


def test_migrate_dry_run_changes_nothing(run_cli):
    assert "Would apply step 1" in run_cli("migrate", "--bank", "new", "--dry-run").out
    assert not Path("new").exists()
    assert len(run_cli("migrate", "--bank", "new", "--json").json["steps"]) == FORMAT
    assert "up to date" in run_cli("migrate", "--bank", "new").out


def test_errors_are_plain_text_and_omit_api_key(run_cli):
    assert run_cli("info", "--bank", "[/b]", code=1).err.startswith("Error: There is no bank at [/b].")
    assert "hunter2" not in run_cli("copy", "http://127.0.0.1/lung?api-key=hunter2", "backup", code=1).err


def test_keyboard_interrupt_exits_with_130_and_no_output(run_cli, bank, monkeypatch):
    def raise_interrupt(bank):
        raise KeyboardInterrupt

    monkeypatch.setattr(maintenance.maintenance, "verify", raise_interrupt)
    assert not run_cli("verify", "--bank", bank, code=130).out


@pytest.mark.parametrize(("command", "expected_text"), [("--help", "rollback"), ("info", "bright spot")])
def test_help_and_info_do_not_import_torch(tiny_bank, command, expected_text):
    arguments = [sys.executable, "-X", "importtime", "-m", "easylens_cli", command]
    environment = os.environ | {"EASYLENS_BANK": str(tiny_bank())}
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert expected_text in result.stdout
    assert "typer" in imported
    assert "torch" not in imported


def test_version_option_prints_package_version(run_cli):
    assert run_cli("--version").out == f"EasyLens {version('easylens')}\n"


@pytest.mark.parametrize("command", [(), ("info",), ("review",)])
def test_help_shows_no_value_type_for_flags(run_cli, command):
    help_text = run_cli(*command, "--help").out
    assert "--help" in help_text
    assert "bool" not in help_text


def test_info_prints_case_patient_and_image_counts_on_separate_rows(run_cli, bank):
    counts = run_cli("info", "--bank", bank, "--json").json
    rows = {" ".join(line.split()) for line in run_cli("info", "--bank", bank).out.splitlines()}
    assert {"Cases 40", f"Patients {counts['patients']}", f"Indexed 2-D images {counts['images']}"} <= rows
