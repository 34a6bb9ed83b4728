"""The array groups that the contrast method stores for each finding."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from easylens.numerics.stored_arrays import StoredArrays, StoredKey


@dataclass(frozen=True, eq=False)
class ProjectionArrays(StoredArrays):
    """The frozen group `projection_INDEX`. `Projection` documents the first four fields."""

    screen_weights: Annotated[np.ndarray, StoredKey("screen_weights")]
    screen_offsets: Annotated[np.ndarray, StoredKey("screen_offsets")]
    key_weights: Annotated[np.ndarray, StoredKey("key_weights")]
    key_offsets: Annotated[np.ndarray, StoredKey("key_offsets")]
    pooling_weight: Annotated[float, StoredKey("weights", 0)]  # of adjacent candidates' scores
    margin_weight: Annotated[float, StoredKey("weights", 1)]  # of the k-NN margin
    lesion_image_count: Annotated[int, StoredKey("lesion_images", 0)]  # when the projection was fitted
    color_probe: Annotated[np.ndarray | None, StoredKey("probe")] = None  # [width + 1, 3]; absent in format 1


@dataclass(frozen=True, eq=False)
class DetectorArrays(StoredArrays):
    """The ridge in the derived group `detector_INDEX`.

    The group also holds an `OodReference` and, if the bank has enough patients, an `ImageCalibration`.
    """

    landmarks: Annotated[np.ndarray, StoredKey("landmarks")]  # [landmarks, key width], float16
    coefficients: Annotated[np.ndarray, StoredKey("coefficients")]  # [landmarks]
    score_center: Annotated[float, StoredKey("scale", 0)]  # the median best score of lesion-free areas
    score_spread: Annotated[float, StoredKey("scale", 1)]  # the standard deviation of those scores
    growth_factor: Annotated[float, StoredKey("growth", 0)]  # lesion images now, over `lesion_image_count`


@dataclass(frozen=True, eq=False)
class OodReference(StoredArrays):
    """Descriptors of the bank's images and of its lesions' surroundings, scaled so that the distance limit is 1."""

    image_descriptors: Annotated[np.ndarray, StoredKey("familiar")]  # [images, features], float16
    image_center: Annotated[np.ndarray, StoredKey("familiar_centre")]  # [features]
    image_scale: Annotated[np.ndarray, StoredKey("familiar_scale")]  # [features]
    surroundings_descriptors: Annotated[np.ndarray | None, StoredKey("surroundings")] = None  # [lesions, features]
    surroundings_scale: Annotated[np.ndarray | None, StoredKey("surroundings_scale")] = None  # [1]
