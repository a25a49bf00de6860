import io
import subprocess
import sys

import pytest
import timm
import torch
from safetensors.torch import save_file

from hbformer_components import CRCHybrid, prepare_for_inference
from hbformer_components.bundle.pretrained import load_pretrained
from hbformer_components.bundle.weights import get_half_state_dict
from hbformer_components.networks.streams import EFFICIENTNET_B0

VARIANTS = {
    "small": {},
    "paper": {"size": "paper", "skips": "resunet", "efficientnet_layers": "last_20"},
    "fused": {"swin_input": "fused"},
    **{stream: {"streams": [stream]} for stream in ("resunet", "efficientnet", "swin")},
}


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_output_shape_matches_input_and_all_trainable_parameters_get_gradients(options):
    network = CRCHybrid(**options)
    logits = network(torch.rand(2, 3, 37, 50))
    assert logits.shape == (2, 8, 37, 50)
    assert torch.equal(logits[:, 2:], logits[:, 2:, :1, :1].expand(-1, -1, 37, 50))
    logits.square().mean().backward()
    assert not [name for name, p in network.named_parameters() if p.requires_grad and p.grad is None]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["small", *(pytest.param(name, marks=pytest.mark.slow) for name in [*VARIANTS][1:])])
def test_scripted_and_prepared_networks_match_eager(name):
    network = CRCHybrid(**VARIANTS[name])
    x = torch.rand(2, 3, 64, 40)
    with torch.no_grad():
        network(x)
        expected = network.eval()(x)
        torch.testing.assert_close(torch.jit.script(network)(x), expected)
    torch.testing.assert_close(prepare_for_inference(network, "cpu", torch.float32)(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["small", "paper"])
def test_bf16_gradients_of_atrous_blocks_match_fp32(size):
    network = CRCHybrid(size=size, streams=["resunet"]).to(memory_format=torch.channels_last).eval()
    x = torch.rand(2, 3, 96, 96)
    gradients = []
    for use_bf16 in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bf16):
            loss = network(x).float().square().mean()
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(network.parameters()))]))
    assert torch.cosine_similarity(*gradients, 0) > 0.98


def test_small_network_fits_size_limit_and_detects_partial_load():
    network = CRCHybrid()
    state = get_half_state_dict(network)
    torch.save(state, buffer := io.BytesIO())
    assert buffer.tell() < 25e6
    network.load_state_dict(state)
    assert network.weights_loaded
    del state["classifier.temperature"]
    network.load_state_dict(state, strict=False)
    assert not network.weights_loaded


def test_temperature_scales_only_the_class_logits():
    network = CRCHybrid(streams=["resunet"]).eval()
    x = torch.rand(1, 3, 32, 32)
    before = network(x)
    network.classifier.temperature.fill_(2)
    torch.testing.assert_close(network(x), torch.cat((before[:, :2], before[:, 2:] / 2), 1))


def test_pretrained_stream_matches_timm_and_keeps_frozen_statistics(tmp_path):
    reference = timm.create_model(EFFICIENTNET_B0)
    x = torch.rand(2, 3, 64, 64)
    reference(x)
    save_file(reference.state_dict(), tmp_path / f"{EFFICIENTNET_B0}.safetensors")
    network = CRCHybrid(streams=["efficientnet"], efficientnet_layers="last_20")
    assert load_pretrained(network, str(tmp_path)) == [EFFICIENTNET_B0]
    assert not network.weights_loaded
    stream = network.streams["efficientnet"]
    torch.testing.assert_close(stream.eval()(x)[1], reference.eval().forward_features(x).mean((2, 3)))
    stream.train()(x)
    assert torch.equal(stream.net.bn1.running_mean, reference.bn1.running_mean)
    assert not torch.equal(stream.net.bn2.running_mean, reference.bn2.running_mean)


@pytest.mark.parametrize(
    "options",
    [{"size": "huge"}, {"streams": []}, {"streams": ["swin"], "swin_input": "fused"}, {"efficientnet_layers": "20"}],
)
def test_invalid_options_raise(options):
    with pytest.raises(ValueError, match="must be one of"):
        CRCHybrid(**options)


@pytest.mark.slow
def test_engines_do_not_import_histology_libraries():
    code = "import sys, hbformer_components.engines; sys.exit(bool({'timm', 'shapely'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
