"""Prometheus metrics, which vLLM's /metrics exposes with its own."""

from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from easylens.serving.exchange import Exchange

_IMAGE_COUNTER = Counter("easylens_images", "Images processed through the lens, including cache hits.")
_IMAGE_COUNTERS_BY_STATUS = {
    "flagged": Counter("easylens_images_flagged", "Images with a detection above the threshold."),
    "foreign": Counter("easylens_images_foreign", "Out-of-distribution images, which were not edited."),
}
_FAILURE_COUNTER = Counter("easylens_failures", "Requests that failed because the lens could not run.")
_STEP_SECONDS_HISTOGRAM = Histogram(
    "easylens_lens_seconds",
    "Duration of scoring, lookups and amplification, for each image that was encoded.",
    buckets=(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5),
)
_BANK_GAUGES = {  # by key of the bank's description
    key: Gauge(name, documentation, multiprocess_mode="mostrecent")
    for key, name, documentation in (
        ("bank_version", "easylens_bank_version", "The bank version that new requests use."),
        ("version_age_seconds", "easylens_bank_version_age_seconds", "Time since that version was created."),
        ("seconds_since_contact", "easylens_bank_contact_age_seconds", "Time since the bank last responded."),
    )
}


def record_request_metrics(exchange: Exchange) -> None:
    _FAILURE_COUNTER.inc(exchange.failed)
    for seconds in exchange.step_seconds:
        _STEP_SECONDS_HISTOGRAM.observe(seconds)
    for image_report in exchange.report["images"] if exchange.report else ():
        _IMAGE_COUNTER.inc()
        if image_report["status"] in _IMAGE_COUNTERS_BY_STATUS:
            _IMAGE_COUNTERS_BY_STATUS[image_report["status"]].inc()


def update_bank_gauges(bank_description: dict[str, Any]) -> None:
    for key, gauge in _BANK_GAUGES.items():
        gauge.set(bank_description[key])
