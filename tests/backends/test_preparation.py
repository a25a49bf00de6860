import pytest
import torch
from monai.networks.nets import SegResNet
from torch import nn

from hbformer_components import HBFormer, prepare_for_inference


class CoordinateNetwork(nn.Module):
    """Creates an fp32 tensor, calls `view` and reads a linear layer's weight, as a user's network may."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3, padding=1)
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        x = self.conv(torch.cat((x, torch.ones(x.shape)), 1))
        x = x.view(len(x), -1).view(x.shape)
        return torch.einsum("oc,bchw->bohw", self.linear.weight, x)


def create_castable_3d_network():
    network = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU(), nn.Conv3d(4, 2, 1))
    network(torch.rand(2, 1, 8, 8, 8))
    network.supports_casting = True
    return network


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(
    ("create_network", "spatial_dims"),
    [
        (lambda: SegResNet(2, blocks_down=(1, 1), blocks_up=(1,)), 2),
        (lambda: SegResNet(3, blocks_down=(1, 1), blocks_up=(1,)), 3),
        (create_castable_3d_network, 3),
        (CoordinateNetwork, 2),
    ],
    ids=["segresnet_2d", "segresnet_3d", "castable_3d", "custom"],
)
@torch.no_grad()
def test_prepared_network_matches_original(create_network, spatial_dims, dtype, tolerance):
    network = create_network().eval()
    x = torch.rand(2, 1, *[8] * spatial_dims)
    expected = network(x)
    actual = prepare_for_inference(network, "cpu", dtype)(x)
    assert actual.dtype == torch.float32
    assert (actual - expected).norm() < tolerance * expected.norm()
    assert torch.equal(network(x), expected)


def test_submodule_is_replaced_by_its_fused_form():
    class Fusable(nn.Identity):
        def fuse_for_inference(self, device):
            return nn.ReLU()

    prepared = prepare_for_inference(nn.Sequential(Fusable()), "cpu", torch.float32)
    assert prepared(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


def test_hbformer_is_fused_and_cast():
    prepared = prepare_for_inference(HBFormer(1, 2), "cpu", torch.float16)
    assert not {type(module).__name__ for module in prepared.modules()} & {"BatchNorm2d", "DeformableConv2d"}
    assert {parameter.dtype for parameter in prepared.parameters()} == {torch.float16}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_scripted_network_can_be_prepared():
    network = create_castable_3d_network().eval()
    x = torch.rand(1, 1, 8, 8, 8)
    torch.testing.assert_close(prepare_for_inference(torch.jit.script(network), "cpu", torch.float32)(x), network(x))
