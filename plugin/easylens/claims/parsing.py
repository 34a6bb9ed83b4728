"""Parsing of text into claims. A phrase that names the finding starts one, and a phrase of attributes extends it."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from easylens.claims import lexicon
from easylens.claims.lexicon import NEGATION, NORMAL, compile_words
from easylens.claims.markup import Line
from easylens.claims.quantities import Interval, extract_measurements, find_count, normalize_text
from easylens.claims.wording import get_head_noun, pluralize_name
from easylens.results.study_findings import Side

SENTENCE_END = re.compile(r"(?<=[.!?。])(?!\d)")
_DELIMITER = re.compile(
    r"([,;:|、]|\b(?:and|or|with|but|however|(?:al)?though|whereas|while|except|(?:apart|aside) from|other than"
    r"|causing|compressing|displacing|und|aber|et|mais|pero)\b|(?=\b(?:without|nor|ohne|sans|sin|sem|senza)\b))"
)
_NEGATED_LIST = re.compile(rf"(?:there (?:is|are) |(?!.*\b(?:is|are)\b).*){NEGATION.pattern} (?!seen|present)")
_TRAILING_NEGATION = re.compile(r"^(?!an? |the)((?:\w+,? ){1,8}(?:or|and) (?:\w+ ){1,2})(?:is|are) (?:not|absent)")
_DEFINITION = re.compile(r"an? (?:\w+ ){1,2}(?:is an?|refers)\b|(?:\w+ ){0,3}[a-z]+[^i\W]s (?:under|[<>]|\w+ than)")
_IMAGE_SIDE = re.compile(r"\b(?:left|right)(?: (?:hand|side|half|part))* of (?:the|this) image|\bimage's \w+")
_ADDITIONAL = compile_words("(?:an)?other* additional second further else* remain* rest except (?:apart|aside)_from")
_DISMISSAL = re.compile(r"\b(?:is|are|represents?)(?: just| \w+ly)?(?: an?)?(?: blood)? (?:vessel|art.fact|rib\b)")


@dataclass
class Claim:
    """What a phrase, or a run of phrases, states about the findings."""

    noun: Literal["specific", "related", "generic"] | None = None  # such as "nodule", "opacity" and "abnormality"
    names: frozenset[str] = frozenset()  # of the findings that the noun names; empty for any
    sides: frozenset[Side] = frozenset()  # the patient's
    image_sides: frozenset[Side] = frozenset()
    measurements: list[Interval] = field(default_factory=list)
    count: Interval | None = None
    change: str | None = None  # since a prior study
    rank: str | None = None  # "largest" or "smallest"
    is_negated: bool = False
    is_plural: bool = False
    is_additional: bool = False  # "another nodule"
    is_asserted: bool = False  # the phrase says that something exists
    is_hypothetical: bool = False  # its attributes are checked, but it affirms nothing
    is_other_subject: bool = False
    has_unknown_words: bool = False

    @property
    def measured_attributes(self) -> set[str]:
        return {interval.attribute for interval in self.measurements if not interval.contains(None)}

    @property
    def has_attributes(self) -> bool:
        return bool(self.sides or self.image_sides or self.measurements or self.count or self.change)

    def merge(self, other: Claim) -> bool:
        """Add the attributes of `other`, unless the two can't be about one finding. Return whether it merged."""
        is_closed = other.is_additional or self.is_negated or self.is_plural or (self.count and self.count.high > 1)
        is_repeated = self.measured_attributes & other.measured_attributes or (self.sides and other.sides - self.sides)
        if is_closed or is_repeated or (other.count and (self.count or self.measurements)) or other.rank:
            return False
        self.measurements = self.measurements + other.measurements
        for name in ("noun", "names", "sides", "image_sides", "count", "change", "is_negated", "is_asserted"):
            setattr(self, name, getattr(self, name) or getattr(other, name))
        return True


