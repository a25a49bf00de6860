"""The entry points through which every scan and mask is read."""

import logging
from pathlib import Path

from hbformer_components.errors import IncompatibleInputError, InputError, wrap_read_errors
from hbformer_components.io.classification import EMPTY_FILE_PROBLEM
from hbformer_components.io.dicom.volume import read_series
from hbformer_components.io.discovery import find_scans
from hbformer_components.io.entries import EntryOpener
from hbformer_components.io.images_2d import read_image_2d
from hbformer_components.io.itk_formats import read_itk, read_itk_member
from hbformer_components.io.nifti import read_nifti
from hbformer_components.io.scan import Scan
from hbformer_components.io.source import Source, split_file_name
from hbformer_components.io.values import normalize_volume_shape

logger = logging.getLogger(__name__)

_MAX_LISTED_NAME_COUNT = 8


def read_scan(source: Source | Path | str, channels: int | None = None) -> Scan:
    """Read a volume or a 2D image.

    Args:
        source: from `find_scans`, or the path of a file, or of a directory or zip that contains one scan.
        channels: the expected size of a volume's fourth axis. With None, a 4D volume is rejected. It does not apply
            to a 2D image, which has one or three channels.

    Raises:
        InputError: for any failure, naming the file and the cause.
    """
    return _read_source(resolve_source(source), channels=channels or 1)


def read_channels(source: Source | Path | str) -> Scan:
    """Read as `read_scan` does, but accept a fourth axis of any size as the channels."""
    return _read_source(resolve_source(source), channels=None)


def read_mask(source: Source | Path | str) -> Scan:
    """Read as `read_scan` does, but return the indices of a palette image instead of its colours."""
    return _read_source(resolve_source(source), channels=1, keep_palette_indices=True)


def resolve_source(source: Source | Path | str) -> Source:
    """Return the only scan at a path. A `Source` is returned as is.

    Raises:
        InputError: if the path has no scan, or more than one.
    """
    if isinstance(source, Source):
        return source
    result = find_scans([Path(source)])
    if damaged := [candidate for candidate in result.sources if candidate.problem]:
        return damaged[0]
    if len(result.sources) == 1:
        return result.sources[0]
    with wrap_read_errors(Path(source)):
        if result.sources:
            names = [candidate.name for candidate in result.sources]
            if len(names) > _MAX_LISTED_NAME_COUNT:
                names[_MAX_LISTED_NAME_COUNT:] = ["…"]
            raise InputError(f"expected one scan, found {len(result.sources)} scans ({', '.join(names)})")
        reasons = "; ".join(dict.fromkeys(skipped.reason for skipped in result.skipped))
        raise InputError(f"found no scan, only {reasons}" if reasons else "found no scan")


def _read_source(source: Source, *, channels: int | None, keep_palette_indices: bool = False) -> Scan:
    with wrap_read_errors(source.path):
        scan = _decode_source(source, channels=channels, keep_palette_indices=keep_palette_indices)
    if scan.note:
        logger.warning("%s: %s", source.path, scan.note)
    return scan


def _decode_source(source: Source, *, channels: int | None, keep_palette_indices: bool) -> Scan:
    if source.problem:
        raise InputError(source.problem)
    if source.entry is None:
        scan = read_series(source.frames)
        normalize_volume_shape(scan.voxels.shape[1:], channels)
        return scan
    with EntryOpener() as opener, opener.open(source.entry) as file:
        if not opener.get_size(source.entry):
            raise InputError(EMPTY_FILE_PROBLEM)
        match split_file_name(source.entry.display_path.name)[1]:
            case "nifti":
                return read_nifti(file, channels)
            case "image_2d":
                return read_image_2d(file, keep_palette_indices=keep_palette_indices)
            case "slide":
                raise IncompatibleInputError("a whole slide requires `hbformer segment` with a histology bundle")
            case "nrrd" | "meta" as file_format if source.entry.member:
                return read_itk_member(file, file_format, channels)
            case "nrrd" | "meta" as file_format:
                return read_itk(source.entry.path, file_format, channels)
    raise InputError("the file's format cannot be read as one scan")
