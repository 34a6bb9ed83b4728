"""Checks that reject the vLLM releases and options under which the lens could be skipped silently."""

import json
import os
from typing import Any

from easylens.errors import InputError, ModelError
from easylens.serving.families import Family, get_family
from easylens.serving.options import ServerOptions

# (major, minor). The classes that the lens extends are vLLM's internals, which change between releases.
MIN_VLLM_RELEASE = (0, 32)
MAX_VLLM_RELEASE = (0, 36)


def is_supported_release(release: str) -> bool:
    components = release.split(".")[:2]
    return all(map(str.isdecimal, components)) and MIN_VLLM_RELEASE <= tuple(map(int, components)) <= MAX_VLLM_RELEASE


def check_release(release: str) -> None:
    """Raise `ModelError` unless `release` is a supported version of vLLM."""
    if not is_supported_release(release):
        supported_range = " to ".join(f"{major}.{minor}" for major, minor in (MIN_VLLM_RELEASE, MAX_VLLM_RELEASE))
        raise ModelError(f"The lens has not been tested in vLLM {release}. Install a release from {supported_range}.")


def check_unquantized(vision_blocks: Any, family: Family) -> None:
    """Raise `ModelError` if vLLM quantizes a vision block while loading, which the fingerprint can't show."""
    for module in vision_blocks.modules():
        quant_method = getattr(module, "quant_method", None)
        if quant_method and not type(quant_method).__name__.startswith("Unquantized"):
            quantization_config = json.dumps({"ignore": [family.vision_encoder_pattern]})
            raise ModelError(
                f"The lens can't be served with a quantized vision encoder ({type(quant_method).__name__}), which "
                "changes every score. Use a checkpoint whose vision encoder is not quantized, or pass "
                f"--quantization-config '{quantization_config}'."
            )


def check_config(vllm_config: Any) -> None:
    """Raise `ModelError` or `InputError` if the lens can't be served under `vllm_config`."""
    model_config = vllm_config.model_config
    family = get_family(model_config.hf_config.model_type)
    if model_config.architecture != family.lens_architecture:
        hf_overrides = json.dumps({"architectures": [family.lens_architecture]})
        raise ModelError(
            f"vLLM chose {model_config.architecture}, not the lens's class for this model. "
            f"Omit --model-impl, and pass --hf-overrides '{hf_overrides}'."
        )
    ServerOptions.from_vllm_config(vllm_config)
    if unsupported_options := _find_unsupported_options(vllm_config):
        raise InputError(f"The lens can't be served with {'; '.join(unsupported_options)}.")


def _find_unsupported_options(vllm_config: Any) -> list[str]:
    """Return "option (reason)" for each unsupported option that `vllm_config` enables."""
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    compilation, multimodal, lora = vllm_config.compilation_config, model.multimodal_config, vllm_config.lora_config
    skips_lens = "it skips the lens"
    use_replicas = "start one server for each replica; they can share the bank"
    checks = [
        ("compile_mm_encoder", compilation.compile_mm_encoder, skips_lens),
        ("cudagraph_mm_encoder", compilation.cudagraph_mm_encoder, skips_lens),
        ("--mm-encoder-tp-mode data", multimodal.mm_encoder_tp_mode == "data", skips_lens),
        ("--mm-encoder-attn-dtype", multimodal.mm_encoder_attn_dtype, "it changes every score"),
        ("--enable-mm-embeds", multimodal.enable_mm_embeds, skips_lens),
        ("VLLM_USE_RUST_FRONTEND", os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0", skips_lens),
        ("--mm-encoder-only", multimodal.mm_encoder_only, "no response could report the findings"),
        ("--ec-transfer-config", vllm_config.ec_transfer_config, "images would be encoded in another server"),
        ("--language-model-only, or a limit of 0 images", not multimodal.get_limit_per_prompt("image"), skips_lens),
        ("--video-pruning-rate", multimodal.video_pruning_rate, "it changes the images' tokens too"),
        ("--enable-tower-connector-lora", lora and lora.enable_tower_connector_lora, "it changes the vision weights"),
        (f"--runner {model.runner_type}", model.runner_type != "generate", "the lens serves only generation"),
        ("--data-parallel-size", parallel.data_parallel_size > 1, use_replicas),
        ("Ray", parallel.use_ray, "the first worker must be a child of the API server"),
    ]
    return [f"{option} ({reason})" for option, is_enabled, reason in checks if is_enabled]
