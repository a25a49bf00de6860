"""HBFormer's encoder: Swin stages of MWA blocks. Tokens are (B, H, W, C), the memory layout of channels-last."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hbformer_components.networks.layers.attention import MultiScaleWindowAttention

FeedForwardKind = Literal["ffn", "effn", "folded_effn"]
PATCH_SIZE = 4
STEM_WIDTH = 96
HEAD_WIDTH = 32
MLP_RATIO = 4


class FFN(nn.Module):
    """Swin's feed-forward network, the baseline of the paper's ablation."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.up = nn.Linear(dim, MLP_RATIO * dim)
        self.down = nn.Linear(MLP_RATIO * dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class EFFN(nn.Module):
    """The enhanced feed-forward network: linear up, 3×3 depth-wise, GELU, 1×1 point-wise, linear down.

    The convolutions are initialised to the identity, so a new EFFN equals an FFN with the same linear layers. Input and
    output are (B, H, W, dim).

    Args:
        dim: the channel count.
        folded: store the last two layers, which are both linear, as one. This represents the same functions.
    """

    def __init__(self, dim: int, folded: bool = False) -> None:
        super().__init__()
        hidden_dim = MLP_RATIO * dim
        self.up = nn.Linear(dim, hidden_dim)
        self.depthwise = nn.Conv2d(hidden_dim, hidden_dim, 3, padding=1, groups=hidden_dim)
        self.pointwise = None if folded else nn.Linear(hidden_dim, hidden_dim)
        self.down = nn.Linear(hidden_dim, dim)
        nn.init.dirac_(self.depthwise.weight, groups=hidden_dim)
        nn.init.zeros_(self.depthwise.get_parameter("bias"))
        if self.pointwise is not None:
            nn.init.eye_(self.pointwise.weight)
            nn.init.zeros_(self.pointwise.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = F.gelu(self.depthwise(self.up(x).permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
        weight, bias = self._compose_output_layers()
        return F.linear(x, weight, bias)

    def _compose_output_layers(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of `pointwise` followed by `down`, as one linear layer."""
        if self.pointwise is not None:
            return self.down.weight @ self.pointwise.weight, self.down(self.pointwise.bias)
        return self.down.weight, self.down.bias

    @torch.no_grad()
    def fuse_for_inference(self, device: torch.device) -> nn.Module:
        """Merge the point-wise layer into the last linear layer, in place, and return this module."""
        self.down.weight, self.down.bias = map(nn.Parameter, self._compose_output_layers())
        self.pointwise = None
        return self


class MWABlock(nn.Module):
    """One half of equation 1: pre-norm residual attention, then a pre-norm residual feed-forward network.

    Args:
        dim: the channel count. Input and output are (B, H, W, dim).
        windows: the window sizes among which the attention heads are split.
        shifted: whether the windows are shifted by half their size.
        feed_forward: the type of feed-forward network.
        drop_path: the stochastic depth rate.
    """

    def __init__(
        self, dim: int, windows: Sequence[int], shifted: bool, feed_forward: FeedForwardKind, drop_path: float
    ) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.norm1 = nn.LayerNorm(dim)
        self.attention = MultiScaleWindowAttention(dim, dim // HEAD_WIDTH, windows, shifted)
        self.norm2 = nn.LayerNorm(dim)
        self.feed_forward = FFN(dim) if feed_forward == "ffn" else EFFN(dim, folded=feed_forward == "folded_effn")

    def forward(self, x: Tensor) -> Tensor:
        x = self._add_residual(x, self.attention(self.norm1(x)))
        return self._add_residual(x, self.feed_forward(self.norm2(x)))

    def _add_residual(self, x: Tensor, branch: Tensor) -> Tensor:
        if self.training and self.drop_path > 0:
            return torch.addcmul(x, branch, F.dropout(x.new_ones(x.shape[0], 1, 1, 1), self.drop_path))
        return x + branch


def create_mwa_blocks(
    dim: int, depth: int, windows: Sequence[int], feed_forward: FeedForwardKind, drop_path: float = 0.0
) -> nn.Sequential:
    """Create `depth` blocks that alternate between W-MSA and SW-MSA."""
    return nn.Sequential(*(MWABlock(dim, windows, i % 2 == 1, feed_forward, drop_path) for i in range(depth)))


class PatchEmbedding(nn.Module):
    """Embeds an image (B, C, H, W) as tokens (B, H/4, W/4, dim)."""

    def __init__(self, in_channels: int, dim: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(in_channels, dim, PATCH_SIZE, PATCH_SIZE)
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.proj(x).permute(0, 2, 3, 1))


class PatchMerging(nn.Module):
    """Merges each 2×2 group of tokens: from (B, H, W, dim) to (B, H/2, W/2, 2 · dim)."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * dim)
        self.reduction = nn.Linear(4 * dim, 2 * dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, dim = x.shape
        x = x.reshape(batch, height // 2, 2, width // 2, 2, dim).permute(0, 1, 3, 4, 2, 5)
        return self.reduction(self.norm(x.flatten(3)))


class EncoderStage(nn.Module):
    """A downsampling layer and the blocks that run at its resolution."""

    def __init__(self, downsample: nn.Module, blocks: nn.Module, dim: int) -> None:
        super().__init__()
        self.downsample = downsample
        self.blocks = blocks
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens (B, H, W, C) for the next stage, and the normalised features (B, C, H, W)."""
        x = self.blocks(self.downsample(x))
        return x, self.norm(x).permute(0, 3, 1, 2)


class MWAEncoder(nn.Module):
    """Stages of widths 96, 192, ... at strides 4, 8, ...

    Takes (B, in_channels, H, W), where H and W are multiples of `stride`. Returns each stage's normalised features,
    (B, widths[i], H / (4 · 2^i), W / (4 · 2^i)).

    Args:
        in_channels: the input channel count.
        depths: the block count of each stage.
        windows: the window sizes among which each block's heads are split.
        feed_forward: the type of feed-forward network.
        drop_path: the stochastic depth rate of the last stage. It rises linearly from 0 at the first.
    """

    def __init__(
        self,
        in_channels: int,
        depths: Sequence[int],
        windows: Sequence[int],
        feed_forward: FeedForwardKind,
        drop_path: float = 0.1,
    ) -> None:
        super().__init__()
        self.widths = [STEM_WIDTH * 2**i for i in range(len(depths))]
        self.stride = PATCH_SIZE * 2 ** (len(depths) - 1)
        self.stages = nn.ModuleList(
            EncoderStage(
                PatchMerging(dim // 2) if i else PatchEmbedding(in_channels, dim),
                create_mwa_blocks(dim, depth, windows, feed_forward, drop_path * i / max(len(depths) - 1, 1)),
                dim,
            )
            for i, (dim, depth) in enumerate(zip(self.widths, depths, strict=True))
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        features: list[Tensor] = []
        for stage in self.stages:
            x, feature = stage(x)
            features.append(feature)
        return features
