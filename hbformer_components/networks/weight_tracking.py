"""The `weights_loaded` flag, which distinguishes a trained network from a randomly initialized one."""

from typing import Any

from torch import nn


def register_load_validation_hook(network: nn.Module) -> None:
    """Clear `network.weights_loaded`, and make each `load_state_dict` set it if every key matched.

    MONAI Label loads weights with `strict=False`, which accepts a state dict of another network.
    """
    set_weights_loaded(network, False)
    network.register_load_state_dict_post_hook(_record_load_result)


def set_weights_loaded(network: nn.Module, weights_loaded: bool = True) -> None:
    """Set `network.weights_loaded`."""
    network.weights_loaded = weights_loaded  # type: ignore[assignment]


def _record_load_result(network: nn.Module, incompatible_keys: Any) -> None:
    set_weights_loaded(network, not (incompatible_keys.missing_keys or incompatible_keys.unexpected_keys))
