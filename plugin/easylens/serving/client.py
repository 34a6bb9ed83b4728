"""Requests about a study for the stock `openai` client. This module needs neither vLLM nor access to the bank."""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from io import BytesIO
from os import PathLike
from typing import Any

from PIL import Image

from easylens.asking.findings_prompt import select_slices
from easylens.asking.prompt_plan import PromptPlan, build_prompt_plan
from easylens.asking.prompts import Turn, build_chat_messages, validate_question
from easylens.errors import InputError
from easylens.imaging import Study, normalize_window, read_study
from easylens.imaging.stamps import build_png_info
from easylens.imaging.windows import NATIVE_WINDOW
from easylens.network import check_transport
from easylens.presentation import get_presentation
from easylens.results.precomputed_findings import extract_precomputed_findings
from easylens.results.study_scan import StudyScan
from easylens.serving.options import EXTENSION_KEY, RequestOptions
from easylens.settings import MAX_IMAGE_COUNT

# The client has no tokenizer, but every supported model's control tokens have the form <image> or <|im_end|>.
_CONTROL_TOKEN_START = re.compile(r"<(?=[|/]?[A-Za-z][\w-]*\|?>)")


def study_request(
    client: Any,
    path: str | PathLike[str] | StudyScan,
    question: str,
    *,
    slices: Iterable[int] | None = None,
    series: str | None = None,
    window: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Return the arguments for `client.chat.completions.create`. They have pixels and findings, and no header data.

    Args:
        client: An `openai.OpenAI`. Its `base_url` must pass `network.check_transport`.
        path: A DICOM series or any other study, which is read in the bank's window; or the result of `scan_study`,
            whose findings are stated in the prompt and replace the server's per-image detection.
        question: Plain text. Control tokens in it are escaped.
        slices: Slice indices, counted from the feet and sent in that order. By default, a scan's key slices, or all
            the slices of a path.
        series: The series to read from a DICOM directory.
        window: The window, for a bank that records none.
        **options: `preset`, `cue`, `enabled` and `study_size`, which defaults to the study's slice count.
    """
    question = validate_question(question)
    check_transport(str(client.base_url))
    server_description = client.get(f"/{EXTENSION_KEY}", cast_to=object)
    if isinstance(path, StudyScan):
        scan, study = path, path.study
        check_server_window(server_description, study.window)
    else:
        check_server_window(server_description, window)
        scan, study = None, read_study(path, server_description["window"] or window or NATIVE_WINDOW, series=series)

    image_limit = get_server_image_limit(server_description)
    if slices is not None:
        slice_indices = sorted(set(slices))
    elif scan is not None:
        slice_indices = select_slices(scan, image_limit)
    else:
        slice_indices = list(range(len(study)))
    _check_slice_indices(study, slice_indices, image_limit)

    request_options, text = RequestOptions.from_dict({"study_size": len(study)} | options), question
    if scan is not None and request_options.enabled:
        plan = build_prompt_plan(
            scan, question, slice_indices, findings_prompt_enabled=request_options.cue is not False
        )
        request_options, text = apply_prompt_plan(request_options, plan), plan.text
    return {
        "model": client.models.list().data[0].id,
        "messages": build_request_messages(server_description, study, slice_indices, text),
        "extra_body": {EXTENSION_KEY: request_options.model_dump(mode="json", exclude_unset=True)},
    }


def _check_slice_indices(study: Study, slice_indices: Sequence[int], image_limit: int) -> None:
    """Raise `InputError` unless the sorted `slice_indices` are in `study` and number 1 to `image_limit`."""
    if not slice_indices or slice_indices[0] < 0 or slice_indices[-1] >= len(study):
        raise InputError(
            f"{study.path} has slices 0 to {len(study) - 1}. `slices` must be one or more of those, "
            f"got {slice_indices}."
        )
    if len(slice_indices) > image_limit:
        raise InputError(
            f"The server takes {image_limit} images in a prompt, not {len(slice_indices)}. "
            f"Choose some of {study.path} with `slices`, or pass the result of `scan_study` as `path`."
        )


def get_server_image_limit(server_description: Mapping[str, Any]) -> int:
    """Return the maximum image count of a prompt. vLLM's default limit is far above what any model supports."""
    return int(min(server_description["max_images"], MAX_IMAGE_COUNT))


def check_server_window(server_description: Mapping[str, Any], window: str | None) -> None:
    """Raise `InputError` if `window` differs from the window that the server's bank records."""
    server_window = server_description["window"]
    if window and server_window not in (None, normalize_window(window)):
        raise InputError(f"The server's bank was built with the window {server_window}, not {window}.")


def apply_prompt_plan(options: RequestOptions, plan: PromptPlan) -> RequestOptions:
    """Return `options` with the findings and the cue setting that make the server execute `plan`."""
    findings = extract_precomputed_findings(plan.scan, plan.slice_indices)
    if not plan.rewrite:
        findings = [() for _ in findings]
    return RequestOptions.from_dict(options.model_dump(exclude_unset=True) | {"findings": findings, "cue": plan.cue})


def build_request_messages(
    server_description: Mapping[str, Any],
    study: Study,
    slice_indices: Sequence[int],
    text: str,
    history: Sequence[Turn] = (),
) -> list[dict[str, Any]]:
    """Return the `messages` of a chat completion request, with control tokens escaped."""
    images = [study.image(slice_index) for slice_index in slice_indices]
    image_parts = list(map(encode_image_part, images))
    slice_labels = get_presentation(server_description.get("family")).build_slice_labels(images)
    return build_chat_messages(image_parts, text, history, partial(_CONTROL_TOKEN_START.sub, "< "), slice_labels)


def encode_image_part(image: Image.Image) -> dict[str, Any]:
    """Return `image` as a part of a chat message, in PNG: JPEG would blur a lesion that is a few pixels wide."""
    buffer = BytesIO()
    image.save(buffer, "PNG", compress_level=1, pnginfo=build_png_info(image))
    encoded_png = base64.b64encode(buffer.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded_png}"}}
