"""Turning a chat completion that names a job into one with the study's slices and findings."""

from collections.abc import Mapping
from itertools import batched
from typing import Any

from easylens.asking import validate_question
from easylens.asking.findings_prompt import select_slices
from easylens.asking.prompt_plan import build_prompt_plan
from easylens.errors import InputError
from easylens.serving.answer_checks import AnswerContext, get_message_text
from easylens.serving.client import apply_prompt_plan, build_request_messages, get_server_image_limit
from easylens.serving.options import EXTENSION_KEY, RequestOptions
from easylens_service.runner import StudyService
from easylens_service.stored_scans import StoredSeries

STUDY_KEY = "study"
_INSTRUCTION_ROLES = ("system", "developer")


def get_study_id(body: Any) -> Any:
    """Return the `study` option of a request's body, or None."""
    options = body.get(EXTENSION_KEY) if isinstance(body, dict) else None
    return options.get(STUDY_KEY) if isinstance(options, dict) else None


def expand_study_request(
    service: StudyService, server_description: Mapping[str, Any], body: dict[str, Any]
) -> tuple[dict[str, Any], AnswerContext]:
    """Return the body for vLLM, and what its answer is checked against."""
    option_values = dict(body[EXTENSION_KEY])
    job_id, series_number = option_values.pop(STUDY_KEY), option_values.pop("series", None)
    options = RequestOptions.from_dict(option_values)
    if not isinstance(job_id, str) or options.findings is not None:
        raise InputError("`study` must be a job's id, and it replaces `findings`.")
    instructions, (*earlier_texts, question) = _split_messages(body.get("messages"))
    question = validate_question(question)

    series = StoredSeries(service, job_id, series_number)
    scan, text = series.scan, question
    slice_indices = select_slices(scan, get_server_image_limit(server_description))
    series.render_slices(slice_indices)
    if options.enabled:
        is_cue_enabled = options.cue is not False and service.config.is_cue_allowed
        plan = build_prompt_plan(scan, question, slice_indices, findings_prompt_enabled=is_cue_enabled)
        options, text = apply_prompt_plan(options, plan), plan.text
    history = [(user_text, answer) for user_text, answer in batched(earlier_texts, 2, strict=True)]
    messages = build_request_messages(server_description, scan.study, slice_indices, text, history)
    changes = {"messages": instructions + messages, EXTENSION_KEY: options.model_dump(mode="json", exclude_unset=True)}
    return body | changes, AnswerContext(question, scan, slice_indices, server_description["findings"], job_id)


def _split_messages(messages: Any) -> tuple[list[Any], list[str]]:
    """Return the system messages, and the text of each other message."""
    if isinstance(messages, list) and all(isinstance(message, dict) for message in messages):
        instructions = [message for message in messages if message.get("role") in _INSTRUCTION_ROLES]
        turns = [message for message in messages if message.get("role") not in _INSTRUCTION_ROLES]
        expected_roles = ["user", "assistant"] * (len(turns) // 2) + ["user"]
        if [turn.get("role") for turn in turns] == expected_roles and all(map(_is_text_message, messages)):
            return instructions, list(map(get_message_text, turns))
    raise InputError("With `study`, messages must be text only, and alternate from `user` to `assistant` to `user`.")


def _is_text_message(message: dict[str, Any]) -> bool:
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, dict) and part.get("type") == "text" for part in content)
    return isinstance(content, str)
