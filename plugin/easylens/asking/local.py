"""Questions to a transformers model in this process."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from easylens.asking.backends import answer_question
from easylens.asking.findings_prompt import check_slice_count, is_findings_prompt_enabled
from easylens.asking.prompt_plan import PromptPlan
from easylens.asking.prompts import (
    Completion,
    Turn,
    compute_image_limit,
    generate_completion,
    prompt,
    validate_question,
)
from easylens.asking.reply import ModelAnswer, Reply, select_lens_history
from easylens.imaging import Study
from easylens.progress import Progress, ignore_progress
from easylens.results.study_scan import StudyScan
from easylens.settings import DEFAULT_MAX_NEW_TOKENS

if TYPE_CHECKING:
    from easylens.lens import Lens


@dataclass(frozen=True)
class LocalBackend:
    """The `AnswerBackend` for a transformers model. See `ask_study` for the fields."""

    lens: Lens
    model: Any
    processor: Any
    tiles: bool = False
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS

    @property
    def finding_names(self) -> Collection[str]:
        return self.lens.description.findings

    @property
    def findings_prompt_enabled(self) -> bool:
        return is_findings_prompt_enabled(self.lens.settings)

    def check_window(self, window: str | None) -> None:
        self.lens.description.recipe.resolve_window(window)

    def compute_image_limit(self, study: Study, text: str, history: Sequence[Turn]) -> int:
        config, image = self.model.config, study.image(0)
        return compute_image_limit(
            config, self.processor, image, text, self.max_new_tokens, tiles=self.tiles, earlier=history
        )

    def generate_lens_answer(self, plan: PromptPlan, history: Sequence[Turn]) -> ModelAnswer:
        lens = self.lens
        if not plan.rewrite:
            lens = lens.using(rewrite=False)
        if not plan.cue:
            lens = lens.using(cue=False)
        with lens.apply(self.model, self.processor, scan=plan.scan, slices=plan.slice_indices) as run:
            completion = self._generate_completion(plan, plan.text, history)
        rewritten_patches = [image_scan.edited for image_scan in run.scans]
        return ModelAnswer(
            completion.text,
            cued_findings=[image_scan.cued for image_scan in run.scans],
            rewritten_patch_count=sum(map(len, rewritten_patches)),
            rewritten_patches=rewritten_patches,
            is_truncated=completion.is_truncated,
        )

    def generate_plain_answer(self, plan: PromptPlan, history: Sequence[Turn]) -> Completion:
        return self._generate_completion(plan, plan.question, history)

    def _generate_completion(self, plan: PromptPlan, text: str, history: Sequence[Turn]) -> Completion:
        images = [plan.scan.study.image(slice_index) for slice_index in plan.slice_indices]
        inputs = prompt(self.processor, images, text, tiles=self.tiles, earlier=history)
        return generate_completion(self.model, self.processor, inputs, self.max_new_tokens)


def ask_study(
    lens: Lens,
    model: Any,
    processor: Any,
    study: Study | StudyScan,
    question: str,
    *,
    earlier: Sequence[Reply] = (),
    compare: bool = False,
    slices: int | None = None,
    study_size: int | None = None,
    tiles: bool = False,
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
    progress: Progress = ignore_progress,
) -> Reply:
    """Scan a study, prompt the model with its key slices and findings, and check the answer.

    Args:
        lens: The bank and its settings. With `cue=False` the prompt has no findings, and only the rewrite applies.
        model: A transformers model that the bank was built with.
        processor: The model's processor.
        study: From `read_study`, with the bank's window. A `StudyScan`, such as a reply's `result`, isn't rescanned.
        question: Plain text. Control tokens in it are escaped.
        earlier: The previous replies of a conversation about the same study.
        compare: Also generate the plain model's answer.
        slices: The number of slices in the prompt. By default, each finding's key slice, or 8 if there are none.
        study_size: The number of images that share the false-positive rate. By default, the study's.
        tiles: Keep the processor's tiles in addition to the whole view.
        max_new_tokens: The maximum length of an answer. A thinking trace adds `MAX_THINKING_TOKENS`.
        progress: Called with each stage's name, completed count and total.
    """
    from easylens.backbones import create_backbone
    from easylens.backbones.encoder import Encoder
    from easylens.studies import scan_study

    backend = LocalBackend(lens.held(), model, processor, tiles, max_new_tokens)
    if isinstance(study, StudyScan):
        scan = study
    else:
        # Reject invalid arguments before the scan, which is slow.
        backend.check_window(study.window)
        image_limit = backend.compute_image_limit(study, validate_question(question), select_lens_history(earlier))
        check_slice_count(slices, len(study), image_limit)
        encoder = Encoder(model, create_backbone(model.config, processor))
        scan_progress = partial(progress, "Scanning slices")
        scan = scan_study(backend.lens, study, encoder, study_size=study_size, progress=scan_progress)
    return answer_question(
        backend, scan, question, earlier=earlier, compare=compare, slice_count=slices, progress=progress
    )
