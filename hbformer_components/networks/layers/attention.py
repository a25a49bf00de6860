"""Multi-scale window attention (MWA), on tokens shaped (B, H, W, C).

A scale is one window size and the heads that use it. A slot is one of the T positions in a window, and holds either
a token or padding.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _partition_axis(length: int, window: int, shifted: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """Partition one axis into windows.

    A shift wraps the first positions around to the last window, and padding completes that window. Slots attend to each
    other only within a region: 0 for ordinary positions, 1 for wrapped ones and 2 for padding. With `length` 7,
    `window` 4 and a shift, the positions are [[2, 3, 4, 5], [6, 7, 0, 1]] and the regions [[0, 0, 0, 0], [0, 2, 1, 1]].

    Returns:
        The position and the region of each slot, both (windows, min(window, length)).
    """
    size = min(window, length)
    shift = window // 2 if shifted and length > window else 0
    window_count = (length + size - 1) // size
    padded_length = window_count * size
    positions = (torch.arange(padded_length, device=device) + shift).view(window_count, size) % padded_length
    return positions, (positions < shift).long() + 2 * (positions >= length).long()


def _compute_outer_sum(rows: Tensor, columns: Tensor) -> Tensor:
    """Combine the per-axis tables (m, a) and (n, b) into the table of the 2D windows, (m · n, a · b)."""
    return (rows[:, None, :, None] + columns[None, :, None, :]).flatten(2).flatten(0, 1)


class WindowHeads(nn.Module):
    """The attention heads of one scale, with their relative position bias B of equation 2.

    Args:
        heads: the head count.
        window: the height and width of a window, in tokens.
        shifted: whether the windows are shifted by half their size.
    """

    def __init__(self, heads: int, window: int, shifted: bool) -> None:
        super().__init__()
        self.heads = heads
        self.window = window
        self.shifted = shifted
        self.bias = nn.Parameter(nn.init.trunc_normal_(torch.empty(heads, 2 * window - 1, 2 * window - 1), std=0.02))

    def forward(self, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """Partition a `height` × `width` token map into windows.

        Returns:
            The flat index of the token in each slot, (windows, T), where padding repeats the nearest token; the flat
            index of each token's slot, (height · width, 1, 1); and the additive attention mask, which includes the
            relative position bias, (1, windows · heads, T, T).
        """
        device = self.bias.device
        y, y_region = _partition_axis(height, self.window, self.shifted, device)
        x, x_region = _partition_axis(width, self.window, self.shifted, device)
        token_of_slot = _compute_outer_sum(y.clamp(max=height - 1) * width, x.clamp(max=width - 1))
        is_padding = _compute_outer_sum((y >= height).long(), (x >= width).long()) > 0
        # Invert `token_of_slot`. Padding slots write to one extra element, which is dropped on return.
        scatter_index = token_of_slot.masked_fill(is_padding, height * width).flatten()
        slot_indices = torch.arange(scatter_index.shape[0], device=device)
        slot_of_token = scatter_index.new_zeros(height * width + 1).scatter(0, scatter_index, slot_indices)
        # Each axis has three regions.
        region = _compute_outer_sum(y_region * 3, x_region)

        # Indexing one axis at a time keeps the backward pass from scattering T² values into a few hundred.
        window_height, window_width = y.shape[1], x.shape[1]
        bias = self.bias.index_select(1, self._compute_relative_offsets(window_height))
        bias = bias.index_select(2, self._compute_relative_offsets(window_width))
        bias = bias.view(self.heads, window_height, window_height, window_width, window_width).transpose(2, 3)
        slot_count = token_of_slot.shape[1]
        is_cross_region = region[:, None, :, None] != region[:, None, None, :]
        mask = bias.reshape(self.heads, slot_count, slot_count).masked_fill(is_cross_region, -1e4)
        return token_of_slot, slot_of_token[:-1].view(-1, 1, 1), mask.view(1, -1, slot_count, slot_count)

    def _compute_relative_offsets(self, size: int) -> Tensor:
        """Return the index into an axis of `bias` for each (query, key) pair of positions, (size²,)."""
        positions = torch.arange(size, device=self.bias.device)
        return (positions[:, None] - positions[None, :] + self.window - 1).flatten()


class WindowIndices(NamedTuple):
    """The gather indices and attention masks for one input shape.

    A row is the vector of one head of one token. Rows of `qkv` are in the order (B, H, W, query/key/value, heads).
    Slots are in the order (scale, query/key/value, B, windows, the scale's heads, T).

    Args:
        row_of_slot: the row of `qkv` that fills each slot.
        slot_of_row: the slot of each row of `qkv`. It inverts `row_of_slot` for the slots that are not padding.
        split_sizes: the slot counts of the queries, keys and values of each scale.
        masks: the additive attention mask of each scale, (1, windows · the scale's heads, T, T).
        output_rows: for each row of the result, in the order (B, H, W, heads), its index in the concatenated attention
            outputs of all scales.
    """

    row_of_slot: Tensor
    slot_of_row: Tensor
    split_sizes: list[int]
    masks: list[Tensor]
    output_rows: Tensor


class MultiScaleWindowAttention(nn.Module):
    """W-MSA, or SW-MSA if `shifted`, with several window sizes. With one size it equals Swin's attention.

    Padding, shifting, window partitioning and splitting into heads are one gather, and their inverse is another.

    Args:
        dim: the channel count. Input and output are (B, H, W, dim), for any H and W.
        heads: the total head count.
        windows: the window sizes, among which the heads are split as evenly as possible.
        shifted: whether the windows are shifted by half their size.
    """

    def __init__(self, dim: int, heads: int, windows: Sequence[int], shifted: bool) -> None:
        super().__init__()
        if not 1 <= len(windows) <= heads:
            raise ValueError(f"windows must have 1 to {heads} sizes for {heads} heads, got {list(windows)}.")
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)
        self.head_counts = [len(range(scale_index, heads, len(windows))) for scale_index in range(len(windows))]
        self.scales = nn.ModuleList(
            WindowHeads(head_count, window, shifted)
            for head_count, window in zip(self.head_counts, windows, strict=True)
        )

    def compute_window_indices(self, batch: int, height: int, width: int, device: torch.device) -> WindowIndices:
        """Compute the indices that move the rows of `qkv` into windows, and the attention outputs back to tokens.

        Args:
            batch: B of the input (B, H, W, C).
            height: H, in tokens.
            width: W, in tokens.
            device: the device of the input.

        Returns:
            The indices and masks of all scales. They depend on the shape and on the position bias, not on the input.
        """
        row_of_slot: list[Tensor] = []
        slot_of_row: list[Tensor] = []
        split_sizes: list[int] = []
        masks: list[Tensor] = []
        output_rows: list[Tensor] = []
        # The heads and the attention output rows of all previous scales.
        head_offset = 0
        output_offset = 0
        sample_index = torch.arange(batch, device=device).view(-1, 1, 1, 1)
        qkv_index = torch.arange(3, device=device)
        for scale_index, scale in enumerate(self.scales):
            token_of_slot, slot_of_token, mask = scale(height, width)
            window_count, window_area = token_of_slot.shape
            head_count = self.head_counts[scale_index]
            head_index = torch.arange(head_count, device=device)
            output_count = batch * window_count * head_count * window_area

            # (3, B, windows, 1, T): the row of `qkv` that holds head 0 of each slot's token.
            token_index = sample_index * (height * width) + token_of_slot[:, None]
            first_head_row = (token_index * 3 + qkv_index.view(3, 1, 1, 1, 1)) * self.heads
            row_of_slot.append((first_head_row + head_offset + head_index[:, None]).flatten())

            # (B, H · W, 1, head_count): the index of each token's heads in (B, windows, head_count, T).
            window_index = sample_index * window_count + slot_of_token // window_area
            output_row = (window_index * head_count + head_index) * window_area + slot_of_token % window_area
            slot_of_row.append(3 * output_offset + qkv_index[:, None] * output_count + output_row)
            output_rows.append(output_offset + output_row)

            split_sizes += [output_count, output_count, output_count]
            masks.append(mask)
            head_offset += head_count
            output_offset = output_offset + output_count
        return WindowIndices(
            torch.cat(row_of_slot),
            torch.cat(slot_of_row, 3).flatten(),
            split_sizes,
            masks,
            torch.cat(output_rows, 3).flatten(),
        )

    def fuse_for_inference(self, device: torch.device) -> nn.Module:
        """Cache the indices and masks, which are constant while the weights are, and return this module."""
        # One entry for a scan's full batches, and one for its last batch.
        self.compute_window_indices = lru_cache(maxsize=2)(self.compute_window_indices)  # type: ignore[method-assign]
        return self

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, dim = x.shape
        head_dim = dim // self.heads
        indices = self.compute_window_indices(batch, height, width, x.device)
        slots = _gather_slots(self.qkv(x).view(-1, head_dim), indices.row_of_slot, indices.slot_of_row)
        chunks = slots.split(indices.split_sizes)
        outputs: list[Tensor] = []
        for scale_index, mask in enumerate(indices.masks):
            qkv_chunks = chunks[3 * scale_index : 3 * scale_index + 3]
            query, key, value = [chunk.view(batch, -1, mask.shape[2], chunk.shape[1]) for chunk in qkv_chunks]
            outputs.append(_compute_attention(query, key, value, mask.to(query.dtype)).flatten(0, 2))
        return self.proj(torch.cat(outputs).index_select(0, indices.output_rows).view(batch, height, width, dim))


class _GatherSlots(torch.autograd.Function):
    """`index_select` whose backward pass is also a gather, at a third of the cost of a scatter.

    Each row fills exactly one slot that is not padding, and padding slots have zero gradient.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
        ctx.save_for_backward(slot_of_row)
        return rows.index_select(0, row_of_slot)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, *ctx.saved_tensors), None, None


def _gather_slots(rows: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
    if not torch.jit.is_scripting() and rows.requires_grad:
        return _GatherSlots.apply(rows, row_of_slot, slot_of_row)
    return rows.index_select(0, row_of_slot)


def _compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Compute equation 2. `query`, `key`, `value` and the result are (B, windows · heads, T, head dim)."""
    if query.is_cuda:
        return F.scaled_dot_product_attention(query, key, value, mask)
    # On a CPU, two matrix products take half as long as the fused kernel for windows this small.
    return ((query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)).add_(mask).softmax(-1) @ value
