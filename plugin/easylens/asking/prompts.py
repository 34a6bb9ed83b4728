"""Chat messages, model inputs and generation for a question about images."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from easylens.errors import InputError, ModelError
from easylens.presentation import get_processor_presentation
from easylens.settings import DEFAULT_MAX_NEW_TOKENS, MAX_IMAGE_COUNT
from easylens.thinking import split_thinking

type Turn = tuple[str, str]  # a previous question of a conversation, and its answer

MAX_THINKING_TOKENS = 2048  # in addition to max_new_tokens, for a model that starts a thinking trace
MAX_QUESTION_LENGTH = 100_000  # characters
_TILING_OPTIONS = ("do_image_splitting", "do_pan_and_scan")


class Completion(NamedTuple):
    """A model's output."""

    text: str  # with any thinking trace and its markers
    is_truncated: bool = False  # it ended at the token limit


def validate_question(question: str) -> str:
    """Return `question` with lone surrogates replaced. Raise `InputError` if it is empty or too long."""
    if not question.strip():
        raise InputError("The question is empty.")
    if len(question) > MAX_QUESTION_LENGTH:
        raise InputError(f"The question has {len(question):,} characters; the limit is {MAX_QUESTION_LENGTH:,}.")
    return question.encode(errors="replace").decode()


def escape_control_tokens(text: str, tokenizer: Any) -> str:
    """Return `text` with a space inserted into each of the tokenizer's control tokens, such as <image>."""
    added_tokens = tokenizer.added_tokens_decoder.values()
    control_tokens = [token.content for token in added_tokens if token.special or token.content.startswith("<")]
    patterns = [re.escape(token) for token in control_tokens if len(token) > 1 and token in text]
    return re.sub(f"(?={'|'.join(patterns)})(.)", r"\1 ", text) if patterns else text


def build_chat_messages(
    image_parts: Sequence[dict[str, Any]],
    question: str,
    history: Sequence[Turn],
    escape_text: Callable[[str], str],
    slice_labels: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Return a conversation's messages, with `escape_text` applied to each text. `image_parts` start the first.

    `slice_labels` is empty, or has the text that follows each image.
    """
    texts = [*(text for turn in history for text in turn), question]
    if slice_labels:
        # The last label shares a part with the text, since chat templates trim each part and join them directly.
        texts[0] = f"{slice_labels[-1]}\n\n{texts[0]}"
        label_parts = [{"type": "text", "text": label} for label in slice_labels]
        image_parts = [part for pair in zip(image_parts, label_parts, strict=True) for part in pair][:-1]
    return [
        {
            "role": "assistant" if index % 2 else "user",
            "content": [*(image_parts if index == 0 else ()), {"type": "text", "text": escape_text(text)}],
        }
        for index, text in enumerate(texts)
    ]


def prompt(
    processor: Any, images: Sequence[Image.Image], question: str, *, tiles: bool = False, earlier: Sequence[Turn] = ()
) -> Any:
    """Return the model's inputs for the images followed by the question.

    Args:
        processor: The model's processor, which must have a chat template.
        images: PIL images. Each becomes one whole view, which is all that the lens edits.
        question: Plain text. Control tokens in it are escaped.
        tiles: Keep the processor's tiles in addition to the whole view.
        earlier: The conversation's previous questions and answers.
    """
    from easylens.backbones.image_metadata import record_image_metadata
    from easylens.backbones.llava import complete_processor

    if not processor.chat_template:
        raise ModelError(f"The model's processor, {type(processor).__name__}, has no chat template to build a prompt.")
    complete_processor(processor)
    image_parts = [{"type": "image", "image": image.convert("RGB")} for image in images]
    escape_text = partial(escape_control_tokens, tokenizer=processor.tokenizer)
    slice_labels = get_processor_presentation(processor).build_slice_labels(images)
    messages = build_chat_messages(image_parts, validate_question(question), earlier, escape_text, slice_labels)
    tiling_overrides = {
        option: False for option in _TILING_OPTIONS if not tiles and getattr(processor.image_processor, option, False)
    }
    with record_image_metadata(processor):
        return processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=tiling_overrides,
        )


def generate_answer(model: Any, processor: Any, inputs: Any, max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS) -> str:
    """Return the text of `generate_completion` without its thinking trace."""
    return split_thinking(generate_completion(model, processor, inputs, max_new_tokens).text)[1]


def generate_completion(model: Any, processor: Any, inputs: Any, max_new_tokens: int) -> Completion:
    """Decode greedily, so that two answers differ only by the lens's effect.

    If a thinking trace starts within `max_new_tokens`, the limit rises by `MAX_THINKING_TOKENS`, within the context.
    """
    inputs = inputs.to(model.device, model.dtype)
    prompt_length = inputs["input_ids"].shape[1]
    free_token_count = model.config.get_text_config().max_position_embeddings - prompt_length

    def decode_tokens(token_ids: Any) -> str:
        return str(processor.decode(token_ids, skip_special_tokens=False))  # thinking markers can be special tokens

    def stop_without_thinking(token_ids: Any, scores: Any, **kwargs: Any) -> bool:
        is_at_limit = token_ids.shape[1] == prompt_length + max_new_tokens
        return is_at_limit and split_thinking(decode_tokens(token_ids[0, prompt_length:]))[0] is None

    token_ids = model.generate(
        **inputs,
        max_new_tokens=max(max_new_tokens, min(max_new_tokens + MAX_THINKING_TOKENS, free_token_count)),
        do_sample=False,
        logits_processor=[check_finite_logits],
        stopping_criteria=[stop_without_thinking],
    )[0, prompt_length:]
    is_finished = int(token_ids[-1]) in np.atleast_1d(model.generation_config.eos_token_id)
    return Completion(decode_tokens(token_ids[:-1] if is_finished else token_ids).strip(), not is_finished)


def check_finite_logits(input_ids: Any, logits: Any) -> Any:
    """Return `logits`, or raise `ModelError` on overflow. Without this logits processor the answer would be empty."""
    if not logits.amax(-1).isfinite().all():
        raise ModelError(
            "The language model produced logits that are infinite or not numbers. Use the dtype bfloat16 or float32."
        )
    return logits


def compute_image_limit(
    config: Any,
    processor: Any,
    image: Image.Image,
    question: str,
    max_new_tokens: int,
    *,
    tiles: bool = False,
    earlier: Sequence[Turn] = (),
) -> int:
    """Return how many images of this size fit in the model's context, with the question and its answer."""

    def count_prompt_tokens(image_count: int) -> int:
        inputs = prompt(processor, [image] * image_count, question, tiles=tiles, earlier=earlier)
        return int(inputs["input_ids"].shape[1])

    prompt_length = count_prompt_tokens(1)
    tokens_per_image = count_prompt_tokens(2) - prompt_length
    context_length = config.get_text_config().max_position_embeddings
    free_token_count = context_length - prompt_length - max_new_tokens
    if free_token_count < 0:
        raise InputError(
            f"One image and the question take {prompt_length:,} tokens and max_new_tokens is {max_new_tokens:,}, "
            f"but the model holds {context_length:,} in its context. Shorten the question or lower max_new_tokens."
        )
    return int(min(MAX_IMAGE_COUNT, 1 + free_token_count // tokens_per_image))
