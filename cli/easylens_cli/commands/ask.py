"""The `ask` command."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from easylens.errors import InputError
from easylens.settings import DEFAULT_MAX_NEW_TOKENS, MAX_IMAGE_COUNT
from easylens_cli import loaders, options, output

if TYPE_CHECKING:
    from easylens.asking import Reply
    from easylens.results.study_scan import StudyScan


def answer_questions(
    image: Annotated[str, Argument(metavar="IMAGE", help="An image, a volume, a DICOM directory or a DICOMweb URL.")],
    questions: Annotated[
        list[str] | None,
        Argument(metavar="[QUESTION]...", help="Independent questions. Omit them to start a conversation."),
    ] = None,
    bank: Annotated[str | None, options.BANK_OPTION] = None,
    prior: Annotated[
        str | None, Option(metavar="STUDY", help="An earlier scan of the patient. The model is told what has changed.")
    ] = None,
    prior_series: options.PriorSeries = None,
    same_patient: options.SamePatient = False,
    compare: Annotated[bool, Option("--compare", help="Also show the answer without the lens.")] = False,
    server: Annotated[
        str | None,
        Option(metavar="URL", help="Query `easylens serve` at this URL. Without a bank, it scans the study too."),
    ] = None,
    slices: Annotated[
        int | None,
        Option(
            min=1,
            max=MAX_IMAGE_COUNT,
            metavar="N",
            help="Slices to pass to the model. By default, one per finding, or 8.",
        ),
    ] = None,
    tiles: Annotated[bool, Option("--tiles", help="Enable the processor's image tiling.")] = False,
    max_new_tokens: Annotated[
        int, Option(min=1, metavar="N", help="The maximum answer length.")
    ] = DEFAULT_MAX_NEW_TOKENS,
    window: options.Window = None,
    series: options.Series = None,
    as_json: options.Json = False,
    verbose: Annotated[
        bool,
        Option("--verbose", help="Also show the scan's tables, the slices, the cues, the prompt and any thinking."),
    ] = False,
    report: options.Report = None,
    mask: Annotated[Path | None, Option(metavar="FILE", help="A mask to draw in the report.")] = None,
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
    quantise: options.Quantise = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Answer questions about a study, which is scanned once. Answers are checked against the bank's findings."""
    with output.show_spinner("Starting"):
        from easylens.asking import ask_study, compute_image_limit, validate_question
        from easylens.imaging import read_study
        from easylens.imaging.sources import check_source

    for study_source in filter(None, (image, prior)):
        check_source(study_source)
    questions = [validate_question(question) for question in questions or ()]
    settings = options.parse_lens_settings(assignments, no_cue)
    if server and (tiles or quantise):
        raise BadParameter("--tiles and --quantise apply only to a local model.", param_hint="--server")
    if prior and study_size:
        raise BadParameter("--study-size doesn't apply to a comparison.", param_hint="--prior")
    if not bank:
        if not server:
            raise BadParameter("Pass a bank, set EASYLENS_BANK, or pass --server.", param_hint="--bank")
        if any((report, mask, version, study_size, assignments, model, device, dtype)):
            raise BadParameter(
                "The node scans with its own settings. For --report, --mask, --version, --study-size, --set, --model, "
                "--device or --dtype, pass --bank."
            )
        from easylens_cli.remote_asking import ask_node

        question_options = {"compare": compare, "slices": slices, "max_new_tokens": max_new_tokens}
        ask_node(
            server,
            image,
            questions or _read_questions(),
            is_conversation=not questions,
            scan_options={"window": window, "series": series, "same_patient": same_patient or None},
            prior=(prior, {"window": window, "series": prior_series}) if prior else None,
            question_options=question_options | {"preset": preset, "cue": not no_cue},
            as_json=as_json,
            verbose=verbose,
        )
        return

    with ExitStack() as stack:
        with output.show_spinner("Loading the bank, the study and the model"):
            from easylens.asking.findings_prompt import check_slice_count, is_findings_prompt_enabled
            from easylens.backbones.encoder import Encoder
            from easylens.export.replies import build_reply_record
            from easylens.serving.client import check_server_window, get_server_image_limit
            from easylens.serving.remote import RemoteModel
            from easylens.studies import scan_study

            remote = stack.enter_context(RemoteModel(server)) if server else None
            lens = stack.enter_context(loaders.open_lens(bank, version, preset, lookup, settings))
            recipe = lens.description.recipe
            study = read_study(image, recipe.resolve_window(window), series=series)
            prior_study = read_study(prior, recipe.resolve_window(window), series=prior_series) if prior else None
            reference_mask = loaders.load_mask(mask, study, mask_labels)
            source = loaders.create_model_source(
                model or recipe.model, device, dtype, trust_remote_code, recipe=recipe, quantise=quantise
            )
            generate_reply: Callable[..., Reply]
            if remote:
                check_server_window(remote.description, study.window)
                check_slice_count(slices, len(study), get_server_image_limit(remote.description))
                encoder = lens.encoder(source)
                generate_reply = partial(remote.ask, cue=is_findings_prompt_enabled(lens.settings), preset=preset)
            else:
                config, processor = source.backbone.config, source.backbone.processor
                longest_question = max([*questions, "?"], key=len)
                check_slice_count(
                    slices,
                    len(study),
                    compute_image_limit(
                        config, processor, study.image(0), longest_question, max_new_tokens, tiles=tiles
                    ),
                )
                loaded_model = source.load()
                encoder = Encoder(loaded_model, source.backbone)
                generate_reply = partial(ask_study, lens, loaded_model, processor, tiles=tiles)
        with output.show_progress() as report_progress:
            if prior_study is None:
                scan_progress = partial(report_progress, "Scanning slices")
                scan = scan_study(lens, study, encoder, study_size=study_size, progress=scan_progress)
            else:
                from easylens.comparing import compare_studies

                scan = compare_studies(
                    lens, prior_study, study, encoder, same_patient=same_patient, progress=report_progress
                ).current
        if not as_json:
            _print_findings(image, scan, questions, verbose)
        generate_reply = partial(generate_reply, scan, compare=compare, slices=slices, max_new_tokens=max_new_tokens)
        replies = []
        for reply in _generate_replies(generate_reply, questions):
            replies.append(reply)
            if as_json:
                output.print_json(build_reply_record(image, reply))
            else:
                _print_answers(reply, verbose)
    if report:
        from easylens_reports.scan_page import build_reply_section, write_report
        from easylens_reports.text import format_introduction

        write_report(
            report,
            "EasyLens answer",
            format_introduction(lens),
            [build_reply_section(image, reply, reference_mask) for reply in replies],
        )
        output.print_notice(f"Wrote {report}.", None)


