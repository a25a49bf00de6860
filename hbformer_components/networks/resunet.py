"""ResUNet-A: atrous residual blocks, and a decoder with attention gates on its skips.

A feature map at level n has a stride of 2^n: level 0 has the size of the image.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hbformer_components.networks.decoder import ConvNormAct

# The two finest levels are the most expensive, and do not need a large receptive field.
_FIRST_ATROUS_LEVEL = 2
_ATROUS_RATES = (1, 3)


class ResidualBlock(nn.Module):
    """Equation 1, where F is a sum of branches of two convolutions each, one branch for each dilation rate."""

    def __init__(self, width: int, rates: Sequence[int] = (1,)) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                ConvNormAct(width, width, 3, dilation=rate),
                nn.Conv2d(width, width, 3, padding=rate, dilation=rate, bias=False),
                nn.BatchNorm2d(width),
            )
            for rate in rates
        )

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for branch in self.branches:
            y = y + branch(x)
        return F.leaky_relu(y)


class ResUNetEncoder(nn.Module):
    """Equation 5. Returns a feature map for each of `widths`, from level 0, and the global average of the last."""

    def __init__(self, in_channels: int, widths: Sequence[int], dropout: float = 0.1) -> None:
        super().__init__()
        self.first_level = 0
        self.widths = list(widths)
        self.pooled_width = widths[-1]
        self.stages = nn.ModuleList([nn.Sequential(ConvNormAct(in_channels, widths[0], 3), ResidualBlock(widths[0]))])
        for level in range(1, len(widths)):
            is_atrous = level >= _FIRST_ATROUS_LEVEL
            self.stages.append(
                nn.Sequential(
                    nn.MaxPool2d(2),
                    ConvNormAct(widths[level - 1], widths[level], 1),
                    ResidualBlock(widths[level], _ATROUS_RATES if is_atrous else (1,)),
                    nn.Dropout2d(dropout if is_atrous else 0.0),
                )
            )

    def forward(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        feature_maps: list[Tensor] = []
        for stage in self.stages:
            x = stage(x)
            feature_maps.append(x)
        return feature_maps, x.mean((2, 3))


class AttentionGate(nn.Module):
    """Additive attention: projects `skip` to the decoder's width, and gates each pixel by the decoder's features."""

    def __init__(self, skip_width: int, width: int) -> None:
        super().__init__()
        self.narrow = ConvNormAct(skip_width, width, 1)
        self.query = nn.Conv2d(width, width, 1)
        self.gate = nn.Conv2d(width, 1, 1)

    def forward(self, skip: Tensor, x: Tensor) -> Tensor:
        skip = self.narrow(skip)
        return skip * self.gate(F.relu(skip + self.query(x))).sigmoid()


class DecoderStage(nn.Module):
    """A transposed convolution, the gated skip connections of its level if there are any, and a residual block."""

    def __init__(self, in_width: int, skip_width: int, width: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose2d(in_width, width, 2, 2)
        self.gate = AttentionGate(skip_width, width) if skip_width else None
        self.block = ResidualBlock(width)

    def forward(self, x: Tensor, skips: list[Tensor]) -> Tensor:
        x = self.up(x)
        if self.gate is not None:
            x = x + self.gate(torch.cat(skips, 1), x)
        return self.block(x)


class ResUNetDecoder(nn.Module):
    """Equation 8: decodes a list of feature maps for each level to mask logits, (B, out_channels, H, W).

    Args:
        skip_widths: the total channel count of each level's feature maps. The last must be positive.
        widths: the decoder's channel count at each level.
        out_channels: the mask's class count, including background.
    """

    def __init__(self, skip_widths: Sequence[int], widths: Sequence[int], out_channels: int) -> None:
        super().__init__()
        self.depth = len(skip_widths) - 1
        self.bottom = ConvNormAct(skip_widths[-1], widths[self.depth], 1)
        self.stages = nn.ModuleList(
            DecoderStage(widths[level + 1], skip_widths[level], widths[level]) for level in reversed(range(self.depth))
        )
        self.head = nn.Conv2d(widths[0], out_channels, 1)

    def forward(self, levels: list[list[Tensor]]) -> Tensor:
        x = self.bottom(torch.cat(levels[self.depth], 1))
        for i, stage in enumerate(self.stages):
            x = stage(x, levels[self.depth - 1 - i])
        return self.head(x)
