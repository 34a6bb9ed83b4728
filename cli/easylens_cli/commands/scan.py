"""The `scan` command."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from easylens.errors import InputError
from easylens_cli import options, output
from easylens_cli.scan_job import JsonFormat, LensOptions, ScanJob

if TYPE_CHECKING:
    from easylens.export.exporting import Destination


def _validate_heat_map_path(path: Path | None) -> Path | None:
    if path is not None and not path.name.endswith((".nii", ".nii.gz")):
        raise BadParameter(f"The file name must end in .nii or .nii.gz, got {path}.")
    return options.validate_output_path(path)


def scan_studies(
    bank: options.Bank,
    images: Annotated[
        list[str] | None,
        Argument(
            metavar="IMAGE", help="Images, volumes, DICOM directories or DICOMweb URLs of series: one study each."
        ),
    ] = None,
    list_path: Annotated[
        Path | None, Option("--list", metavar="FILE", help="A text file of additional studies, one per line.")
    ] = None,
    query: Annotated[
        list[str] | None,
        Option(metavar="KEYWORD=VALUE", help="Scan a DICOMweb server's matching studies. May be repeated."),
    ] = None,
    dicomweb: Annotated[
        str | None, Option(metavar="URL", envvar="EASYLENS_DICOMWEB_SERVER", help="The server that --query searches.")
    ] = None,
    journal: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            callback=options.validate_output_path,
            help="Store results here, so that a later run can resume.",
        ),
    ] = None,
    export: Annotated[
        str | None, Option(metavar="DIR|URL", help="Export the findings as DICOM, masks and tables.")
    ] = None,
    candidates: Annotated[
        int | None, Option(metavar="N", min=0, max=1000, help="Candidates below the threshold to list.")
    ] = None,
    similar: Annotated[
        int, Option(metavar="K", min=0, max=100, help="Nearest lesions and hard negatives to list per detection.")
    ] = 0,
    cases: Annotated[
        Path | None, Option(metavar="FILE", help="The bank's cases, for names and thumbnails of similar ones.")
    ] = None,
    window: options.Window = None,
    series: options.Series = None,
    as_json: options.Json = False,
    json_format: Annotated[
        JsonFormat | None, Option(help="Print a line of JSON for each slice, as --json does, or for each study.")
    ] = None,
    report: options.Report = None,
    heat_map: Annotated[
        Path | None,
        Option(
            metavar="FILE.nii.gz", callback=_validate_heat_map_path, help="Write a score map aligned with the scan."
        ),
    ] = None,
    masks: Annotated[
        list[Path] | None, Option("--mask", metavar="FILE", help="A mask to draw in the report: one for each IMAGE.")
    ] = None,
    mask_labels: options.MaskLabel = None,
    version: options.Version = None,
    preset: options.Preset = "report",
    lookup: options.Lookup = "database",
    study_size: options.StudySize = None,
    no_cue: options.NoCue = False,
    assignments: options.SettingOverrides = None,
    model: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Detect lesions, without running the language model."""
    settings = options.parse_lens_settings(assignments, no_cue)
    if not (images or list_path or query):
        raise BadParameter("Pass an IMAGE, a list of studies with --list, or a DICOMweb --query.")
    with output.show_spinner("Finding the studies"):
        sources = _collect_sources(images or [], list_path) + (_search_server(dicomweb, query) if query else [])
    if not sources:
        return output.print_notice("No study matches the query.")
    _check_paths(sources, masks or [], heat_map)
    if cases and not similar:
        raise BadParameter("--cases supplies the file names and thumbnails of similar cases. Add --similar.")
    if heat_map and journal:
        raise BadParameter("A journal doesn't store heat maps. Omit --journal or --heat-map.")
    from easylens.settings import DEFAULT_CANDIDATE_COUNT
    from easylens_cli.scanning import scan_all

    job = ScanJob(
        bank=bank,
        sources=sources,
        query=(str(dicomweb), *query) if query else (),
        window=window,
        series=series,
        masks=masks or [],
        mask_labels=mask_labels,
        study_size=study_size,
        candidates=DEFAULT_CANDIDATE_COUNT if candidates is None else candidates,
        similar=similar,
        json_format=json_format or ("slice" if as_json else None),
        report=report,
        cases=cases,
        heat_map=heat_map,
        destination=_open_destination(export),
    )
    lens_options = LensOptions(
        version=version,
        preset=preset,
        lookup=lookup,
        settings=settings,
        model=model,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
    )
    return scan_all(job, lens_options, journal, listed=bool(list_path or query))


def _search_server(server_url: str | None, query: list[str]) -> list[str]:
    from easylens.imaging.dicom.web_search import search_studies

    if not server_url:
        raise BadParameter("--query needs a server. Pass --dicomweb, or set EASYLENS_DICOMWEB_SERVER.")
    return search_studies(server_url, options.parse_assignments(query))


def _collect_sources(images: list[str], list_path: Path | None) -> list[str]:
    from easylens.archives import read_study_list

    _check_sources_exist(images)
    return images + (read_study_list(list_path) if list_path else [])


def _check_sources_exist(sources: Sequence[str | Path]) -> None:
    from easylens.archives import attempt
    from easylens.imaging.sources import check_source

    outcomes = (attempt(str(source), partial(check_source, source)) for source in sources)
    if error_messages := [str(outcome.error) for outcome in outcomes if outcome.error]:
        raise InputError("\n".join(error_messages))


def _check_paths(sources: list[str], masks: list[Path], heat_map: Path | None) -> None:
    _check_sources_exist(masks)
    if masks and len(masks) != len(sources):
        raise BadParameter(f"Pass one --mask for each of the {len(sources)} images, or none; got {len(masks)}.")
    if heat_map and len(sources) > 1:
        raise BadParameter(f"--heat-map requires exactly one study, got {len(sources)}.")
    if heat_map and heat_map.exists():
        input_paths = filter(Path.exists, [*map(Path, sources), *masks])
        if any(map(heat_map.samefile, input_paths)):
            raise BadParameter(f"The heat map would overwrite the input {heat_map}.")


def _open_destination(target: str | None) -> Destination | None:
    if target is None:
        return None
    from easylens.export.exporting import open_destination

    return open_destination(target)
