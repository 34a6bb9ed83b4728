"""The `demo` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

from easylens.errors import BankError
from easylens_cli import loaders, options, output
from easylens_cli.commands.ask import print_reply

if TYPE_CHECKING:
    from easylens.imaging.alignment import Mask

SYNTHETIC_NOTICE = (
    "These images are synthetic: phantoms are far easier than real scans, and are no evidence about patients."
)
DURATION_NOTICE = (
    "With the defaults, this takes about four minutes on one thread of a slow CPU, after a download of 0.5 GB."
)
SCORE_LAYERS = (1,)  # phantoms need no deeper blocks, which would triple the time
SLICE_QUESTION = "Does this image show a lung nodule? Answer yes or no."  # the wording that `evaluate` uses
TEST_SLICES = {1_000_001: True, 1_000_003: False}  # seed -> has a nodule
STUDY_SEED, STUDY_NODULE_COUNT = 1_000_005, 2
STUDY_QUESTION = "Describe the findings."


class _TestCase(NamedTuple):
    name: str
    path: Path
    mask: Mask
    question: str


def run_demo(
    out: Annotated[Path, Option(metavar="DIR", help="The output directory.")] = Path("easylens-demo"),
    model: Annotated[str, Option(metavar="ID", help="The model to wrap.")] = "HuggingFaceTB/SmolVLM-256M-Instruct",
    cases: Annotated[int, Option(min=1, max=10_000, metavar="N", help="Phantom slices to index.")] = 36,
    studies: Annotated[int, Option(min=0, max=100, metavar="N", help="Phantom volumes to index.")] = 3,
    device: options.Device = None,
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Index synthetic chest phantoms, ask about unseen ones with and without the lens, and write a report."""
    output.print_notice(SYNTHETIC_NOTICE)
    output.print_notice(DURATION_NOTICE, None)
    from easylens.asking import ask_study
    from easylens.export.replies import build_reply_record
    from easylens.imaging import read_study
    from easylens_cli.phantoms import write_phantoms
    from easylens_indexer.building import index
    from easylens_indexer.options import IndexOptions
    from easylens_reports.scan_page import build_reply_section, write_report
    from easylens_reports.text import format_introduction

    bank = str(out / "bank")
    cases_path = write_phantoms(out / "cases", range(cases), studies=range(studies))
    validated_cases = loaders.load_cases(cases_path, finding=None, window=None)
    source = loaders.create_model_source(model, device, dtype, trust_remote_code=False)
    try:
        with output.show_progress() as report_progress:
            change = index(
                bank,
                validated_cases,
                source,
                options=IndexOptions(copies=False, score_layers=SCORE_LAYERS),
                progress=report_progress,
            )
    except BankError as error:
        raise BankError(f"{error}\nTo restart the demo, delete {bank} or pass another --out.") from error
    for note in change.notes:
        output.print_notice(note)

    loaded_model, processor = source.load(), source.backbone.processor
    sections = []
    with loaders.open_lens(bank, None, "report", "database", {}) as lens:
        for name, path, mask, question in _write_test_cases(out / "unseen", bool(studies)):
            with output.show_spinner("Answering"):
                study = read_study(path)
                reply = ask_study(lens, loaded_model, processor, study, question, compare=True, max_new_tokens=48)
            sections.append(build_reply_section(name, reply, mask))
            if as_json:
                output.print_json(build_reply_record(str(path), reply) | {"synthetic": True, "has_nodule": bool(mask)})
            else:
                print_reply(name, reply)
                output.print_text()
    write_report(out / "report.html", "EasyLens demo", f"{SYNTHETIC_NOTICE} {format_introduction(lens)}", sections)
    output.print_notice(f"Wrote {out / 'report.html'}.", None)


def _write_test_cases(output_directory: Path, include_study: bool) -> Iterator[_TestCase]:
    from easylens.imaging.alignment import to_sparse_mask
    from easylens_cli.phantoms import generate_phantom_slice, generate_phantom_study, write_volume

    output_directory.mkdir(exist_ok=True)
    if include_study:
        study = generate_phantom_study(STUDY_SEED, STUDY_NODULE_COUNT)
        sizes = " and ".join(f"{diameter:.1f} mm" for _, diameter in study.nodules)
        path = write_volume(output_directory / "study.nii.gz", study.voxels)
        yield _TestCase(f"A synthetic study, with nodules of {sizes}", path, to_sparse_mask(study.mask), STUDY_QUESTION)
    for number, (seed, has_nodule) in enumerate(TEST_SLICES.items(), 1):
        image, mask = generate_phantom_slice(seed, has_nodule)
        image.save(path := output_directory / f"{number}-{'nodule' if has_nodule else 'healthy'}.png")
        name = f"Synthetic phantom {number}, {'with a nodule' if has_nodule else 'with no nodule'}"
        yield _TestCase(name, path, to_sparse_mask(mask[None]), SLICE_QUESTION)
