"""Separation of a reasoning model's thinking trace from its answer."""

import re

# MedGemma 1.5's markers, Gemma 4's thought channel, and the tags of Qwen and others.
_START_MARKER = re.compile(r"(?:<unused94>|<\|channel>)(?:thought\b)?|<think>")
_END_MARKER = re.compile(r"<unused95>|<channel\|>|</think>")


def split_thinking(text: str) -> tuple[str | None, str]:
    """Return the thinking trace, or None if `text` has none, and the answer. Decode `text` with its special tokens.

    A trace without an end marker was truncated. One without a start marker was started by the chat template.
    """
    *traces, remainder = _END_MARKER.split(text)
    answer, *truncated_traces = _START_MARKER.split(remainder)
    thinking = _START_MARKER.sub("", "\n".join([*traces, *truncated_traces])).strip()
    return thinking or None, answer.strip()
