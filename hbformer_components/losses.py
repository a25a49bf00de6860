"""Training losses. Voxels whose target is `IGNORE_ID` contribute no gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hbformer_components.errors import ConfigError
from hbformer_components.labels import IGNORE_ID

_EPSILON = 1e-6
# Logits of plus and minus this value saturate a softmax and a sigmoid in fp32.
_SATURATED_LOGIT = 20.0


def replace_ignored_voxels(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return fp32 `logits` and `target` in which each ignored voxel is background, predicted with certainty.

    Args:
        logits: (B, classes, *spatial).
        target: ids, (B, 1, *spatial).
    """
    is_ignored = target == IGNORE_ID
    is_background = _create_channel_indices(logits) == 0
    background_logits = torch.where(is_background, _SATURATED_LOGIT, -_SATURATED_LOGIT)
    return torch.where(is_ignored, background_logits, logits.float()), target.masked_fill(is_ignored, 0)


def apply_loss(loss_function: Callable[..., Tensor], logits: Tensor, target: Any) -> Tensor:
    """Return the mean of any loss. One that lacks the attribute `supports_ignore_id` never receives `IGNORE_ID`."""
    if not getattr(loss_function, "supports_ignore_id", False) and isinstance(target, Tensor):
        logits, target = replace_ignored_voxels(logits, target)
    return loss_function(logits, target).mean()


def _create_channel_indices(logits: Tensor) -> Tensor:
    """Return 0, 1, ... along the channel axis, broadcastable to `logits`."""
    return torch.arange(logits.shape[1], device=logits.device).view(-1, *[1] * (logits.ndim - 2))


class SegmentationLoss(nn.Module):
    """The sum of a per-voxel term and the soft Dice loss of the foreground ids.

    Dice is computed over the whole batch, because most slices lack most structures. Unlike MONAI's `DiceCELoss`, this
    loss has BCE for several classes, and never reads a value from the device.

    Args:
        pixel_term: ``"bce"``, as in the paper, or ``"ce"``. Both apply to the softmax, so that the probabilities have
            the same meaning at inference.
    """

    supports_ignore_id = True
    supports_cuda_graph = True

    def __init__(self, pixel_term: str = "ce") -> None:
        super().__init__()
        if pixel_term not in ("bce", "ce"):
            raise ConfigError(f"pixel_loss must be 'bce' or 'ce', got {pixel_term!r}.")
        self.pixel_term = pixel_term

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the loss of `logits`, (B, classes, *spatial), for the ids in `target`, (B, 1, *spatial)."""
        log_probability = F.log_softmax(logits.to(torch.float32, memory_format=torch.contiguous_format), 1)
        voxel_weight = (target != IGNORE_ID).float()
        probability = log_probability.exp() * voxel_weight
        one_hot = (target == _create_channel_indices(logits)).float()

        log_likelihood = one_hot * log_probability
        if self.pixel_term == "bce":
            log_likelihood = log_likelihood + (1 - one_hot) * torch.log(1 - probability + _EPSILON)
        reduced_axes = (0, *range(2, logits.ndim))
        intersection = (probability * one_hot).sum(reduced_axes)[1:]
        total = (probability + one_hot).sum(reduced_axes)[1:]
        pixel_loss = -(log_likelihood.sum(1, keepdim=True) * voxel_weight).mean()
        pixel_loss = pixel_loss / voxel_weight.mean().clamp(min=_EPSILON)
        return pixel_loss + 1 - ((2 * intersection + 1) / (total + 1)).mean()


class TileLoss(nn.Module):
    """The joint loss of `CRCHybrid`: a loss on the mask, plus cross-entropy on the tile's class.

    Args:
        class_weights: one for each class.
        label_smoothing: the fraction of each class target that is spread over all classes.
        mask_weight: the weight of the mask loss, relative to the class loss.
        mask_loss: any segmentation loss. None is `SegmentationLoss`.
    """

    def __init__(
        self,
        class_weights: Sequence[float],
        label_smoothing: float = 0.0,
        mask_weight: float = 1.0,
        mask_loss: Callable[..., Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.class_weights = torch.tensor(class_weights)
        self.label_smoothing = label_smoothing
        self.mask_weight = mask_weight
        self.mask_loss = mask_loss or SegmentationLoss()
        self.supports_cuda_graph = getattr(self.mask_loss, "supports_cuda_graph", False)

    def split_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Split `CRCHybrid`'s output into mask logits, (B, ids, H, W), and fp32 class logits, (B, classes)."""
        class_count = len(self.class_weights)
        return logits[:, :-class_count], logits[:, -class_count:, 0, 0].float()

    def forward(self, logits: Tensor, target: tuple[Tensor, Tensor]) -> Tensor:
        """Return the loss for the mask's ids, (B, 1, H, W), and the class indices, (B,).

        Samples with a class index of -1 are excluded from the class loss.
        """
        mask, class_index = target
        mask_logits, class_logits = self.split_logits(logits)
        self.class_weights = self.class_weights.to(logits.device)
        one_hot = (class_index[:, None] == _create_channel_indices(class_logits)).float()
        sample_losses = F.cross_entropy(class_logits, one_hot, reduction="none", label_smoothing=self.label_smoothing)
        class_loss = (sample_losses * (one_hot @ self.class_weights)).mean()
        return class_loss + self.mask_weight * apply_loss(self.mask_loss, mask_logits, mask)
