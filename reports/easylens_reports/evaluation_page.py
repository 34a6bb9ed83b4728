"""The HTML page that `evaluate --report` writes."""

from pathlib import Path

import numpy as np

from easylens_evaluation.arms import Arm
from easylens_evaluation.evaluation import Evaluation
from easylens_evaluation.images import FrameFunction
from easylens_evaluation.metrics.bank import ScoredImage, select_worst_errors
from easylens_reports import html, overlays
from easylens_reports.evaluation_plots import Figure, render_plots
from easylens_reports.evaluation_tables import build_tables, format_introduction
from easylens_reports.text import STATUS_NAMES

GALLERY_SIZE = 6  # images of each kind of error, for each bank
SECTION_TITLES = {"bank": "Detection in single images", "studies": "Detection in whole studies"}
GALLERY_TITLES = {
    "false_negatives": "the largest missed lesions",
    "false_positives": "the top-scoring false positives",
}


def write_evaluation(path: Path, evaluation: Evaluation, compute_frame: FrameFunction) -> None:
    """Write the tables, plots and worst errors of `evaluation` as a self-contained page."""
    sections = [
        {
            "name": SECTION_TITLES.get(task, f"The model's answers: {task}"),
            "example": metrics.get("example"),
            "tables": list(build_tables(task, metrics)),
            "plots": list(render_plots(task, metrics)),
        }
        for task, metrics in evaluation.figures["tasks"].items()
    ]
    galleries = {
        f"{bank.name}: {GALLERY_TITLES[kind]}": [
            _render_error(evaluation, bank, error, compute_frame) for error in errors
        ]
        for bank, scored_images in evaluation.scored_images.items()
        for kind, errors in select_worst_errors(scored_images, GALLERY_SIZE).items()
        if errors
    }
    html.write_page(
        path,
        "evaluation.html",
        title="EasyLens evaluation",
        introduction=format_introduction(evaluation.figures),
        notes=evaluation.figures["notes"],
        sections=sections,
        galleries=galleries,
    )


def _render_error(evaluation: Evaluation, bank: Arm, scored: ScoredImage, compute_frame: FrameFunction) -> Figure:
    image, detection = scored
    labeled = next(labeled for labeled in image.case.slices() if labeled.slice == image.slice_index)
    mask = np.any(list(labeled.masks.values()), axis=0) if labeled.masks else None
    scan = evaluation.runner.get_scan(image, bank)
    outlined_image = overlays.render_outlines(labeled.image, scan, compute_frame(labeled.image.size), mask)

    caption = image.case.source.name
    if image.slice_index is not None:
        caption += f", slice {image.slice_index}"
    caption += f": {STATUS_NAMES[scan.status]}. The top patch scores {detection.score:.2f}"
    if image.has_lesion:
        caption += ", on the lesion" if detection.hit else ", off the lesion"
    return Figure(overlays.encode_data_uri(outlined_image), f"{caption}.")
