"""Seeded tiny random models of the real transformers classes, with the real processors and a local tokenizer.

Each has 6 vision blocks of width 64, and divides a square image into 16x16 patches.
"""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

FAMILIES = ("idefics3", "gemma3", "gemma4", "llava", "qwen2_5_vl", "qwen3_vl")
BLOCK_COUNT = 6
ENCODER_WIDTH = 64
GRID_SIZE = 16
VOCABULARY = (
    "yes no is there a an the in of this image scan what where how many describe answer with or and "
    "bright dark spot lung nodule polyp lesion top middle bottom left center right user assistant "
    "here are some original crops to help you see better b c d 0 1 2 3 4 5 6 7 8 9"
)
VISION_CONFIG = {
    "hidden_size": ENCODER_WIDTH,
    "intermediate_size": 128,
    "num_hidden_layers": BLOCK_COUNT,
    "num_attention_heads": 2,
}
NORMALIZATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def save_tiny(family: str, directory: Path, **options) -> Path:
    """Write a model and its processor to `directory`, for `from_pretrained`."""
    config, processor = _BUILDERS[family](**options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        _initialize_vision_weights(model)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return Path(directory)


@torch.no_grad()
def _initialize_vision_weights(model):
    """Initialize the vision weights so that a projected token depends mostly on its own patch, as after training."""
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and any(keyword in name for keyword in ("vision", "visual", "projector", "connector")):
            weight.normal_(0, weight[0].numel() ** -0.5 if "patch_embed" in name else 0.03)
        elif "vision_tower.encoder" in name and any(norm in name for norm in ("post_attention", "post_feed", "q_norm")):
            weight.fill_(0.03)  # Gemma 4 normalizes each branch's output, and doesn't scale its attention logits


def _train_tokenizer(*special_tokens, **named_tokens):
    """Return a byte-level BPE tokenizer, which encodes any text and has one token for each of `VOCABULARY`."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "<s>", "</s>", *special_tokens, *named_tokens.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = [*VOCABULARY.split(), "Yes", "No", "Is", "User", "Assistant", "A", "B", "C", "D"]
    backend.train_from_iterator([*words, *(f" {word}" for word in words)], trainer)
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        padding_side="left",
        extra_special_tokens=named_tokens,
    )


def _build_chat_template(image_placeholder):
    return (
        "<s>{% for message in messages %}{{ message['role'] | capitalize }}: "
        "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
        "{% for part in message['content'] %}{% if part['type'] == 'text' %}{{ part['text'] }}"
        f"{{% else %}}{{{{ {json.dumps(image_placeholder)} }}}}{{% endif %}}{{% endfor %}}"
        "{% endif %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    )


def _build_text_config(tokenizer, **overrides):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **overrides,
    }


def _build_idefics3():
    """Return a config and a processor that splits a square image into four tiles and the whole view."""
    tile_tokens = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = _train_tokenizer(
        "<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *tile_tokens
    )
    image_processor = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 256}, max_image_size={"longest_edge": 128}, **NORMALIZATION
    )
    processor = transformers.Idefics3Processor(
        image_processor, tokenizer, image_seq_len=64, chat_template=_build_chat_template("<image>")
    )
    config = transformers.Idefics3Config(
        vision_config={**VISION_CONFIG, "image_size": 128, "patch_size": 8},
        text_config=_build_text_config(tokenizer, model_type="llama"),
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return config, processor


def _build_gemma3():
    tokenizer = _train_tokenizer(
        boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
    )
    image_processor = transformers.Gemma3ImageProcessor(size={"height": 128, "width": 128}, **NORMALIZATION)
    processor = transformers.Gemma3Processor(
        image_processor, tokenizer, chat_template=_build_chat_template("<start_of_image>"), image_seq_length=64
    )
    config = transformers.Gemma3Config(
        vision_config={**VISION_CONFIG, "image_size": 128, "patch_size": 8, "vision_use_head": False},
        text_config=_build_text_config(
            tokenizer, head_dim=64, query_pre_attn_scalar=64, layer_types=["sliding_attention", "full_attention"]
        ),
        mm_tokens_per_image=64,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor


def _build_gemma4(pooling_size=2):
    """Return a config and a processor like E4B's, with per-layer embeddings, a shared KV cache and clipped linears."""
    named_tokens = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named_tokens |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = _train_tokenizer("<|video|>", **named_tokens)
    patch_options = {"patch_size": 8, "pooling_kernel_size": pooling_size}
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70, **patch_options),
        tokenizer,
        transformers.Gemma4VideoProcessor(**patch_options),
        chat_template=_build_chat_template("<|image|>"),
        image_seq_length=70,
    )
    vision_options = {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 256}
    config = transformers.Gemma4Config(
        vision_config=VISION_CONFIG
        | patch_options
        | vision_options
        | {"use_clipped_linears": True, "default_output_length": 70},
        text_config=_build_text_config(
            tokenizer,
            head_dim=64,
            global_head_dim=64,
            num_hidden_layers=3,
            layer_types=["sliding_attention", "full_attention", "full_attention"],
            num_kv_shared_layers=1,
            vocab_size_per_layer_input=len(tokenizer),
            hidden_size_per_layer_input=16,
        ),
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image", "audio")},
        video_token_id=processor.video_token_id,
    )
    return config, processor


