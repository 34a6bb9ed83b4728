"""Shared options as annotated types: `def run_command(bank: options.Bank, as_json: options.Json = False)`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from easylens import settings
from easylens.errors import InputError

LENS_PANEL, MODEL_PANEL = "Lens", "Model"  # headings in --help


def validate_output_path(path: Path | None) -> Path | None:
    """Return `path`. Raise BadParameter if it can't be written, so that a command fails before its slow work."""
    if path is not None:
        if not path.parent.is_dir():
            raise BadParameter(f"The directory {path.parent} doesn't exist.")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BadParameter(f"{path} is not a writable file.")
    return path


def _validate_report_path(path: Path | None) -> Path | None:
    # Without this check, `--report *.png` with the report's name omitted would overwrite a scan.
    if path is not None and path.suffix.lower() not in (".html", ".htm"):
        raise BadParameter(f"The file name must end in .html, got {path}.")
    return validate_output_path(path)


BANK_OPTION = Option("--bank", envvar="EASYLENS_BANK", metavar="BANK", help="A directory, or https://host:6333/name.")
Bank = Annotated[str, BANK_OPTION]
Cases = Annotated[
    Path, Argument(metavar="CASES", help="A CSV of images and masks, or a directory with images/ and masks/.")
]
Json = Annotated[bool, Option("--json", help="Print only JSON on stdout.")]
Report = Annotated[
    Path | None,
    Option("--report", metavar="FILE.html", callback=_validate_report_path, help="Write a self-contained HTML report."),
]
Finding = Annotated[str | None, Option("--finding", metavar="NAME", help="The finding name for unnamed masks.")]
Window = Annotated[
    str | None,
    Option("--window", metavar="WINDOW", help="For CT: lung, medgemma-1.5 or LOW:HIGH. MRI defaults to auto."),
]
Series = Annotated[str | None, Option("--series", metavar="NUMBER", help="The series to read from a DICOM directory.")]
MaskLabel = Annotated[
    list[str] | None, Option("--mask-label", metavar="LABEL", help="The mask value, color or structure of the lesion.")
]
SamePatient = Annotated[
    bool, Option("--same-patient", help="Compare the scans even if their patient ids or their anatomy differ.")
]
PriorSeries = Annotated[str | None, Option("--prior-series", metavar="NUMBER", help="Like --series, for the prior.")]
Stage = Annotated[bool, Option("--stage", help="Don't make the new version current until `promote`.")]
Version = Annotated[int | None, Option("--version", metavar="N", help="The bank version. By default, the current one.")]

Preset = Annotated[
    str, Option("--preset", metavar="NAME", help=f"One of {', '.join(settings.PRESETS)}.", rich_help_panel=LENS_PANEL)
]
Lookup = Annotated[
    settings.Lookup,
    Option("--lookup", help="Query the bank, or load it into memory first.", rich_help_panel=LENS_PANEL),
]
StudySize = Annotated[
    int | None,
    Option(
        "--study-size",
        metavar="N",
        min=1,
        max=settings.MAX_STUDY_SIZE,
        help="The number of images that false_alarm_rate applies to. By default, the study's slice count.",
        rich_help_panel=LENS_PANEL,
    ),
]
NoCue = Annotated[
    bool, Option("--no-cue", help="Don't pass the findings to the language model.", rich_help_panel=LENS_PANEL)
]
SettingOverrides = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Override one setting. May be repeated.", rich_help_panel=LENS_PANEL),
]

Model = Annotated[
    str | None,
    Option(
        "--model",
        metavar="ID",
        help="Another location of the bank's model, or a LoRA of it.",
        rich_help_panel=MODEL_PANEL,
    ),
]
Device = Annotated[
    str | None,
    Option(
        "--device",
        metavar="DEVICE",
        help="cpu, cuda:1, or auto for all GPUs. By default, one GPU if any.",
        rich_help_panel=MODEL_PANEL,
    ),
]
Dtype = Annotated[
    str | None,
    Option(
        "--dtype",
        metavar="DTYPE",
        help="float32, bfloat16 or float16. By default, the bank's; for a new bank, chosen for the hardware.",
        rich_help_panel=MODEL_PANEL,
    ),
]
Quantise = Annotated[
    int | None,
    Option(
        "--quantise",
        "--quantize",
        metavar="BITS",
        help="Load the language model in 4 or 8 bits. The vision encoder is not quantized.",
        rich_help_panel=MODEL_PANEL,
    ),
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run the code in the model's repository.", rich_help_panel=MODEL_PANEL)
]


def parse_assignments(pairs: list[str] | None) -> dict[str, str]:
    """Return NAME=VALUE `pairs` as a dict. Hyphens in a name become underscores."""
    values = {}
    for pair in pairs or ():
        name, separator, value = pair.partition("=")
        if not separator:
            raise InputError(f"Expected NAME=VALUE, got {pair!r}.")
        values[name.strip().replace("-", "_")] = value.strip()
    return values


def parse_lens_settings(pairs: list[str] | None, no_cue: bool = False) -> dict[str, Any]:
    """Return the validated, typed settings that `--set` and `--no-cue` override."""
    values = parse_assignments(pairs) | ({"cue": "false"} if no_cue else {})
    return settings.validate_settings(settings.Settings, values).model_dump(exclude_unset=True)
