"""The parts of NRRD and MetaImage headers that ITK does not report: data files, encoding, and spacing units."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from hbformer_components.errors import InputError

MAX_HEADER_BYTES = 2**20

_NRRD_HEADER_END = re.compile(rb"\r?\n\r?\n")
_META_HEADER_END = re.compile(rb"^\s*ElementDataFile\s*[=:]\s*LOCAL[ \t]*\r?\n", re.IGNORECASE | re.MULTILINE)
# A printf pattern, then the first index, the last index and the step, as in `slice%03d.raw 1 40 1`.
_FILE_PATTERN = re.compile(r"(.*)(%\d{0,2}d)(\S*)\s+(-?\d+)\s+(-?\d+)\s+(-?[1-9]\d*)(?:\s+\d+)?")
_MAX_DATA_FILE_COUNT = 100_000
_MAX_DEFLATE_RATIO = 1032
_MM_PER_UNIT = {
    **dict.fromkeys(("m", "meter", "metre"), 1000.0),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("um", "µm", "μm", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
}


@dataclass(frozen=True)
class TextHeader:
    """The header of a NRRD or MetaImage file.

    Args:
        text: the header, with its terminator.
        byte_count: its size, which is the offset of attached voxel data.
    """

    text: str
    byte_count: int

    @classmethod
    def from_bytes(cls, start: bytes) -> "TextHeader":
        """Parse the header at the `start` of a file."""
        end = (_NRRD_HEADER_END if start.startswith(b"NRRD") else _META_HEADER_END).search(start)
        header = start[: end.end()] if end else start
        return cls(header.decode(errors="surrogateescape"), len(header))

    @classmethod
    def from_file(cls, path: Path) -> "TextHeader":
        """Read the header of the file at `path`."""
        with path.open("rb") as file:
            return cls.from_bytes(file.read(MAX_HEADER_BYTES))

    @property
    def is_nrrd(self) -> bool:
        return self.text.startswith("NRRD")

    @property
    def has_spacing(self) -> bool:
        names = "space directions|spacings" if self.is_nrrd else "ElementSpacing|ElementSize"
        return bool(re.search(r"\d", self.get_field(names)))

    @property
    def has_orientation(self) -> bool:
        """Whether the axes' directions are stated. MetaImage defines the identity as their default."""
        return not self.is_nrrd or bool(self.get_field("space directions"))

    def get_field(self, name_pattern: str) -> str:
        """Return the value of the first field whose name matches the regular expression, or "" if none does."""
        field = self._find_field(name_pattern)
        return field[1].strip() if field else ""

    def parse_mm_per_unit(self) -> float | None:
        """Return the size of the spacing's unit in millimetres, or None if the header states no unit.

        Raises:
            InputError: if `space units` has an unknown unit, or the axes have different units.
        """
        space_units = self.get_field("space units")
        names = re.findall(r'"([^"]+)"', (space_units or self.get_field("units")).lower())[:3]
        scales = {_MM_PER_UNIT.get(name.removesuffix("s")) for name in names}
        if not space_units:
            # `units` also lists axes that are not spatial.
            scales.discard(None)
        if len(scales) > 1 or None in scales:
            raise InputError("`space units` must be one of m, cm, mm, um and nm, and equal on all axes")
        return scales.pop() if scales else None

    def parse_data_file_names(self) -> list[str]:
        """Return the names of the detached data files. The list is empty if the voxels follow the header."""
        field = self._find_field("data ?file|ElementDataFile")
        value = field[1].strip() if field else ""
        if not field or value.upper() in ("", "LOCAL"):
            return []
        if value.split()[0] == "LIST":
            return [line.strip() for line in self.text[field.end() :].splitlines() if line.strip()]
        if pattern := _FILE_PATTERN.fullmatch(value):
            prefix, index_format, suffix = pattern.group(1, 2, 3)
            first, last, step = map(int, pattern.group(4, 5, 6))
            indices = range(first, last + (1 if step > 0 else -1), step)[:_MAX_DATA_FILE_COUNT]
            return [prefix + index_format % index + suffix for index in indices]
        return [value]

    def compute_min_data_bytes(self, voxel_count: int, *, bytes_per_voxel: int) -> int:
        """Return the size below which the stored data cannot hold `voxel_count` voxels."""
        encoding = self.get_field("encoding").lower()
        if encoding.startswith("gz") or self.get_field("CompressedData").lower() == "true":
            declared_size = self.get_field("CompressedDataSize")
            min_size = voxel_count * bytes_per_voxel // _MAX_DEFLATE_RATIO
            return max(min_size, int(declared_size)) if declared_size.isdecimal() else min_size
        is_text = encoding in ("ascii", "text", "txt") or self.get_field("BinaryData").lower() == "false"
        if is_text:
            return voxel_count
        return voxel_count * bytes_per_voxel if encoding in ("", "raw", "hex") else 0

    def _find_field(self, name_pattern: str) -> re.Match[str] | None:
        # In NRRD, `name:=value` is a user's key and not a field.
        separator = ":(?!=)" if self.is_nrrd else "[=:]"
        return re.search(rf"^[ \t]*(?:{name_pattern})[ \t]*{separator}(.*)", self.text, re.IGNORECASE | re.MULTILINE)


def list_data_files(path: Path) -> list[Path]:
    """List the existing detached data files of a NRRD or MetaImage file. An unreadable file has none."""
    try:
        names = TextHeader.from_file(path).parse_data_file_names()
    except OSError:
        return []
    # Before Python 3.14, `Path.is_file` raises on a name that is too long.
    return [path.parent / name for name in names if os.path.isfile(path.parent / name)]  # noqa: PTH113
