"""HBFormer's MFF decoder, the Swin-Unet decoder that the paper compares it with, and the head of both."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hbformer_components.networks.encoder import create_mwa_blocks
from hbformer_components.networks.layers.deformable import DeformableConv2d

DILATION_RATES = (1, 6, 12, 18)
# On some processors the bf16 weight gradient of a dilated convolution is NaN unless its width is a multiple of this.
WIDTH_STEP = 16
# The prior odds of background against all other classes together, for the initial bias of the head.
_BACKGROUND_ODDS = 9


class ConvNormAct(nn.Sequential):
    """Convolution, batch norm and LeakyReLU, padded so that only `stride` changes the size."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int, stride: int = 1, dilation: int = 1, groups: int = 1
    ) -> None:
        padding = dilation * (kernel - 1) // 2
        super().__init__(
            nn.Conv2d(in_channels, out_channels, kernel, stride, padding, dilation, groups, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.LeakyReLU(inplace=True),
        )


def depth_to_space(x: Tensor) -> Tensor:
    """Rearrange (B, 4C, H, W) to (B, C, 2H, 2W). Unlike in `pixel_shuffle`, groups of C channels stay contiguous."""
    batch, channels, height, width = x.shape
    x = x.permute(0, 2, 3, 1).reshape(batch, height, width, 2, channels // 2).transpose(2, 3)
    return x.reshape(batch, 2 * height, 2 * width, channels // 4).permute(0, 3, 1, 2)


class MedDSPP(nn.Module):
    """Medical deformable spatial pyramid pooling, as a residual block on (B, dim, H, W).

    Each of its four branches is a deformable convolution followed by a dilated one. A 1×1 convolution fuses them.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        branch_count = len(DILATION_RATES)
        width = max(dim // branch_count // WIDTH_STEP, 1) * WIDTH_STEP
        self.deformable = DeformableConv2d(dim, width, branch_count)
        self.dilated = nn.ModuleList(ConvNormAct(width, width, 3, dilation=rate) for rate in DILATION_RATES)
        self.fuse = nn.Conv2d(branch_count * width, dim, 1)

    def forward(self, x: Tensor) -> Tensor:
        deformed = self.deformable(x).unbind(1)
        branches: list[Tensor] = []
        for i, dilated in enumerate(self.dilated):
            branches.append(dilated(deformed[i].contiguous(memory_format=torch.channels_last)))
        return x + self.fuse(torch.cat(branches, 1))


class ChannelAttention(nn.Module):
    """Squeeze-and-excitation: gates each channel by a function of the global average."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(dim, dim // 4), nn.LeakyReLU(), nn.Linear(dim // 4, dim), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3)))[:, :, None, None]


class SpatialAttention(nn.Module):
    """Gates each position by a depth-wise and a dilated convolution of its neighbourhood."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            ConvNormAct(dim, WIDTH_STEP, 1),
            ConvNormAct(WIDTH_STEP, WIDTH_STEP, 3, groups=WIDTH_STEP),
            ConvNormAct(WIDTH_STEP, WIDTH_STEP, 3, dilation=3),
            nn.Conv2d(WIDTH_STEP, 1, 1),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


class MFFStage(nn.Module):
    """Upsampling, skip concatenation, depth-wise convolutions, channel and spatial attention, and Med-DSPP.

    Takes `x` (B, in_dim, H, W) and `skip` (B, skip_dim, 2H, 2W), and returns (B, dim, 2H, 2W).
    """

    def __init__(self, in_dim: int, skip_dim: int, dim: int) -> None:
        super().__init__()
        self.reduce = ConvNormAct(in_dim, dim, 1)
        self.mix = nn.Sequential(
            ConvNormAct(dim + skip_dim, dim + skip_dim, 3, groups=dim + skip_dim),
            ConvNormAct(dim + skip_dim, dim, 1),
            ConvNormAct(dim, dim, 3, groups=dim),
        )
        self.attention = nn.Sequential(ChannelAttention(dim), SpatialAttention(dim))
        self.dspp = MedDSPP(dim)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = F.interpolate(self.reduce(x), scale_factor=2.0, mode="nearest")
        return self.dspp(self.attention(self.mix(torch.cat((x, skip.to(x.dtype)), 1))))


class SwinUnetStage(nn.Module):
    """Patch expanding, a linear fusion with the skip, and two Swin blocks (Cao et al., 2022)."""

    def __init__(self, in_dim: int, dim: int, windows: Sequence[int]) -> None:
        super().__init__()
        self.expand = nn.Conv2d(in_dim, 4 * dim, 1, bias=False)
        self.norm = nn.LayerNorm(dim)
        self.fuse = nn.Linear(2 * dim, dim)
        self.blocks = create_mwa_blocks(dim, 2, windows, "ffn")

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = self.norm(depth_to_space(self.expand(x)).permute(0, 2, 3, 1))
        return self.blocks(self.fuse(torch.cat((x, skip.permute(0, 2, 3, 1)), -1))).permute(0, 3, 1, 2)


class Decoder(nn.Module):
    """Decodes the encoder's features from the coarsest to the finest, with one skip connection for each stage."""

    def __init__(self, bottleneck: nn.Module, stages: Sequence[nn.Module], out_channels: int) -> None:
        super().__init__()
        self.bottleneck = bottleneck
        self.stages = nn.ModuleList(stages)
        self.out_channels = out_channels

    def forward(self, features: list[Tensor]) -> Tensor:
        x = self.bottleneck(features[-1])
        for i, stage in enumerate(self.stages):
            x = stage(x, features[-2 - i])
        return x


class MFFDecoder(Decoder):
    """The multi-scale feature fusion decoder. Both lists of widths run from the finest stage to the coarsest."""

    def __init__(self, encoder_widths: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__(
            nn.Sequential(ConvNormAct(encoder_widths[-1], widths[-1], 1), MedDSPP(widths[-1])),
            [MFFStage(widths[i + 1], encoder_widths[i], widths[i]) for i in reversed(range(len(widths) - 1))],
            widths[0],
        )


class SwinUnetDecoder(Decoder):
    """The baseline of the paper's table III."""

    def __init__(self, widths: Sequence[int], windows: Sequence[int]) -> None:
        stages = [SwinUnetStage(widths[i + 1], widths[i], windows) for i in reversed(range(len(widths) - 1))]
        super().__init__(nn.Identity(), stages, widths[0])


class Head(nn.Module):
    """Predicts full-resolution logits. A skip connection from the image preserves the boundaries of small lesions.

    It computes at stride 2 and predicts 2×2 pixels from each position, at a quarter of the cost of full resolution.
    Takes `x` (B, dim, H/4, W/4) and `image` (B, in_channels, H, W), and returns (B, out_channels, H, W).
    """

    def __init__(self, in_channels: int, dim: int, out_channels: int, width: int = 32) -> None:
        super().__init__()
        self.expand = ConvNormAct(dim, 4 * width, 1)
        self.skip = ConvNormAct(in_channels, width, 4, stride=2)
        self.mix = ConvNormAct(width, width, 3)
        self.classify = nn.Conv2d(width, 4 * out_channels, 1)
        # Learning the background prior would otherwise take the first several hundred steps.
        background_bias = math.log(_BACKGROUND_ODDS * max(out_channels - 1, 1))
        nn.init.constant_(self.classify.get_parameter("bias")[::out_channels], background_bias)

    def forward(self, x: Tensor, image: Tensor) -> Tensor:
        return depth_to_space(self.classify(self.mix(depth_to_space(self.expand(x)) + self.skip(image))))
