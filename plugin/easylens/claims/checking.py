"""Comparison of an answer's claims with a study's findings. An answer passes only if it was positively matched."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf

from easylens.claims.lexicon import NEGATION, NON_ASSERTION, NORMAL
from easylens.claims.markup import flatten_markup
from easylens.claims.parsing import SENTENCE_END, Claim, ClaimParser
from easylens.claims.quantities import Interval
from easylens.claims.questions import Question, parse_question
from easylens.claims.wording import format_findings
from easylens.results.answer_check import AnswerCheck, Conflict, describe_unverified
from easylens.results.study_findings import StudyFinding
from easylens.results.study_scan import StudyScan
from easylens.thinking import split_thinking

MAX_ANSWER_LENGTH = 20_000  # characters; a longer answer is unconfirmed
_YES_NO = re.compile(
    r"(?:^|answer(?: is)?:? |ly, )(?:(?P<yes>yes|ja|oui|si|sim|correct|it is$|はい|是的?|有)\b"
    r"|(?P<no>no|nein|non|nao|negative|いいえ|没有)(?= ?(?:[,.:;!。]|$)))"
)
_REASSURANCE = re.compile(r"\bis benign|\b(?:no|not) (?:\w+ )?(?:follow up|cancer|malignant)\b")


def select_by_rank(findings: list[StudyFinding], rank: str | None) -> list[StudyFinding]:
    """Return the "largest" or the "smallest" findings, to the nearest millimeter, or all if `rank` is None."""
    size = (max if rank == "largest" else min)((round(finding.diameter_mm or 0) for finding in findings), default=0)
    return [finding for finding in findings if not rank or round(finding.diameter_mm or 0) == size]


def conflicts_of(
    question: str, answer: str, scan: StudyScan, shown: Sequence[int] = (), names: Collection[str] = ()
) -> list[Conflict]:
    """Return the conflicts of `check_answer`. The list is empty only if the answer matches the findings."""
    return check_answer(question, answer, scan, shown, names).conflicts


def check_answer(
    question: str,
    answer: str,
    scan: StudyScan,
    shown: Sequence[int] = (),
    names: Collection[str] = (),
) -> AnswerCheck:
    """Check the model's `answer` to the user's `question` against `scan`, which needs no pixels.

    `shown` has the indices of the prompt's slices, and `names` the bank's finding names. Claims of growth are
    checked if `scan` was compared with a prior scan.
    """
    names, answer = {*names, *(finding.name for finding in scan.findings)}, split_thinking(answer)[1]
    parser, request = ClaimParser(names), parse_question(question, names)
    lines = flatten_markup(answer if len(answer) <= MAX_ANSWER_LENGTH else "")
    lines = [(label, _expand_short_answer(line, request, "cm" if "cm" in question else "mm")) for label, line in lines]
    text = ". ".join(line for _, line in lines)
    yes_no = next(filter(None, (_YES_NO.search(line.rstrip(".")) for _, line in lines[:1] + lines[-1:])), None)
    lines = [(label, line if label else _YES_NO.sub("", line)) for label, line in lines]
    claims = parser.parse_lines(lines, "count" in request.topics)

    checker = _Checker(scan, request)
    states_change = any(claim.change for claim in claims) or (yes_no and request.subject.change)
    checked_topics = {"growth"} if states_change and checker.knows_all_changes else set()
    unverified = [topic for topic in parser.find_unverifiable_topics(text) if topic not in checked_topics]
    unconfirmed = [topic for topic in request.unverifiable_topics if topic not in checked_topics]
    is_answerable = bool(request.topics and request.is_recognized and not unconfirmed)
    if not (is_answerable or unconfirmed):  # only a plain statement of the findings passes
        is_stated = request.accepts_findings and any(map(_is_affirmation, claims)) and not (yes_no and yes_no["no"])
        unconfirmed = [topic for topic in unverified if topic != "lobe"] or ([] if is_stated else ["other"])
    for sentence in SENTENCE_END.split(text):
        if _REASSURANCE.search(sentence) and not NON_ASSERTION.search(sentence) and not re.search(r"\d mm", sentence):
            unconfirmed.append("follow_up" if "follow up" in sentence else "malignancy")
    if len(set(shown)) < len(scan.study) and (NEGATION.search(text) or NORMAL.search(text)):
        unverified.append("absence")

    claims = [checker.resolve_claim(claim, claims) for claim in claims if request.topics or claim.noun == "specific"]
    conflicts = [conflict for claim in claims for conflict in checker.check_claim(claim, claims)]
    if is_answerable and request.is_closed and yes_no:
        conflicts += checker.check_yes_no(bool(yes_no["yes"]))
    elif is_answerable and not conflicts:
        conflicts += checker.check_coverage(claims)
    conflicts += [Conflict(topic, False, describe_unverified([topic])) for topic in unconfirmed]
    conflicts = sorted(dict.fromkeys(conflicts), key=lambda conflict: not conflict.contradicts)
    return AnswerCheck(conflicts, list(dict.fromkeys(unconfirmed + unverified)))


def _expand_short_answer(text: str, question: Question, unit: str) -> str:
    """Replace an option's letter by the option, and add `unit` to a bare size."""
    choice = re.search(r"(?:^|answer(?: is)?:? |option )(\w)(?: ?[.:,]|$| (?!\w+ \w+ ))", text)
    if choice and choice[1] in question.options:
        return f"{question.options[choice[1]]}. {text[choice.end() :]}"
    is_bare_size = question.topics == {"size"} and re.fullmatch(r"\D{0,20}[\d.]+", text)
    return f"{text} {unit}" if is_bare_size else text


