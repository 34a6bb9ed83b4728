"""Inference settings: everything that can change without indexing again."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from easylens.errors import InputError

if TYPE_CHECKING:
    from easylens.bank.schema import Description

Lookup = Literal["database", "cached"]
REFERENCE_PATCH_COUNT = 4096  # budgets are stated for this many patches, and scale with the grid
MAX_STUDY_SIZE = 100_000
DEFAULT_CANDIDATE_COUNT = 5
DEFAULT_MAX_NEW_TOKENS = 512
MAX_IMAGE_COUNT = 85  # in one prompt: MedGemma 1.5's limit, and the only one that a supported model states
PRESETS: dict[str, dict[str, Any]] = {
    "report": {"strength": 0.5, "token_budget": 256, "seeds": 16, "supports": 64},
    "count": {"strength": 0.75, "token_budget": 256, "seeds": 32, "supports": 64},
    "select": {"strength": 0.75, "token_budget": 256, "seeds": 16, "supports": 64},
}


class Settings(BaseModel):
    """The settings that docs/method.md explains. Equation numbers are the paper's."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    strength: float = Field(default=0.5, ge=0, le=4)  # alpha in equation 39; 0 turns off the cue as well
    token_budget: int = Field(default=256, ge=1, le=REFERENCE_PATCH_COUNT)  # K in equation 33
    seeds: int = Field(default=16, ge=1, le=REFERENCE_PATCH_COUNT)  # K0 in equation 30
    supports: int = Field(default=64, ge=1, le=256)  # m: the supports that make one reference
    rewrite: bool = True
    cue: bool = True
    place: bool = False  # the cue also gives the finding's position in the image
    false_alarm_rate: float = Field(default=0.05, gt=0, le=0.5)  # false positives per study or prompt
    # False positives per study in 3-D detection. A `false_alarm_rate` that is set without it applies here too.
    study_false_alarm_rate: float = Field(default=0.25, gt=0, le=16)
    second_look: bool = True  # 3-D detection in volumes, if the bank has it
    top_m: int = Field(default=1, ge=1, le=64)  # M in equation 27
    temperature: float = Field(default=1.0, gt=0)  # tau_c in equation 29
    peak_kernel: int = Field(default=5, ge=1, le=31)  # seeds are the local maxima in a window this wide
    morphology: bool = True
    morphology_weight: float = Field(default=1.0, ge=0)  # lambda in equation 32
    min_support: float = Field(default=0.0, ge=0)  # eta in equation 39
    retrieval_temperature: float = Field(default=0.1, gt=0)
    all_supports: bool = False  # search every prototype's supports, not only the recalled one's
    residual: bool = True  # off, a tagged token is replaced by its reference

    @model_validator(mode="before")
    @classmethod
    def _extend_rate_to_studies(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "false_alarm_rate" in values:
            return {"study_false_alarm_rate": values["false_alarm_rate"], **values}
        return values

    @classmethod
    def from_preset(cls, description: Description, preset: str, overrides: Mapping[str, Any]) -> Settings:
        """Return the preset's values, overridden by the bank's tuned values and then by `overrides`."""
        if preset not in PRESETS:
            raise InputError(f"preset must be one of {', '.join(PRESETS)}, got {preset!r}.")
        return validate_settings(cls, {**PRESETS[preset], **description.presets.get(preset, {}), **overrides})


def validate_settings[Model: BaseModel](model: type[Model], values: Mapping[str, Any]) -> Model:
    """Return `model(**values)`, or raise an `InputError` that names each invalid setting."""
    try:
        return model(**values)
    except ValidationError as error:
        problems = "; ".join(
            f"{problem['loc'][0]}: {problem['msg']}, got {problem['input']!r}" for problem in error.errors()
        )
        raise InputError(f"Bad setting. {problems}. The settings are: {', '.join(model.model_fields)}.") from None


def scale_budget(budget: int, patch_count: int) -> int:
    """Scale a budget from the reference grid to an image with `patch_count` patches."""
    return max(1, round(budget * patch_count / REFERENCE_PATCH_COUNT))


def check_study_size(size: int | None) -> None:
    if size is not None and (not isinstance(size, int) or not 1 <= size <= MAX_STUDY_SIZE):
        raise InputError(f"The study size must be an integer in [1, {MAX_STUDY_SIZE:,}], got {size!r}.")
