"""The result of checking an answer against a study's findings, and its warning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

type Verdict = Literal["contradicts", "unconfirmed", "no_conflict"]

FINDING_TOPICS = ("presence", "side", "size", "count")
_HEADINGS = {
    "contradicts": "This answer contradicts the bank's findings.",
    "unconfirmed": "This answer is unconfirmed.",
}
_TOPIC_PHRASES = {"follow_up": "follow-up", "absence": "absence in unseen slices", "other": "other subjects"}


@dataclass(frozen=True)
class Conflict:
    """A part of an answer that the findings contradict or can't confirm."""

    topic: str  # one of `FINDING_TOPICS`, or of the topics in `AnswerCheck.unverified`
    contradicts: bool  # False if it is only unconfirmed
    note: str  # one sentence, for the user


@dataclass(frozen=True)
class AnswerCheck:
    conflicts: list[Conflict]  # contradictions first
    unverified: list[str]  # the topics on which the answer is the model's own

    @property
    def verdict(self) -> Verdict:
        return get_verdict(self.conflicts)

    def format_warning(self, is_truncated: bool = False) -> str:
        """Return the text in square brackets that must precede the answer, or "" if there is nothing to report."""
        notes = [
            conflict.note for conflict in self.conflicts if conflict.contradicts or conflict.topic in FINDING_TOPICS
        ]
        sentences = [
            _HEADINGS.get(self.verdict),
            *notes,
            describe_unverified(self.unverified) if self.unverified else None,
            "It was cut off at the token limit, max_new_tokens." if is_truncated else None,
        ]
        return f"[{' '.join(filter(None, sentences))}]" if any(sentences) else ""


def get_verdict(conflicts: Sequence[Conflict]) -> Verdict:
    if not conflicts:
        return "no_conflict"
    return "contradicts" if any(conflict.contradicts for conflict in conflicts) else "unconfirmed"


def describe_unverified(topics: Sequence[str]) -> str:
    return f"The model's own, not the bank's: {', '.join(_TOPIC_PHRASES.get(topic, topic) for topic in topics)}."
