"""Running a network on a device: precision, layer fusion and optimised kernels."""

from hbformer_components.backends.precision import autocast, select_compute_dtype
from hbformer_components.backends.preparation import prepare_for_inference

__all__ = ["autocast", "prepare_for_inference", "select_compute_dtype"]
