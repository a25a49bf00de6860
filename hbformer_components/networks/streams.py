"""The colorectal hybrid's EfficientNet and Swin streams.

Like `ResUNetEncoder`, a stream takes an image (B, C, H, W) and returns a list of feature maps and a pooled vector
(B, pooled_width). Feature map i has `widths[i]` channels and a stride of 2^(first_level + i).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hbformer_components.networks.encoder import MWAEncoder, create_mwa_blocks

EFFICIENTNET_B0 = "tf_efficientnet_b0.ns_jft_in1k"
# The modules with parameters among the last 20 layers of EfficientNet-B0, as Keras counts layers.
LAST_20_LAYERS = ("blocks.5.3.conv_pwl", "blocks.5.3.bn3", "blocks.6", "conv_head", "bn2")
_SWIN_WINDOWS = (7,)


class EfficientNetStream(nn.Module):
    """Equation 6: timm's EfficientNet-B0.

    Args:
        in_channels: the input channel count.
        last_layers_only: freeze the parameters and batch norm statistics of all modules except `LAST_20_LAYERS`.
    """

    def __init__(self, in_channels: int, last_layers_only: bool = False) -> None:
        # timm takes a second to import, and HBFormer's inference does not need it.
        import timm

        super().__init__()
        self.net: Any = timm.create_model(
            EFFICIENTNET_B0, in_chans=in_channels, num_classes=0, drop_path_rate=0.2, scriptable=True
        )
        self.first_level = 1
        self.widths = [16, 24, 40, 112, 320]
        self.pooled_width = 1280
        self.last_stage_of_level = [0, 1, 2, 4, 6]
        for name, parameter in self.net.named_parameters():
            parameter.requires_grad = not last_layers_only or name.startswith(LAST_20_LAYERS)
        self.train()

    def train(self, mode: bool = True) -> "EfficientNetStream":
        """Set the training mode, but keep frozen batch norms in eval mode."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d) and not module.weight.requires_grad:
                module.eval()
        return self

    def forward(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        feature_maps: list[Tensor] = []
        x = self.net.bn1(self.net.conv_stem(x))
        for i, stage in enumerate(self.net.blocks):
            x = stage(x)
            if i in self.last_stage_of_level:
                feature_maps.append(x)
        return feature_maps, self.net.bn2(self.net.conv_head(x)).mean((2, 3))


class SwinStream(nn.Module):
    """Equation 7: Swin-T, or its first blocks, on the image. The pooled vector concatenates all stages' averages."""

    def __init__(self, in_channels: int, depths: Sequence[int]) -> None:
        super().__init__()
        self.encoder = MWAEncoder(in_channels, depths, _SWIN_WINDOWS, "ffn")
        self.first_level = 2
        self.widths = self.encoder.widths
        self.pooled_width = sum(self.encoder.widths)

    def forward(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        feature_maps = self.encoder(x)
        return feature_maps, torch.cat([feature_map.mean((2, 3)) for feature_map in feature_maps], 1)


class FusedSwin(nn.Module):
    """Sections 3.3 and 4.6: a W-MSA and an SW-MSA block on the other streams' features. Returns (B, width)."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.pooled_width = width
        self.layers = nn.Sequential(
            nn.Linear(in_channels, width), create_mwa_blocks(width, 2, _SWIN_WINDOWS, "ffn"), nn.LayerNorm(width)
        )

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        return self.layers(torch.cat(feature_maps, 1).permute(0, 2, 3, 1)).mean((1, 2))
