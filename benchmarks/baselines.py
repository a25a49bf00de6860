"""The networks that HBFormer is timed against."""

import torch
import torch.nn.functional as F
from monai.networks.nets import DynUNet
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from hbformer_components import HBFormer
from hbformer_components.networks.encoder import EFFN
from hbformer_components.networks.layers.deformable import DeformableConv2d

CLASS_COUNT = 9


def create_nnunet_2d() -> DynUNet:
    """Create nnU-Net's architecture for 512×512: eight stages, with widths that double from 32 to 512."""
    strides = [1] + [2] * 7
    return DynUNet(2, 1, CLASS_COUNT, [3] * 8, strides, strides[1:], filters=[min(32 * 2**i, 512) for i in range(8)])


class UnfusedEFFN(nn.Module):
    def __init__(self, effn: EFFN) -> None:
        super().__init__()
        self.up = effn.up
        self.depthwise = effn.depthwise
        self.output_layers = nn.Sequential(effn.pointwise, effn.down)

    def forward(self, x: Tensor) -> Tensor:
        return self.output_layers(F.gelu(self.depthwise(self.up(x).permute(0, 3, 1, 2))).permute(0, 2, 3, 1))


class TorchvisionDeformable(nn.Module):
    def __init__(self, conv: DeformableConv2d) -> None:
        super().__init__()
        self.offset = conv.offset
        self.weight = nn.Parameter(
            conv.weight.unflatten(0, conv.layout).permute(0, 2, 3, 1).unflatten(3, (3, 3)).clone()
        )

    def forward(self, x: Tensor) -> Tensor:
        offsets = self.offset(x).chunk(len(self.weight), 1)
        return torch.stack(
            [deform_conv2d(x, offset, weight, padding=1) for offset, weight in zip(offsets, self.weight, strict=True)],
            1,
        )


def create_unoptimised_hbformer() -> HBFormer:
    """Create the paper-size HBFormer with unfused EFFN layers and torchvision's deformable convolution."""
    net = HBFormer(1, CLASS_COUNT, "paper")
    for module in list(net.modules()):
        for name, child in module.named_children():
            if replacement_type := {EFFN: UnfusedEFFN, DeformableConv2d: TorchvisionDeformable}.get(type(child)):
                setattr(module, name, replacement_type(child))
    return net
