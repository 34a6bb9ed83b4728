"""The mixin that adds the lens to each of vLLM's model classes."""

from collections.abc import Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from transformers import AutoProcessor
from vllm.distributed import get_pp_group, get_tp_group
from vllm.utils.torch_utils import set_default_torch_dtype

from easylens.backbones import create_backbone
from easylens.backbones.fingerprint import check_bank_dtype, check_fingerprint, sample_weight
from easylens.backbones.hooks import observe_blocks
from easylens.bank.schema import Recipe
from easylens.devices import disable_tf32
from easylens.serving.config_checks import check_config, check_unquantized
from easylens.serving.families import get_family, get_fingerprint_name
from easylens.serving.ipc import start_ipc_server
from easylens.serving.options import EXTENSION_KEY, ServerOptions
from easylens.serving.worker.editing import FeatureEditor, Features
from easylens.serving.worker.registry import ImageRegistry, RequestState


class LensModelMixin:
    """Overrides vLLM's `load_weights` and `embed_multimodal`. Its own members say `lens`, to avoid vLLM's names."""

    embed_input_ids: Any
    _lens_editor: FeatureEditor | None = None

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        check_config(vllm_config)  # again, now that vLLM has filled in its defaults
        disable_tf32(torch.device(vllm_config.device_config.device))
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        self._lens_vllm_config = vllm_config
        self._lens_family = get_family(vllm_config.model_config.hf_config.model_type)
        check_unquantized(attrgetter(self._lens_family.blocks_path)(self), self._lens_family)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        """Load `weights`, and sample the fingerprint from them before vLLM fuses, shards and repacks them."""
        fingerprint: dict[str, list[float]] = {}

        def iterate_and_sample_weights() -> Iterator[tuple[str, Tensor]]:
            for name, weight in weights:
                if fingerprint_name := get_fingerprint_name(name):
                    fingerprint[fingerprint_name] = sample_weight(weight).tolist()
                yield name, weight

        loaded_names = super().load_weights(iterate_and_sample_weights())  # type: ignore[misc]
        if self._lens_editor is None and get_pp_group().is_first_rank:
            with set_default_torch_dtype(torch.float32):
                self._lens_editor = self._create_lens_editor(fingerprint)
        return loaded_names

    def embed_multimodal(self, **inputs: Any) -> Features:
        """Return the images' features. They are plain for images without cache keys: lens disabled, or profiling."""
        key_tensors = inputs.pop(EXTENSION_KEY, None)
        encode_inputs = super().embed_multimodal  # type: ignore[misc]
        if key_tensors is None or self._lens_editor is None:
            return encode_inputs(**inputs)  # type: ignore[no-any-return]
        cache_keys = [bytes(key_tensor.tolist()).decode() for key_tensor in key_tensors]
        editor, family = self._lens_editor, self._lens_family
        features: list[Tensor] = []
        for batch_keys, batch in [(cache_keys, inputs)] if family.batches_images else _split_batch(cache_keys, inputs):
            get_whole_views = partial(family.select_whole_views, editor.backbone, batch)
            features.extend(editor.encode_images(batch_keys, get_whole_views, partial(encode_inputs, **batch)))
        return features

    def _create_lens_editor(self, fingerprint: dict[str, list[float]]) -> FeatureEditor:
        """Return this rank's editor. The first tensor-parallel rank also loads the bank and starts the IPC server."""
        vllm_config, family, rank_group = self._lens_vllm_config, self._lens_family, get_tp_group()
        model_config = vllm_config.model_config
        backbone = create_backbone(model_config.hf_config, _load_processor(model_config))
        vision_blocks = attrgetter(family.blocks_path)(self)
        mergers = family.get_deepstack_mergers(backbone, self)
        device = torch.empty(0, device=vllm_config.device_config.device).device  # resolves the device's index

        def check_recipe(recipe: Recipe) -> None:
            check_fingerprint(fingerprint, backbone, recipe)
            check_bank_dtype(model_config.dtype, backbone, recipe)

        registry = None
        if rank_group.is_first_rank:
            registry = ImageRegistry(ServerOptions.from_vllm_config(vllm_config), backbone, check_recipe, device)
            start_ipc_server(partial(RequestState, registry))
        return FeatureEditor(
            backbone,
            observe_blocks=lambda observer: observe_blocks(vision_blocks, observer, mergers),
            embed_tokens=lambda token_ids: self.embed_input_ids(token_ids.to(device)),
            broadcast=rank_group.broadcast_object,
            registry=registry,
        )


def _split_batch(cache_keys: list[str], inputs: dict[str, Any]) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yield the cache key and the inputs of each image, as a batch of one."""
    for index, cache_key in enumerate(cache_keys):
        yield [cache_key], {name: values[index : index + 1] for name, values in inputs.items()}


def _load_processor(model_config: Any) -> Any:
    """Return the processor with the operator's options. vLLM's own only move normalization into the model."""
    options = dict(model_config.multimodal_config.mm_processor_kwargs or {})
    options |= options.pop("images_kwargs", {})
    return AutoProcessor.from_pretrained(
        model_config.model, revision=model_config.revision, trust_remote_code=model_config.trust_remote_code, **options
    )