class ClaimParser:
    """A parser of normalized text about the findings called `names`."""

    def __init__(self, names: Collection[str]) -> None:
        self._nouns = {name: _compile_noun(get_head_noun(normalize_text(name))) for name in names if name}
        self._specific_noun = _join_patterns(lexicon.LESION_NOUN, *self._nouns.values())
        self._any_noun = _join_patterns(self._specific_noun, lexicon.RELATED_NOUN, lexicon.GENERIC_NOUN)
        name_words = [f"{word}s?" for word in re.findall(r"\w+", normalize_text(" ".join(names)))]
        self._name_word = _join_patterns(self._specific_noun, compile_words(" ".join(["lesion", *name_words])))
        self._organs = lexicon.find_organs(" ".join(names))
        known_words = [lexicon.ORGANS[organ] for organ in self._organs or ("lung", "brain")]
        known_words += [lexicon.FILLER, lexicon.EXISTENTIAL, *lexicon.SIDES.values()]
        self._known_word = _join_patterns(self._any_noun, self._name_word, NEGATION, NORMAL, *known_words)

    def find_unverifiable_topics(self, text: str) -> list[str]:
        """Return the topics in `text` that findings don't cover. "other" is any other organ or condition."""
        text = self._name_word.sub("", text)
        topics = [topic for topic, words in lexicon.UNVERIFIABLE_TOPICS.items() if words.search(text)]
        return topics + ["other"] * bool(lexicon.OTHER_SUBJECT.search(text) or self._names_other_organ(text))

    def parse_lines(self, lines: Iterable[Line], is_count_expected: bool = False) -> list[Claim]:
        claims: list[Claim] = []
        for label, text in lines:
            context = self.parse_phrase(label.rstrip(":"))
            for sentence in SENTENCE_END.split(text):
                if not sentence.endswith("?"):
                    context = self._parse_sentence(sentence.strip(" .!。"), context, claims, is_count_expected)
        return claims

    def _parse_sentence(self, sentence: str, context: Claim, claims: list[Claim], is_count_expected: bool) -> Claim:
        """Extend `claims` with those of `sentence`. `context` holds the labels so far, and is returned updated."""
        start, previous, is_hypothetical = len(claims), context, bool(_DEFINITION.match(sentence))
        for text, is_label in _split_phrases(sentence):
            phrase = self.parse_phrase(text, is_count_expected or (context.is_plural and text.isdigit()))
            is_hypothetical |= bool(lexicon.NON_ASSERTION.search(text))
            phrase.sides = phrase.sides or (frozenset() if phrase.is_other_subject else context.sides)
            if is_label and not (phrase.measurements or phrase.count or (phrase.noun and phrase.is_negated)):
                previous = phrase if phrase.has_unknown_words or phrase.noun or phrase.sides else previous
                subject = phrase if phrase.noun == "specific" else context
                context = replace(subject, sides=phrase.sides, is_other_subject=phrase.is_other_subject)
                continue
            last = claims[-1] if len(claims) > start else None
            is_incomplete = bool(last and not (last.noun or last.is_negated or last.measurements or last.count))
            phrase.is_other_subject |= phrase.is_negated and phrase.has_unknown_words and not phrase.noun
            if phrase.noun in (None, "generic") and not text.startswith("it "):  # it continues the previous subject
                phrase.is_other_subject |= previous.is_other_subject and not last
                phrase.is_other_subject |= phrase.is_negated and previous.has_unknown_words and not previous.noun
            previous, phrase.is_hypothetical = phrase, phrase.is_hypothetical or is_hypothetical
            is_exception = phrase.is_negated and _ADDITIONAL.search(text if phrase.names else sentence)
            if phrase.is_other_subject or is_exception:
                if last and text.startswith("without"):
                    last.sides = last.sides or phrase.sides  # "a nodule without calcification in the right lung"
                elif is_incomplete and len(claims) == start + 1:
                    claims.pop()  # "in the right lung, there is an effusion"
            elif phrase.is_negated and last and not phrase.noun and phrase.sides <= context.sides:
                last.is_negated = True  # "finding: nodule, present: no"
            elif is_hypothetical and not (phrase.sides or re.search(r"\bth(?:e|is) (?:\w+ )?[\d.]+ [cm]m", text)):
                continue
            elif phrase.noun or phrase.has_attributes or phrase.rank or phrase.is_negated or text == "yes":
                can_merge = is_incomplete or (claims and not phrase.noun and not phrase.is_negated)
                if not phrase.noun and context.noun == "specific":
                    phrase.noun, phrase.names = context.noun, context.names
                if not (can_merge and claims[-1].merge(phrase)):
                    claims.append(phrase)
        return context

    def parse_phrase(self, text: str, is_count_expected: bool = False) -> Claim:
        """Return the claim of one phrase, which may be a negated list whose items "|" separates."""
        image_sides = " ".join(_IMAGE_SIDE.findall(text))
        measurements, text = extract_measurements(_IMAGE_SIDE.sub("", text))
        specific_noun = self._specific_noun.search(text)
        rank = re.search(r"\b(?:(small)est|(?:larg|bigg)est|dominant)\b|\bthe (?:(small)|larg|bigg)er\b", text)
        claim = Claim(
            names=frozenset(name for name, pattern in self._nouns.items() if pattern.search(text)),
            sides=frozenset(side for side, words in lexicon.SIDES.items() if words.search(text)),
            image_sides=frozenset(side for side in lexicon.SIDES if side in image_sides),
            measurements=measurements,
            count=find_count(text, self._any_noun.pattern, is_count_expected),
            change=next((name for name, words in lexicon.CHANGES.items() if re.search(rf"\b({words})\b", text)), None),
            rank=("smallest" if rank[1] or rank[2] else "largest") if rank else None,
            has_unknown_words=self._has_unknown_words(text),
        )
        claim.is_asserted = bool(lexicon.EXISTENTIAL.search(text)) or not claim.has_unknown_words
        if not (noun := specific_noun or self._any_noun.search(text)):
            claim.is_negated = bool(NEGATION.search(text) or NORMAL.search(text))
            subject = re.split(r"^it |\b(?:near|from|abut\w*|adjacent|behind|against)\b", text)[0]
            claim.is_other_subject = "other" in self.find_unverifiable_topics(subject)
            return claim
        claim.noun = "specific" if specific_noun else "related" if lexicon.RELATED_NOUN.match(noun[0]) else "generic"
        claim.is_plural = bool(specific_noun and re.search(r"(?<![siu])s$", noun[0]))
        before, after = text[: noun.start()], text[noun.end() :]
        claim.is_additional = bool(_ADDITIONAL.search(re.split(" of | for ", before)[-1]))
        if NEGATION.search(before + noun[0]) or (claim.noun == "generic" and NORMAL.search(text)):
            qualifiers = self.find_unverifiable_topics(f"{before.split('|')[-1]} {after.split('|')[0]}")
            claim.is_negated = not (qualifiers and re.search(r"\b(?:in|of|within|around) the\b", before))
            # "No calcified nodule", "no mass" and "no acute abnormality" neither deny nor affirm a nodule.
            is_qualified = not specific_noun and (claim.noun == "related" or claim.has_unknown_words or "acute" in text)
            claim.is_other_subject = claim.is_negated and bool(qualifiers or is_qualified)
        elif negation := NEGATION.search(after):
            claim.is_negated = not self._has_unknown_words(after[negation.end() :])
            claim.is_hypothetical = not self.find_unverifiable_topics(after[negation.end() :])
        elif len(re.findall("[a-z]{2,}", before + after)) > 1 and not self._known_word.search(f"{before} {after}"):
            claim.is_hypothetical = not self.find_unverifiable_topics(text)  # an unknown language may hide a negation
        claim.is_negated |= bool(_DISMISSAL.search(after))
        claim.is_other_subject |= not specific_noun and "other" in self.find_unverifiable_topics(before)
        claim.is_other_subject |= self._names_other_organ(text)
        return claim

    def _has_unknown_words(self, text: str) -> bool:
        return any(map(str.isalpha, self._known_word.sub("", text)))

    def _names_other_organ(self, text: str) -> bool:
        return bool(self._organs and (organs := lexicon.find_organs(text)) and not organs & self._organs)


