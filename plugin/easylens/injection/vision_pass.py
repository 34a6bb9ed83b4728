"""The token rewrite and the cue within one forward pass of a vision encoder, for both transformers and vLLM."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from easylens.backbones.base import View
from easylens.backbones.hooks import Forward, flatten_tokens, get_hidden_states, replace_hidden_states
from easylens.bank.schema import Recipe
from easylens.detection.image.base import ImageTokens
from easylens.errors import ModelError
from easylens.injection.cue import TextEncoder, plan_cue
from easylens.injection.step import StepResult
from easylens.numerics.tensors import overwrite_rows
from easylens.results.image_scan import Scan
from easylens.results.precomputed_findings import PrecomputedFindings
from easylens.settings import Settings


@dataclass
class ImageJob:
    """One whole image in a vision pass, with the parameters of its lens step."""

    view: View
    recipe: Recipe
    version_key: Hashable  # equal for jobs that share a loaded bank version
    settings: Settings
    study_size: int
    scan: Scan | None = None  # set by the pass
    window: str | None = None  # from the image's metadata
    unseen: float | None = 0.0  # the fraction of the image that the processor cropped away
    precomputed_findings: PrecomputedFindings | None = None  # from a scan of the image's whole study


type StepRunner = Callable[[Sequence[ImageJob], Sequence[ImageTokens]], list[StepResult]]


class VisionPass:
    """A block observer that collects tokens for scoring, and replays the blocks that follow a rewrite.

    Args:
        jobs: The whole images of the pass. Tiles have no job.
        run_step: Runs the lens step. It is called once for the jobs of each bank version.
        copy_tokens: Whether to copy each block's output, for an encoder whose blocks overwrite their input.
    """

    def __init__(self, jobs: Sequence[ImageJob], run_step: StepRunner, *, copy_tokens: bool = False) -> None:
        self.jobs = jobs
        self.layers = {layer for job in jobs for layer in job.recipe.layers}
        self.last_layer = max(self.layers)
        self.merger_calls: dict[int, tuple[Forward, Tensor]] = {}  # (forward, output) by block; see `observe_blocks`
        self._run_step = run_step
        self._copy_tokens = copy_tokens
        self._hidden_states: dict[int, Tensor] = {}  # by block
        self._block_calls: dict[int, tuple[Forward, tuple[Any, ...], dict[str, Any]]] = {}  # without the tokens

    def after_block(
        self, index: int, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        """Record the call of block `index`. After `last_layer`, run the lens step and return the edited output."""
        if index > self.last_layer:
            return output
        self._block_calls[index] = forward, args[1:], kwargs
        if index in self.layers:
            hidden_states = get_hidden_states(output)
            needs_copy = self._copy_tokens and index < self.last_layer
            self._hidden_states[index] = hidden_states.clone() if needs_copy else hidden_states
        if index < self.last_layer:
            return output
        edited_states = self._score_and_rewrite()
        self._hidden_states, self._block_calls = {}, {}
        return replace_hidden_states(output, edited_states)

    def _score_and_rewrite(self) -> Tensor:
        """Set the scan of each job, and return the output of `last_layer` with all rewrites applied."""
        output_states = self._hidden_states[self.last_layer]
        row_count = output_states.shape[:-1].numel()
        for version_key in dict.fromkeys(job.version_key for job in self.jobs):
            jobs = [job for job in self.jobs if job.version_key == version_key]
            images = [self._collect_image_tokens(job, output_states.device) for job in jobs]
            edits = []
            for job, result in zip(jobs, self._run_step(jobs, images), strict=True):
                job.scan = result.scan
                if result.rewritten_tokens is not None:
                    patch_rows = torch.arange(row_count)[job.view.patches]
                    edits.append((patch_rows, patch_rows[list(result.scan.edited)], result.rewritten_tokens))
            if edits:
                image_rows, edited_rows, new_tokens = map(torch.cat, zip(*edits, strict=True))
                rewrite_layer = jobs[0].recipe.rewrite_layer
                output_states = self._replay_blocks(output_states, rewrite_layer, image_rows, edited_rows, new_tokens)
        return output_states

    def _collect_image_tokens(self, job: ImageJob, device: torch.device) -> ImageTokens:
        tokens = {
            layer: flatten_tokens(hidden_states.detach())[job.view.patches].to(device)
            for layer, hidden_states in self._hidden_states.items()
        }
        return ImageTokens(
            tokens,
            job.view.grid,
            job.settings,
            job.study_size,
            job.window,
            job.unseen,
            precomputed_findings=job.precomputed_findings,
        )

    def _replay_blocks(
        self, output_states: Tensor, rewrite_layer: int, image_rows: Tensor, edited_rows: Tensor, new_tokens: Tensor
    ) -> Tensor:
        """Write `new_tokens` into the output of `rewrite_layer`, and run the blocks up to `last_layer` again.

        Args:
            output_states: The current output of `last_layer`.
            rewrite_layer: The block whose output is edited.
            image_rows: All flattened rows of the edited images.
            edited_rows: [edited]: the flattened rows to replace.
            new_tokens: [edited, width].

        Returns:
            A copy of `output_states` in which only the rows of the edited images differ.
        """
        hidden_states = self._hidden_states[rewrite_layer].clone(memory_format=torch.contiguous_format)
        flatten_tokens(hidden_states)[edited_rows] = new_tokens.to(hidden_states)

        # In a batch, only the edited images are replayed. A packed sequence must be replayed in full.
        batch_size = len(hidden_states)
        is_batched = hidden_states.dim() == 3 and hidden_states.shape[1] > 1
        replayed_indices = (image_rows // hidden_states.shape[1]).unique() if is_batched else image_rows

        def select_replayed(value: Any) -> Any:
            if isinstance(value, tuple):  # such as the cosines and sines of rotary position embeddings
                return tuple(map(select_replayed, value))
            has_batch_axis = is_batched and isinstance(value, Tensor) and value.dim() > 1 and len(value) == batch_size
            return value[replayed_indices] if has_batch_axis else value

        hidden_states = select_replayed(hidden_states)
        for index in range(rewrite_layer + 1, self.last_layer + 1):
            self._update_merger_output(index - 1, hidden_states, image_rows)
            forward, args, kwargs = self._block_calls[index]
            replay_kwargs = {name: select_replayed(value) for name, value in kwargs.items()}
            hidden_states = get_hidden_states(forward(hidden_states, *map(select_replayed, args), **replay_kwargs))
        output_states = output_states.clone()
        output_states[replayed_indices] = hidden_states if is_batched else hidden_states[replayed_indices]
        return output_states

    def _update_merger_output(self, block_index: int, hidden_states: Tensor, image_rows: Tensor) -> None:
        """Recompute the edited images' rows in the output of a merger that read this block before the rewrite."""
        if block_index not in self.merger_calls:
            return
        run_merger, merger_output = self.merger_calls[block_index]
        merged_rows = (image_rows * len(merger_output) // len(hidden_states)).unique()
        merger_output.data[merged_rows] = run_merger(hidden_states)[merged_rows]

    def get_scans(self) -> list[Scan]:
        """Return the scan of each job, or raise `ModelError` if the pass never reached `last_layer`."""
        scans = [job.scan for job in self.jobs if job.scan is not None]
        if len(scans) < len(self.jobs):
            raise ModelError(
                f"The lens never ran: vision block {self.last_layer} was not called in this pass. "
                "A compiled or replaced vision encoder can't be edited."
            )
        return scans

    @torch.no_grad()
    def write_cues(
        self,
        projected: Sequence[Tensor],
        side_inputs: Sequence[Sequence[Tensor]],
        encode_text: TextEncoder,
        embed_tokens: Callable[[Tensor], Tensor],
    ) -> None:
        """Write each flagged image's cue into the projected tokens, and record it in the image's scan.

        Args:
            projected: The projected tokens, which are modified in place.
            side_inputs: Other features that are added to the projected tokens. The cued rows are zeroed in place.
            encode_text: Maps text to vocabulary ids.
            embed_tokens: Maps vocabulary ids to the language model's input embeddings.
        """
        token_ids_by_row: dict[int, int] = {}
        for job, scan in zip(self.jobs, self.get_scans(), strict=True):
            if scan.flagged and job.settings.cue and job.settings.strength and all(job.view.token_grid):
                job.scan, token_ids = plan_cue(scan, job.view.token_grid, encode_text, job.settings.place)
                first_row = job.view.tokens.start
                token_ids_by_row |= {first_row + position: token_id for position, token_id in token_ids.items()}
        if not token_ids_by_row:
            return
        rows = list(token_ids_by_row)
        embeddings = embed_tokens(torch.tensor(list(token_ids_by_row.values())))
        overwrite_rows(projected, rows, embeddings)
        for features in side_inputs:
            overwrite_rows(features, rows, torch.zeros_like(embeddings))
