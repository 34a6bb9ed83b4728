"""The columns that give each row's origin and its eviction priority."""

import numpy as np

from easylens.bank.schema import Arrays
from easylens_indexer.features.encoding import EncodedImage


def build_image_rows(image: EncodedImage, ranks: np.ndarray, **columns: np.ndarray) -> Arrays:
    """Return `columns`, one row per rank, with `case`, `patient`, `view` (the image's id) and `priority` added.

    A full table evicts high ranks first, and augmented images before their originals.
    """
    generator = np.random.default_rng([*image.seed, 1])
    ids = {"case": image.entry.case.id, "patient": image.entry.holdout_group, "view": generator.integers(2**63)}
    id_columns = {name: np.full(len(ranks), value, np.int64) for name, value in ids.items()}
    return id_columns | {"priority": ranks + image.is_augmented + generator.random()} | columns
