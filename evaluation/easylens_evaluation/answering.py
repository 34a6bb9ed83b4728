"""The model's answer to one evaluation question."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from easylens.asking import generate_answer
from easylens.asking.prompts import check_finite_logits
from easylens.backbones import Backbone
from easylens.claims.wording import get_head_noun
from easylens_evaluation.questions import Answer, Question

PROBE_STEP_COUNT = 3  # T in the paper's appendix B.2
PROBE_TOP_K = 20  # its K, which the paper doesn't state
MAX_REPORT_TOKENS = 160
MIN_SUBWORD_LENGTH = 3  # shorter subwords start too many other words to indicate the finding


def answer_question(model: Any, backbone: Backbone, question: Question, inputs: Any) -> Answer:
    """Return the generated report, the probe's probability, or the index of the most probable allowed reply."""
    if question.task == "report":
        return generate_answer(model, backbone.processor, inputs, MAX_REPORT_TOKENS)
    if question.task == "probe":
        step_logits = _generate_logits(model, inputs, PROBE_STEP_COUNT)
        return compute_probe_probability(step_logits, find_lesion_token_ids(backbone, question.finding))
    (logits,) = _generate_logits(model, inputs, 1)
    reply_logits = [logits[_find_first_token_ids(backbone, reply)].logsumexp(0) for reply in question.replies]
    return int(torch.stack(reply_logits).argmax())


def compute_probe_probability(logits: Tensor, token_ids: Iterable[int]) -> float:
    """Return the probability mass of `token_ids` within each step's top k, averaged over the steps.

    Args:
        logits: [steps, vocabulary].
        token_ids: The tokens that indicate the finding.
    """
    top_k = logits.softmax(-1).topk(min(PROBE_TOP_K, logits.shape[-1]))
    is_selected = torch.isin(top_k.indices, top_k.indices.new_tensor(list(token_ids)))
    return float(top_k.values[is_selected].sum()) / PROBE_STEP_COUNT


def find_lesion_token_ids(backbone: Backbone, finding: str) -> set[int]:
    """Return the subword ids of the finding's key word: singular and pluralize_name, lower case and capitalized."""
    word = get_head_noun(finding)
    spellings = [spelling for inflection in (word, f"{word}s") for spelling in (inflection, inflection.capitalize())]
    token_ids = {
        token_id
        for spelling in spellings
        for prefix in ("", " ")
        for token_id, subword in _tokenize_text(backbone, prefix + spelling)
        if len(subword) >= MIN_SUBWORD_LENGTH
    }
    return token_ids or set(_find_first_token_ids(backbone, word))


def _find_first_token_ids(backbone: Backbone, word: str) -> list[int]:
    """Return the id of the first token of each spelling of `word`."""
    spellings = {word, word.lower()} if len(word) > 1 else {word}  # the article "a" is not the option A
    return sorted({_tokenize_text(backbone, prefix + spelling)[0][0] for spelling in spellings for prefix in ("", " ")})


def _tokenize_text(backbone: Backbone, text: str) -> list[tuple[int, str]]:
    """Return the (token id, subword) pairs of `text`, without whitespace tokens."""
    tokenizer = backbone.processor.tokenizer
    tokens = [(token_id, tokenizer.decode([token_id]).strip()) for token_id in backbone.encode(text)]
    return [(token_id, subword) for token_id, subword in tokens if subword]


def _generate_logits(model: Any, inputs: Any, step_count: int) -> Tensor:
    """Return [steps, vocabulary] greedy logits. Uses `generate`, whose arguments all model families share."""
    output = model.generate(
        **inputs.to(model.device, model.dtype),
        max_new_tokens=step_count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        logits_processor=[check_finite_logits],
    )
    return torch.cat(output.logits).float()