def _build_llava():
    tokenizer = _train_tokenizer(image_token="<image>")
    image_processor = transformers.CLIPImageProcessor(
        size={"shortest_edge": 128}, crop_size={"height": 128, "width": 128}
    )
    processor = transformers.LlavaProcessor(
        image_processor,
        tokenizer,
        8,
        "default",
        chat_template=_build_chat_template("<image>\n"),
        num_additional_image_tokens=1,
    )
    config = transformers.LlavaConfig(
        vision_config={**VISION_CONFIG, "model_type": "clip_vision_model", "image_size": 128, "patch_size": 8},
        text_config=_build_text_config(tokenizer, model_type="llama"),
        image_token_index=tokenizer.image_token_id,
        image_seq_length=GRID_SIZE**2,
    )
    return config, processor


def _build_qwen(config_class, processor_class, video_processor_class, patch_size, vision_options, **text_options):
    """Return a config and a processor whose grid has the image's aspect ratio and about 256 patches."""
    special_tokens = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    special_tokens |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    tokenizer = _train_tokenizer(*special_tokens.values())
    pixel_count = (GRID_SIZE * patch_size) ** 2
    processor_options = {
        "size": {"shortest_edge": pixel_count, "longest_edge": pixel_count * 5 // 4},
        "patch_size": patch_size,
        **NORMALIZATION,
    }
    processor = processor_class(
        transformers.Qwen2VLImageProcessor(**processor_options),
        tokenizer,
        video_processor_class(**processor_options),
        chat_template=_build_chat_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    vision_config = {
        "depth": BLOCK_COUNT,
        "hidden_size": ENCODER_WIDTH,
        "intermediate_size": 128,
        "num_heads": 2,
        "out_hidden_size": 128,
    }
    rope_parameters = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [12, 10, 10]}
    config = config_class(
        vision_config={**vision_config, "patch_size": patch_size, **vision_options},
        text_config=_build_text_config(tokenizer, rope_parameters=rope_parameters, **text_options),
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in special_tokens.items()},
    )
    return config, processor


def _build_qwen2_5_vl():
    vision_options = {"window_size": 48, "fullatt_block_indexes": [2, 5]}  # windows of 3x3 groups don't divide the grid
    return _build_qwen(
        transformers.Qwen2_5_VLConfig,
        transformers.Qwen2_5_VLProcessor,
        transformers.Qwen2VLVideoProcessor,
        8,
        vision_options,
    )


def _build_qwen3_vl():
    vision_options = {"num_position_embeddings": GRID_SIZE**2, "deepstack_visual_indexes": [1, 4]}
    return _build_qwen(
        transformers.Qwen3VLConfig,
        transformers.Qwen3VLProcessor,
        transformers.Qwen3VLVideoProcessor,
        8,
        vision_options,
        head_dim=64,
    )


_BUILDERS = {
    "idefics3": _build_idefics3,
    "gemma3": _build_gemma3,
    "gemma4": _build_gemma4,
    "llava": _build_llava,
    "qwen2_5_vl": _build_qwen2_5_vl,
    "qwen3_vl": _build_qwen3_vl,
}
