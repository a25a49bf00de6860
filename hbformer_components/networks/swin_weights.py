"""Initialising an MWA encoder from the weights of timm's Swin-T."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from timm.models import adapt_input_conv
from torch import Tensor

from hbformer_components.networks.encoder import MWAEncoder
from hbformer_components.networks.layers.attention import MultiScaleWindowAttention

SWIN_TINY = "swin_tiny_patch4_window7_224.ms_in1k"
SWIN_WINDOW = 7
_SWIN_NAMES = {
    "stages.0.downsample": "patch_embed",
    "stages.3.norm": "norm",
    "stages": "layers",
    "attention": "attn",
    "feed_forward.up": "mlp.fc1",
    "feed_forward.down": "mlp.fc2",
}


@torch.no_grad()
def load_swin_weights(encoder: MWAEncoder, swin: Mapping[str, Tensor]) -> None:
    """Copy every layer that `encoder` shares with Swin-T. The other layers keep their initialisation.

    Args:
        encoder: the encoder to modify in place.
        swin: the state dict of timm's `SWIN_TINY`.

    Raises:
        KeyError: if `swin` lacks one of those layers.
    """
    # Swin-T normalises only the output of its last stage.
    unmatched_norms = tuple(f"stages.{i}.norm" for i in range(3))
    for name, parameter in encoder.named_parameters():
        if name.startswith(unmatched_norms) or any(part in name for part in ("depthwise", "pointwise", "scales")):
            continue
        weight = swin[_get_swin_key(name)].float()
        if name == "stages.0.downsample.proj.weight" and parameter.shape[1] != weight.shape[1]:
            weight = adapt_input_conv(parameter.shape[1], weight)
        parameter.copy_(weight)

    for name, module in encoder.named_modules():
        if isinstance(module, MultiScaleWindowAttention):
            table = swin[f"{_get_swin_key(name)}.relative_position_bias_table"].float()
            tables = table.T.reshape(-1, 2 * SWIN_WINDOW - 1, 2 * SWIN_WINDOW - 1).split(module.head_counts)
            for bias, pretrained_bias in zip(module.scales.parameters(), tables, strict=True):
                # Keep each relative offset's bias: crop the table for smaller windows, replicate its border for larger.
                bias.copy_(
                    F.pad(pretrained_bias, [(bias.shape[-1] - pretrained_bias.shape[-1]) // 2] * 4, mode="replicate")
                )


def _get_swin_key(name: str) -> str:
    for encoder_name, swin_name in _SWIN_NAMES.items():
        name = name.replace(encoder_name, swin_name)
    return name
