"""English phrases for findings, used in prompts, cues and warnings. Unknown attributes are omitted."""

import re
from collections.abc import Sequence

from easylens.claims.lexicon import find_organs
from easylens.results.study_findings import Side, StudyFinding

DEFAULT_FINDING_NAME = "lesion"
_PAIRED_ORGANS = {"lung", "kidney", "breast", "ovary"}
_PLURAL_ENDINGS = {"is$": "es", "(?<=[^aeiou])y$": "ies", "(?:(?<=embol)|(?<=calcul)|(?<=foc))us$": "i"}
_PLURAL_ENDINGS |= {"(?:(?<=ss|[sc]h|us)|(?<=x))$": "es", "s?$": "s"}


def get_head_noun(name: str) -> str:
    """Return "nodule" for "lung nodule", and "fracture" for "fracture of the rib"."""
    words: list[str] = re.findall(r"\w+", re.sub(r" (?:of|in|on|at|with) .*", "", name)) or [name]
    return next((word for word in reversed(words) if len(word) > 2 and word.isalpha()), words[-1])


def pluralize_name(name: str) -> str:
    prefix, noun, suffix = name.rpartition(get_head_noun(name))
    ending = next(ending for ending in _PLURAL_ENDINGS if re.search(ending, noun))
    return prefix + re.sub(ending, _PLURAL_ENDINGS[ending], noun, count=1) + suffix


def add_article(phrase: str) -> str:
    return f"{'an' if re.match(r'(?i)[aeiou]|8|1[18] ', phrase) else 'a'} {phrase}"


def get_finding_name(finding: StudyFinding) -> str:
    return finding.name or DEFAULT_FINDING_NAME


def format_size(diameter_mm: float) -> str:
    return f"{max(round(diameter_mm), 1)} mm"


def format_side(name: str, side: Side) -> str:
    organ = min(find_organs(name) & _PAIRED_ORGANS, default=None)
    return f"in the {side} {organ}" if organ else f"on the patient's {side} side"


def format_finding(finding: StudyFinding, noun: str | None = None) -> str:
    """Return a phrase such as "7 mm lung nodule in the left lung"."""
    size = format_size(finding.diameter_mm) if finding.diameter_mm else None
    side = finding.side and format_side(finding.name, finding.side)
    return " ".join(filter(None, [size, noun or get_finding_name(finding), side]))


def format_findings(findings: Sequence[StudyFinding], max_count: int = 3) -> str:
    remainder = [f"{len(findings) - max_count:,} more"] * (len(findings) > max_count)
    return join_phrases([*(add_article(format_finding(finding)) for finding in findings[:max_count]), *remainder])


def join_phrases(phrases: Sequence[str]) -> str:
    return f"{', '.join(phrases[:-1])} and {phrases[-1]}" if len(phrases) > 1 else "".join(phrases)
