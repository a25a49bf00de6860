"""Descriptions of scans on disk, and their file formats."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hbformer_components.io.dicom.headers import Frame
from hbformer_components.io.entries import Entry
from hbformer_components.io.itk_headers import list_data_files

Format = Literal["nifti", "nrrd", "meta", "image_2d", "slide", "dicom", "zip"]

FORMATS: dict[str, Format] = {
    ".nii.gz": "nifti",
    ".nii": "nifti",
    ".nrrd": "nrrd",
    ".nhdr": "nrrd",
    ".mha": "meta",
    ".mhd": "meta",
    ".png": "image_2d",
    ".jpg": "image_2d",
    ".jpeg": "image_2d",
    ".tif": "image_2d",
    ".tiff": "image_2d",
    ".bmp": "image_2d",
    ".svs": "slide",
    ".ndpi": "slide",
    ".mrxs": "slide",
    ".scn": "slide",
    ".bif": "slide",
    ".svslide": "slide",
    ".dcm": "dicom",
    ".dicom": "dicom",
    ".ima": "dicom",
    ".zip": "zip",
}

_IDENTITY_LENGTH = 16


def split_file_name(name: str) -> tuple[str, Format | None]:
    """Split a file name into its stem and its format, which is None for an unknown suffix. A stem may have dots."""
    for suffix, file_format in FORMATS.items():
        if name.lower().endswith(suffix):
            return name[: -len(suffix)], file_format
    return name, None


def list_image_files(path: Path) -> list[Path]:
    """List `path` and, if it is a detached NRRD or MetaImage header, its data files."""
    return [path, *list_data_files(path)] if split_file_name(path.name)[1] in ("nrrd", "meta") else [path]


@dataclass(frozen=True)
class Source:
    """One scan on disk, as listed by `find_scans`.

    Args:
        name: a stem for its outputs, safe as a file name and unique among the scans found with it.
        path: the file, directory or zip for messages. Several series may share one.
        files: the files on disk that it is read from.
        entry: the file or zip member of a scan that is not DICOM.
        frames: the slices of a DICOM series.
        problem: why it cannot be read, if discovery found out. Reading then raises `InputError`.
    """

    name: str
    path: Path
    files: tuple[Path, ...] = field(repr=False)
    entry: Entry | None = field(default=None, repr=False)
    frames: tuple[Frame, ...] = field(default=(), repr=False)
    problem: str = ""

    @property
    def identity(self) -> str:
        """A digest that is stable across runs and distinct for each scan, including the series of one path."""
        parts: list[object] = [os.path.realpath(self.path)]
        if self.frames:
            first = min(self.frames, key=lambda frame: (frame.entry, frame.index))
            parts = [os.path.realpath(first.entry.path), first.entry.member, first.index, first.series.uid]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:_IDENTITY_LENGTH]

    def describe(self) -> dict[str, Any]:
        """Return the scan's `files`, relative to `path` or its directory, and its zip `members`, in slice order."""
        directory = self.path if self.path.is_dir() else self.path.parent
        entries = [self.entry] if self.entry else [frame.entry for frame in self.frames]
        members = list(dict.fromkeys(entry.member for entry in entries if entry.member))
        names = [file.name if members else Path(os.path.relpath(file, directory)).as_posix() for file in self.files]
        return {"files": [name.encode(errors="backslashreplace").decode() for name in names], "members": members}

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class SkippedInput:
    """An input that is not segmented, such as a localizer, a dose report or a series of another modality."""

    path: Path
    reason: str


@dataclass(frozen=True)
class ScanDiscoveryResult:
    """The scans that `find_scans` found, and the inputs that it skipped."""

    sources: list[Source] = field(default_factory=list)
    skipped: list[SkippedInput] = field(default_factory=list)
