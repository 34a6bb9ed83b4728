"""A trial's answers under each arm, where an arm is one way of passing the findings to the model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from PIL import Image

from easylens.asking import generate_answer, prompt
from easylens.asking.findings_prompt import is_findings_prompt_enabled
from easylens.asking.prompt_plan import PromptPlan, build_prompt_plan
from easylens.backbones.encoder import Encoder
from easylens.backbones.hooks import Forward, StopForward, bind_arguments, resolve_method_owner, wrap_method
from easylens.injection.vision_pass import ImageJob, VisionPass
from easylens.results.precomputed_findings import PrecomputedFindings, extract_precomputed_findings
from easylens_evaluation.agreement.trials import Trial
from easylens_evaluation.arms import PLAIN_MODEL_NAME, Arm
from easylens_evaluation.cached_forward import substitute_features

REWRITE_ARM = "the rewrite alone"
REWRITE_AND_CUE_ARM = "rewrite and cue"  # `Lens.apply` with a scan
TEXT_ARM = "text alone"
DEFAULT_ARM = "default"  # `ask_study`
UNDICTATED_ARM = "default without the opening"  # the prompt doesn't say how to start the answer
MAX_NEW_TOKENS_BY_TOPIC = {"describe": 64, "unrelated": 2}
SHORT_ANSWER_MAX_NEW_TOKENS = 24  # for every other topic


class ArmAnswer(NamedTuple):
    """One arm's answer to one question."""

    arm_name: str
    topic: str
    question: str
    answer: str


class _ArmPrompt(NamedTuple):
    """One arm's model input for one question."""

    arm_name: str
    topic: str
    question: str
    features_name: str  # the arm whose image features the model receives
    text: str


class _PromptImages:
    """A prompt's images, preprocessed once, whose features are then reused for all of a trial's questions."""

    def __init__(self, encoder: Encoder, images: Sequence[Image.Image]) -> None:
        self._model, self._backbone = encoder.model, encoder.backbone

        def capture_call(features_method: Forward, /, *args: Any, **kwargs: Any) -> None:
            self.compute_plain_features = partial(features_method, *args, **kwargs)
            self._views = self._backbone.views(bind_arguments(features_method, args, kwargs))
            raise StopForward

        processor = self._backbone.processor
        owner, method_name = resolve_method_owner(self._model, self._backbone.features_path)
        with wrap_method(owner, method_name, capture_call), suppress(StopForward):
            generate_answer(self._model, processor, prompt(processor, images, "?"), 1)

    def compute_lens_features(self, bank: Arm, findings_per_image: Sequence[PrecomputedFindings]) -> tuple[Any, Any]:
        """Return the features method's output with the rewrite, and with both the rewrite and the cue."""
        backbone = self._backbone
        jobs = [
            ImageJob(view, bank.recipe, None, bank.settings, 1, precomputed_findings=findings)
            for view, findings in zip(self._views, findings_per_image, strict=True)
        ]
        vision_pass = VisionPass(jobs, lambda _, image_tokens: bank.steps.run(image_tokens))
        with backbone.watched(self._model, vision_pass):
            rewritten_features = self.compute_plain_features()
        cued_features = deepcopy(rewritten_features)
        vision_pass.write_cues(
            backbone.projected(cued_features),
            backbone.side_inputs(cued_features),
            backbone.encode,
            partial(backbone.embed, self._model),
        )
        return rewritten_features, cued_features


@torch.no_grad()
def answer_trial(trial: Trial, encoder: Encoder, bank: Arm, paper_banks: Sequence[Arm]) -> list[ArmAnswer]:
    """Return every arm's answer to every question of `trial`. Identical inputs are generated once."""
    images = [trial.scan.study.image(slice_index) for slice_index in trial.slice_indices]
    prompt_images = _PromptImages(encoder, images)
    findings_per_image = extract_precomputed_findings(trial.scan, trial.slice_indices)
    features_by_name = {PLAIN_MODEL_NAME: prompt_images.compute_plain_features()}
    for paper_bank in paper_banks:
        features_by_name[paper_bank.name], _ = prompt_images.compute_lens_features(paper_bank, findings_per_image)
    rewritten_features, cued_features = prompt_images.compute_lens_features(bank, findings_per_image)
    features_by_name |= {REWRITE_ARM: rewritten_features, REWRITE_AND_CUE_ARM: cued_features}

    arm_prompts = _build_arm_prompts(trial, list(features_by_name), is_findings_prompt_enabled(bank.settings))
    token_limits: defaultdict[str, dict[str, int]] = defaultdict(dict)  # by features name, then by text
    for arm_prompt in arm_prompts:
        max_new_tokens = MAX_NEW_TOKENS_BY_TOPIC.get(arm_prompt.topic, SHORT_ANSWER_MAX_NEW_TOKENS)
        token_limits[arm_prompt.features_name][arm_prompt.text] = max_new_tokens
    answers = {
        name: generate_answers(encoder, images, features, token_limits[name])
        for name, features in features_by_name.items()
    }
    return [
        ArmAnswer(arm_name, topic, question, answers[features_name][text])
        for arm_name, topic, question, features_name, text in arm_prompts
    ]


def _build_arm_prompts(trial: Trial, features_names: Sequence[str], findings_prompt_enabled: bool) -> list[_ArmPrompt]:
    arm_prompts = []
    for topic, question in trial.build_questions():
        plan, undictated_plan = (
            build_prompt_plan(
                trial.scan,
                question,
                trial.slice_indices,
                findings_prompt_enabled=findings_prompt_enabled,
                dictate_opening=dictate_opening,
            )
            for dictate_opening in (True, False)
        )
        arm_prompts += [_ArmPrompt(name, topic, question, name, question) for name in features_names]
        arm_prompts.append(_ArmPrompt(TEXT_ARM, topic, question, PLAIN_MODEL_NAME, plan.text))
        arm_prompts.append(_ArmPrompt(DEFAULT_ARM, topic, question, _get_features_name(plan), plan.text))
        arm_prompts.append(_ArmPrompt(UNDICTATED_ARM, topic, question, _get_features_name(plan), undictated_plan.text))
    return arm_prompts


def _get_features_name(plan: PromptPlan) -> str:
    """Return the name of the arm whose image features `plan` specifies."""
    if not plan.rewrite:
        return PLAIN_MODEL_NAME
    return REWRITE_AND_CUE_ARM if plan.cue else REWRITE_ARM


def generate_answers(
    encoder: Encoder, images: Sequence[Image.Image], features: Any, max_new_tokens_by_text: Mapping[str, int]
) -> dict[str, str]:
    """Return the answer to each text, with `features` substituted for the vision encoder's output."""
    model, processor = encoder.model, encoder.backbone.processor
    with substitute_features(model, encoder.backbone, features):
        return {
            text: generate_answer(model, processor, prompt(processor, images, text), max_new_tokens)
            for text, max_new_tokens in max_new_tokens_by_text.items()
        }
