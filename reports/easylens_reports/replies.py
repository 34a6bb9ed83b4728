"""A reply as text, the same on the terminal and in a report."""

from easylens.asking.findings_section import format_findings_section
from easylens.asking.reply import Reply, prepend_warning
from easylens.results.study_scan import StudyScan
from easylens_reports.formatting import format_list

PLAIN_ANSWER_LABEL = "Plain model"
LENS_ANSWER_LABEL = "With the lens"


def describe_findings(result: StudyScan) -> list[str]:
    """Return the lines of the findings section, without its heading."""
    return format_findings_section(result).splitlines()[1:]


def describe_provenance(reply: Reply) -> list[str]:
    """Return a line that credits the answer to the bank, only if it was given the findings and matches them."""
    if reply.conflicts or not (reply.cued or reply.prompt_text):
        return []
    return ["On presence, side, size and count, this repeats the bank's findings; it is not a second opinion."]


def collect_answers(reply: Reply) -> dict[str, str]:
    """Return the answers by label. Each includes its warning, if it has one."""
    answers = {}
    if reply.plain_answer is not None:
        answers[PLAIN_ANSWER_LABEL] = prepend_warning(reply.plain_answer, reply.plain_warning)
    return answers | {LENS_ANSWER_LABEL: reply.answer}


def describe_actions(reply: Reply) -> list[str]:
    """Return lines that state which slices, rewrites, cues and prompt the model received, and its thinking trace."""
    is_volume = reply.result.study.is_volume
    lines = []
    if is_volume:
        lines.append(f"The model was shown {len(reply.shown)} of the slices: {format_list(reply.shown)}.")
    if reply.rewritten_patch_count:
        lines.append(f"Patches rewritten: {reply.rewritten_patch_count:,}.")
    for finding in reply.cued:
        slice_suffix = f" on slice {finding.slice}" if is_volume else ""
        lines.append(f'Cued "{finding.cue}" at {list(finding.box)}{slice_suffix}.')
    if reply.prompt_text:
        lines += ["The prompt was:", *(f"> {line}" for line in reply.prompt_text.splitlines())]
    if reply.thinking:
        lines += ["The unchecked thinking trace was:", *(f"> {line}" for line in reply.thinking.splitlines())]

    if reply.cued or reply.prompt_text:
        lines += describe_provenance(reply)
    elif reply.rewritten_patch_count:
        lines.append("Nothing was cued, and the prompt didn't include the findings.")
    else:
        lines.append("Nothing was cued or rewritten: this is the plain model's answer.")
    return lines
