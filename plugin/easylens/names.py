"""Normalization of finding names and patient ids, and detection of placeholder values in text fields."""

import re
import unicodedata

from easylens.errors import InputError

MAX_NAME_LENGTH = 40
_MEDICAL_ACRONYMS = re.compile("ARDS|AVM|COPD|COVID|DCIS|GGN|GGO|GIST|HCC|ILD|IPMN|NSCLC|PDAC|PNET|RCC|SCLC", re.I)
_MISSING_VALUE = re.compile(r"|#?N/?A|N\.A\.?|<NA>|NaN|NaT|NULL|None|nil|\\N|[-.\u2013\u2014]+", re.I)
_ANONYMOUS_PATIENT_ID = re.compile(
    r"(anon(ym(ous|i[sz]ed|e)?)?|unknown|unk|unspecified|de-?identified|removed|redacted|missing|not available|no"
    r"|x{3,})?[\s_^-]*(patient)?[\s_-]*(id|name)?|[?*]+",
    re.I,
)


def is_placeholder(text: str) -> bool:
    """Return whether `text` is empty or a marker for a missing value, such as NA, NULL or a dash."""
    return bool(_MISSING_VALUE.fullmatch(text.strip()))


def parse_patient_id(text: str) -> str | None:
    """Return the stripped patient id, or None for a placeholder, which would merge unrelated patients."""
    if is_placeholder(text) or _ANONYMOUS_PATIENT_ID.fullmatch(" ".join(text.split())):
        return None
    return text.strip()


def normalize_patient_id(patient: str) -> str:
    """Return the id with case, whitespace and Unicode form normalized, and format characters removed. Banks hash it."""
    visible_text = "".join(character for character in patient if unicodedata.category(character) != "Cf")
    return " ".join(fold_case(visible_text).split())


def fold_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()


def normalize_finding_name(text: str) -> str:
    """Return the canonical form of a finding name: single spaces, and lower case except for acronyms.

    Raises:
        InputError: If the name is too long or has special characters, since names are inserted into prompts.
    """
    name = unicodedata.normalize("NFKC", text).replace("\u2019", "'").replace("_", " ")
    name = " ".join(name.split())
    # Upper case indicates an acronym only if the whole name isn't upper case, or is very short.
    is_case_significant = not name.isupper() or len(name) <= 3

    def normalize_case(match: re.Match[str]) -> str:
        word = match.group()
        is_written_as_acronym = is_case_significant and word.isupper() and 2 <= len(word) <= 5
        return word.upper() if is_written_as_acronym or _MEDICAL_ACRONYMS.fullmatch(word) else word.lower()

    name = re.sub(r"\w+", normalize_case, name)
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(f"The finding name {name[:MAX_NAME_LENGTH]!r}... is longer than {MAX_NAME_LENGTH} characters.")
    if not any(map(str.isalnum, name)) or not all(character.isalnum() or character in " -'" for character in name):
        raise InputError(f"The finding name {name!r} must consist of letters, digits, spaces, hyphens and apostrophes.")
    return name
