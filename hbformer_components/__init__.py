"""Networks, readers and engines behind the HBFormer MONAI bundles."""

from hbformer_components.lazy import create_lazy_getattr

__version__ = "0.2.0"

_EXPORTS = {
    "CRCHybrid": "networks",
    "HBFormer": "networks",
    "prepare_for_inference": "backends",
    "segment": "commands.segment",
    "Segmenter": "segmenter",
    "UserError": "errors",
}
__all__ = list(_EXPORTS)
__getattr__ = create_lazy_getattr(__name__, _EXPORTS)
