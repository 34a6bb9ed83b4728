"""The `compare` command."""

from typing import Annotated

from typer import Argument, Option

from easylens_cli import loaders, options, output


def compare_scans(
    prior: Annotated[str, Argument(metavar="PRIOR", help="The earlier volume, DICOM directory or DICOMweb URL.")],
    current: Annotated[str, Argument(metavar="CURRENT", help="The later one, of the same patient.")],
    bank: options.Bank,
    as_json: options.Json = False,
    report: options.Report = None,
    export: Annotated[
        str | None, Option(metavar="DIR|URL", help="Export both scans' lesions as DICOM, masks and tables.")
    ] = None,
    same_patient: options.SamePatient = False,
    window: options.Window = None,
    series: options.Series = None,
    prior_series: options.PriorSeries = None,
    version: options.Version = None,
    preset: options.Preset = "report",
    lookup: options.Lookup = "database",
    assignments: options.SettingOverrides = None,
    model: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Report which lesions are new, and which have grown, shrunk or resolved since a prior scan."""
    settings = options.parse_lens_settings(assignments)
    with output.show_spinner("Loading the bank"):
        from easylens.imaging.sources import check_source

        check_source(prior)
        check_source(current)
        from easylens.comparing import compare_studies
        from easylens.comparison.pairing import check_pair
        from easylens.export.exporting import open_destination
        from easylens.imaging import read_study
        from easylens.results.schema import build_comparison_record
        from easylens_reports import comparison_text

        destination = None if export is None else open_destination(export)
        lens = loaders.open_lens(bank, version, preset, lookup, settings)
    with lens:
        recipe = lens.description.recipe
        with output.show_spinner("Reading the scans"):
            prior_study = read_study(prior, recipe.resolve_window(window), series=prior_series)
            current_study = read_study(current, recipe.resolve_window(window), series=series)
        check_pair(prior_study, current_study, same_patient)
        if destination:
            destination.check_study(prior_study, prior)
            destination.check_study(current_study, current)
        with output.show_spinner("Loading the model"):
            encoder = lens.encoder(loaders.create_model_source(model or recipe.model, device, dtype, trust_remote_code))
        with output.show_progress() as progress:
            comparison = compare_studies(
                lens, prior_study, current_study, encoder, same_patient=same_patient, progress=progress
            )
    name = f"{prior} to {current}"
    if as_json:
        record = build_comparison_record(comparison).model_dump(mode="json")
        output.print_json({"prior_image": prior, "current_image": current, **record})
    else:
        output.print_text(f"{name}: {comparison_text.format_comparison_summary(comparison)}", "bold")
        for table in comparison_text.build_change_tables(comparison):
            output.print_table(*table)
    if report:
        from easylens_reports.comparison_page import write_comparison_report
        from easylens_reports.text import format_introduction

        with output.show_spinner("Writing the report"):
            write_comparison_report(report, name, format_introduction(lens), comparison)
        output.print_notice(f"Wrote {report}.", None)
    if destination:
        for source, scan in ((prior, comparison.prior), (current, comparison.current)):
            output.print_notice(f"Exported to {destination.export(scan, source)}.", None)
