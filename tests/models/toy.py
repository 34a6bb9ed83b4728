"""The remote-code model for the example adapter in docs/models.md. Its checkpoint contains a copy of this file."""

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM


class ToyConfig(LlamaConfig):
    model_type = "toy"
    image_token_id: int = 0
    vision_blocks: int = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.attention = nn.MultiheadAttention(32, 1, batch_first=True)

    def forward(self, hidden_states):
        normalized_states = self.norm(hidden_states)
        return (
            hidden_states
            + 0.1 * self.attention(normalized_states, normalized_states, normalized_states, need_weights=False)[0]
        )


class VisionEncoder(nn.Module):
    """An encoder of a class token and 16x16 patches, which pools each 2x2 group of patches into one token."""

    def __init__(self, config):
        super().__init__()
        self.patches = nn.Conv2d(3, 32, 8, 8)
        self.projector = nn.Linear(32, config.hidden_size)
        self.blocks = nn.ModuleList(Block() for _ in range(config.vision_blocks))

    def forward(self, pixel_values):
        hidden_states = nn.functional.pad(self.patches(pixel_values).flatten(2).mT, (0, 0, 1, 0))
        for block in self.blocks:
            hidden_states = block(hidden_states)
        return self.projector(hidden_states[:, 1:].view(-1, 8, 2, 8, 2, 32).mean((2, 4)).flatten(1, 2))


class ToyForCausalLM(LlamaForCausalLM):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.tower = VisionEncoder(config)  # the attribute name that the example adapter uses

    def encode_images(self, pixel_values):
        return self.tower(pixel_values)

    @torch.no_grad()
    def generate(self, input_ids, pixel_values, **options):
        embeddings = self.get_input_embeddings()(input_ids)
        embeddings[input_ids == self.config.image_token_id] = self.encode_images(pixel_values).flatten(0, 1)
        return super().generate(inputs_embeds=embeddings, **options)
