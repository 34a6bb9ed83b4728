"""The findings section of a report. It is formatted from the scan, with no language model."""

from collections import Counter
from collections.abc import Iterable

from easylens.asking.change_sentences import describe_changes
from easylens.claims.lexicon import NUMBER_WORDS
from easylens.claims.wording import get_finding_name, join_phrases, pluralize_name
from easylens.measurement.intensity import get_intensity_unit
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan

FINDINGS_HEADING = "FINDINGS (measured by EasyLens, not written by the model)"
MODEL_TEXT_HEADING = "THE MODEL'S OWN TEXT"
_SCOPE_SENTENCE = "Anything but the bank's findings. Malignancy, lobe, texture{} and follow-up are not assessed."


def format_findings_section(scan: StudyScan) -> str:
    """Return every flagged finding with its measurements, and what went unexamined. `scan` needs no pixels."""
    findings = scan.flagged_findings
    if findings:
        summary = f"The bank flagged {format_counts(findings)}:"
    else:
        outcome = "flagged nothing" if scan.status == "not_flagged" else "could not assess this study"
        summary = f"The bank {outcome}. That doesn't rule out a lesion."
    finding_lines = [f"{number}. {_describe_finding(finding, scan)}" for number, finding in enumerate(findings, 1)]
    if scan.changes:
        finding_lines += ["Since the prior scan:", *(f"- {sentence}" for sentence in describe_changes(scan.changes))]
    scope_sentence = _SCOPE_SENTENCE.format(", growth" if scan.changes is None else "")
    unexamined_lines = [f"- {sentence}" for sentence in (scope_sentence, *scan.unexamined)]
    return "\n".join([FINDINGS_HEADING, summary, *finding_lines, "Not examined:", *unexamined_lines])


def format_number(number: int) -> str:
    return NUMBER_WORDS[number] if number <= 10 else str(number)


def format_counts(findings: Iterable[StudyFinding]) -> str:
    """Return a phrase such as "two lung nodules and one cyst"."""
    counts = Counter(map(get_finding_name, findings))
    return join_phrases(
        [f"{format_number(count)} {pluralize_name(name) if count > 1 else name}" for name, count in counts.items()]
    )


def format_volume(finding: StudyFinding) -> str | None:
    return f"{max(round(finding.volume_mm3), 1)} mm\u00b3" if finding.volume_mm3 else None


def format_intensity(finding: StudyFinding, scan: StudyScan) -> str | None:
    """Return the mean intensity, with its unit if that is known."""
    if finding.mean_intensity is None:
        return None
    unit = get_intensity_unit(scan.study)
    return f"{round(finding.mean_intensity)} {unit}" if unit else f"{finding.mean_intensity:g}"


def _describe_finding(finding: StudyFinding, scan: StudyScan) -> str:
    is_volume = scan.study.is_volume
    values = {
        "side": finding.side,
        "long axis": finding.diameter_mm and f"{finding.diameter_mm:.1f} mm",
        "short axis": finding.short_axis_mm and f"{finding.short_axis_mm:.1f} mm",
        "volume": format_volume(finding),
        "mean intensity": format_intensity(finding, scan),
        "slice": is_volume and str(finding.slice),
        "instance": finding.instance is not None and str(finding.instance),
        "box": not is_volume and str(list(finding.box)),
        "LPS": finding.position_mm and f"({', '.join(str(round(value)) for value in finding.position_mm)}) mm",
    }
    return f"{get_finding_name(finding)}: {', '.join(f'{name} {value}' for name, value in values.items() if value)}."
