import itertools

import pytest
import timm
import torch

from hbformer_components import HBFormer
from hbformer_components.networks.layers.attention import MultiScaleWindowAttention
from hbformer_components.networks.swin_weights import SWIN_TINY, load_swin_weights


@pytest.fixture(scope="module")
def swin():
    return timm.create_model(SWIN_TINY, pretrained=True).eval()


@pytest.mark.parametrize("effn", [True, False])
@torch.no_grad()
def test_single_window_encoder_matches_timm_swin(swin, effn):
    encoder = HBFormer(3, 2, "paper", effn=effn, windows=(7,)).encoder.eval()
    load_swin_weights(encoder, swin.state_dict())
    x = torch.randn(1, 3, 224, 224)
    torch.testing.assert_close(encoder(x)[-1].permute(0, 2, 3, 1), swin.forward_features(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("in_channels", [1, 5])
def test_resized_windows_keep_pretrained_position_bias(swin, in_channels):
    encoder = HBFormer(in_channels, 2).encoder
    load_swin_weights(encoder, swin.state_dict())
    table = swin.layers[0].blocks[0].attn.relative_position_bias_table.T.view(3, 13, 13)
    small, _, large = encoder.stages[0].blocks[0].attention.scales
    assert torch.equal(small.bias[0], table[0, 3:10, 3:10])
    assert torch.equal(large.bias[0, 9:22, 9:22], table[2])


def compute_dense_attention(attention, x):
    """Compute equation 2 over all pairs of tokens, masking the pairs that are in different windows."""
    _, height, width, _ = x.shape
    query, key, value = attention.qkv(x).flatten(1, 2).unflatten(2, (3, attention.heads, -1)).permute(2, 0, 3, 1, 4)
    rows, columns = torch.tensor(list(itertools.product(range(height), range(width)))).T
    masks = []
    for scale in attention.scales:
        size = scale.window
        in_same_window = True
        offsets = []
        for position, length in ((rows, height), (columns, width)):
            window = (position - (size // 2 if scale.shifted and length > size else 0)) // size
            in_same_window = in_same_window & (window[:, None] == window[None])
            offsets.append((position[:, None] - position[None] + size - 1).clamp(0, 2 * size - 2))
        masks.append(scale.bias[:, offsets[0], offsets[1]].masked_fill(~in_same_window, -torch.inf))
    weights = (query @ key.mT / query.shape[-1] ** 0.5 + torch.cat(masks)).softmax(-1)
    return attention.proj((weights @ value).transpose(1, 2).reshape(x.shape))


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("shape", [(16, 16), (11, 19), (3, 9), (1, 1)])
def test_multi_scale_windows_equal_masked_dense_attention(shape, shifted):
    attention = MultiScaleWindowAttention(32, heads=4, windows=(2, 4, 8), shifted=shifted)
    for scale in attention.scales:
        torch.nn.init.normal_(scale.bias)
    x = torch.randn(2, *shape, 32, requires_grad=True)
    upstream = torch.randn(2, *shape, 32)
    values = attention(x), compute_dense_attention(attention, x)
    torch.testing.assert_close(*values, atol=1e-5, rtol=1e-4)
    gradients = [torch.autograd.grad(y, [x, *attention.parameters()], upstream) for y in values]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
