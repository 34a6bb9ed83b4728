"""One vision encoder pass over an image, reused to compute each arm's image features."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, ExitStack
from copy import deepcopy
from functools import partial
from hashlib import sha256
from typing import Any

from torch import Tensor

from easylens.backbones import Backbone
from easylens.backbones.hooks import (
    Forward,
    flatten_tokens,
    get_hidden_states,
    resolve_method_owner,
    run_observed_block,
    wrap_method,
)
from easylens.injection.step import StepResult
from easylens.injection.vision_pass import ImageJob, VisionPass
from easylens_evaluation.arms import Arm


class CachedForward:
    """A cache of the unmodified pass's early block outputs, so a rewrite reruns only the blocks that it affects."""

    def __init__(self, model: Any, backbone: Backbone, inputs: dict[str, Tensor], layers: Collection[int]) -> None:
        self._model = model
        self._backbone = backbone
        self._inputs = inputs
        self._last_layer = max(layers)
        self._block_outputs: dict[int, Any] = {}
        self._features_by_rewrite: dict[Any, Any] = {}
        (self._view,) = backbone.views(inputs)
        with backbone.watched(model, self):
            self.plain_features = backbone.features(model, inputs)
        self.grid = self._view.grid
        self.tokens = {
            layer: flatten_tokens(get_hidden_states(self._block_outputs[layer]))[self._view.patches] for layer in layers
        }

    def after_block(
        self, index: int, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        """Cache the output of block `index`. Implements `BlockObserver`."""
        if index <= self._last_layer:
            self._block_outputs[index] = deepcopy(output)  # a later block may modify it in place
        return output

    def compute_features(self, arm: Arm, step_result: StepResult) -> Any:
        """Return the output of the model's features method under `arm`: rewritten, then cued."""
        backbone = self._backbone
        job = ImageJob(self._view, arm.recipe, None, arm.settings, 1, step_result.scan)
        vision_pass = VisionPass([job], lambda *_: [step_result])
        features = self.plain_features
        if step_result.rewritten_tokens is not None:
            layers = arm.recipe.layers
            rewrite_key = layers, step_result.scan.edited, _hash_tensors([step_result.rewritten_tokens])
            if rewrite_key not in self._features_by_rewrite:
                self._features_by_rewrite[rewrite_key] = self._replay_pass(vision_pass, max(layers))
            features = self._features_by_rewrite[rewrite_key]
        features = deepcopy(features)
        embed = partial(backbone.embed, self._model)
        vision_pass.write_cues(backbone.projected(features), backbone.side_inputs(features), backbone.encode, embed)
        return features

    def hash_features(self, features: Any) -> bytes:
        """Return a digest of everything in `features` that reaches the language model."""
        side_inputs = [tensor for tensors in self._backbone.side_inputs(features) for tensor in tensors]
        return _hash_tensors([*self._backbone.projected(features), *side_inputs])

    def _replay_pass(self, vision_pass: VisionPass, last_layer: int) -> Any:
        """Run the vision encoder, serving the first call of each block up to `last_layer` from the cache."""
        pending_outputs = {index: self._block_outputs[index] for index in range(last_layer + 1)}

        def run_cached_block(index: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            return deepcopy(pending_outputs.pop(index)) if index in pending_outputs else forward(*args, **kwargs)

        def run_block(index: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            return run_observed_block(index, partial(run_cached_block, index, forward), *args, **kwargs)

        with ExitStack() as stack:
            for index, block in enumerate(self._backbone.blocks(self._model)):
                stack.enter_context(wrap_method(block, "forward", partial(run_block, index)))
            stack.enter_context(self._backbone.watched(self._model, vision_pass))  # shares the wrappers above
            return self._backbone.features(self._model, self._inputs)


def substitute_features(model: Any, backbone: Backbone, features: Any) -> AbstractContextManager[None]:
    """Return a context in which the model uses `features` instead of running its vision encoder."""
    owner, method_name = resolve_method_owner(model, backbone.features_path)
    return wrap_method(owner, method_name, lambda *args, **kwargs: deepcopy(features))


def _hash_tensors(tensors: Iterable[Tensor]) -> bytes:
    return sha256(b"".join(tensor.float().cpu().numpy().tobytes() for tensor in tensors)).digest()
