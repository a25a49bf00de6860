import pytest
import torch
from monai.networks.nets import BasicUNetPlusPlus, SegResNet, UNet
from torch import nn

from hbformer_components import HBFormer
from hbformer_components.backends.padding import find_size_divisor, forward_padded
from hbformer_components.backends.predictor import Predictor
from hbformer_components.errors import ConfigError, WeightsError
from hbformer_components.networks.weight_tracking import register_load_validation_hook


def test_predictor_is_a_snapshot_until_closed():
    network = nn.Conv2d(1, 3, 3, padding=1)
    inputs = torch.rand(2, 1, 9, 7)
    expected = network(inputs).softmax(1)
    with Predictor(network, precision="fp32") as predictor:
        network.weight.data.zero_()
        torch.testing.assert_close(predictor(inputs), expected)
    with pytest.raises(RuntimeError, match="closed"):
        predictor(inputs)


def test_ensemble_and_flips_are_averaged_with_mirrored_ids():
    networks = [nn.Conv2d(1, 3, 3, padding=1) for _ in range(2)]
    inputs = torch.rand(2, 1, 9, 7)
    views = [network(inputs) for network in networks]
    views += [network(inputs.flip(3)).flip(3)[:, [0, 2, 1]] for network in networks]
    options = {"ensemble": networks[1:], "flips": ["left_right"], "mirrored_ids": [0, 2, 1], "precision": "fp32"}
    torch.testing.assert_close(Predictor(networks[0], **options)(inputs), torch.stack(views).softmax(2).mean(0))
    torch.testing.assert_close(Predictor(networks[0], output="logits", **options)(inputs), torch.stack(views).mean(0))


@pytest.mark.parametrize("spatial_shape", [(37, 50), (9, 18, 21)])
def test_any_network_accepts_any_size(spatial_shape):
    network = SegResNet(
        len(spatial_shape), in_channels=1, out_channels=2, blocks_down=(1, 1, 1), blocks_up=(1, 1), norm="batch"
    )
    inputs = torch.rand(1, 1, *spatial_shape)
    assert find_size_divisor(network, 1, len(spatial_shape)) == 4
    assert network.training
    expected = forward_padded(network.eval(), inputs, 4)
    assert expected.shape == (1, 2, *spatial_shape)
    torch.testing.assert_close(
        Predictor(network, precision="fp32", output="logits")(inputs), expected, atol=1e-4, rtol=1e-4
    )


def test_network_of_another_rank_or_output_type_is_a_config_error():
    with pytest.raises(ConfigError, match="list"):
        find_size_divisor(BasicUNetPlusPlus(2, features=(4,) * 6), 1, 2)
    with pytest.raises(ConfigError, match="network_def"):
        find_size_divisor(UNet(3, 1, 2, (4, 8), (2,)), 5, 2)


def test_only_a_complete_load_marks_any_network_as_loaded():
    network = nn.Conv2d(1, 2, 1)
    register_load_validation_hook(network)
    state = network.state_dict()
    for loaded_state, expected in ((state, True), ({"bias": state["bias"]}, False)):
        network.load_state_dict(loaded_state, strict=False)
        assert network.weights_loaded is expected
    for untrained in (network, HBFormer(1, 2)):
        with pytest.raises(WeightsError):
            Predictor(untrained)
