import pytest
import torch
import torch.nn.functional as F
from monai.losses import DiceCELoss, DiceFocalLoss

from hbformer_components.labels import IGNORE_ID
from hbformer_components.losses import SegmentationLoss, TileLoss, apply_loss


def create_batch(*spatial_shape):
    return torch.randn(2, 4, *spatial_shape, requires_grad=True), torch.randint(4, (2, 1, *spatial_shape))


@pytest.mark.parametrize("spatial_shape", [(9, 7), (5, 4, 3)])
def test_default_loss_matches_monai_dice_ce(spatial_shape):
    logits, target = create_batch(*spatial_shape)
    reference = DiceCELoss(
        include_background=False, to_onehot_y=True, softmax=True, batch=True, smooth_nr=1, smooth_dr=1
    )
    losses = [loss_function(logits, target) for loss_function in (SegmentationLoss(), reference)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in losses))


def test_bce_term_matches_torch():
    logits, target = create_batch(9, 7)
    one_hot = F.one_hot(target[:, 0], 4).movedim(-1, 1).float()
    expected = 4 * F.binary_cross_entropy(logits.softmax(1), one_hot) - F.cross_entropy(logits, target[:, 0])
    difference = SegmentationLoss("bce")(logits, target) - SegmentationLoss("ce")(logits, target)
    torch.testing.assert_close(difference, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("pixel_term", ["ce", "bce"])
def test_ignoring_voxels_equals_cropping_them(pixel_term):
    logits, target = create_batch(9, 7)
    target[..., 4:] = IGNORE_ID
    loss_function = SegmentationLoss(pixel_term)
    torch.testing.assert_close(loss_function(logits, target), loss_function(logits[..., :4], target[..., :4]))
    assert loss_function(logits, torch.full_like(target, IGNORE_ID)) == 0


def test_stock_loss_has_no_gradient_at_ignored_voxels():
    logits, target = create_batch(9, 7)
    target[..., 4:] = IGNORE_ID
    apply_loss(DiceFocalLoss(to_onehot_y=True, softmax=True), logits, target).backward()
    assert logits.grad[..., :4].all()
    assert not logits.grad[..., 4:].any()


def test_class_term_matches_torch_cross_entropy():
    logits = torch.randn(5, 5, 4, 4)
    class_indices = torch.tensor([0, 2, 1, 2, 2])
    weights = [2.0, 1.0, 0.5]
    loss = TileLoss(weights, mask_weight=0)(logits, (torch.zeros(5, 1, 4, 4), class_indices))
    expected = F.cross_entropy(logits[:, 2:, 0, 0], class_indices, torch.tensor(weights), reduction="sum") / 5
    torch.testing.assert_close(loss, expected)
