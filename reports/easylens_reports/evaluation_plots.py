"""The metrics of `evaluate` as SVG plots."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes

from easylens_reports.evaluation_tables import ANSWER_TABLES, Metrics, format_size_range

FROC_AXIS_LABELS = {"false_marks": "False positives per image", "false_findings": "False positives per study"}
PLOTTED_METRIC_KEYS = ("balanced_accuracy", "accuracy", "lesion", "changed")  # the first that every arm has is plotted


class Figure(NamedTuple):
    """An image for an HTML page."""

    uri: str
    caption: str


def render_plots(task: str, metrics: Metrics) -> Iterator[Figure]:
    """Yield the plots of one task's `metrics`. The `agreement` task has none."""
    if task in ("bank", "studies"):
        yield from _render_froc_plots(metrics["arms"])
    elif task in ANSWER_TABLES:
        yield from _render_answer_plots(task, metrics)


def _render_froc_plots(metrics_by_arm: Mapping[str, Metrics]) -> Iterator[Figure]:
    arms = {name: metrics for name, metrics in metrics_by_arm.items() if metrics.get("hit") or metrics.get("cpm")}
    if arms:
        curves = {name: metrics["froc"] for name, metrics in arms.items()}
        yield Figure(_render_froc(curves, show_intervals=True), "FROC, with 95% confidence intervals")
    for name, metrics in arms.items():
        unit = metrics.get("size_unit", "mm")
        curves = {format_size_range(size_bin, unit): size_bin["froc"] for size_bin in metrics["by_size"]}
        yield Figure(_render_froc(curves, show_intervals=False), f"FROC of {name}, by lesion diameter")


def _render_froc(curves: Mapping[str, Sequence[Metrics]], show_intervals: bool) -> str:
    """Return the data URI of a plot of `curves`, which are by legend label and share their rates."""
    first_curve = next(iter(curves.values()))
    (rate_key,) = FROC_AXIS_LABELS.keys() & first_curve[0].keys()
    rates = [point[rate_key] for point in first_curve]
    axes = _create_axes(5, 3.8)
    lines = []
    for curve in curves.values():
        estimates = [point["sensitivity"] for point in curve]
        (line,) = axes.plot(rates, [estimate.value for estimate in estimates], marker=".")
        lines.append(line)
        if show_intervals:
            lows, highs = [estimate.low for estimate in estimates], [estimate.high for estimate in estimates]
            axes.fill_between(rates, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set_xscale("log", base=2)
    axes.set_xticks(rates, [f"1/{1 / rate:g}" if rate < 1 else f"{rate:g}" for rate in rates])
    axes.set(xlabel=FROC_AXIS_LABELS[rate_key], ylabel="Sensitivity", ylim=(-0.02, 1.02))
    axes.legend(lines, map(_escape_label, curves), fontsize="small")
    return _encode_svg_uri(axes)


def _render_answer_plots(task: str, metrics: Metrics) -> Iterator[Figure]:
    arms = metrics["arms"]
    key = next((key for key in PLOTTED_METRIC_KEYS if all(arm.get(key) for arm in arms.values())), None)
    if key is None:
        return
    values, lows, highs = np.array([(arm[key].value, arm[key].low, arm[key].high) for arm in arms.values()]).T
    axes = _create_axes(8, 1 + 0.3 * len(arms))
    axes.errorbar(values, range(len(arms)), xerr=np.clip([values - lows, highs - values], 0, None), fmt="o")
    axes.set_yticks(range(len(arms)), map(_escape_label, arms))
    axes.set(ylim=(len(arms) - 0.5, -0.5), xlim=(0, None if task == "probe" else 1))
    caption = f"{ANSWER_TABLES[task].columns[key]}, with 95% confidence intervals"
    if key in ("accuracy", "balanced_accuracy"):
        baseline = metrics["constant"]["accuracy"]["accuracy"].value if key == "accuracy" else 0.5
        axes.axvline(baseline, color="grey", linestyle="--")
        caption += ". The dashed line is the best constant answer"
    yield Figure(_encode_svg_uri(axes), caption)


def _create_axes(width_inches: float, height_inches: float) -> Axes:
    axes = matplotlib.figure.Figure(figsize=(width_inches, height_inches), layout="constrained").subplots()
    axes.grid(alpha=0.25)
    return axes


def _escape_label(text: str) -> str:
    """Escape dollar signs, which delimit a formula in Matplotlib, and replace unpaired surrogates."""
    return text.encode(errors="replace").decode().replace("$", r"\$")


def _encode_svg_uri(axes: Axes) -> str:
    buffer = io.BytesIO()
    axes.figure.figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
