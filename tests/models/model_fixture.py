"""A tiny model with a lens on its bank, and the test images for them."""

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from easylens import Lens
from easylens.backbones import create_model_backbone
from spots import spot_image

SQUARE_SIZE, WIDE_SIZE, TALL_SIZE = (96, 96), (120, 88), (88, 120)
SPOT_POSITION = (0.35, 0.65)  # (x, y) as fractions of the image


def create_spot_image(seed=1, size=SQUARE_SIZE, position=SPOT_POSITION):
    image, _ = spot_image(seed, size, [position])
    return image


def create_clean_image(seed=2, size=SQUARE_SIZE):
    """Return an image with no spot, and less noise than the bank's images so that it is never a false positive."""
    image, _ = spot_image(seed, size)
    return image.point(lambda value: round(70 + (value - 70) * 0.75))


def find_changed_rows(before, after):
    """Return the indices of the flattened rows in which two [..., width] tensors differ."""
    return (before != after).flatten(0, -2).any(1).nonzero()[:, 0].tolist()


class ModelFixture:
    """A loaded checkpoint with its processor, its adapter and a lens on version 1 of a bank."""

    def __init__(self, checkpoint, bank_directory, **load_options):
        self.checkpoint = checkpoint
        self.bank_directory = bank_directory
        self.lens = Lens.open(bank_directory, lookup="cached", version=1)
        self.model = AutoModelForImageTextToText.from_pretrained(checkpoint, **load_options)
        self.processor = AutoProcessor.from_pretrained(checkpoint)
        self.backbone = create_model_backbone(self.model, self.processor)

    def build_inputs(self, *prompts, use_tiles=False, **processor_options):
        """Return the model inputs for a batch of `prompts`, each of which is a list of images."""
        question = {"type": "text", "text": "Is there a spot?"}
        chats = [
            [{"role": "user", "content": [*({"type": "image", "image": image} for image in images), question]}]
            for images in prompts
        ]
        if self.model.config.model_type == "idefics3":
            processor_options["do_image_splitting"] = use_tiles
        inputs = self.processor.apply_chat_template(
            chats,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True, **processor_options},
        )
        return inputs.to(*self.backbone.placement(self.model))

    def generate_logits(self, inputs, **options):
        """Return the logits from `generate`, as [prompts, steps, vocabulary]."""
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, **options}
        output = self.model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        return torch.stack(output.logits, 1)

    @torch.no_grad()
    def compute_visual_tokens(self, inputs):
        """Return the language model's input embeddings at the image tokens in `forward`, as [tokens, width]."""
        embeddings = self.model(**inputs, output_hidden_states=True).hidden_states[0]
        return embeddings[inputs["input_ids"] == self.model.config.image_token_id]

    def call_with_lens(self, function, inputs, *, study_size=None, **settings):
        """Return the result of `function(inputs)` with the lens applied, and the scans."""
        with self.lens.using(**settings).apply(self.model, self.processor, study_size=study_size) as run:
            return function(inputs), run.scans

    def generate_with_lens(self, inputs, **lens_options):
        """Return the result of `generate_logits(inputs)` with the lens applied, and the scans."""
        return self.call_with_lens(self.generate_logits, inputs, **lens_options)

    def embed_text(self, text):
        """Return the input embeddings of `text`, as [tokens, width]."""
        token_ids = self.processor.tokenizer.encode(text, add_special_tokens=False)
        return self.model.get_input_embeddings()(torch.tensor(token_ids, device=self.model.device))
