"""The options of a build. Changing any of them requires a rebuild."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator

from easylens.bank.schema import Method

MAX_FINDINGS = 32

Layer = Annotated[int, Field(ge=0)]


class IndexOptions(BaseModel):
    """Build options, which docs/method.md explains. A bank stores them by these field names."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    method: Method = "contrast"
    rewrite_layer: Layer = 1
    score_layers: tuple[Layer, ...] | None = Field(default=None, min_length=1, max_length=6)  # None: cross-validated
    occupancy: float = Field(default=0.0, ge=0, lt=1)  # tau in equation 14
    lesion_prototypes: int = Field(default=8, ge=1, le=256)  # per finding
    normal_prototypes: int = Field(default=8, ge=1, le=64)  # per location
    morphology_window: int = Field(default=5, ge=1, le=15)
    sample: int | None = Field(default=None, ge=1, le=4096)  # images that the frozen arrays are fitted on
    copies: bool | None = None  # also index each image mirrored and shifted by half a patch
    capacity: int = Field(default=8192, ge=64, le=32768)  # lesion points per finding; other tables scale with it
    seed: int = Field(default=0, ge=0)

    @field_validator("morphology_window")
    @classmethod
    def _check_odd(cls, window: int) -> int:
        if window % 2 == 0:
            raise ValueError(f"must be odd, got {window}")
        return window
