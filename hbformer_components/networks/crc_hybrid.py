"""A hybrid framework for enhanced segmentation and classification of colorectal cancer histopathology."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hbformer_components.networks.resunet import ResUNetDecoder, ResUNetEncoder
from hbformer_components.networks.streams import EfficientNetStream, FusedSwin, SwinStream
from hbformer_components.networks.weight_tracking import register_load_validation_hook


@dataclass(frozen=True)
class SizePreset:
    """The hyperparameters that `size` selects."""

    resunet_widths: tuple[int, ...]
    decoder_widths: tuple[int, ...]
    swin_depths: tuple[int, ...]
    fusion_width: int


SIZES = {
    "paper": SizePreset((32, 64, 128, 256, 512), (32, 64, 128, 256, 256, 256), (2, 2, 6, 2), 512),
    "small": SizePreset((16, 32, 48, 64, 128), (16, 32, 48, 64, 128, 128), (2, 2, 2), 384),
}
STREAMS = ("resunet", "efficientnet", "swin")


class Classifier(nn.Module):
    """Equations 9 and 10 without the softmax. In eval mode the logits are divided by `temperature`.

    Takes one pooled vector (B, widths[i]) for each stream, and returns logits (B, class_count).
    """

    temperature: Tensor

    def __init__(self, widths: Sequence[int], fusion_width: int, class_count: int, stream_dropout: float) -> None:
        super().__init__()
        self.stream_dropout = stream_dropout if len(widths) > 1 else 0.0
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in widths)
        self.fuse = nn.Sequential(nn.Linear(sum(widths), fusion_width), nn.GELU(), nn.Dropout(0.3))
        self.linear = nn.Linear(fusion_width, class_count)
        self.register_buffer("temperature", torch.ones(()))

    def forward(self, vectors: list[Tensor]) -> Tensor:
        keep_mask = F.dropout(vectors[0].new_ones(len(vectors), len(vectors[0]), 1), self.stream_dropout, self.training)
        normed: list[Tensor] = []
        for i, norm in enumerate(self.norms):
            normed.append(norm(vectors[i]) * keep_mask[i])
        logits = self.linear(self.fuse(torch.cat(normed, 1)))
        return logits if self.training else logits / self.temperature


class CRCHybrid(nn.Module):
    """ResUNet-A, EfficientNet-B0 and a Swin transformer in parallel, followed by a mask decoder and a classifier.

    Takes (B, in_channels, H, W) of any height and width, with values from 0 to 1. Returns one tensor, as MONAI's tools
    require: (B, out_channels + num_classes, H, W), the mask logits and then the class logits repeated over the tile.

    Args:
        in_channels: the input channel count.
        out_channels: the mask's class count, including background.
        num_classes: the tissue class count.
        size: ``"paper"``, or ``"small"`` with a narrower ResUNet-A and the first six blocks of Swin-T.
        streams: a subset of `STREAMS`. Each single stream is a baseline of the paper.
        swin_input: ``"image"`` (equation 7), or ``"fused"`` for the other streams' features (section 4.6).
        skips: the decoder's inputs: the features of ``"all"`` streams (section 6) or of ``"resunet"`` (equation 8).
        efficientnet_layers: the trainable layers, ``"all"`` or the paper's ``"last_20"``.
        stream_dropout: the probability of zeroing a stream's vector in the classifier during training.

    Raises:
        ValueError: for an unknown choice, or one that needs a stream which is not in `streams`.
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 2,
        num_classes: int = 6,
        size: str = "small",
        streams: Sequence[str] = STREAMS,
        swin_input: str = "image",
        skips: str = "all",
        efficientnet_layers: str = "all",
        stream_dropout: float = 0.2,
    ) -> None:
        super().__init__()
        _check_choice("size", size, list(SIZES))
        for stream in streams or [""]:
            _check_choice("Each of streams", stream, STREAMS)
        _check_choice("swin_input", swin_input, ["image", "fused"] if set(streams) != {"swin"} else ["image"])
        _check_choice("skips", skips, ["all", "resunet"] if "resunet" in streams else ["all"])
        _check_choice("efficientnet_layers", efficientnet_layers, ["all", "last_20"])
        self.supports_casting = True
        preset = SIZES[size]
        self.stride = 32
        self.level_count = 6
        self.fused_level = 4

        stream_modules: dict[str, Any] = {}
        if "resunet" in streams:
            stream_modules["resunet"] = ResUNetEncoder(in_channels, preset.resunet_widths)
        if "efficientnet" in streams:
            stream_modules["efficientnet"] = EfficientNetStream(in_channels, efficientnet_layers == "last_20")
        if "swin" in streams and swin_input == "image":
            stream_modules["swin"] = SwinStream(in_channels, preset.swin_depths)
        self.streams: Any = nn.ModuleDict(stream_modules)
        pooled_widths = [stream.pooled_width for stream in stream_modules.values()]
        self.fused_swin = None
        if "swin" in streams and swin_input == "fused":
            self.fused_swin = FusedSwin(
                _sum_widths_by_level(list(stream_modules.values()))[self.fused_level], preset.fusion_width
            )
            pooled_widths.append(self.fused_swin.pooled_width)

        self.skip_streams = list(stream_modules) if skips == "all" else [skips]
        skip_widths = _sum_widths_by_level([stream_modules[name] for name in self.skip_streams])
        self.decoder = ResUNetDecoder(skip_widths, preset.decoder_widths, out_channels)
        self.classifier = Classifier(pooled_widths, preset.fusion_width, num_classes, float(stream_dropout))
        self.size_divisor = 1
        register_load_validation_hook(self)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2], x.shape[-1]
        x = F.pad(x, (0, -width % self.stride, 0, -height % self.stride), mode="replicate")
        # The mean and standard deviation of ImageNet, on which two of the streams were pretrained.
        x = ((x - 0.45) / 0.225).contiguous(memory_format=torch.channels_last)

        skips = [torch.jit.annotate(list[Tensor], []) for _ in range(self.level_count)]
        fusion_inputs: list[Tensor] = []
        vectors: list[Tensor] = []
        for name, stream in self.streams.items():
            feature_maps, vector = stream(x)
            vectors.append(vector)
            fusion_inputs.append(feature_maps[self.fused_level - stream.first_level])
            if name in self.skip_streams:
                for i, feature_map in enumerate(feature_maps):
                    skips[stream.first_level + i].append(feature_map)
        if self.fused_swin is not None:
            vectors.append(self.fused_swin(fusion_inputs))

        mask_logits = self.decoder(skips)[:, :, :height, :width]
        class_logits = self.classifier(vectors)[:, :, None, None].expand(-1, -1, height, width)
        return torch.cat((mask_logits, class_logits), 1)


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")


def _sum_widths_by_level(streams: Sequence[Any]) -> list[int]:
    """Return the total channel count of `streams` at each level, from 0 to the deepest that has a feature map."""
    totals = [0] * max(stream.first_level + len(stream.widths) for stream in streams)
    for stream in streams:
        for level, width in enumerate(stream.widths, stream.first_level):
            totals[level] += width
    return totals
