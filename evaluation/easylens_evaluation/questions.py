"""The evaluation tasks, and their questions. All are built from the finding's name."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from easylens.claims.wording import DEFAULT_FINDING_NAME
from easylens.errors import InputError
from easylens.injection.cue import REGION_NAMES
from easylens_evaluation.images import EvaluationImage

DEFAULT_TASKS = ("bank", "studies", "presence", "count", "select", "probe", "report")
TASKS = (*DEFAULT_TASKS, "unrelated", "agreement")
YES_NO = ("Yes", "No")
OPTION_LETTERS = ("A", "B", "C", "D")
DISTRACTOR_PSEUDOCOUNT = 0.01  # lets an option that is never correct still be drawn as a distractor

PRESENCE_TEMPLATE = "Does this image show {article} {name}? Answer yes or no."
COUNT_TEMPLATE = "The image is divided into a 3x3 grid of regions. How many of the regions contain {article} {name}?"
SELECT_TEMPLATE = (
    "The image is divided into a 3x3 grid of regions. Which region of the image contains {article} {name}?"
)
CHOICE_INSTRUCTION = "Answer with the letter."
PROBE_PROMPT = "What are the findings in this medical image? Be brief."  # else the first tokens are "The image is"
REPORT_PROMPT = "Describe the findings in this medical image."
UNRELATED_QUESTIONS = tuple(
    f"{question} Answer yes or no."
    for question in (
        "Is this image in color?",
        "Is this a CT scan?",
        "Is there any text in this image?",
        "Is there a metal implant in this image?",
    )
)

Answer = int | float | str  # the index of the chosen reply, the probe's probability, or the report


@dataclass(frozen=True)
class Question:
    """One prompt about one image, with its ground truth."""

    task: str
    image: EvaluationImage
    text: str
    finding: str = ""  # the name that the prompt uses
    present: bool = False  # whether the image shows the finding
    replies: tuple[str, ...] = ()  # the words that the model chooses among; empty for free text
    options: tuple[str, ...] = ()  # the meaning of each reply, in a multiple-choice question
    correct_index: int | None = None


class Topic(NamedTuple):
    """One finding that one image was annotated for."""

    image: EvaluationImage
    name: str
    regions: frozenset[int] | None  # None if the finding is absent

    @property
    def is_present(self) -> bool:
        return self.regions is not None

    def format_question(self, template: str) -> str:
        return template.format(article="an" if self.name[0].lower() in "aeiou" else "a", name=self.name)


class _OptionPool(NamedTuple):
    """The options from which one multiple-choice question is drawn."""

    topic: Topic
    correct_options: list[str]
    distractors: list[str]


def check_tasks(tasks: Sequence[str]) -> tuple[str, ...]:
    """Return `tasks` in canonical order. Raise `InputError` if it is empty or has an unknown name."""
    if not tasks or not set(tasks) <= set(TASKS):
        raise InputError(f"Invalid tasks: {', '.join(tasks) or 'none given'}. Choose from: {', '.join(TASKS)}.")
    return tuple(task for task in TASKS if task in tasks)


def build_topics(images: Sequence[EvaluationImage], bank_findings: Sequence[str]) -> list[Topic]:
    """Return a topic for each finding that an image was annotated for, or else for each of `bank_findings`."""
    bank_names = [name for name in dict.fromkeys(bank_findings) if name]
    default_name = bank_names[0] if len(bank_names) == 1 else DEFAULT_FINDING_NAME
    return [
        Topic(image, name or default_name, image.regions.get(name))
        for image in images
        for name in image.case.read_for or bank_names or [""]
    ]


def build_questions(task: str, topics: Sequence[Topic]) -> list[Question]:
    """Return the questions of a single-image task. Equal `topics` always give equal questions."""
    match task:
        case "count":
            return list(_draw_multiple_choice(task, COUNT_TEMPLATE, [_build_count_pool(topic) for topic in topics]))
        case "select":
            pools = [_build_region_pool(topic, topic.regions) for topic in topics if topic.regions]
            return list(_draw_multiple_choice(task, SELECT_TEMPLATE, [pool for pool in pools if pool.distractors]))
        case "unrelated":
            images = dict.fromkeys(topic.image for topic in topics)
            return [Question(task, image, text, replies=YES_NO) for image in images for text in UNRELATED_QUESTIONS]
        case "presence":
            return [
                Question(
                    task, topic.image, topic.format_question(PRESENCE_TEMPLATE), topic.name, topic.is_present, YES_NO
                )
                for topic in topics
            ]
        case _:
            text = PROBE_PROMPT if task == "probe" else REPORT_PROMPT
            return [Question(task, topic.image, text, topic.name, topic.is_present) for topic in topics]


def _build_count_pool(topic: Topic) -> _OptionPool:
    region_count = len(topic.regions or ())
    distractors = [str(count) for count in range(len(REGION_NAMES) + 1) if count != region_count]
    return _OptionPool(topic, [str(region_count)], distractors)


def _build_region_pool(topic: Topic, regions: frozenset[int]) -> _OptionPool:
    lesion_free_regions = set(range(len(REGION_NAMES))) - regions - topic.image.ignored_regions
    correct_options = [REGION_NAMES[region] for region in sorted(regions)]
    return _OptionPool(topic, correct_options, [REGION_NAMES[region] for region in sorted(lesion_free_regions)])


def _draw_multiple_choice(task: str, template: str, pools: Sequence[_OptionPool]) -> Iterator[Question]:
    """Yield a question for each pool.

    Each letter is correct equally often, and a distractor is weighted by how often it is correct on other images.
    """
    rng = random.Random(0)
    correct_counts = Counter((pool.topic.name, option) for pool in pools for option in pool.correct_options)
    permutation = rng.sample(range(len(pools)), len(pools))
    for (topic, correct_options, distractors), shuffled_index in zip(pools, permutation, strict=True):
        # Weighted sampling without replacement: the smallest exponential draws win.
        sampling_keys = {
            option: rng.expovariate(correct_counts[topic.name, option] + DISTRACTOR_PSEUDOCOUNT)
            for option in distractors
        }
        options = sorted(sampling_keys, key=sampling_keys.__getitem__)[: len(OPTION_LETTERS) - 1]
        rng.shuffle(options)
        correct_index = shuffled_index % (len(options) + 1)
        options.insert(correct_index, rng.choice(correct_options))
        letters = OPTION_LETTERS[: len(options)]
        option_lines = [f"{letter}. {option}" for letter, option in zip(letters, options, strict=True)]
        text = "\n".join([topic.format_question(template), *option_lines, CHOICE_INSTRUCTION])
        yield Question(task, topic.image, text, topic.name, topic.is_present, letters, tuple(options), correct_index)
