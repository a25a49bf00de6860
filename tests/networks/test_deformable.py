import pytest
import torch
from torchvision.ops import deform_conv2d

from hbformer_components.networks.layers.deformable import DeformableConv2d, GatheringDeformableConv2d


def convolve_with_torchvision(conv, x, offset):
    weights = conv.weight.unflatten(0, conv.layout).permute(0, 2, 3, 1).unflatten(3, (3, 3))
    offsets = offset.permute(2, 0, 3, 1, 4, 5).flatten(2, 3)
    return torch.stack([deform_conv2d(x, o, w, padding=1) for o, w in zip(offsets, weights, strict=True)], 1)


@pytest.mark.parametrize("shape", [(9, 13), (1, 6), (2, 2)])
def test_values_and_gradients_equal_torchvision(shape):
    conv = DeformableConv2d(5, 3, branches=4)
    x = torch.randn(2, 5, *shape, requires_grad=True)
    offset = (3 * torch.randn(2, 2, 4, 9, *shape)).requires_grad_()
    actual = conv.convolve(x, offset)
    expected = convolve_with_torchvision(conv, x, offset)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    upstream = torch.randn_like(actual)
    inputs = (x, offset, conv.weight)
    for actual_gradient, expected_gradient in zip(
        *(torch.autograd.grad(y, inputs, upstream) for y in (actual, expected)), strict=True
    ):
        torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(9, 13), (1, 6), (2, 2), (1, 1)])
def test_gathering_implementation_matches_grid_sample(shape):
    conv = DeformableConv2d(5, 16, branches=4)
    torch.nn.init.normal_(conv.offset.weight, std=0.5)
    x = torch.randn(2, 5, *shape)
    with torch.no_grad():
        torch.testing.assert_close(GatheringDeformableConv2d(conv)(x), conv(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e30])
def test_non_finite_and_out_of_range_offsets_give_zero(value):
    conv = DeformableConv2d(5, 16, branches=4)
    torch.nn.init.constant_(conv.offset.bias, value)
    with torch.no_grad():
        assert not GatheringDeformableConv2d(conv)(torch.randn(1, 5, 6, 7)).any()
