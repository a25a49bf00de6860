"""bf16 CPU inference layers. They call the oneDNN operators that `torch.compile` selects, without compiling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hbformer_components.networks.decoder import ConvNormAct
from hbformer_components.networks.encoder import EFFN

# The feature map height and width for which oneDNN chooses the weight layout. Any other size also works.
_TYPICAL_MAP_SIZE = 32


class PackedLinear(nn.Module):
    """A linear layer with prepacked weights and a fused bias."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, _TYPICAL_MAP_SIZE**2)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed_weight, self.bias, "none", [], "")


class PackedConv(nn.Module):
    """A convolution with prepacked weights and a fused activation.

    Args:
        conv: the convolution to replace.
        activation: oneDNN's name for the activation.
        scalars: the activation's arguments, such as the negative slope of "leaky_relu".
    """

    def __init__(self, conv: nn.Conv2d, activation: str, *scalars: float) -> None:
        super().__init__()
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        input_shape = (1, conv.in_channels, _TYPICAL_MAP_SIZE, _TYPICAL_MAP_SIZE)
        self.packed_weight = torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *self.geometry, input_shape)
        self.bias = conv.bias
        self.activation = (activation, scalars, "none")

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise(
            x, self.packed_weight, self.bias, *self.geometry, *self.activation
        )


class FusedEFFN(nn.Module):
    """An `EFFN` after `fuse_for_inference`, with its GELU fused into the depth-wise convolution."""

    def __init__(self, effn: EFFN) -> None:
        super().__init__()
        self.up = PackedLinear(effn.up)
        self.down = PackedLinear(effn.down)
        self.depthwise = PackedConv(effn.depthwise, "gelu")

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.depthwise(self.up(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


def _pack_conv_norm_act(layers: Any) -> PackedConv:
    """Convert a `ConvNormAct` whose batch norm is already fused into its convolution."""
    conv, _, activation = layers
    return PackedConv(conv, "leaky_relu", activation.negative_slope)


_CONVERTERS: dict[type, Callable[[Any], nn.Module]] = {
    nn.Linear: PackedLinear,
    EFFN: FusedEFFN,
    ConvNormAct: _pack_conv_norm_act,
}


def convert_to_onednn(module: nn.Module) -> None:
    """Replace each descendant of `module` that has a oneDNN implementation, in place."""
    for name, child in module.named_children():
        if convert := _CONVERTERS.get(type(child)):
            setattr(module, name, convert(child))
        else:
            convert_to_onednn(child)
