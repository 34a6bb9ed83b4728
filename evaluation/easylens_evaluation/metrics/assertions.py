"""Detection of an asserted finding in a free-text report, with the parser of the answer check."""

from collections.abc import Collection

from easylens.claims.markup import flatten_markup
from easylens.claims.parsing import SENTENCE_END, ClaimParser
from easylens.claims.quantities import normalize_text
from easylens.claims.wording import get_head_noun


def asserts_finding(report: str, finding: str, other_findings: Collection[str] = ()) -> bool:
    """Return whether `report` has the finding's head noun in a claim that is neither negated nor hypothetical.

    If one of `other_findings` has the same head noun, the sentence must contain every word of `finding`.
    """
    lines = list(flatten_markup(report))
    if any(other != finding and get_head_noun(other) == get_head_noun(finding) for other in other_findings):
        required_words = normalize_text(finding).split()
        lines = [
            (label, sentence)
            for label, text in lines
            for sentence in SENTENCE_END.split(text)
            if all(word in f"{label} {sentence}" for word in required_words)
        ]
    claims = ClaimParser([finding]).parse_lines(lines)
    return any(finding in claim.names and not (claim.is_negated or claim.is_hypothetical) for claim in claims)
