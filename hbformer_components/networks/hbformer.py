"""HBFormer: A Hybrid-Bridge Transformer for Microtumor and Miniature Organ Segmentation."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hbformer_components.networks.decoder import Head, MFFDecoder, SwinUnetDecoder
from hbformer_components.networks.encoder import FeedForwardKind, MWAEncoder
from hbformer_components.networks.weight_tracking import register_load_validation_hook


@dataclass(frozen=True)
class SizePreset:
    """The hyperparameters that `size` selects."""

    depths: tuple[int, ...]
    decoder_widths: tuple[int, ...]
    effn: FeedForwardKind


SIZES = {
    "paper": SizePreset(depths=(2, 2, 6, 2), decoder_widths=(96, 192, 384, 768), effn="effn"),
    "small": SizePreset(depths=(2, 2, 4), decoder_widths=(64, 128, 256), effn="folded_effn"),
}


class HBFormer(nn.Module):
    """A Swin encoder with multi-scale windows and EFFN, bridged to a full-resolution head by the MFF decoder.

    Takes (B, in_channels, H, W) of any height and width, with intensities from 0 to 1, and returns logits
    (B, out_channels, H, W). The last three arguments are the switches of the paper's ablation.

    Args:
        in_channels: the image's channel count, times the slice count of a 2.5D stack.
        out_channels: the class count, including background.
        size: ``"paper"``, or ``"small"`` with three stages and a narrower decoder.
        decoder: ``"mff"`` or ``"swin_unet"``.
        effn: False gives the encoder Swin's plain feed-forward network.
        windows: the window sizes among which each block's heads are split. ``(7,)`` is Swin-T's attention.

    Raises:
        ValueError: for an unknown `size` or `decoder`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: str = "small",
        decoder: str = "mff",
        effn: bool = True,
        windows: Sequence[int] = (4, 8, 16),
    ) -> None:
        super().__init__()
        if size not in SIZES:
            raise ValueError(f"size must be one of {list(SIZES)}, got {size!r}.")
        if decoder not in ("mff", "swin_unet"):
            raise ValueError(f"decoder must be 'mff' or 'swin_unet', got {decoder!r}.")
        self.supports_casting = True
        preset = SIZES[size]
        self.encoder = MWAEncoder(in_channels, preset.depths, windows, preset.effn if effn else "ffn")
        widths = self.encoder.widths
        self.decoder = (
            MFFDecoder(widths, preset.decoder_widths) if decoder == "mff" else SwinUnetDecoder(widths, windows)
        )
        self.head = Head(in_channels, self.decoder.out_channels, out_channels)
        self.size_divisor = 1
        register_load_validation_hook(self)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2], x.shape[-1]
        x = F.pad(x, (0, -width % self.encoder.stride, 0, -height % self.encoder.stride))
        # Normalise with mean 0.5 and standard deviation 0.25, close to those of the encoder's pretraining.
        x = (4 * x - 2).contiguous(memory_format=torch.channels_last)
        return self.head(self.decoder(self.encoder(x)), x)[:, :, :height, :width]
