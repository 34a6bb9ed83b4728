"""The `review` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from easylens_cli import loaders, options, output


def review_studies(
    studies: Annotated[
        list[str], Argument(metavar="STUDY", help="Images, volumes, DICOM directories or DICOMweb URLs.")
    ],
    bank: options.Bank,
    out: Annotated[Path, Option(metavar="DIR", help="The directory that stores the decisions.")] = Path(
        "easylens-review"
    ),
    cases: Annotated[
        list[Path] | None,
        Option("--cases", metavar="CASES", help="The bank's cases, for thumbnails of similar ones. May be repeated."),
    ] = None,
    priors: Annotated[
        list[str] | None,
        Option("--prior", metavar="STUDY", help='An earlier scan to show beside each STUDY, in order; "" for none.'),
    ] = None,
    prior_series: options.PriorSeries = None,
    same_patient: options.SamePatient = False,
    held_out: Annotated[Path | None, Option(metavar="CASES", help="Cases to compare a staged version on.")] = None,
    export: Annotated[str | None, Option(metavar="DIR|URL", help="The destination of exported lesions.")] = None,
    candidates: Annotated[int, Option(min=0, max=100, metavar="N", help="Candidates below the threshold to list.")] = 5,
    similar: Annotated[int, Option(min=0, max=20, metavar="K", help="Similar cases of each kind to show.")] = 3,
    port: Annotated[int, Option(min=0, max=65_535, metavar="N", help="By default, any free port.")] = 0,
    browser: Annotated[bool, Option(help="Open the page in a browser.")] = True,
    window: options.Window = None,
    series: options.Series = None,
    preset: options.Preset = "report",
    lookup: options.Lookup = "database",
    assignments: options.SettingOverrides = None,
    model: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Accept, correct or reject findings on a local page, and update the bank with the decisions."""
    with output.show_spinner("Loading the bank"):
        from easylens.bank.bank import Bank
        from easylens.export.exporting import open_destination
        from easylens.imaging.sources import check_source
        from easylens_indexer.cases.rows import list_rows
        from easylens_review.directory import ReviewDirectory
        from easylens_review.priors import PriorScans
        from easylens_review.scanner import VersionScanner
        from easylens_review.server import ReviewServer
        from easylens_review.session import ReviewSession
        from easylens_review.worklist import Worklist, validate_study_names

        validate_study_names(studies)
        if priors and len(priors) != len(studies):
            raise BadParameter(f"Pass one --prior for each of the {len(studies)} studies, or none; got {len(priors)}.")
        prior_sources = {study: prior for study, prior in zip(studies, priors or (), strict=False) if prior}
        for prior in prior_sources.values():
            check_source(prior)
        for path in filter(None, [*(cases or ()), held_out]):
            list_rows(path, "")  # rejects an invalid file now; its images are read later, in the background
        settings = options.parse_lens_settings(assignments)
        open_lens = partial(loaders.open_lens, bank, preset=preset, lookup=lookup, settings=settings)
        with open_lens(None) as lens:
            recipe = lens.description.recipe
        window = recipe.resolve_window(window)
        source = loaders.create_model_source(model or recipe.model, device, dtype, trust_remote_code)
        exporter = open_destination(export).export if export else None
    with Bank.open(bank) as opened_bank, ReviewServer(port) as server, ReviewDirectory(out) as directory:
        worklist = Worklist(
            studies, series, directory, VersionScanner(opened_bank, open_lens, source, window, candidates, similar)
        )
        with ReviewSession(worklist, cases or (), held_out) as session:
            output.print_text(server.url)
            output.print_notice(
                f"Open this URL. Each decision is saved immediately to {directory.cases_path}. Ctrl-C ends the review.",
                None,
            )
            if browser:
                server.open_browser(directory.path)
            server.run(session, exporter, PriorScans(worklist, prior_sources, prior_series, same_patient))
