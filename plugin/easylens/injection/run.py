"""Attachment of a lens to a transformers model: method wrappers, and dispatch of each call to its thread's run."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from threading import Lock, get_ident, local
from typing import Any

import torch
from torch import Tensor

from easylens.backbones import create_model_backbone
from easylens.backbones.finetuning import unwrap_model
from easylens.backbones.fingerprint import check_model_matches_bank
from easylens.backbones.hooks import Forward, bind_arguments, resolve_method_owner, wrap_method
from easylens.backbones.image_metadata import get_recorded_metadata, record_image_metadata
from easylens.backbones.prompts import find_whole_images
from easylens.bank.schema import Recipe
from easylens.devices import disable_tf32
from easylens.errors import ModelError
from easylens.injection.step import StepCache
from easylens.injection.vision_pass import ImageJob, VisionPass
from easylens.results.image_scan import Scan
from easylens.results.precomputed_findings import PrecomputedFindings, check_image_count
from easylens.settings import Settings, check_study_size

ENCODED_IMAGE_ARGUMENTS = ("mm_encoder_outputs", "image_hidden_states")
IMAGE_ARGUMENTS = ("pixel_values", "pixel_values_videos", *ENCODED_IMAGE_ARGUMENTS)


@dataclass
class _ModelCall:
    """The outermost `generate` or `forward` call in progress."""

    input_ids: Tensor | None
    vision_pass_count: int = 0


_current_call: ContextVar[_ModelCall | None] = ContextVar("current_call", default=None)
_runs_by_model_id: dict[int, list[LensRun]] = {}
_lock = Lock()


class LensRun:
    """A lens that is attached to a model until `remove` is called or the `with` block ends.

    Args:
        get_state: Returns the bank version and the settings to use. It is called for each vision pass.
        model: The transformers model.
        processor: The model's processor.
        study_size: The number of images that share the false-positive rate. None counts each chat turn's images.
        accumulate_scans: Whether `scans` covers every call, or only this thread's latest.
        precomputed_findings: For each image of a prompt, the findings from a scan of its whole study.
    """

    def __init__(
        self,
        get_state: Callable[[], tuple[StepCache, Settings]],
        model: Any,
        processor: Any,
        study_size: int | None,
        accumulate_scans: bool,
        precomputed_findings: Sequence[PrecomputedFindings] | None = None,
    ) -> None:
        check_study_size(study_size)
        self._get_state = get_state
        self._study_size = study_size
        self._precomputed_findings = precomputed_findings
        self._thread_id = get_ident()
        self._model = unwrap_model(model)
        self._backbone = create_model_backbone(self._model, processor)
        self._accumulated_scans: list[Scan] | None = [] if accumulate_scans else None
        self._thread_state = local()
        self._exit_stack = ExitStack()
        step_cache, _ = get_state()
        check_model_matches_bank(self._model, self._backbone, step_cache.version.recipe)
        disable_tf32(self._backbone.placement(self._model)[0])

    @property
    def scans(self) -> list[Scan]:
        """One scan per image: from the whole `with` block for `apply`, or this thread's latest call for `attach`."""
        if self._accumulated_scans is not None:
            return self._accumulated_scans
        return getattr(self._thread_state, "latest_scans", [])

    def __enter__(self) -> LensRun:
        model = self._model
        features_owner, features_name = resolve_method_owner(model, self._backbone.features_path)
        with _lock:
            runs = _runs_by_model_id.setdefault(id(model), [])
            if self in runs:
                return self
            if any(run._thread_id == self._thread_id for run in runs):
                raise ModelError("This thread already has a lens on this model. Remove that one first.")
            runs.append(self)
        stack = self._exit_stack
        stack.callback(self._unregister_run)
        stack.enter_context(record_image_metadata(self._backbone.processor))
        stack.enter_context(wrap_method(features_owner, features_name, partial(_intercept_features_call, model)))
        entry_points = {(model, "generate"), (model, "forward"), (features_owner, "forward")}
        for owner, name in entry_points - {(features_owner, features_name)}:
            if hasattr(owner, name):
                stack.enter_context(wrap_method(owner, name, partial(_intercept_model_call, model)))
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.remove()

    def remove(self) -> None:
        """Restore the model's original methods. Further calls have no effect."""
        self._exit_stack.close()

    def _unregister_run(self) -> None:
        with _lock:
            runs = _runs_by_model_id[id(self._model)]
            runs.remove(self)
            if not runs:
                del _runs_by_model_id[id(self._model)]

    def _encode_images(self, compute_features: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model's features method with the token rewrite and the cue applied, and store the scans."""
        step_cache, settings = self._get_state()
        backbone, recipe = self._backbone, step_cache.version.recipe
        # Checked on every pass, because PEFT adapters are loaded and switched in place.
        check_model_matches_bank(self._model, backbone, recipe)
        call = _current_call.get()
        inputs = bind_arguments(compute_features, args, kwargs)
        jobs = self._build_jobs(inputs, call.input_ids if call else None, recipe, settings)

        vision_pass = VisionPass(jobs, lambda _, images: step_cache.run(images))
        with backbone.watched(self._model, vision_pass):
            output = compute_features(*args, **kwargs)
        embed_tokens = partial(backbone.embed, self._model)
        vision_pass.write_cues(backbone.projected(output), backbone.side_inputs(output), backbone.encode, embed_tokens)

        if self._accumulated_scans is None:
            self._thread_state.latest_scans = vision_pass.get_scans()
        else:
            self._accumulated_scans.extend(vision_pass.get_scans())
        if call:
            call.vision_pass_count += 1
        return output

    def _build_jobs(
        self, inputs: Mapping[str, Any], input_ids: Tensor | None, recipe: Recipe, settings: Settings
    ) -> list[ImageJob]:
        """Return a job for each whole image in `inputs`, the arguments of the features method."""
        backbone = self._backbone
        images = find_whole_images(backbone, backbone.views(inputs), input_ids)
        for image_count in Counter(image.prompt_index for image in images).values():
            check_image_count(self._precomputed_findings, image_count)
        recorded_metadata = get_recorded_metadata(inputs.get("pixel_values"), len(images))
        precomputed_findings = cycle(self._precomputed_findings or [None])  # repeated for each prompt of the batch
        return [
            ImageJob(
                image.view,
                recipe,
                version_key=None,
                settings=settings,
                study_size=self._study_size or image.turn_size,
                window=metadata.window,
                unseen=backbone.unseen(metadata.size),
                precomputed_findings=next(precomputed_findings),
            )
            for image, metadata in zip(images, recorded_metadata, strict=True)
        ]


def _find_active_run(model: Any) -> LensRun | None:
    """Return this thread's run on `model`. A thread without one, such as a streamer's, gets the model's only run."""
    model_runs = list(_runs_by_model_id.get(id(model), ()))
    runs = [run for run in model_runs if run._thread_id == get_ident()] or model_runs
    if len(runs) > 1:
        raise ModelError(
            "Several threads have a lens on this model, and the calling thread has none. Apply a lens in it too."
        )
    return runs[0] if runs else None


@torch.compiler.disable
def _intercept_features_call(model: Any, compute_features: Forward, /, *args: Any, **kwargs: Any) -> Any:
    run = _find_active_run(model)
    return compute_features(*args, **kwargs) if run is None else run._encode_images(compute_features, args, kwargs)


def _intercept_model_call(model: Any, method: Forward, /, *args: Any, **kwargs: Any) -> Any:
    # A compiled decoding step must not read any run state, so that it compiles once and without a graph break.
    if (
        torch.compiler.is_compiling()
        and len(args) < 2
        and not any(_has_argument(kwargs, name) for name in IMAGE_ARGUMENTS)
    ):
        return method(*args, **kwargs)
    return _run_validated_call(model, method, args, kwargs)


def _has_argument(arguments: Mapping[str, Any], name: str) -> bool:
    return arguments.get(name) is not None and len(arguments[name]) > 0


@torch.compiler.disable
def _run_validated_call(model: Any, method: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `method`. If it is the outermost call, raise `ModelError` when its images bypass the lens."""
    if _current_call.get() is not None or (run := _find_active_run(model)) is None:
        return method(*args, **kwargs)
    arguments = bind_arguments(method, args, kwargs)
    if _has_argument(arguments, "pixel_values_videos"):
        raise ModelError("The lens can't edit video (pixel_values_videos). Pass the frames as images.")
    for name in ENCODED_IMAGE_ARGUMENTS:
        if _has_argument(arguments, name):
            raise ModelError(f"The lens never ran: the images in {name} are already encoded. Pass their pixel_values.")

    call = _ModelCall(arguments.get("input_ids", arguments.get("inputs")))
    run._thread_state.latest_scans = []
    with _current_call.set(call):
        output = method(*args, **kwargs)
    if arguments.get("pixel_values") is not None and not call.vision_pass_count:
        raise ModelError(f"The lens never ran: the model didn't call {run._backbone.features_path} for pixel_values.")
    return output
