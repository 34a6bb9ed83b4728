"""Device selection, and queries of a device's memory and dtype support."""

import os

import torch

from easylens.errors import InputError

WEIGHT_MEMORY_FRACTION = 0.75  # of an accelerator's memory; the rest is for activations and the KV cache


def resolve_device(name: str | None) -> torch.device:
    """Return the device called `name`. The default is the accelerator (CUDA, ROCm, MPS or XPU), or else the CPU."""
    try:
        device = name or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Can't use the device {name}: {str(error).splitlines()[0]}") from None


def disable_tf32(device: torch.device) -> None:
    """Make float32 operations exact on a CUDA device, where TF32 would round their operands to 10 mantissa bits.

    Thresholds are calibrated on exact scores. The settings are process-wide and aren't restored, so that an unflagged
    image gives the same bits with and without the lens, in every thread.
    """
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False
        os.environ["TRITON_F32_DEFAULT"] = "ieee"  # for vLLM's attention kernels


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulated bfloat16 is slower than float32."""
    if device.type in ("cuda", "xpu"):
        return bool(torch.get_device_module(device).is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def get_weight_memory_budget(device: torch.device) -> float | None:
    """Return the bytes available for model weights, or None for a CPU, whose memory is seldom the limit."""
    if device.type == "cpu":
        return None
    if device.type == "mps":
        return WEIGHT_MEMORY_FRACTION * torch.mps.recommended_max_memory()
    _, total_bytes = torch.accelerator.get_memory_info(device)
    return WEIGHT_MEMORY_FRACTION * total_bytes
