"""Questions about a study: the prompt includes the bank's findings, and the answer is checked against them."""

from easylens.asking.local import ask_study
from easylens.asking.prompts import (
    compute_image_limit,
    generate_answer,
    prompt,
    validate_question,
)
from easylens.asking.reply import Reply

__all__ = [
    "Reply",
    "ask_study",
    "compute_image_limit",
    "generate_answer",
    "prompt",
    "validate_question",
]
