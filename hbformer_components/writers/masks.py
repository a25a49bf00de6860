"""Writers of a mask in each format, and of its probabilities and measurements."""

from collections.abc import Sequence

from hbformer_components.errors import ConfigError
from hbformer_components.files import write_json
from hbformer_components.io import write_dicom_seg, write_mask, write_seg_nrrd, write_volume
from hbformer_components.writers.base import DICOM_SEG_SUFFIX, MEASUREMENTS_SUFFIX, ScanResult, Writer

_FORMATS = ("nrrd", "dicom")


def is_format_requested(name: str, formats: str | Sequence[str] | None) -> bool:
    """Return whether the option `formats` contains `name`. Raises `ConfigError` if it contains an unknown format."""
    requested = [formats] if isinstance(formats, str) else list(formats or ())
    if unknown := [item for item in requested if item not in _FORMATS]:
        raise ConfigError(f"formats must be among {', '.join(_FORMATS)}, got {unknown[0]!r}.")
    return name in requested


class MaskWriter(Writer):
    """Writes `<name>_seg.nii.gz`, or `<name>_seg.png` for a 2D image."""

    def write(self, result: ScanResult) -> None:
        scan = result.prediction.scan
        write_mask(result.prediction.mask, scan, result.get_path("_seg.png" if scan.is_2d_image else "_seg.nii.gz"))


class ProbabilityWriter(Writer):
    """Writes `<name>_prob.nii.gz`, with one volume per class. The inferer must have `keep_probabilities` set."""

    def write(self, result: ScanResult) -> None:
        prediction = result.prediction
        if prediction.probabilities is None:
            raise ConfigError("probabilities is set, but the inferer returns none. Set inferer#keep_probabilities.")
        write_volume(prediction.probabilities, prediction.scan, result.get_path("_prob.nii.gz"), scale=1 / 255)


class SegNrrdWriter(Writer):
    """Writes `<name>_seg.seg.nrrd`, a 3D Slicer segmentation with names and colours."""

    def write(self, result: ScanResult) -> None:
        write_seg_nrrd(result.prediction.mask, result.prediction.scan, result.labels, result.get_path("_seg.seg.nrrd"))


class DicomSegWriter(Writer):
    """Writes `<name>_seg.dcm` for a DICOM series, and nothing for other inputs.

    Args:
        algorithm: the model's name in the file.
    """

    def __init__(self, algorithm: str = "HBFormer") -> None:
        self.algorithm = algorithm

    def write(self, result: ScanResult) -> None:
        if result.source.frames:
            prediction = result.prediction
            path = result.get_path(DICOM_SEG_SUFFIX)
            write_dicom_seg(prediction.mask, prediction.scan, result.source, result.labels, path, self.algorithm)


class MeasurementWriter(Writer):
    """Writes `<name>.json`, from which `measurements.csv` and `report.html` are built."""

    def write(self, result: ScanResult) -> None:
        write_json(result.get_path(MEASUREMENTS_SUFFIX), result.prediction.to_json(result.measurements))
