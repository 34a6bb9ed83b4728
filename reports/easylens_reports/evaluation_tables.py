"""The metrics of `evaluate` as tables, for the terminal and the HTML page."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from easylens_reports.formatting import Table, format_count

Metrics = Mapping[str, Any]  # by JSON key
Columns = Mapping[str, str]  # headings by JSON key


class TableLayout(NamedTuple):
    title: str
    columns: Columns


LOCALIZATION_COLUMNS = {"hit": "Hit rate", "found": "Sensitivity", "patch_average_precision": "Patch AP"}
FALSE_POSITIVE_COLUMNS = {
    "false_alarms": "False-positive rate",
    "found_at_equal_rate": "Sensitivity at the target rate",
}
STUDY_SIZE_COLUMNS = {"found": "Sensitivity", "false_alarms": "False-positive rate per image"}
STUDY_SENSITIVITY_COLUMNS = {
    "proposed": "At any score",
    "1": "At 1 false positive per study",
    "cpm": "CPM",
    "flagged": "At the threshold",
}
STUDY_ERROR_COLUMNS = {"false_findings": "False positives per study", "size_error_mm": "Median diameter error, mm"}
MASK_COLUMNS = {
    "dice": "Dice per lesion",
    "study_dice": "Dice per study",
    "volume_error": "Median relative volume error",
    "lesion_f1": "Lesion-wise F1",
}
FROC_COLUMNS = {"0.125": "1/8", "0.5": "1/2", "2": "2", "8": "8"}
SUBSET_COLUMNS = {"lesion": "With a lesion", "lesion_free": "Lesion-free"}
BALANCED_ACCURACY_COLUMNS = {"balanced_accuracy": "Balanced accuracy", "gain": "Gain over plain model"}
ACCURACY_COLUMNS = {"accuracy": "Accuracy", "gain": "Gain over plain model"}
TEXT_OVERLAP_COLUMNS = {"bleu_1": "BLEU-1", "bleu_4": "BLEU-4", "meteor": "METEOR", "rouge_l": "ROUGE-L"}
AGREEMENT_COLUMNS = {topic: topic.capitalize() for topic in ("presence", "side", "size", "count", "describe")}
SIDE_EFFECT_COLUMNS = {
    "other_side": "Names the opposite side",
    "other_side_unmarked": "Names it without a warning",
    "unrelated": "Unrelated answers changed",
}
ANSWER_TABLES = {
    "presence": TableLayout("Presence: how often the model says yes", SUBSET_COLUMNS | BALANCED_ACCURACY_COLUMNS),
    "count": TableLayout("Counting the regions of a 3x3 grid that contain a lesion", ACCURACY_COLUMNS | SUBSET_COLUMNS),
    "select": TableLayout("Selecting a region of a 3x3 grid that contains a lesion", ACCURACY_COLUMNS),
    "probe": TableLayout("Probe: the probability of the finding's tokens at the start of a report", SUBSET_COLUMNS),
    "report": TableLayout("Reports: how often they assert the finding", SUBSET_COLUMNS | BALANCED_ACCURACY_COLUMNS),
    "unrelated": TableLayout("Unrelated questions", {"changed": "Answers that differ from the plain model's"}),
}


def format_introduction(metrics: Metrics) -> str:
    """Return the sentences that name the model and count the images. `metrics` is `Evaluation.figures`."""
    counts = metrics["data"]
    lesion_patients = format_count(counts["lesion_patients"], "patient")
    lesion_free_patients = format_count(counts["lesion_free_patients"], "patient")
    return (
        f"{metrics['model']} in {metrics['dtype']}, on {format_count(counts['images'], 'image')}: "
        f"{counts['lesion_images']:,} with a lesion ({lesion_patients}) and "
        f"{counts['lesion_free_images']:,} lesion-free ({lesion_free_patients}). "
        "The ranges in parentheses are 95% confidence intervals, by patient."
    )


def build_tables(task: str, metrics: Metrics) -> Iterator[Table]:
    """Yield the tables of one task's `metrics`."""
    match task:
        case "agreement":
            yield from _build_agreement_tables(metrics["banks"])
        case "bank":
            yield from _build_bank_tables(metrics["arms"])
        case "studies":
            yield from _build_study_tables(metrics["arms"])
        case _:
            yield from _build_answer_tables(ANSWER_TABLES[task], metrics)


def format_size_range(size_bin: Metrics, unit: str) -> str:
    """Return a label such as "6 to 10 mm" for an item of `by_size`."""
    low, high = size_bin["from"], size_bin["below"]
    return f"{low} to {high} {unit}" if high else f"{low} {unit} or more"


