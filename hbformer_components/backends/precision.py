"""Selecting the floating-point precision for a device."""

import torch


def select_compute_dtype(device: torch.device | str) -> torch.dtype:
    """Return bf16 if the hardware supports it natively. Otherwise return fp16 for CUDA and fp32 for other devices."""
    device = torch.device(device)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device | str, dtype: torch.dtype | None = None) -> torch.autocast:
    """Return a mixed-precision context for `device`, which is disabled for fp32.

    Args:
        device: the device that the network runs on.
        dtype: defaults to `select_compute_dtype(device)`. Compiled code passes it, since that call breaks the graph.
    """
    dtype = dtype or select_compute_dtype(device)
    return torch.autocast(torch.device(device).type, dtype, enabled=dtype != torch.float32)
