"""The operator's settings for the study routes."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from easylens.asking.findings_prompt import is_findings_prompt_enabled
from easylens.serving.options import ServerOptions
from easylens.settings import Settings

CONFIG_VARIABLE = "EASYLENS_STUDY_SERVICE"  # carries a `ServiceConfig` to vLLM's API process, as JSON


class ServiceConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    lens: ServerOptions
    data_directory: Path
    model: str | None = None
    device: str | None = None
    trust_remote_code: bool = False
    window: str | None = None  # for a bank that has none
    worker_count: int = 1
    worker_niceness: int = 0
    queue_size: int = 32  # jobs that are uploading, receiving or queued
    max_upload_bytes: int = 2_000_000_000
    retention_seconds: float = 24 * 3600
    scan_timeout_seconds: float = 3600
    settle_seconds: float = 30  # without a new instance, after which a forwarded series counts as complete
    dicomweb_url: str | None = None
    store_results: bool = False

    @property
    def is_cue_allowed(self) -> bool:
        """Whether the operator's settings let a prompt state the findings."""
        return is_findings_prompt_enabled(Settings(**self.lens.settings))
