"""The worker's code without vLLM: a tiny transformers LLaVA replaces vLLM's model."""

from functools import partial

import pytest
import torch

from easylens.backbones.fingerprint import check_model_matches_bank
from easylens.loading import ModelSource
from easylens.serving.options import ServerOptions
from easylens.serving.worker.editing import FeatureEditor
from easylens.serving.worker.registry import ImageRegistry


class Worker:
    """A registry and an editor, connected as `LensModelMixin` connects them."""

    def __init__(self, model, backbone, **options):
        self.model, self.backbone = model, backbone
        self.matches_recipe = True  # set to False to reject the bank's later versions
        server_options = ServerOptions.from_dict(options)
        self.registry = ImageRegistry(server_options, backbone, self._check_recipe, torch.device("cpu"))
        self.editor = FeatureEditor(
            backbone,
            observe_blocks=partial(backbone.watched, model),
            embed_tokens=partial(backbone.embed, model),
            broadcast=lambda value: value,
            registry=self.registry,
        )

    def _check_recipe(self, recipe):
        if not self.matches_recipe:
            recipe = recipe.model_copy(update={"family": "x"})
        check_model_matches_bank(self.model, self.backbone, recipe)

    @torch.no_grad()
    def encode_images(self, cache_keys, images):
        """Return the edited features, or the plain features if `cache_keys` is empty."""
        inputs = {"pixel_values": torch.cat([self.backbone.prepare(image)["pixel_values"] for image in images])}

        def run_encoder():
            return self.backbone.projected(self.backbone.features(self.model, inputs))

        return torch.stack(self.editor.encode_images(cache_keys, partial(self.backbone.views, inputs), run_encoder))


@pytest.fixture(scope="session")
def llava(tiny_model):
    """The model and its backbone."""
    source = ModelSource(str(tiny_model("llava")), "cpu", "float32")
    return source.load(), source.backbone


@pytest.fixture
def start_worker(llava, tiny_bank):
    workers = []

    def create_worker(**options):
        workers.append(Worker(*llava, **{"bank": str(tiny_bank("llava"))} | options))
        return workers[-1]

    yield create_worker
    for worker in workers:
        worker.registry.poller.close()