def _is_affirmation(claim: Claim) -> bool:
    """Return whether `claim` asserts the finding by name, or identifies it by its measurement."""
    is_named = claim.noun == "specific" and (claim.is_asserted or claim.has_attributes)
    is_identified = bool(claim.measured_attributes and (claim.noun or claim.sides))
    return (is_named or is_identified) and not (claim.is_negated or claim.is_hypothetical)


@dataclass(frozen=True)
class _Checker:
    scan: StudyScan
    question: Question

    @property
    def knows_all_changes(self) -> bool:
        return self.scan.changes is not None and all(lesion.change != "not_comparable" for lesion in self.scan.changes)

    def resolve_claim(self, claim: Claim, claims: list[Claim]) -> Claim:
        """Add what an open question presupposes, as in "How large is the nodule on the right?"."""
        claim = replace(claim, is_negated=self._is_denial(claim))
        if self.question.is_about_image_side:
            return replace(claim, sides=frozenset(), image_sides=claim.image_sides or claim.sides)
        subject = Claim() if self.question.is_closed or "description" in self.question.topics else self.question.subject
        sides = claim.sides if len(subject.sides) > 1 or any(other.sides for other in claims) else subject.sides
        measurements = claim.measurements or subject.measurements
        return replace(claim, sides=sides, rank=claim.rank or subject.rank, measurements=measurements)

    def check_yes_no(self, is_yes: bool) -> list[Conflict]:
        subject = replace(self.question.subject, noun="specific", is_plural=False, is_negated=False)
        conflicts, findings = list(self.check_claim(subject, [])), self._select_findings(subject)
        if is_yes != self._is_denial(self.question.subject):  # "Is the scan normal?" is negated
            return conflicts
        if not conflicts:
            return [Conflict("presence", True, f"It denies what the bank flagged: {format_findings(findings)}.")]
        is_absence_known = not findings and self.scan.status in ("flagged", "not_flagged")
        return [conflict for conflict in conflicts if not (conflict.contradicts or is_absence_known)]

    def check_coverage(self, claims: list[Claim]) -> Iterator[Conflict]:
        """Yield a conflict unless `claims` affirm the findings that the question is about, and answer it."""
        topics, subject = self.question.topics, self.question.subject
        findings = [finding for finding in self._select_findings(subject) if self._is_match(subject, finding)]
        if topics <= {"description", "presence"} and not any(map(_is_affirmation, claims)):
            claims = [claim for claim in claims if claim.is_negated]
        stated = [claim for claim in claims if not (claim.is_negated or claim.is_hypothetical)]
        covered = [finding for finding in findings if any(self._is_match(claim, finding) for claim in stated)]
        max_count = sum(inf if claim.is_plural else claim.count.high if claim.count else 1 for claim in stated)
        sides = {side for claim in stated for side in claim.sides}
        is_missing = {
            "presence": not covered or ("description" in topics and not len(covered) == len(findings) <= max_count),
            "side": not ({finding.side for finding in findings} <= sides or self.question.is_about_image_side),
            "size": not any(claim.measurements for claim in stated),
            "count": len(findings) > 1 and not any(claim.count for claim in stated),
        }
        if not findings and not (claims and self.scan.status in ("flagged", "not_flagged")):
            yield Conflict("presence", False, "Nothing in it could be matched with the bank's result.")
        elif findings and is_missing["presence"]:
            yield Conflict("presence", False, f"It doesn't affirm what the bank flagged: {format_findings(findings)}.")
        elif findings and not self.question.is_closed:
            for topic in sorted(filter(is_missing.get, topics)):
                yield Conflict(topic, False, f"It doesn't give the {topic} of {format_findings(findings)}.")

    def check_claim(self, claim: Claim, claims: list[Claim]) -> Iterator[Conflict]:
        findings = self._select_findings(claim)
        located = [finding for finding in findings if self._is_match(replace(claim, measurements=[]), finding)]
        matching = [finding for finding in located if self._is_match(claim, finding)]
        flagged = f"the bank flagged {format_findings(findings)}"
        wrong_sides = claim.sides - {finding.side for finding in findings}
        is_side_known = all(finding.side for finding in findings)
        if wrong_sides and not (is_side_known or claim.is_negated):
            yield Conflict("side", False, f"It says {min(wrong_sides)}, but the bank doesn't know the patient's side.")
        if claim.is_negated:
            note = f"It denies what the bank flagged: {format_findings(matching)}."
            yield from [Conflict("presence", is_side_known or len(claim.sides) != 1, note)] if matching else []
        elif not findings and claim.change and self.scan.changes is not None:
            yield Conflict("growth", self.knows_all_changes, f"The comparison found no lesion that is {claim.change}.")
        elif not findings:
            if claim.measured_attributes or claim.sides or claim.count or claim.noun in ("specific", "related"):
                yield Conflict("presence", False, f"The bank flagged no {min(claim.names, default='such lesion')}.")
        elif wrong_sides and is_side_known:
            yield Conflict("side", True, f"It says {min(wrong_sides)}, but {flagged}.")
        elif not located:
            yield Conflict("side", True, "It names the half of the image in which the bank flagged nothing.")
        elif not matching:
            is_known = all(getattr(located[0], name) is not None for name in claim.measured_attributes)
            is_swapped = any(self._is_match(replace(claim, sides=frozenset()), finding) for finding in findings)
            yield Conflict("side" if is_swapped else "size", is_known, f"It gives another measurement: {flagged}.")
        elif self._is_miscounted(claim, claims, len(located), len(matching)):
            yield Conflict("count", True, f"It gives another count: {flagged}.")

    def _is_denial(self, claim: Claim) -> bool:
        """Return whether `claim` denies a finding. After a comparison, "it has resolved" states a change."""
        return claim.is_negated and not (claim.change == "resolved" and self.scan.changes is not None)

    def _is_miscounted(self, claim: Claim, claims: list[Claim], located_count: int, matching_count: int) -> bool:
        count = claim.count or Interval(2 if claim.is_plural and claim.is_asserted else 1, inf)
        # A count may cover a subset, as in "two in the upper lobe and one in the lower".
        counts = [other.count for other in claims if other.count and other.sides == claim.sides]
        is_subset = located_count in (sum(other.low for other in counts), *(other.low for other in counts))
        is_subset |= count.high >= matching_count and sum(not other.is_negated for other in claims) > 1
        is_extra = claim.is_additional and claim.noun == "specific" and len(self.scan.findings) < 2
        return is_extra or count.low > located_count or (count.high < located_count and not is_subset)

    def _select_findings(self, claim: Claim) -> list[StudyFinding]:
        findings, subject = self.scan.flagged_findings, Claim(names=claim.names, change=claim.change)
        if claim.change == "resolved" and self.scan.changes is not None:
            findings = [lesion.finding for lesion in self.scan.changes]
        named = [finding for finding in findings if self._is_match(subject, finding)]
        return select_by_rank(named, claim.rank)

    def _is_match(self, claim: Claim, finding: StudyFinding) -> bool:
        image_sides = {"left" if 2 * x < self.scan.study.size[0] else "right" for x in finding.box[::2]}
        lesion = self.scan.get_change(finding)
        return (
            (not claim.change or lesion is None or lesion.change == claim.change)
            and (not claim.names or not finding.name or finding.name in claim.names)
            and (not claim.sides or not finding.side or finding.side in claim.sides)
            and (not claim.image_sides or bool(claim.image_sides & image_sides))
            and all(interval.contains(getattr(finding, interval.attribute)) for interval in claim.measurements)
        )
