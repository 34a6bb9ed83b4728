"""Parsing of a question: its topics, its subject and its answer options."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from easylens.claims.lexicon import compile_words
from easylens.claims.parsing import SENTENCE_END, Claim, ClaimParser
from easylens.claims.quantities import normalize_text

_TOPICS = {
    "count": compile_words("how_many(?!_[cm]m) number_of count wie_viele combien [cq]uant[oi]s 几"),
    "size": compile_words("""how_(?:large|big|wide|small|many_[cm]m) size* diamet* dimension* width measure* gross*
        (?:its|the)_volume intensity attenuation"""),
    "side": compile_words("""left right sides? where laterality loca[lt]* which_(?:lung|hemisphere|kidney|breast) wo
        welche*_(?:seite|lunge) ou_(?:est|se) quel_(?:cote|poumon) d?onde dove lado 哪 どこ"""),
    "description": compile_words("""des?cri* beschreib* report* summar* findings? impression interpret* analy[sz]* list
        tell_me_about what.{0,60}_(?:see|seen|shows?|shown|visible|notice|find|found|wrong|abnormal*) 描述 説明"""),
}
_OPEN = compile_words("how what which where why describe list count give state name summar* report write me_the about")
_FORMAT = compile_words("json yaml xml csv table yes_or_no letter (?:1|single)_word (?:start|begin)_(?:your|with)")
_REPORT = compile_words("report(?!_(?:the|any|all|its?|each|whether|if|how)_) *bericht compte_rendu informe 报告")
_RELATED = compile_words("it its they them disease concern* diagnos* problem* wrong normal healthy clear risk suspic*")
_ENGLISH = compile_words("the is are it this what how should do does be")
_SINCE_PRIOR = re.compile(
    r" (?:since|from|compared (?:to|with)) (?:the )?(?:prior|previous|last|earlier)(?: \w+)?(?=\W*$)"
)
_UNRELATED = re.compile(
    r"\b(?:modality|plane|axial|colou?r|resolution|quality|window|body part|(?:kind|type) of (?:scan|image))\b"
    r"|^(?:(?:is|are) there|is this(?: \w+)? an?|any|(?:do|can) you see|does (?:\w+ ){1,2}(?:show|have|contain))\b"
    r"|^how many (?!are|do|can|[cm]m)\w"
)


@dataclass(frozen=True)
class Question:
    topics: set[str]  # of presence, side, size, count and description; empty if it is about something else
    unverifiable_topics: list[str]
    subject: Claim  # for a yes/no question, what "yes" would state
    is_closed: bool  # a yes/no question
    is_recognized: bool  # the findings determine the answer
    accepts_findings: bool  # a statement of the findings may answer it: it asks what there is, or isn't in English
    options: dict[str, str]  # by lower-case letter or digit
    has_format: bool  # it prescribes the answer's format
    is_report_request: bool
    is_about_image_side: bool


def parse_question(question: str, names: Collection[str]) -> Question:
    """Parse a question about the findings called `names`. If in doubt, it counts as being about them."""
    stem, *options = re.split(r"(?:^|\s)\(?([A-Ha-h1-9])[.)]\s", question)
    parser, text = ClaimParser(names), normalize_text(stem if len(options) >= 4 else question)
    sentences = [part.strip() for sentence in SENTENCE_END.split(text) for part in sentence.split(": ")]
    sentence = next((part for part in sentences if part.endswith("?")), sentences[0])[-400:]
    sentence = re.sub(r"^(?:please |(?:can|could|would) you (?:please )?(?!see))|\b(?:whether|if)\b", "", sentence)
    subject = parser.parse_phrase(_SINCE_PRIOR.sub("", sentence).strip(" ?."))
    topics = {topic for topic, words in _TOPICS.items() if words.search(text)}
    is_closed = not (_OPEN.search(sentence) or (len(subject.sides) > 1 and " or " in sentence))
    is_closed &= not (topics and subject.has_unknown_words and not re.match("is |are |do |does |has ", sentence))
    is_related = "description" in topics or _RELATED.search(text) or parser.parse_phrase(text[-400:]).noun
    is_other = subject.is_other_subject or (_UNRELATED.search(sentence) and not subject.has_attributes)
    topics = topics - {"description"} if is_closed or len(topics) > 1 else topics
    return Question(
        topics=set() if is_other and not is_related else topics or {"presence"},
        unverifiable_topics=[] if topics == {"description"} else parser.find_unverifiable_topics(text),
        subject=subject,
        is_closed=is_closed,
        is_recognized=not subject.has_unknown_words if is_closed else bool(topics),
        accepts_findings=bool(is_related or not is_other) and (subject.is_asserted or not _ENGLISH.search(text)),
        options=dict(zip(map(str.lower, options[::2]), map(normalize_text, options[1::2]), strict=True)),
        is_about_image_side=bool(re.search(r"\bside of (?:the|this) image", text)),
        has_format=bool(options or _FORMAT.search(text)),
        is_report_request=topics <= {"description"} and not re.match("is |do", sentence) and bool(_REPORT.search(text)),
    )
