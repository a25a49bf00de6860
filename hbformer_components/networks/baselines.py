"""MONAI's 2D networks behind HBFormer's interface, so that they train through the same pipeline."""

import torch.nn.functional as F
from monai.networks.nets import DynUNet, SwinUNETR, UNet
from torch import Tensor, nn

_STAGE_COUNTS = {"small": 5, "paper": 8}
_STEM_WIDTH = 32
_MAX_WIDTH = 512
_SWIN_UNETR_STRIDE = 32


class BaselineNetwork(nn.Module):
    """Takes (B, in_channels, H, W) of any height and width, and returns logits of the same size.

    Args:
        in_channels: the input channel count.
        out_channels: the class count, including background.
        architecture: ``"unet"``, ``"dynunet"`` or ``"swin_unetr"``. All start from random weights.
        size: ``"small"`` has five stages and about as many parameters as the small HBFormer. ``"paper"`` has
            eight, as nnU-Net has for 512×512.
    """

    def __init__(self, in_channels: int, out_channels: int, architecture: str, size: str = "small") -> None:
        super().__init__()
        self.supports_casting = True
        widths = [min(_STEM_WIDTH * 2**stage, _MAX_WIDTH) for stage in range(_STAGE_COUNTS[size])]
        strides = [2] * (len(widths) - 1)
        self.stride = _SWIN_UNETR_STRIDE if architecture == "swin_unetr" else 2 ** len(strides)
        self.network: nn.Module
        if architecture == "unet":
            self.network = UNet(2, in_channels, out_channels, widths, strides, num_res_units=2)
        elif architecture == "dynunet":
            self.network = DynUNet(2, in_channels, out_channels, [3] * len(widths), [1, *strides], strides, widths)
        elif architecture == "swin_unetr":
            self.network = SwinUNETR(
                in_channels, out_channels, feature_size=24 if size == "small" else 48, spatial_dims=2
            )
        else:
            raise ValueError(f"architecture must be 'unet', 'dynunet' or 'swin_unetr', got {architecture!r}.")

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        # Instance norm needs more than one pixel at the coarsest stage.
        x = F.pad(x, (0, max(-width % self.stride, 2 * self.stride - width), 0, -height % self.stride))
        return self.network(4 * x - 2)[:, :, :height, :width]
