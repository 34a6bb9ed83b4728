"""Model execution for an evaluation: scans each image and answers its questions, unless the journal has the result."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor

from easylens.asking import prompt
from easylens.backbones.encoder import Encoder, prefetch_items
from easylens.backbones.fingerprint import check_model_matches_bank
from easylens.detection.image.base import ImageTokens
from easylens.injection.step import StepResult
from easylens.journal import Journal
from easylens.loading import ModelSource
from easylens.progress import Progress
from easylens.results.image_scan import Grid, Scan
from easylens.results.schema import dump_scan, load_scan
from easylens.user_cache import compute_cache_key
from easylens_evaluation.answering import answer_question
from easylens_evaluation.arms import Arm
from easylens_evaluation.cached_forward import CachedForward, substitute_features
from easylens_evaluation.images import EvaluationImage
from easylens_evaluation.metrics.detection import (
    STUDY_SIZES,
    ImageDetection,
    score_detection,
)
from easylens_evaluation.questions import Answer, Question
from easylens_evaluation.true_masks import build_oracle_decision
from easylens_indexer.cases import LabeledImage

type Encoding = tuple[dict[int, Tensor], Grid]  # tokens by layer, and their grid
type AnswerRequest = tuple[Question, Arm | None]  # None is the plain model


def build_model_identity(source: ModelSource) -> list[Any]:
    """Return the values that determine a model's outputs.

    A local model is identified by its files' sizes and modification times, and a hub model by the commit in its path.
    """
    file_stats = [(path.name, path.stat()) for path in sorted(Path(source.name).glob("*")) if path.is_file()]
    file_signatures = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in file_stats]
    return [
        source.name,
        file_signatures or try_to_load_from_cache(source.name, "config.json"),
        str(source.dtype),
        source.quantise,
        source.device.type,
        [version(package) for package in ("easylens", "torch", "transformers")],
    ]


def _load_pixels(images: Sequence[EvaluationImage]) -> Iterator[tuple[EvaluationImage, LabeledImage]]:
    """Yield each image with its pixels and masks, reading each case once."""
    images_by_key = {(image.case.id, image.slice_index): image for image in images}
    for case in dict.fromkeys(image.case for image in images):
        for labeled in case.slices():
            if image := images_by_key.get((case.id, labeled.slice)):
                yield image, labeled


class Runner:
    """Computes detections and answers into a journal.

    The model is loaded on first use: all of it if `needs_language_model`, or else only the first vision blocks.
    """

    def __init__(
        self,
        source: ModelSource,
        banks: Sequence[Arm],
        journal: Journal,
        progress: Progress,
        needs_language_model: bool,
    ) -> None:
        self._source = source
        self._backbone = source.backbone
        self._needs_language_model = needs_language_model
        self._journal = journal
        self._progress = progress
        self._recipes = [bank.recipe for bank in banks]
        self._layers = {layer for recipe in self._recipes for layer in recipe.layers}
        self._annotated_names: set[str] = set()
        self.identity = compute_cache_key(build_model_identity(source))

    @cached_property
    def encoder(self) -> Encoder:
        model = self._source.load(None if self._needs_language_model else max(self._layers) + 1)
        for recipe in self._recipes:
            check_model_matches_bank(model, self._backbone, recipe)
        return Encoder(model, self._backbone)

    def get_answer(self, question: Question, arm: Arm | None) -> Answer:
        """Return the answer that `run` stored. An `arm` of None is the plain model."""
        answer: Answer = self._journal[self._build_answer_key(question, arm)]
        return answer

    def get_detection(self, image: EvaluationImage, bank: Arm) -> ImageDetection:
        """Return the detection that `run` stored."""
        return ImageDetection(**self._journal[self._build_bank_key(image, bank, "image detection")])

    def get_scan(self, image: EvaluationImage, bank: Arm) -> Scan:
        """Return the scan that `run` stored."""
        return load_scan(self._journal[self._build_bank_key(image, bank, "image scan")])

    def run(
        self,
        images: Sequence[EvaluationImage],
        banks: Sequence[Arm],
        questions: Sequence[Question],
        arms: Sequence[Arm | None],
        stage_name: str = "Evaluating",
    ) -> None:
        """Scan every image with each of `banks`, and answer every question with each of `arms`."""
        self._annotated_names = {name for image in images for name in image.case.read_for}
        pending_requests: dict[EvaluationImage, list[AnswerRequest]] = defaultdict(list)
        for question in questions:
            pending_requests[question.image] += [
                (question, arm) for arm in arms if self._build_answer_key(question, arm) not in self._journal
            ]
        pending_banks = {
            image: [bank for bank in banks if self._build_bank_key(image, bank, "image detection") not in self._journal]
            for image in images
        }
        pending_images = [image for image in images if pending_banks[image] or pending_requests[image]]
        completed_count = len(images) - len(pending_images)
        self._progress(stage_name, completed_count, len(images))
        prepared_images = prefetch_items(
            _load_pixels(pending_images),
            lambda pair: (*pair, self._backbone.prepare(pair[1].image)),
            self._source.device,
        )
        for image, labeled, inputs in prepared_images:
            entries = self._process_image(image, labeled, inputs, pending_banks[image], pending_requests[image])
            self._journal.update(entries)
            completed_count += 1
            self._progress(stage_name, completed_count, len(images))

    def _build_answer_key(self, question: Question, arm: Arm | None) -> str:
        question_identity = question.task, question.text, question.finding
        return compute_cache_key(self.identity, question.image.identity, arm and arm.identity, question_identity)

    def _build_bank_key(self, image: EvaluationImage, bank: Arm, entry_kind: str) -> str:
        unannotated_names = self._list_unannotated_names(image)
        return compute_cache_key(self.identity, image.identity, bank.identity, unannotated_names, entry_kind)

    def _list_unannotated_names(self, image: EvaluationImage) -> list[str]:
        """Return the finding names that other cases were annotated for, but not this image's case."""
        return sorted(self._annotated_names.difference(image.case.read_for))

    @torch.no_grad()
    def _process_image(
        self,
        image: EvaluationImage,
        labeled: LabeledImage,
        inputs: dict[str, Tensor],
        banks: Sequence[Arm],
        requests: Sequence[AnswerRequest],
    ) -> dict[str, Any]:
        """Return the journal entries of one image."""
        forward_pass = CachedForward(self.encoder.model, self._backbone, inputs, self._layers) if requests else None
        encoding = (
            (forward_pass.tokens, forward_pass.grid) if forward_pass else self.encoder.encode(inputs, self._layers)
        )
        arms = dict.fromkeys([*banks, *(arm for _, arm in requests if arm)])
        step_results = {arm: self._run_arm(arm, encoding, labeled) for arm in arms}
        entries = self._answer_requests(forward_pass, labeled, step_results, requests) if forward_pass else {}
        frame = self._backbone.frame(labeled.image.size)
        for bank in banks:
            scan_only_arm = bank.override_settings(bank.name, {"rewrite": False})
            scans = {size: self._run_step(scan_only_arm, encoding, size).scan for size in STUDY_SIZES[1:]}
            scans[1] = step_results[bank].scan
            detection = score_detection(scans, labeled, frame, self._list_unannotated_names(image))
            entries[self._build_bank_key(image, bank, "image detection")] = asdict(detection)
            entries[self._build_bank_key(image, bank, "image scan")] = dump_scan(scans[1])
        return entries

    def _run_step(self, arm: Arm, encoding: Encoding, study_size: int) -> StepResult:
        return arm.steps.get_step(self.encoder.device).run([ImageTokens(*encoding, arm.settings, study_size)])[0]

    def _run_arm(self, arm: Arm, encoding: Encoding, labeled: LabeledImage) -> StepResult:
        """Run the lens step on a single image. For a `true_masks` arm, the oracle replaces the bank's decision."""
        step_result = self._run_step(arm, encoding, 1)
        if not arm.true_masks:
            return step_result
        decision = build_oracle_decision(arm, step_result.scan, labeled, self._backbone.frame(labeled.image.size))
        return arm.steps.get_step(self.encoder.device).rewrite_tokens(ImageTokens(*encoding, arm.settings, 1), decision)

    def _answer_requests(
        self,
        forward_pass: CachedForward,
        labeled: LabeledImage,
        step_results: dict[Arm, StepResult],
        requests: Sequence[AnswerRequest],
    ) -> dict[str, Any]:
        """Return the journal entries of the answers. Arms with identical image features share one generation."""
        model = self.encoder.model
        features_by_arm = {
            arm: forward_pass.compute_features(arm, step_results[arm]) if arm else forward_pass.plain_features
            for arm in dict.fromkeys(arm for _, arm in requests)
        }
        digests = {arm: forward_pass.hash_features(features) for arm, features in features_by_arm.items()}
        texts = {question.text for question, _ in requests}
        prompts = {text: prompt(self._backbone.processor, [labeled.image], text) for text in texts}
        answer_cache: dict[tuple[bytes, str, str], Answer] = {}
        entries = {}
        for question, arm in requests:
            cache_key = digests[arm], question.text, question.finding if question.task == "probe" else ""
            if cache_key not in answer_cache:
                with substitute_features(model, self._backbone, features_by_arm[arm]):
                    answer_cache[cache_key] = answer_question(model, self._backbone, question, prompts[question.text])
            entries[self._build_answer_key(question, arm)] = answer_cache[cache_key]
        return entries