def _join_patterns(*patterns: re.Pattern[str]) -> re.Pattern[str]:
    return re.compile(f"(?:{'|'.join(pattern.pattern for pattern in patterns)})")


def _compile_noun(noun: str) -> re.Pattern[str]:
    forms = compile_words(re.sub(r"[^\w ]", "", f"{noun} {noun.removesuffix('s')} {pluralize_name(noun)}"))
    return _join_patterns(forms, *(words for words in lexicon.SYNONYMS if words.search(noun)))


def _split_phrases(sentence: str) -> list[tuple[str, bool]]:
    """Return each phrase, and whether a colon follows it. A negated list stays one phrase."""
    *parts, last_phrase = map(str.strip, _DELIMITER.split(_TRAILING_NEGATION.sub(r"no \1", sentence)))
    phrases, prefix = [], ""
    for text, delimiter, following in zip(parts[::2], parts[1::2], [*parts[2::2], last_phrase], strict=False):
        is_item = delimiter in (",", "and", "、") and not re.match(r"(?:an?|the|there|it|only|no|\d+)\b", following)
        is_continued = is_item or delimiter == "or" or following.startswith("nor")
        is_continued &= bool(prefix or _NEGATED_LIST.match(text))
        phrases += [] if is_continued else [(prefix + text, delimiter == ":")]
        prefix = f"{prefix}{text} | " if is_continued else ""
    return [phrase for phrase in (*phrases, (prefix + last_phrase, False)) if phrase[0]]
