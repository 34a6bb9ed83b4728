"""Text normalization, and the measurements and counts in normalized text."""

import re
from math import inf
from typing import Any, NamedTuple
from unicodedata import normalize

from easylens.claims.lexicon import NORMAL, NUMBER_WORDS

RELATIVE_TOLERANCE = 0.1  # or 1 in the attribute's unit, if that is more
MIN_LARGE_MM, MAX_SMALL_MM = 10.0, 30.0  # the diameters that "large" and "small" agree with

_NUMBER = r"(?<![a-wyz\d.])-?\d{1,7}(?:\.\d{1,6})?"
_SCALES = {"mm3": 1, "cm3": 1000, "ml": 1000, "cc": 1000, "hu": 1, "mm": 1, "cm": 10, "inches": 25.4, "inch": 25.4}
_ATTRIBUTES = dict.fromkeys(["mm3", "cm3", "ml", "cc"], "volume_mm3") | {"hu": "mean_intensity"}
_UNIT = rf"(?:{'|'.join(_SCALES)})\b"
_BOUND = r"(?:(?P<below>(?:less|smaller|fewer) than|under|below|[<≤]=?)|(?P<above>\b\w+ than|over|above|[>≥]=?))? ?"
_MEASUREMENT = re.compile(
    rf"{_BOUND}(?P<values>(?:{_NUMBER} ?(?:{_UNIT})? ?(?:to|x|by) ?){{0,2}}{_NUMBER} ?(?P<unit>{_UNIT}))"
    r"(?P<distance> (?:away|from|above|below|behind|deep to|thick|slices?|threshold|cutoff)\b)?"
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_VALUES = {word: value for value, word in [*enumerate(NUMBER_WORDS), *zip(range(20, 100, 10), _TENS, strict=True)]}
_VALUES |= dict.fromkeys(["zwei", "deux", "dos", "dois"], 2) | dict.fromkeys(["drei", "trois", "tres", "tre"], 3)
_SIZE_PAIR, _SIDE_PAIR = r"(\S{,9} [cm]m) and (\S{,9} [cm]m)\D{,30}?", r"(left|right)\D{,20}(left|right)\D{,30}?"
_REPLACEMENTS: dict[str, Any] = {
    r"\\times|\u00d7": " x ",
    r"(?<=\d) ?[-\u2010-\u2014] ?(?=\d)": " to ",
    r"\bnon[- ](?=calci|solid|enhan|specif)": "non",
    r" [-\u2013\u2014] ": ": ",
    r"n['\u2019]t\b|\[ \]|\u2717": " not",
    r"\bmill?imet[er]\w+|毫米|ミリ|мм": "mm",
    r"\bcentimet[er]\w+|厘米|см": "cm",
    r"</?[a-z]+/?>|\\[a-z]+|[\\{}$*_\"`()\[\]~]|(?<=\w)[-\u2010]|(?<=\w)(?=[^\0-\xff])(?<=[!-~])": " ",
    r"\s+|(?<=[^\0-\xff])(?=\w)(?=[!-~])|(?<=\d)(?=[cm]m)": " ",
    r"\b(?:(false)|true)\b": lambda match: "no" if match[1] else "yes",
    r"(?<=\d),(\d{3}\b)?(?(1)|(?=\d))": lambda match: match[1] or ".",
    rf"\b(?:{'|'.join(_VALUES)})\b(?:(?<=ty) (?:{'|'.join(NUMBER_WORDS[1:10])})\b)?": (
        lambda match: str(sum(_VALUES[word] for word in match[0].split()))
    ),
    r" and a half\b": ".5",
    r"[一两三四五六][个個]": lambda match: f" {' 一两三四五六'.index(match[0][0])} ",
    r"\b(?:sub ?|less than a )(?:cm|centimet\w+)": "under 1 cm",
    r"cubic ([cm]m)|([cm]m) ?\^ ?3": r"\1\g<2>3",
    r", units?:|\b(?:second|other) (?=image|slice)|(?<=image) \d+": "",
    rf"(?<!\d )\b({_UNIT}) ?(?:, value)?: ({_NUMBER})(?![\d.]* ?{_UNIT})": r"\2 \1",
    rf"\b((?:size|diameter)(?::| is| of)|measur\w+) ({_NUMBER})(?=[,.]? ?$|, \D)": r"\1 \2 mm",
    rf"\bbetween ({_NUMBER} ?(?:{_UNIT})?) and\b": r"\1 to",
    rf"({_NUMBER})(?=(?:, {_NUMBER}){{0,8}},? and {_NUMBER} ?({_UNIT}))": r"\1 \2",
    rf"{_SIZE_PAIR}{_SIDE_PAIR}respectively|{_SIDE_PAIR}{_SIZE_PAIR}respectively": r"\1\7 \3\5, \2\8 \4\6",
    r"\b((?:count|number|total)\b[a-z ]{0,40}): (?=\d)": r"\1 is ",
    # Pseudo-negations, and other words that don't have their usual sense.
    r"\b(?:no|not|without) (?:\w+ ){0,2}?(?:chang|increas|decreas|grow)\w*|\bunchanged": "stable",
    r"\b(?:can)?not (?:\w+ ){0,2}?(?:resolved|excluded?|ruled? out|only)|\bpart\w+ resolved|\bno doubt": "possibly",
    rf"\bnot {NORMAL.pattern}": "abnormal",
    r"\bno (?=pulmao|lobo|hemisferio|lado)|(?:that's|you're|\ball) right\b|\bleft untreated|\bright (?:away|now)": "",
    r"\b(?:rather than|instead of)": ", not",
    r"(?<!left )(?<!right )\bmiddle lobe": "right middle lobe",
    r"\bbilateral\w*|\bbeid(?:seit\w+|en)|[两双両](?=[肺侧側])|^both$": "left right ",
    r"\b(?:both|either|each|ambos|les 2) (?=(?:\w+ )?(?:lung|side|hemi|kidney|breast|p[ou]+l?mon))": "left right ",
    r"\b(left|right)(?: \w+)? and (?:the )?(left|right)\b(?!\D{0,20}\d| \w+ (?:is|has))": r"\1 \2",
}


class Interval(NamedTuple):
    """The values of a finding's `attribute` that agree with a stated quantity."""

    low: float
    high: float
    attribute: str = "diameter_mm"

    def contains(self, value: float | None) -> bool:
        """Return whether `value` agrees. An unknown value agrees only with a vague quantity, such as "small"."""
        return self.high - self.low == inf if value is None else self.low <= value <= self.high


def add_tolerance(low: float, high: float, attribute: str = "diameter_mm") -> Interval:
    low_margin, high_margin = (max(1, RELATIVE_TOLERANCE * abs(value)) for value in (low, high))
    return Interval(low - low_margin, high + high_margin, attribute)


def normalize_text(text: str) -> str:
    """Return lower-case text without accents or typesetting, with numbers in digits and each unit after its value."""
    text = normalize("NFC", re.sub("[\u0300-\u036f]", "", normalize("NFKD", text.casefold().replace("\u2212", "-"))))
    for pattern, replacement in _REPLACEMENTS.items():
        text = re.sub(pattern, replacement, text)
    return " ".join(text.split())


def extract_measurements(text: str) -> tuple[list[Interval], str]:
    """Return the measurements in `text`, and the rest of it. Of several dimensions, the longest is the diameter."""
    intervals = []
    for match in _MEASUREMENT.finditer(text):
        pairs = re.findall(rf"({_NUMBER}) ?({_UNIT})?", match["values"])
        values = [float(number) * _SCALES[unit or match["unit"]] for number, unit in pairs]
        attribute = _ATTRIBUTES.get(match["unit"], "short_axis_mm" if "short axis" in text else "diameter_mm")
        interval = add_tolerance(min(values) if "to" in match["values"] else max(values), max(values), attribute)
        intervals += [] if match["distance"] else [_apply_bound(match, max(values), interval)]
    if adjective := re.search(r"\b(?:(small|tiny)|large|huge|massive)\b", re.sub(r"\bhow \w+", "", text)):
        intervals.append(Interval(-inf, MAX_SMALL_MM) if adjective[1] else Interval(MIN_LARGE_MM, inf))
    return intervals, _MEASUREMENT.sub("", text)


def find_count(text: str, noun_pattern: str, is_expected: bool) -> Interval | None:
    """Return the count in `text`, which has no measurements. If a count `is_expected`, a number needs no noun."""
    text = re.sub(
        r"\b(?:slice|the|this|\w+e(?:r|st)|left|right|nodule|lesion|intensity is) -?[\d.]+|how many", "", text
    )
    text = re.sub(r"\b(?:multiple|several|\w*numer(?:ous|able)|many|few|scattered)\b", "more than 1", text)
    text = re.sub(r"\b(?:single|solitary|lone)\b", "1", text)
    suffix = rf"(?= +(?:(?!(?:of|has|is|with|for|the|to)\b)[a-z]+ +){{0,4}}{noun_pattern}| (?:is |are )?[io]n the)"
    suffix = "" if is_expected or re.search(r"\b(?:count|number|total)\b", text) else suffix
    if match := re.search(rf"{_BOUND}(?<![\w.])(?P<value>\d{{1,6}})(?![\w%]|\.\d| month| year){suffix}", text):
        value = int(match["value"])
        return _apply_bound(match, value + bool(match["above"]) - bool(match["below"]), Interval(value, value))
    return None


def _apply_bound(match: re.Match[str], limit: float, interval: Interval) -> Interval:
    low, high = (-inf, limit) if match["below"] else (limit, inf) if match["above"] else interval[:2]
    return Interval(low, high, interval.attribute)
