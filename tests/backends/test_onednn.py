import pytest
import torch

from hbformer_components import HBFormer, prepare_for_inference
from hbformer_components.backends.onednn import FusedEFFN, PackedConv, PackedLinear, convert_to_onednn


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch is built without oneDNN")
def test_onednn_layers_match_torch_layers():
    # The operators also accept fp32, so this runs on CPUs without bf16.
    prepared = prepare_for_inference(HBFormer(1, 2), "cpu", torch.float32)
    x = torch.rand(1, 1, 32, 48)
    expected = prepared(x)
    convert_to_onednn(prepared.network)
    assert {type(module) for module in prepared.modules()} >= {FusedEFFN, PackedConv, PackedLinear}
    torch.testing.assert_close(prepared(x), expected, atol=1e-4, rtol=1e-4)
