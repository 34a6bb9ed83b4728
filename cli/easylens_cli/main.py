"""The `easylens` command. Its modules import torch lazily, so that `--help` and `info` start quickly."""

import gc
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any

from typer import Exit, Option, Typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from easylens.errors import EasyLensError
from easylens_cli import output

_COMMANDS_BY_PANEL: dict[str, dict[str, str]] = {  # each handler, within `easylens_cli.commands`
    "Use a bank": {
        "demo": "demo.run_demo",
        "scan": "scan.scan_studies",
        "compare": "compare.compare_scans",
        "ask": "ask.answer_questions",
        "review": "review.review_studies",
        "evaluate": "evaluate.evaluate_banks",
        "tune": "evaluate.tune_settings",
        "serve": "serve.serve_model",
    },
    "Build and update a bank": {
        "index": "build.build_bank",
        "add": "build.add_cases",
        "rebuild": "build.rebuild_bank",
        "remove": "build.remove_cases",
    },
    "Inspect and maintain a bank": {
        "info": "info.describe_bank",
        "versions": "info.list_versions",
        "promote": "maintenance.promote_version",
        "rollback": "maintenance.roll_back_version",
        "prune": "maintenance.prune_versions",
        "verify": "maintenance.verify_bank",
        "migrate": "maintenance.migrate_bank",
        "copy": "maintenance.copy_bank",
    },
}
# Importing torch and transformers allocates a million objects, which the default threshold scans again and again.
GC_ALLOCATION_THRESHOLD = 200_000
_CONTEXT_SETTINGS = {"serve": {"allow_extra_args": True, "ignore_unknown_options": True}}  # passed on to vLLM


def _clear_flag_metavars(parameters: Sequence[object]) -> None:
    """Stop Typer from printing `<bool>` after a flag in --help, which suggests that the flag takes a value."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""


class _Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _clear_flag_metavars(self.get_params(ctx))
        super().format_help(ctx, formatter)


class _Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _clear_flag_metavars(self.get_params(ctx))
        super().format_help(ctx, formatter)


def create_app(requested_command: str | None = None) -> Typer:
    """Return the application with every command or, to save their imports, with only `requested_command`."""
    app = Typer(
        cls=_Group,
        help="Make a frozen medical vision-language model notice small lesions. "
        "Research software, not a medical device.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # Rich's tracebacks can print local variables, such as patient data and keys
    )
    app.callback()(_declare_global_options)
    commands = [(panel, *command) for panel, group in _COMMANDS_BY_PANEL.items() for command in group.items()]
    for panel, name, handler_path in [item for item in commands if item[1] == requested_command] or commands:
        module_name, function_name = handler_path.split(".")
        handler = getattr(import_module(f"easylens_cli.commands.{module_name}"), function_name)
        app.command(name, cls=_Command, rich_help_panel=panel, context_settings=_CONTEXT_SETTINGS.get(name))(handler)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        output.print_text(f"EasyLens {version('easylens')}")
        raise Exit


def _declare_global_options(
    show_version: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the EasyLens version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. The exit code is 0 on success, 1 on an error, 2 on incorrect usage and 130 after Ctrl-C."""
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: output.print_notice(str(message))  # type: ignore[assignment]
            arguments = sys.argv[1:] if arguments is None else arguments
            create_app(arguments[0] if arguments else None)(arguments, prog_name="easylens")
    except (EasyLensError, OSError) as error:
        output.print_notice(f"Error: {error}", "red")
        sys.exit(1)
