"""Finding and reading scans, and writing masks on their grids."""

from typing import TYPE_CHECKING

from hbformer_components.io.dicom.segmentation import write_dicom_seg
from hbformer_components.io.discovery import find_scans, list_source_files
from hbformer_components.io.hounsfield import convert_to_hounsfield, is_ct_scan
from hbformer_components.io.itk_formats import write_seg_nrrd
from hbformer_components.io.modality import check_modality
from hbformer_components.io.reading import read_channels, read_mask, read_scan
from hbformer_components.io.scan import IMAGE_2D_AFFINE, Scan
from hbformer_components.io.source import ScanDiscoveryResult, SkippedInput, Source
from hbformer_components.io.writing import write_mask, write_volume
from hbformer_components.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from hbformer_components.io.monai_reader import ScanReader, scan_from_tensor

__all__ = [
    "IMAGE_2D_AFFINE",
    "Scan",
    "ScanDiscoveryResult",
    "ScanReader",
    "SkippedInput",
    "Source",
    "check_modality",
    "convert_to_hounsfield",
    "find_scans",
    "is_ct_scan",
    "list_source_files",
    "read_channels",
    "read_mask",
    "read_scan",
    "scan_from_tensor",
    "write_dicom_seg",
    "write_mask",
    "write_seg_nrrd",
    "write_volume",
]

__getattr__ = create_lazy_getattr(__name__, {"ScanReader": "monai_reader", "scan_from_tensor": "monai_reader"})
