"""Loading the ImageNet weights that encoders start from."""

from pathlib import Path

import timm
from timm.models import adapt_input_conv
from torch import Tensor, nn

from hbformer_components.errors import WeightsError
from hbformer_components.networks.encoder import MWAEncoder
from hbformer_components.networks.streams import EFFICIENTNET_B0, EfficientNetStream
from hbformer_components.networks.swin_weights import SWIN_TINY, load_swin_weights


def load_pretrained(network: nn.Module, source: str) -> list[str]:
    """Load ImageNet weights into every encoder of `network` that supports them, and return their names in timm.

    Args:
        network: any network. One without such an encoder is not changed.
        source: ``"imagenet"`` to download them, a file, or a directory of files named ``<timm name>.safetensors``.
    """
    names = []
    for module in network.modules():
        if isinstance(module, MWAEncoder):
            load_swin_weights(module, _read_timm_state_dict(SWIN_TINY, source))
            names.append(SWIN_TINY)
        elif isinstance(module, EfficientNetStream):
            state = _read_timm_state_dict(EFFICIENTNET_B0, source)
            initial = module.net.state_dict()
            channel_count = initial["conv_stem.weight"].shape[1]
            state["conv_stem.weight"] = adapt_input_conv(channel_count, state["conv_stem.weight"])
            # `num_batches_tracked` counts the batches of this project's training only.
            module.net.load_state_dict({key: (initial if key.endswith("_tracked") else state)[key] for key in initial})
            names.append(EFFICIENTNET_B0)
    return names


def _read_timm_state_dict(name: str, source: str) -> dict[str, Tensor]:
    path = Path(source).expanduser()
    overlay = {} if source == "imagenet" else {"file": str(path / f"{name}.safetensors" if path.is_dir() else path)}
    try:
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay).state_dict()
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise WeightsError(
            f"Cannot load the encoder weights timm/{name} with pretrained={source!r}: {cause} "
            "Offline, set pretrained to their file, or to null."
        ) from error
