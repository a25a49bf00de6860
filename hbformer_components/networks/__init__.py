"""Pure torch modules: no files and no configs."""

from hbformer_components.networks.crc_hybrid import CRCHybrid
from hbformer_components.networks.hbformer import HBFormer

__all__ = [
    "CRCHybrid",
    "HBFormer",
]
