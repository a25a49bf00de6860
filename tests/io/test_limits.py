import struct
import zlib

import numpy as np
import pytest
import SimpleITK as sitk

from hbformer_components.errors import InputError
from hbformer_components.io import limits, read_scan
from tests.dicom_files import create_random_ct, write_series


def create_png_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


@pytest.mark.parametrize(("size", "spacing_mm"), [(44, 200), (4, 200), (200, 10)])
def test_slice_larger_than_a_patient_is_rejected(tmp_path, size, spacing_mm):
    write_series(tmp_path, create_random_ct((size, size, 1)), PixelSpacing=[spacing_mm, spacing_mm])
    with pytest.raises(InputError, match="spacing"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    ("shape", "spacing_mm"),
    [((128, 128, 700), (5.5, 5.5, 3.3)), ((512, 512, 5), (0.8, 0.8, 50)), ((4096, 4096, 1), (1, 1, 1))],
    ids=["whole-body PET", "sparse slices", "unit spacing"],
)
def test_large_plausible_grids_are_accepted(shape, spacing_mm):
    limits.check_grid(np.diag([*spacing_mm, 1]), shape)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("ct.nrrd", "NRRD0004\ntype: short\ndimension: 3\nsizes: 1000 1000 1000\nendian: little\nencoding: raw\n\n"),
        ("ct.nrrd", "NRRD0004\ntype: short\ndimension: 3\nsizes: 1000 1000 1000\nendian: little\nencoding: gzip\n\n"),
        ("ct.mha", "NDims = 3\nDimSize = 1000 1000 1000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"),
    ],
)
def test_header_without_its_data_is_rejected_before_allocation(tmp_path, monkeypatch, name, header):
    monkeypatch.setattr(sitk.ImageFileReader, "Execute", lambda _: pytest.fail("ITK allocated the volume"))
    (tmp_path / name).write_text(header + "data")
    with pytest.raises(InputError, match="got 4"):
        read_scan(tmp_path / name)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_truncated_mha_is_reported_as_truncated(tmp_path, capfd, is_compressed):
    path = tmp_path / "ct.mha"
    sitk.WriteImage(sitk.GetImageFromArray(create_random_ct().T), path, is_compressed)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match="truncated"):
        read_scan(path)
    assert capfd.readouterr().err == ""


def test_oversized_png_is_rejected_from_its_header(tmp_path):
    header = create_png_chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 0, 0, 0, 0))
    (tmp_path / "tile.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + create_png_chunk(b"IDAT", b""))
    with pytest.raises(InputError, match="80,000,000"):
        read_scan(tmp_path / "tile.png")
