"""Salted hashing of patient ids. Banks store these hashes, so they must not change."""

import hashlib
from contextlib import suppress
from functools import lru_cache
from itertools import islice, product

from easylens.names import fold_case, normalize_patient_id

_WORD_SEPARATORS = (" ", "  ", "   ", "\t")
_MAX_SPACING_VARIANTS = len(_WORD_SEPARATORS) ** 3  # all variants of an id of up to four words


def hash_patient(salt: str, patient: str) -> int:
    """Return the hash under which a new case of this patient is stored."""
    return _compute_salted_hash(salt, normalize_patient_id(patient))


def compute_patient_hashes(salt: str, patient: str) -> set[int]:
    """Return every hash under which this id may be stored.

    Format 1 didn't remove format characters. It also preserved a DICOM id's whitespace, and decoded it as Latin-1.
    """
    legacy_variants = [patient, " ".join(patient.split())]
    if not patient.isascii():
        from pydicom.charset import python_encoding  # importing pydicom takes about a second

        for encoding in set(python_encoding.values()):
            with suppress(UnicodeEncodeError):
                legacy_variants.append(patient.encode(encoding).decode("latin-1"))
    variants = {normalize_patient_id(patient), *map(fold_case, legacy_variants)}
    return {_compute_salted_hash(salt, variant) for variant in variants}


def compute_respaced_hashes(salt: str, patient: str) -> set[int]:
    """Return the format 1 hashes of this id with other whitespace between its words."""
    first_word, *other_words = normalize_patient_id(patient).split(" ")
    suffixes = product(*([separator + word for separator in _WORD_SEPARATORS] for word in other_words))
    variants = (first_word + "".join(suffix) for suffix in islice(suffixes, _MAX_SPACING_VARIANTS))
    return {_compute_salted_hash(salt, variant) for variant in variants}


@lru_cache(maxsize=2**18)
def _compute_salted_hash(salt: str, text: str) -> int:
    """Return a 63-bit scrypt hash. It is deliberately slow, since patient ids are short enough to enumerate."""
    digest = hashlib.scrypt(text.encode(errors="surrogatepass"), salt=salt.encode(), n=2**12, r=8, p=1, dklen=8)
    return int.from_bytes(digest) >> 1
