"""Converting a network to its inference form: fused layers, half precision and the channels-last memory format."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from hbformer_components.backends.onednn import convert_to_onednn
from hbformer_components.backends.precision import autocast, select_compute_dtype

_CHANNELS_LAST_BY_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}
_FUSABLE_PAIRS = {(nn.Conv2d, nn.BatchNorm2d), (nn.Conv3d, nn.BatchNorm3d)}


class PreparedNetwork(nn.Module):
    """Takes a batch of any float dtype from any device, and returns fp32 logits on the network's device.

    Args:
        network: a network in eval mode, which is converted in place.
        device: the device to run on.
        dtype: the dtype to compute in.
    """

    def __init__(self, network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network.to(device)
        self.device = device
        self.dtype = dtype
        # An arbitrary network may create fp32 tensors or call `view`, which fail after casting.
        self.is_cast = getattr(network, "supports_casting", False)
        if self.is_cast:
            network.to(dtype)
            for parameter in network.parameters():
                parameter.data = _to_channels_last(parameter.data, device, dtype)
            if device.type == "cpu" and dtype == select_compute_dtype(device) == torch.bfloat16:
                convert_to_onednn(network)

    @torch.inference_mode()
    def forward(self, x: Tensor) -> Tensor:
        if self.is_cast:
            return self.network(_to_channels_last(x, self.device, self.dtype)).float()
        with autocast(self.device, self.dtype):
            return self.network(x.to(self.device, torch.float32).contiguous()).float()


# With gradients enabled, the deep copy of a TorchScript module has non-leaf parameters.
@torch.no_grad()
def prepare_for_inference(
    net: nn.Module, device: torch.device | str = "cpu", dtype: torch.dtype | None = None
) -> PreparedNetwork:
    """Return a faster copy of `net` that computes the same function. `net` is not modified.

    A convolution and the batch norm that follows it in an `nn.Sequential` are fused. A network opts in to more:

    - A submodule that defines ``fuse_for_inference(device) -> nn.Module`` is replaced by the result.
    - A network with ``supports_casting = True`` has its weights and inputs cast to `dtype` and to channels-last.
      Any other network runs under autocast, as it does in training.

    Args:
        net: a network of any spatial rank that returns one tensor.
        device: the device to run on.
        dtype: the dtype to compute in. Defaults to `select_compute_dtype(device)`.
    """
    device = torch.device(device)
    network = _fuse_modules(copy.deepcopy(net).eval(), device)
    # A TorchScript module has no `requires_grad_` method.
    for parameter in network.parameters():
        parameter.requires_grad = False
    return PreparedNetwork(network, device, dtype or select_compute_dtype(device))


def _fuse_modules(module: nn.Module, device: torch.device) -> nn.Module:
    """Fuse the descendants of `module` in place, then return the inference form of `module` itself."""
    for name, child in list(module.named_children()):
        fused_child = _fuse_modules(child, device)
        if fused_child is not child:
            module.add_module(name, fused_child)
    if isinstance(module, nn.Sequential):
        _fuse_batch_norms(module)
    fuse = getattr(module, "fuse_for_inference", None)
    return fuse(device) if fuse else module


def _fuse_batch_norms(layers: nn.Sequential) -> None:
    for index in range(len(layers) - 1):
        conv = layers[index]
        norm = layers[index + 1]
        if (type(conv), type(norm)) in _FUSABLE_PAIRS and norm.track_running_stats:
            layers[index] = fuse_conv_bn_eval(conv, norm)  # type: ignore[type-var, arg-type]
            layers[index + 1] = nn.Identity()


def _to_channels_last(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Move and cast `tensor`. Only tensors of rank 4 or 5 have a channels-last format; others keep their strides."""
    return tensor.to(device, dtype, memory_format=_CHANNELS_LAST_BY_RANK.get(tensor.ndim, torch.preserve_format))