def _build_table(title: str, metrics_by_row: Mapping[str, Metrics], columns: Columns) -> Table:
    rows = [[name, *(str(metrics.get(key) or "-") for key in columns)] for name, metrics in metrics_by_row.items()]
    return Table(["", *columns.values()], rows, title)


def _build_baseline_row(baselines: Metrics, columns: Columns) -> list[str]:
    row = ["best constant answer"]
    for key in columns:
        baseline = baselines.get(key)
        row.append(f"{baseline['accuracy']} {baseline['answer']!r}" if baseline else "-")
    return row


def _flatten_froc(metrics: Metrics, rate_key: str) -> Metrics:
    """Return `metrics` with each FROC sensitivity added under its rate, such as "0.5"."""
    return {**metrics, **{f"{point[rate_key]:g}": point["sensitivity"] for point in metrics["froc"]}}


def _build_answer_tables(layout: TableLayout, metrics: Metrics) -> Iterator[Table]:
    arms = metrics["arms"]
    title = layout.title if metrics["questions"] else f"{layout.title}: no image allows the question"
    table = _build_table(title, arms, layout.columns)
    if baselines := metrics.get("constant"):
        table.rows.append(_build_baseline_row(baselines, layout.columns))
    yield table
    if any("meteor" in arm for arm in arms.values()):
        yield _build_table("Reports: text overlap with the reference reports", arms, TEXT_OVERLAP_COLUMNS)


def _build_agreement_tables(banks: Mapping[str, Metrics]) -> Iterator[Table]:
    for name, metrics in banks.items():
        title = f"Answers that agree with the findings of {name}"
        if not metrics["arms"]:
            yield _build_table(f"{title}: it flagged nothing", {}, AGREEMENT_COLUMNS)
            continue
        table = _build_table(title, metrics["arms"], AGREEMENT_COLUMNS)
        table.rows.append(_build_baseline_row(metrics["constant"], AGREEMENT_COLUMNS))
        yield table
        yield _build_table("Side effects on those answers", metrics["arms"], SIDE_EFFECT_COLUMNS)


def _build_study_tables(arms: Mapping[str, Metrics]) -> Iterator[Table]:
    overall = {name: _flatten_froc(metrics, "false_findings") for name, metrics in arms.items()}
    by_size = {
        f"{name}, {format_size_range(size_bin, 'mm')}": _flatten_froc(size_bin, "false_findings")
        for name, metrics in arms.items()
        for size_bin in metrics["by_size"]
    }
    yield _build_table("Whole studies: lesion sensitivity", overall, STUDY_SENSITIVITY_COLUMNS | STUDY_ERROR_COLUMNS)
    yield _build_table("Whole studies: sensitivity by lesion diameter", by_size, STUDY_SENSITIVITY_COLUMNS)
    yield _build_table("Whole studies: masks", overall, MASK_COLUMNS)
    yield _build_table("FROC: sensitivity by false positives per study", overall, FROC_COLUMNS)


def _build_bank_tables(banks: Mapping[str, Metrics]) -> Iterator[Table]:
    overall, by_study_size, by_size, curves = {}, {}, {}, {}
    by_finding: dict[str, Any] = {}
    for name, metrics in banks.items():
        label = name if metrics["gated"] else f"{name} (no threshold)"
        overall[label] = metrics
        if metrics["gated"]:
            for row in metrics["by_study_size"]:
                suffix = " (extrapolated)" if row["extrapolated"] else ""
                by_study_size[f"{name}, {format_count(row['study_size'], 'image')}{suffix}"] = row
        for row in metrics["by_size"]:
            image_count = format_count(row["hit"].count, "image")
            by_size[f"{label}, {format_size_range(row, metrics['size_unit'])} ({image_count})"] = row
        if len(metrics["by_finding"]) > 1:
            by_finding |= {f"{label}, {finding or 'unnamed'}": row for finding, row in metrics["by_finding"].items()}
        if metrics["hit"]:
            curves[name] = _flatten_froc(metrics, "false_marks")
    tables = (
        _build_table("Detection in single images", overall, LOCALIZATION_COLUMNS | FALSE_POSITIVE_COLUMNS),
        _build_table("By study size", by_study_size, STUDY_SIZE_COLUMNS),
        _build_table("By the diameter of an image's largest lesion", by_size, LOCALIZATION_COLUMNS),
        _build_table("By finding", by_finding, LOCALIZATION_COLUMNS),
        _build_table("FROC: sensitivity by false positives per image", curves, FROC_COLUMNS),
    )
    yield from (table for table in tables if table.rows)
