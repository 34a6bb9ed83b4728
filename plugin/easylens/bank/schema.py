"""The records and arrays of a bank, independent of the store."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from easylens.errors import BankError, InputError
from easylens.imaging.windows import NATIVE_WINDOW, normalize_window

FORMAT = 3
TYPICAL_FIELD_MM = 350.0  # the field of view assumed for images without pixel spacing
MAX_CROPPED_FIELD_FRACTION = 0.3

Method = Literal["contrast", "paper"]
Arrays = dict[str, np.ndarray]
type ValueRange = tuple[float, float]  # minimum, maximum


def is_cropped_volume(width_mm: float, field_mm: float | None) -> bool:
    """Return whether a volume of `width_mm` is a small crop, relative to the bank's field of view `field_mm`."""
    return width_mm < MAX_CROPPED_FIELD_FRACTION * (field_mm or TYPICAL_FIELD_MM)


class Record(BaseModel):
    """Base class of the stored records.

    A field's stored key is its alias, or else its name. Digests cover the keys, so a renamed field needs its old
    name as an alias. `model_dump` returns stored keys; its `exclude` and `copy.replace` take field names.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True)


class Recipe(Record):
    """The model and preprocessing that turn images into vectors. Only a rebuild may change it."""

    method: Method
    model: str
    family: str
    fingerprint: dict[str, list[float]]  # samples of the vision encoder's weights, by parameter name
    preprocessing: dict[str, Any]
    window: str | None
    grid: tuple[int, int]  # patch rows, patch columns
    width: int  # of a vision token
    rewrite_layer: int
    score_layers: tuple[int, ...]
    indexing_options: Annotated[dict[str, Any], Field(alias="indexing")]  # stored so that `add` reuses them
    # A bank built in format 1 lacks the next three fields until it is rebuilt.
    dtype: str | None = None  # of the vision encoder during indexing
    grid_range: Annotated[tuple[tuple[int, int], ...], Field(alias="grids")] = ()  # smallest and largest indexed grid
    field_mm: float | None = None  # typical field of view of the indexed scans

    @property
    def is_thresholded(self) -> bool:
        """Whether only images that score above a calibrated threshold are rewritten and cued."""
        return self.method == "contrast"

    @property
    def layers(self) -> frozenset[int]:
        """The vision blocks whose output the lens reads."""
        return frozenset((self.rewrite_layer, *self.score_layers))

    def resolve_window(self, requested_window: str | None) -> str:
        """Return the window to read scans with, and raise if `requested_window` conflicts with the bank's.

        A bank without a window, such as one of 8-bit images, accepts any, and defaults to each file's own display.
        """
        if requested_window is not None:
            requested_window = normalize_window(requested_window)
        if self.window and requested_window not in (None, NATIVE_WINDOW, self.window):
            raise InputError(
                f"The bank was built with the window {self.window}, so it can't be used with {requested_window}."
            )
        return self.window or requested_window or NATIVE_WINDOW


class LesionSizes(Record):
    """The range of the longest diameters of one finding's lesions. Results show it as `known_sizes`."""

    mm: ValueRange | None = None  # over lesions in scans with pixel spacing
    of_width: ValueRange | None = None  # over lesions in uncropped images, as a fraction of the image width


class Description(Record):
    """A version's metadata: everything except its arrays."""

    recipe: Recipe
    findings: tuple[str, ...]  # points refer to these by index; "" is an unnamed finding
    case_count: Annotated[int, Field(alias="cases")]
    image_count: Annotated[int, Field(alias="images")]  # a volume contributes several images
    patient_count: Annotated[int, Field(alias="patients")]
    fitted_case_count: Annotated[int, Field(alias="fitted_cases")]  # `case_count` at the last full build
    presets: dict[str, dict[str, Any]] = {}  # tuned settings, by preset name
    # By finding name. A finding whose cases were indexed in format 1 has no entry.
    lesion_sizes: Annotated[dict[str, LesionSizes], Field(alias="sizes")] = {}
    # By finding name: why no 3-D detector could be fitted on its volumes.
    volume_skip_reasons: Annotated[dict[str, str], Field(alias="lacks")] = {}


@dataclass(frozen=True)
class Points:
    """A table of vectors that Qdrant searches by dot product. A point's id is its row index."""

    vectors: np.ndarray  # [rows, width] float32
    columns: Arrays  # the payload: each [rows], int64 or float32
    filter_by: str | None = None  # the integer column that searches may filter on

    def __len__(self) -> int:
        return len(self.vectors)


@dataclass(frozen=True)
class Content:
    """A complete version in memory. A group or table that is unchanged between versions is stored only once."""

    description: Description
    arrays: dict[str, Arrays]  # by group name
    points: dict[str, Points]  # by table name


class Version(Record):
    """One item of the bank's version history."""

    number: int
    created: datetime
    action: str  # index, add, remove ...
    case_count: Annotated[int, Field(alias="cases")]
    base: int | None  # the version that was current when this one was created
    staged: bool  # has never been the current version
    manifest: str  # the name of the part that lists the other parts
    digest: str  # of the manifest's content


class State(Record):
    """The content of one log entry. A commit appends the next entry."""

    format: int
    salt: str  # for patient hashes
    current: int | None = None
    versions: tuple[Version, ...] = ()
    withdrawn_patients: tuple[int, ...] = ()
    withdrawn_cases: tuple[int, ...] = ()
    lineage: tuple[str, ...] = ()  # digest prefixes of all versions ever created, including pruned ones
    promoted: int | None = Field(default=None, exclude_if=lambda number: number is None)  # by the latest `promote`
    is_mirror: Annotated[bool, Field(alias="mirror")] = False  # a restart directory, which follows another bank
    lease_seconds: Annotated[float, Field(alias="turn")] = 0  # how long other writers yield to this entry's writer

    def get_version(self, number: int | None = None) -> Version:
        """Return version `number`, or the current version if it is None."""
        number = self.current if number is None else number
        for version in self.versions:
            if version.number == number:
                return version
        if number is None:
            advice = "promote the staged one" if self.versions else "build one with `easylens index`"
            raise BankError(f"The bank has no current version; {advice}.")
        reason = "was pruned" if 0 < number <= len(self.lineage) else "doesn't exist"
        available_numbers = ", ".join(str(version.number) for version in self.versions) or "none"
        raise BankError(f"Version {number} {reason}. The bank has: {available_numbers}.")
