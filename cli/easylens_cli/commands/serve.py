"""The `serve` command."""

import os
from argparse import ArgumentError, ArgumentParser
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Context, Option

from easylens.serving.options import ServerOptions
from easylens.settings import Lookup
from easylens_cli import options

if TYPE_CHECKING:
    from easylens_service.config import ServiceConfig

VLLM_WORKER_NICENESS = 10  # beside vLLM, scans get the cores that chat requests leave
_create_study_option = partial(Option, rich_help_panel="Studies")

StudySize = Annotated[
    int | None,
    Option(
        "--study-size",
        metavar="N",
        help="The number of images that false_alarm_rate applies to. By default, the image count of each chat turn.",
        rich_help_panel=options.LENS_PANEL,
    ),
]
ServeLookup = Annotated[
    Lookup | None,
    Option(
        "--lookup",
        help="Query the bank, or load it into memory first. By default, cached for images and database for studies.",
        rich_help_panel=options.LENS_PANEL,
    ),
]
LookupTimeout = Annotated[
    float,
    Option(
        "--lookup-timeout",
        metavar="SECONDS",
        help="The timeout for one image's database lookups.",
        rich_help_panel=options.LENS_PANEL,
    ),
]
RestartFrom = Annotated[
    str | None,
    Option(
        "--restart-from",
        metavar="DIR",
        help="Keep a copy of the served version here, for restarts during a database outage.",
    ),
]


def serve_model(
    context: Context,
    bank: options.Bank,
    version: options.Version = None,
    restart_from: RestartFrom = None,
    preset: options.Preset = "report",
    lookup: ServeLookup = None,
    lookup_timeout: LookupTimeout = ServerOptions.model_fields["lookup_timeout"].default,
    study_size: StudySize = None,
    no_cue: options.NoCue = False,
    assignments: options.SettingOverrides = None,
    model: options.Model = None,
    scan_only: Annotated[
        bool, _create_study_option("--scan-only", help="Serve only the study routes, without vLLM.")
    ] = False,
    scan_workers: Annotated[
        int, _create_study_option(metavar="N", min=0, help="Processes that scan. 0 disables the study routes.")
    ] = 1,
    scan_device: Annotated[
        str | None,
        _create_study_option(metavar="DEVICE", help="By default, cpu beside vLLM, and else one GPU if any."),
    ] = None,
    scan_timeout: Annotated[
        float, _create_study_option(metavar="SECONDS", min=1, help="A job that runs longer fails.")
    ] = 3600,
    window: Annotated[
        str | None, _create_study_option("--window", metavar="WINDOW", help="For a bank that records none.")
    ] = None,
    queue_size: Annotated[int, _create_study_option(metavar="N", min=1, help="Studies that may wait.")] = 32,
    max_upload_mb: Annotated[
        int, _create_study_option(metavar="MB", min=1, help="The limit of an upload or a forwarded series.")
    ] = 2000,
    data_directory: Annotated[
        Path | None,
        _create_study_option("--data-dir", metavar="DIR", help="Where jobs are stored. By default, in the cache."),
    ] = None,
    retention_hours: Annotated[
        float, _create_study_option(metavar="HOURS", min=0.01, help="A finished job is erased after this time.")
    ] = 24,
    dicomweb: Annotated[
        str | None,
        _create_study_option(metavar="URL", envvar="EASYLENS_DICOMWEB_SERVER", help="The node's DICOMweb server."),
    ] = None,
    store_results: Annotated[
        bool, _create_study_option("--store-results", help="Send a forwarded series' SEG and SR to that server.")
    ] = False,
    settle_seconds: Annotated[
        float,
        _create_study_option(metavar="SECONDS", min=0, help="A forwarded series is complete after this idle time."),
    ] = 30,
) -> None:
    """Serve the bank's model through the lens, on vLLM's OpenAI-compatible API, and scan whole studies.

    Any other option is passed to `vllm serve`, such as --port, --host, --api-key or --tensor-parallel-size.
    With --scan-only, the other options are --host, --port, --api-key, --ssl-certfile and --ssl-keyfile.
    """
    if store_results and not dicomweb:
        raise BadParameter("--store-results needs a server. Pass --dicomweb, or set EASYLENS_DICOMWEB_SERVER.")
    if scan_only and not scan_workers:
        raise BadParameter("--scan-only needs at least one of --scan-workers.")
    option_values = {
        "bank": bank,
        "version": version,
        "restart_from": restart_from,
        "preset": preset,
        "lookup": lookup or "cached",
        "lookup_timeout": lookup_timeout,
        "study_size": study_size,
        "settings": options.parse_lens_settings(assignments, no_cue),
    }
    lens_options = ServerOptions.from_dict(option_values)
    # The two lookups round differently, so studies default to that of `scan`, and get its scores to the last bit.
    study_lookup = lookup or ("cached" if restart_from else "database")
    config_values = {
        "lens": lens_options.model_copy(update={"lookup": study_lookup}),
        "model": model,
        "device": scan_device or (None if scan_only else "cpu"),
        "window": window,
        "worker_count": scan_workers,
        "worker_niceness": 0 if scan_only else VLLM_WORKER_NICENESS,
        "queue_size": queue_size,
        "max_upload_bytes": max_upload_mb * 1_000_000,
        "retention_seconds": retention_hours * 3600,
        "scan_timeout_seconds": scan_timeout,
        "settle_seconds": settle_seconds,
        "dicomweb_url": _validate_dicomweb_url(dicomweb) if dicomweb and scan_workers else None,
        "store_results": store_results,
    }
    if scan_only:
        _serve_scan_only(config_values, data_directory, context.args)
    else:
        from easylens.serving.launcher import launch_server
        from easylens_service.vllm_middleware import add_study_routes

        build_config = partial(_build_config, config_values, data_directory)
        launch_server(lens_options, model, context.args, partial(add_study_routes, build_config))


def _validate_dicomweb_url(url: str) -> str:
    from easylens.imaging.sources import normalize_server_url
    from easylens.network import check_transport

    url = normalize_server_url(url)
    check_transport(url)
    return url


def _build_config(values: dict[str, Any], data_directory: Path | None, port: int) -> ServiceConfig:
    """Return the service's settings. The default directory is per bank and port, so a restart finds its jobs."""
    from easylens.user_cache import compute_cache_key, get_cache_directory
    from easylens_service.config import ServiceConfig

    default_directory = get_cache_directory() / "nodes" / compute_cache_key(values["lens"].bank, port)
    return ServiceConfig(**values, data_directory=data_directory or default_directory)


def _serve_scan_only(config_values: dict[str, Any], data_directory: Path | None, arguments: list[str]) -> None:
    """Serve the study routes alone. `arguments` may have the few options of `vllm serve` that apply."""
    from easylens.serving.remote import API_KEY_VARIABLE
    from easylens_service.scan_only import run_scan_only_node

    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--api-key", nargs="+", default=[os.environ.get(API_KEY_VARIABLE, "").strip()])
    parser.add_argument("--ssl-certfile", type=Path)
    parser.add_argument("--ssl-keyfile", type=Path)
    parser.add_argument("--trust-remote-code", action="store_true")
    try:
        args = parser.parse_args(arguments)
    except ArgumentError as error:
        raise BadParameter(str(error), param_hint="--scan-only") from None
    config = _build_config(config_values | {"trust_remote_code": args.trust_remote_code}, data_directory, args.port)
    api_keys = list(filter(None, args.api_key))
    run_scan_only_node(config, args.host, args.port, api_keys, args.ssl_certfile, args.ssl_keyfile)
