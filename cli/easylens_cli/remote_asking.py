"""`easylens ask --server` without a bank: the node scans the study and checks the answers. It imports no torch."""

import sys
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from easylens.asking.reply import MAX_HISTORY_TURN_COUNT, prepend_warning
from easylens.errors import InputError
from easylens.serving.remote import RemoteModel
from easylens.serving.remote_study import open_remote_study
from easylens_cli import output
from easylens_reports.replies import LENS_ANSWER_LABEL, PLAIN_ANSWER_LABEL

_HISTORY_KEYS = ("question", "model_answer", "plain_answer", "conflicts")


def ask_node(
    server_url: str,
    source: str,
    questions: Iterable[str],
    *,
    is_conversation: bool,
    scan_options: dict[str, Any],
    prior: tuple[str, dict[str, Any]] | None,
    question_options: dict[str, Any],
    as_json: bool,
    verbose: bool,
) -> None:
    """Upload the study, print the answer to each question, and erase the study from the node.

    `prior` has the source and the scan options of a study to compare it with, which is uploaded first.
    """
    history: list[dict[str, Any]] = []
    with (
        RemoteModel(server_url) as server,
        output.show_progress() as progress,
        open_remote_study(server, *prior, progress) if prior else nullcontext() as prior_study,
        open_remote_study(
            server, source, scan_options | {"prior": prior_study and prior_study.job_id}, progress
        ) as study,
    ):
        for question in questions:
            earlier = history[-2 * MAX_HISTORY_TURN_COUNT :] if is_conversation else []
            with output.show_spinner("Answering"):
                record = study.ask_question(question, earlier=earlier, **question_options) | {"image": source}
            if as_json:
                output.print_json(record)
            else:
                _print_record(record, is_first=not history, verbose=verbose)
            history.append({key: record[key] for key in _HISTORY_KEYS})
    if not history and not sys.stdin.isatty():
        raise InputError("There is no question. Pass one after IMAGE, or on standard input.")


def _print_record(record: dict[str, Any], is_first: bool, verbose: bool) -> None:
    if is_first:
        output.print_text(f"{record['image']}: Bank version {record['bank_version']}.", "bold")
        if record["findings_section"] not in record["answer"]:
            output.print_text(f"\n{record['findings_section']}")
    output.print_text(f"\nQuestion: {record['question']}", "bold")
    if record["plain_answer"] is not None:
        output.print_text(f"\n{PLAIN_ANSWER_LABEL}:", "bold")
        output.print_text(prepend_warning(record["plain_answer"], record["plain_warning"]))
        output.print_text(f"\n{LENS_ANSWER_LABEL}:", "bold")
    output.print_text(record["answer"])
    for key in ("slices", "prompt_text", "thinking") if verbose else ():
        if record[key]:
            output.print_text(f"\n{key}: {record[key]}", "dim")