def _generate_replies(generate_reply: Callable[..., Reply], questions: list[str]) -> Iterator[Reply]:
    """Yield a reply to each question. Without `questions`, read a conversation from stdin, with history."""
    history: list[Reply] = []
    for question in questions or _read_questions():
        with output.show_spinner("Answering"):
            reply = generate_reply(question, earlier=() if questions else history)
        history.append(reply)
        yield reply
    if not history and not sys.stdin.isatty():
        raise InputError("There is no question. Pass one after IMAGE, or on standard input.")


def _read_questions() -> Iterable[str]:
    is_interactive = sys.stdin.isatty()
    while True:
        if is_interactive:
            output.print_notice("\nYour question, or an empty line to exit:", "bold")
        line = sys.stdin.readline()
        if line.strip():
            yield line.strip()
        elif is_interactive or not line:
            return


def print_reply(name: str, reply: Reply) -> None:
    _print_findings(name, reply.result, [reply.question], verbose=False)
    _print_answers(reply, verbose=False)


def _print_findings(name: str, scan: StudyScan, questions: list[str], verbose: bool) -> None:
    """Print the findings section, unless the answer to the first question is a report, which starts with it."""
    from easylens.asking.findings_section import format_findings_section
    from easylens.claims.questions import parse_question

    if verbose:
        output.print_result(name, scan)
    else:
        output.print_text(f"{name}: Bank version {scan.bank_version}.", "bold")
    if not (questions and parse_question(questions[0], [finding.name for finding in scan.findings]).is_report_request):
        output.print_text(f"\n{format_findings_section(scan)}")


def _print_answers(reply: Reply, verbose: bool) -> None:
    from easylens_reports import replies

    output.print_text(f"\nQuestion: {reply.question}", "bold")
    for label, answer in replies.collect_answers(reply).items():
        if reply.plain_answer is not None:
            output.print_text(f"\n{label}:", "bold")
        output.print_text(answer)
    if lines := replies.describe_actions(reply) if verbose else replies.describe_provenance(reply):
        output.print_text("\n" + "\n".join(lines), "dim")
