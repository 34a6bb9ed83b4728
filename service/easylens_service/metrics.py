"""The study routes' Prometheus metrics. They are in the default registry, which vLLM's /metrics exposes too."""

from prometheus_client import Counter, Gauge, Histogram

_SECONDS_BUCKETS = (0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)

JOB_GAUGE = Gauge("easylens_study_jobs", "Stored jobs, by state.", ["state"])
QUEUE_SECONDS = Histogram("easylens_study_queue_seconds", "Time that a job was queued.", buckets=_SECONDS_BUCKETS)
SCAN_SECONDS = Histogram("easylens_study_scan_seconds", "Time that a job was running.", buckets=_SECONDS_BUCKETS)
FAILURE_COUNTER = Counter("easylens_study_failures", "Failed jobs, by error code.", ["code"])
REJECTION_COUNTER = Counter("easylens_study_rejections", "Refused requests, by HTTP status.", ["status"])
