"""The JSON values that `evaluate --json` and `tune --json` print. docs/evaluation.md lists the keys."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from easylens_evaluation.metrics.intervals import Estimate

if TYPE_CHECKING:
    from easylens_evaluation.tuning import Tuning


def convert_metrics_to_json(metrics: Any) -> Any:
    """Return nested mappings and lists of metrics with each `Estimate` replaced by its JSON object."""
    match metrics:
        case Estimate():
            return {
                "value": metrics.value,
                "low": metrics.low,
                "high": metrics.high,
                "count": metrics.count,
                "patients": metrics.patients,
            }
        case Mapping():
            return {key: convert_metrics_to_json(value) for key, value in metrics.items()}
        case list() | tuple():
            return [convert_metrics_to_json(value) for value in metrics]
        case _:
            return metrics


def build_tuning_record(tuning: Tuning) -> dict[str, Any]:
    """Return the JSON object of a tuning result."""
    return {
        "task": tuning.task,
        "default": tuning.default,
        "best": tuning.best,
        "searched": convert_metrics_to_json(tuning.searched),
        "default_score": convert_metrics_to_json(tuning.default_score),
        "best_score": convert_metrics_to_json(tuning.best_score),
        "gain": convert_metrics_to_json(tuning.gain),
        "notes": tuning.notes,
    }
