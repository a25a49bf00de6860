"""Padding inputs to a spatial size that a network accepts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hbformer_components.errors import ConfigError

_CANDIDATE_DIVISORS = (1, 2, 4, 8, 16, 32, 64, 128)
_MIN_PROBE_SIZE = 32


def find_size_divisor(network: nn.Module, in_channels: int, spatial_dims: int) -> int:
    """Return the smallest power of two whose multiples `network` maps to logits of the same spatial size.

    A network can declare it as its attribute `size_divisor`. Any other is run on an odd multiple of each candidate.

    Raises:
        ConfigError: if no candidate works.
    """
    if (declared_divisor := getattr(network, "size_divisor", None)) is not None:
        return int(declared_divisor)
    parameter = next(network.parameters())
    training_flags = {module: module.training for module in network.modules()}
    failure = "its output has another spatial size"
    try:
        network.eval()
        for divisor in _CANDIDATE_DIVISORS:
            spatial_shape = (divisor * (max(_MIN_PROBE_SIZE // divisor, 2) | 1),) * spatial_dims
            try:
                with torch.no_grad():
                    logits = network(parameter.new_zeros(1, in_channels, *spatial_shape))
            except (RuntimeError, ValueError) as error:
                failure = str(error).splitlines()[0]
                continue
            if not isinstance(logits, Tensor):
                raise ConfigError(f"network_def must return one tensor of logits, got a {type(logits).__name__}.")
            if logits.shape[2:] == spatial_shape:
                return divisor
    finally:
        for module, training in training_flags.items():
            module.training = training
    raise ConfigError(f"network_def does not accept {spatial_dims}D inputs with {in_channels} channels: {failure}")


def forward_padded(network: Callable[[Tensor], Tensor], inputs: Tensor, divisor: int) -> Tensor:
    """Pad `inputs`, (B, C, *spatial), with zeros to a multiple of `divisor`, run `network` and crop its output."""
    if divisor == 1:
        return network(inputs)
    spatial_shape = inputs.shape[2:]
    # Instance normalization needs more than one element at the coarsest level.
    missing_sizes = [max(-size % divisor, 2 * divisor - size) for size in spatial_shape]
    padding = [amount for missing_size in reversed(missing_sizes) for amount in (0, missing_size)]
    crop: tuple = (..., *map(slice, spatial_shape))
    return network(F.pad(inputs, padding))[crop]
