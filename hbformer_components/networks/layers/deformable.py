"""Deformable convolution (Dai et al., 2017) with the projection applied before the sampling."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A tap is one position of the 3×3 kernel.
TAP_COUNT = 9


class DeformableConv2d(nn.Module):
    """Several 3×3 deformable convolutions of one input, each with its own offsets, which are initialised to zero.

    Bilinear sampling is linear, so each tap's weights can be applied before it. That takes one matrix product for all
    branches, and samples `out_channels` channels where the usual order samples `in_channels`.

    Takes (B, in_channels, H, W) and returns (B, branches, out_channels, H, W).
    """

    def __init__(self, in_channels: int, out_channels: int, branches: int) -> None:
        super().__init__()
        self.layout = (branches, TAP_COUNT, out_channels)
        self.weight = nn.Parameter(torch.empty(branches * TAP_COUNT * out_channels, in_channels))
        self.offset = nn.Conv2d(in_channels, 2 * branches * TAP_COUNT, 3, padding=1)
        nn.init.normal_(self.weight, std=1 / math.sqrt(TAP_COUNT * in_channels))
        for parameter in self.offset.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        offset = self.offset(x).unflatten(1, (2, self.layout[0], self.layout[1]))
        return self.convolve(x, offset)

    def fuse_for_inference(self, device: torch.device) -> nn.Module:
        """Return the implementation with the fastest forward pass on `device`."""
        return GatheringDeformableConv2d(self) if device.type == "cpu" else self

    def convolve(self, x: Tensor, offset: Tensor) -> Tensor:
        """Apply the convolutions with given offsets.

        Args:
            x: (B, in_channels, H, W).
            offset: (B, 2, branches, 9, H, W), the row and column offsets in pixels, with taps in row-major order.

        Returns:
            (B, branches, out_channels, H, W).
        """
        batch, _, height, width = x.shape
        branches, taps, channels = self.layout
        rows, columns = _compute_tap_positions(offset)
        projected = torch.matmul(self.weight.to(x.dtype).expand(batch, -1, -1), x.flatten(2))
        grids = torch.stack(((2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1), -1).flatten(0, 1).unbind(1)
        # Sampling one tap at a time keeps the fp32 copies small, and avoids nine copies of the output gradient.
        total = grids[0].new_zeros(())
        for i, tap in enumerate(projected.view(batch * branches, taps, channels, height, width).unbind(1)):
            total = total + F.grid_sample(tap.to(total.dtype), grids[i], align_corners=False)
        return total.view(batch, branches, channels, height, width).to(projected.dtype)


class GatheringDeformableConv2d(nn.Module):
    """The same operator through `embedding_bag`, whose forward pass on a CPU is twice as fast. For inference only."""

    def __init__(self, conv: DeformableConv2d) -> None:
        super().__init__()
        self.layout = conv.layout
        self.offset = conv.offset
        self.project = nn.Linear(1, 1, bias=False)
        self.project.weight = conv.weight

    def forward(self, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        branches, taps, channels = self.layout
        taps_per_pixel = branches * taps
        rows, columns = _compute_tap_positions(self.offset(x).unflatten(1, (2, branches, taps)))
        rows, columns = (positions.permute(0, 3, 4, 1, 2) for positions in (rows, columns))
        # `projected` has a row for each (sample, y, x, branch, tap). Each output sums the 4 corners of 9 taps.
        base_index = torch.arange(batch).view(-1, 1, 1, 1, 1) * (height * width * taps_per_pixel)
        base_index = (base_index + torch.arange(taps_per_pixel).view(branches, taps)).int()
        row_terms = [
            (row.mul_(width * taps_per_pixel).add_(base_index), weight)
            for row, weight in _compute_interpolation_terms(rows, height)
        ]
        column_terms = [
            (column.mul_(taps_per_pixel), weight) for column, weight in _compute_interpolation_terms(columns, width)
        ]
        corners = [
            (row + column, (row_weight * column_weight).to(x.dtype))
            for row, row_weight in row_terms
            for column, column_weight in column_terms
        ]
        index, weight = (torch.cat(part, -1).flatten(0, 3) for part in zip(*corners, strict=True))
        projected = self.project(x.permute(0, 2, 3, 1)).view(-1, channels)
        summed = F.embedding_bag(index, projected, per_sample_weights=weight, mode="sum")
        return summed.view(batch, height, width, branches, channels).permute(0, 3, 4, 1, 2)


def _compute_tap_positions(offset: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row and the column that each tap samples, both (B, branches, 9, H, W).

    They are fp32, because bf16 cannot distinguish 256 from 257.
    """
    height, width = offset.shape[-2], offset.shape[-1]
    tap = torch.arange(9, device=offset.device).view(9, 1, 1)
    rows = (torch.arange(height, device=offset.device)[:, None] + tap // 3 - 1).float()
    columns = (torch.arange(width, device=offset.device) + tap % 3 - 1).float()
    return offset[:, 0] + rows, offset[:, 1] + columns


def _compute_interpolation_terms(position: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
    """Return the index and the linear interpolation weight of the pixels on either side of `position`.

    Indices stay within the axis. The weights are 0 for a position that is NaN or more than a pixel outside it.
    """
    position = position.nan_to_num(-1.0)
    lower_index = position.floor().clamp_(0, max(length - 2, 0))
    distance = position.sub_(lower_index)
    terms = [(lower_index.int(), distance.abs().neg_().add_(1).clamp_(min=0))]
    if length > 1:
        terms.append((lower_index.add_(1).int(), distance.sub_(1).abs_().neg_().add_(1).clamp_(min=0)))
    return terms
