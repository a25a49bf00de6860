import pytest
import torch
import torch.nn.functional as F

from hbformer_components import HBFormer, prepare_for_inference
from hbformer_components.backends import autocast, select_compute_dtype
from hbformer_components.losses import SegmentationLoss

VARIANTS = [
    {"size": "small"},
    {"size": "paper"},
    {"decoder": "swin_unet", "effn": False, "windows": (7,)},
]


def create_perturbed_network(**arguments):
    """Create a network with noise on its identity and zero initialisations, which could hide errors."""
    net = HBFormer(3, 4, **arguments)
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += 0.005 * torch.randn_like(parameter)
        for _ in range(3):
            net(torch.rand(2, 3, 64, 64))
    return net.eval()


@pytest.fixture(scope="module", params=VARIANTS, ids=str)
def net(request):
    torch.manual_seed(0)
    return create_perturbed_network(**request.param)


@pytest.mark.parametrize("shape", [(1, 1), (37, 90)])
@torch.no_grad()
def test_prepared_network_matches_original_at_any_size(net, shape):
    x = torch.rand(2, 3, *shape)
    expected = net(x)
    assert expected.shape == (2, 4, *shape)
    torch.testing.assert_close(prepare_for_inference(net, "cpu", torch.float32)(x), expected, atol=1e-4, rtol=1e-4)
    assert (prepare_for_inference(net, "cpu")(x) - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(net(x), expected)


@torch.no_grad()
def test_scripted_network_matches_eager(net):
    x = torch.rand(1, 3, 50, 70)
    torch.testing.assert_close(torch.jit.script(net)(x), net(x))


def test_every_parameter_gets_a_gradient_and_bf16_agrees(net):
    x = torch.rand(2, 3, 96, 128)
    target = torch.randint(4, (2, 96, 128))
    names, parameters = zip(*net.named_parameters(), strict=True)
    fp32_gradients = torch.autograd.grad(F.cross_entropy(net(x), target), parameters)
    assert [name for name, gradient in zip(names, fp32_gradients, strict=True) if not gradient.any()] == []
    if select_compute_dtype("cpu") != torch.bfloat16:
        pytest.skip("this CPU has no bf16 instructions")
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.cross_entropy(net(x), target)
    for name, expected, actual in zip(names, fp32_gradients, torch.autograd.grad(loss, parameters), strict=True):
        assert actual.isfinite().all(), name
        if expected.ndim > 1:
            directions = [gradient.flatten().double() / gradient.abs().max() for gradient in (expected, actual)]
            assert F.cosine_similarity(*directions, 0) > 0.8, name


def test_compiles_without_a_graph_break():
    net = HBFormer(1, 2).eval()
    x = torch.rand(1, 1, 32, 48)
    torch.testing.assert_close(torch.compile(net, backend="eager", fullgraph=True)(x), net(x))


def test_overfits_lesions_three_pixels_wide():
    target = torch.zeros(2, 1, 48, 48, dtype=torch.long)
    for image, row, column in [(0, 5, 6), (0, 22, 39), (0, 35, 17), (1, 10, 28), (1, 41, 3)]:
        target[image, 0, row : row + 3, column : column + 3] = 1
    x = 0.4 + 0.2 * target + 0.03 * torch.randn(target.shape)
    net = HBFormer(1, 2)
    loss_function = SegmentationLoss()
    optimizer = torch.optim.AdamW(net.parameters(), 3e-3, fused=True)
    for _ in range(80):
        with autocast("cpu"):
            loss = loss_function(net(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert torch.equal(prepare_for_inference(net)(x).argmax(1, keepdim=True), target)


def test_weights_loaded_requires_complete_state_dict():
    state = create_perturbed_network().state_dict()
    net = HBFormer(3, 4)
    assert not net.weights_loaded
    net.load_state_dict(state)
    assert net.weights_loaded
    del state["head.classify.weight"]
    net.load_state_dict(state, strict=False)
    assert not net.weights_loaded


@pytest.mark.parametrize("arguments", [{"size": "large"}, {"decoder": "unet"}, {"windows": (2, 4, 8, 16)}])
def test_invalid_argument_is_named_in_error(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments)).rstrip("s")):
        HBFormer(1, 2, **arguments)
