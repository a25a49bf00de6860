"""Digests that identify a patient by name, and an image by its voxels."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from hbformer_components.data import transunet
from hbformer_components.data.cases import Case
from hbformer_components.files import write_json
from hbformer_components.io import Scan, list_source_files, read_channels
from hbformer_components.io.geometry import view_as_slices

_DIGEST_LENGTH = 16


def get_cache_directory() -> Path:
    """Return the root of the on-disk caches: `HBFORMER_CACHE`, or `~/.cache/hbformer`."""
    return Path(os.environ.get("HBFORMER_CACHE") or Path.home() / ".cache" / "hbformer")


def compute_text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def compute_name_digest(collection: str, patient: str) -> str:
    return compute_text_digest(f"{collection}/{patient}")[:_DIGEST_LENGTH]


def compute_patient_digest(case: Case) -> str:
    """Return the digest that provenance stores instead of the patient's name."""
    return compute_name_digest(case.collection, case.patient)


def compute_image_digests(case: Case) -> list[str]:
    """Return a digest of the voxels of each image of `case`. The result is cached by file size and modification time.

    A digest is independent of the file's name, format, compression, data type and axis order. It changes with
    resampling, cropping and intensity scaling. A constant image identifies no patient, and has no digest.
    """
    # `list_source_files` would parse every DICOM header of a directory.
    files = [
        file for path in case.images for file in (sorted(path.iterdir()) if path.is_dir() else list_source_files(path))
    ]
    stamps = [(str(file.absolute()), (status := file.stat()).st_size, status.st_mtime_ns) for file in files]
    cache_path = get_cache_directory() / "digests" / f"{compute_text_digest(repr(stamps))[:32]}.json"
    with suppress(OSError, ValueError):
        return json.loads(cache_path.read_bytes())

    if case.images[0].suffix in transunet.SUFFIXES:
        digests = _compute_channel_digests(transunet.read_pair(case.images)[0])
    else:
        digests = [digest for path in case.images for digest in _compute_channel_digests(read_channels(path))]
    with suppress(OSError):
        write_json(cache_path, digests)
    return digests


def _compute_channel_digests(scan: Scan) -> list[str]:
    """Hash each channel of a volume separately, because datasets store channels in one file or in several."""
    slices = view_as_slices(scan.voxels, scan.affine)
    digests = []
    for channel in [slices] if scan.is_2d_image else slices:
        if channel.min() == channel.max():
            continue
        digest = hashlib.sha256()
        for plane in channel:
            digest.update(np.ascontiguousarray(plane, "<f4").data)
        digests.append(digest.hexdigest()[:_DIGEST_LENGTH])
    return digests
