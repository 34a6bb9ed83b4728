"""The options of a server and of one request. Their field names are the documented JSON keys."""

import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from easylens.errors import InputError
from easylens.results.precomputed_findings import MAX_FINDINGS_PER_IMAGE, PrecomputedFindings
from easylens.settings import MAX_STUDY_SIZE, PRESETS, Lookup, Settings, validate_settings

EXTENSION_KEY = "easylens"  # of the lens's entry in --additional-config, a request, a response and an image's tensors


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    preset: str | None = None
    # By default, the number of images in the same chat turn.
    study_size: int | None = Field(default=None, ge=1, le=MAX_STUDY_SIZE)

    @field_validator("preset")
    @classmethod
    def _validate_preset(cls, preset: str | None) -> str | None:
        if preset is not None and preset not in PRESETS:
            raise ValueError(f"choose from {', '.join(PRESETS)}")
        return preset

    @classmethod
    def from_dict(cls, values: Any) -> Self:
        """Return the validated options. Raise `InputError` if `values` is not a dictionary of valid options."""
        if not isinstance(values, dict):
            raise InputError(
                f'"{EXTENSION_KEY}" must be a JSON object, got {type(values).__name__}. '
                f"Its keys are: {', '.join(cls.model_fields)}."
            )
        return validate_settings(cls, values)


class RequestOptions(_Options):
    """What a client may set for one request."""

    enabled: bool = True
    cue: bool | None = None
    # One entry per image, from the client's scan of the study. They replace the server's per-image detection.
    findings: list[Annotated[PrecomputedFindings, Field(max_length=MAX_FINDINGS_PER_IMAGE, strict=False)]] | None = None


class ServerOptions(_Options):
    """What an operator may set for a server."""

    preset: str = "report"
    bank: str
    version: int | None = None
    lookup: Lookup = "cached"
    lookup_timeout: float = Field(5.0, gt=0)  # seconds, for one image's `database` lookups
    restart_from: str | None = None
    settings: dict[str, Any] = {}

    @classmethod
    def from_vllm_config(cls, vllm_config: Any) -> Self:
        """Return the validated options from vLLM's --additional-config."""
        if EXTENSION_KEY not in vllm_config.additional_config:
            example = json.dumps({EXTENSION_KEY: {"bank": "BANK"}})
            raise InputError(f"The lens needs its bank: pass --additional-config '{example}'.")
        options = cls.from_dict(vllm_config.additional_config[EXTENSION_KEY])
        validate_settings(Settings, options.settings)
        return options
