"""Splitting large arrays into chunks by case, so that consecutive versions share almost all chunks.

A chunk contains only rows of its version, so it retains no data of a removed case.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from easylens.bank.schema import Arrays, Points

UNCHUNKED_FORMAT = 1
MAX_UNSPLIT_BYTES = 2**17  # arrays and chunks up to this size are never split
GROUP_CHUNK_COUNT = 32
TABLE_CHUNK_COUNT = 16  # lower, since a reader keeps these files open
MAX_CHUNK_IMBALANCE = 4 / 3  # a chunk's maximum size, relative to an even split
CASE_HASH_BITS = 63


def split_group(arrays: Arrays) -> list[Arrays]:
    """Return the row order followed by the chunks, or [] if the group is small or has no `case` for each row."""
    if "case" not in arrays or any(array.shape[:1] != arrays["case"].shape for array in arrays.values()):
        return []
    sorted_rows = np.argsort(arrays["case"], kind="stable")
    return _split_arrays(arrays, arrays["case"], sorted_rows, GROUP_CHUNK_COUNT)


def split_vectors(points: Points) -> list[Arrays]:
    """Split a table's vectors as `split_group` does. They are converted to float16 if that is lossless."""
    if "case" not in points.columns or not len(points):
        return []
    with np.errstate(over="ignore"):
        float16_vectors = points.vectors.astype(np.float16)
    vectors = float16_vectors if np.array_equal(float16_vectors, points.vectors) else points.vectors
    case_ids = points.columns["case"]
    sorted_rows = np.lexsort((points.vectors[:, 0], case_ids))  # independent of the table's own row order
    return _split_arrays({"vectors": vectors}, case_ids, sorted_rows, TABLE_CHUNK_COUNT)


def join_chunks(parts: Sequence[Arrays]) -> Arrays:
    """Reassemble the output of `split_group` or `split_vectors`. Return {} if the parts are inconsistent."""
    header, *chunks = parts
    try:
        return {name: np.concatenate([chunk[name] for chunk in chunks])[header["order"]] for name in chunks[0]}
    except LookupError, ValueError:
        return {}


def _split_arrays(arrays: Arrays, case_ids: np.ndarray, rows: np.ndarray, chunk_count: int) -> list[Arrays]:
    total_bytes = sum(array.nbytes for array in arrays.values())
    if total_bytes <= MAX_UNSPLIT_BYTES:
        return []
    max_row_count = len(rows) * max(MAX_CHUNK_IMBALANCE / chunk_count, MAX_UNSPLIT_BYTES / total_bytes)
    partitions = list(_partition_rows(rows, case_ids.astype(np.int64), max_row_count, bit=0))
    order = np.argsort(np.concatenate(partitions)).astype(np.min_scalar_type(len(rows)))
    chunks = [{name: array[partition] for name, array in arrays.items()} for partition in partitions]
    return [{"order": order}, *chunks]


def _partition_rows(rows: np.ndarray, case_ids: np.ndarray, max_row_count: float, bit: int) -> Iterator[np.ndarray]:
    """Bisect `rows` by successive bits of the case hash, so that one case doesn't affect the chunk of another."""
    if len(rows) > max_row_count and bit < CASE_HASH_BITS:
        is_bit_set = (case_ids[rows] >> bit) % 2 == 1
        for half in (rows[~is_bit_set], rows[is_bit_set]):
            yield from _partition_rows(half, case_ids, max_row_count, bit + 1)
    elif len(rows):
        yield rows
