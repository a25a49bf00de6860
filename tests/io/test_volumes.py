import gzip
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from hbformer_components.errors import InputError
from hbformer_components.io import read_channels, read_scan
from hbformer_components.io.values import concatenate_chunks, rescale_values
from tests.dicom_files import AXIAL, create_random_ct, zip_directory


def save_nifti(path, voxels, affine=AXIAL):
    nib.save(nib.Nifti1Image(voxels, affine, dtype=voxels.dtype), path)
    return path


def save_raw_nifti(path, stored, **fields):
    """Write a NIfTI file with exactly these bytes and header fields, which nibabel's own writer would correct."""
    header = nib.Nifti1Header(endianness=">" if stored.dtype.byteorder == ">" else "<")
    header.set_data_shape(stored.shape)
    header.set_data_dtype(stored.dtype)
    header.set_sform(AXIAL, 1)
    for name, value in {"vox_offset": 352, **fields}.items():
        header[name] = value
    path.write_bytes(header.binaryblock + bytes(4) + stored.tobytes("F"))
    return path


@pytest.mark.parametrize("dtype", ["u1", "i1", "<i2", ">i2", "u2", "i4", "u4", "i8", "u8", "f4", ">f4", "f8"])
def test_every_numeric_dtype_is_read(tmp_path, dtype):
    stored = (create_random_ct() % 100).astype(dtype)
    scan = read_scan(save_raw_nifti(tmp_path / "ct.nii", stored))
    np.testing.assert_array_equal(scan.voxels, stored[None])
    assert scan.voxels.dtype == (np.float32 if "f" in dtype else np.dtype(dtype).newbyteorder("="))


@pytest.mark.parametrize(
    ("slope", "intercept", "dtype"),
    [(1, -1024, "i2"), (-2, 5, "i2"), (100, 0, "i4"), (0.5, -10, "f4"), (0, 7, "u2"), (np.nan, np.nan, "u2")],
)
def test_slope_and_intercept_are_applied(tmp_path, slope, intercept, dtype):
    path = save_raw_nifti(
        tmp_path / "ct.nii", (create_random_ct() + 1024).astype("u2"), scl_slope=slope, scl_inter=intercept
    )
    scan = read_scan(path)
    np.testing.assert_array_equal(scan.voxels[0], nib.load(path).get_fdata())
    assert scan.voxels.dtype == dtype


def test_extreme_values_do_not_overflow():
    assert rescale_values(np.array([0, 65535], "u2"), 1, -32768).tolist() == [-32768, 32767]
    assert rescale_values(np.array([-32768, 32767], "i2"), 1, -1024).tolist() == [-33792, 31743]
    chunks = [np.array([1], "i2"), np.array([70000], "i4"), np.array([0.5], "f4")]
    assert concatenate_chunks(chunks, (3,)).tolist() == [1, 70000, 0.5]


def test_nan_and_padding_are_preserved(tmp_path):
    voxels = np.array([np.nan, -3024, 40], "f4").reshape(3, 1, 1)
    np.testing.assert_array_equal(read_scan(save_nifti(tmp_path / "ct.nii", voxels)).voxels[0], voxels)


@pytest.mark.parametrize("shape", [(9, 7), (9, 7, 1), (9, 7, 6, 1), (9, 7, 6, 1, 1)])
@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_single_slices_and_trailing_axes_are_read(tmp_path, shape, suffix):
    voxels = create_random_ct(shape)
    path = tmp_path / f"ct{suffix}"
    if suffix == ".nii.gz":
        save_nifti(path, voxels)
    else:
        sitk.WriteImage(sitk.GetImageFromArray(voxels.T, isVector=False), path)
    np.testing.assert_array_equal(read_scan(path).voxels, voxels.reshape(1, 9, 7, -1))


@pytest.mark.parametrize("kind", ["series.nii.gz", "series.nrrd", "vector.nii", "vector.nrrd", "vector.mha"])
def test_fourth_axis_is_read_only_on_request(tmp_path, kind):
    voxels = create_random_ct((9, 7, 6, 4))
    path = tmp_path / kind
    is_vector = kind.startswith("vector")
    sitk.WriteImage(sitk.GetImageFromArray(voxels.transpose(2, 1, 0, 3) if is_vector else voxels.T, is_vector), path)

    for scan in (read_scan(path, channels=4), read_channels(path)):
        np.testing.assert_array_equal(scan.voxels, np.moveaxis(voxels, 3, 0))
    with pytest.raises(InputError, match=rf"{kind}: .*9×7×6(×1)?×4"):
        read_scan(path)
    with pytest.raises(InputError, match="2 channels"):
        read_scan(path, channels=2)


@pytest.mark.parametrize("suffix", [".NII.GZ", ".Nii.gz", ".NRRD", ".MHA"])
def test_mixed_case_suffixes_and_non_ascii_names_are_read(tmp_path, suffix):
    plain = tmp_path / f"plain{suffix.lower()}"
    sitk.WriteImage(sitk.GetImageFromArray(create_random_ct().T), plain)
    np.testing.assert_array_equal(
        read_scan(plain.rename(tmp_path / f"crâne v1.2{suffix}")).voxels[0], create_random_ct()
    )


def test_nifti2_with_extension_and_wrong_suffix_is_read(tmp_path):
    image = nib.Nifti2Image(create_random_ct(), AXIAL)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"a remark" * 9))
    nib.save(image, tmp_path / "ct.nii")
    scan = read_scan((tmp_path / "ct.nii").rename(tmp_path / "ct.nii.gz"))
    np.testing.assert_array_equal(scan.voxels[0], create_random_ct())
    np.testing.assert_allclose(scan.affine, AXIAL)


def test_microns_are_converted_to_millimetres(tmp_path):
    scan = read_scan(save_raw_nifti(tmp_path / "ct.nii", create_random_ct(), xyzt_units=3))
    np.testing.assert_allclose(scan.affine[:3], AXIAL[:3] / 1000, rtol=1e-6)


@pytest.mark.parametrize("name", ["ct.nii.gz", "ct.nrrd", "ct.mha"])
def test_volume_in_zip_is_read(tmp_path, name):
    (tmp_path / "in").mkdir()
    sitk.WriteImage(sitk.GetImageFromArray(create_random_ct().T), tmp_path / "in" / name)
    np.testing.assert_array_equal(
        read_scan(zip_directory(tmp_path / "in", tmp_path / "ct.zip")).voxels[0], create_random_ct()
    )


@pytest.mark.parametrize("name", ["ct.mhd", "ct.nhdr"])
def test_detached_headers_are_read_from_disk_only(tmp_path, name):
    (tmp_path / "in").mkdir()
    sitk.WriteImage(sitk.GetImageFromArray(create_random_ct().T), tmp_path / "in" / name)
    np.testing.assert_array_equal(read_scan(tmp_path / "in").voxels[0], create_random_ct())
    with pytest.raises(InputError, match="zip"):
        read_scan(zip_directory(tmp_path / "in", tmp_path / "ct.zip"))


@pytest.mark.parametrize("name", ["ct.nii", "ct.nii.gz", "ct.nrrd", "ct.mha"])
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kept_fraction", [0, 0.02, 0.8])
def test_truncated_file_is_rejected_in_one_line(tmp_path, name, compressed, kept_fraction):
    path = tmp_path / name
    sitk.WriteImage(sitk.GetImageFromArray(create_random_ct((20, 20, 10)).T), path, compressed)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"^\S+{name}: [^\n]+\Z"):
        read_scan(path)


def test_flipped_bit_fails_checksum(tmp_path):
    content = bytearray(
        gzip.compress(save_nifti(tmp_path / "ct.nii", create_random_ct()).read_bytes(), compresslevel=0)
    )
    content[-20] ^= 1
    (tmp_path / "ct.nii.gz").write_bytes(content)
    with pytest.raises(InputError, match="CRC"):
        read_scan(tmp_path / "ct.nii.gz")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dim": [3, 30000, 30000, 30000, 1, 1, 1, 1]}, "30000×30000×30000"),
        ({"dim": [3, 9, 0, 6, 1, 1, 1, 1]}, "9×0×6"),
        ({"srow_z": [0, 0, 1e6, 0]}, "6,000,000 mm"),
        ({"srow_z": [0, 0, 0, 0]}, "spacing"),
        ({"srow_z": [0, 0, np.nan, 0]}, "spacing"),
        ({"dim": [3, 2, 2, 2, 1, 1, 1, 1], "datatype": 32, "bitpix": 64}, "complex64"),
    ],
)
def test_invalid_nifti_headers_are_rejected(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        read_scan(save_raw_nifti(tmp_path / "ct.nii", create_random_ct(), **fields))


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("ct.nrrd", "NRRD0004\ntype: short\ndimension: 3\nsizes: 9000 9000 9000\nendian: little\nencoding: raw\n\n"),
        ("ct.mha", "NDims = 3\nDimSize = 9000 9000 9000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"),
    ],
)
def test_oversized_itk_headers_are_rejected(tmp_path, name, header):
    (tmp_path / name).write_text(header)
    with pytest.raises(InputError, match="9000×9000×9000"):
        read_scan(tmp_path / name)


def test_compressed_ct_is_read_with_one_copy_in_memory(tmp_path):
    stored = np.zeros((256, 256, 200), "u2")
    plain = save_raw_nifti(tmp_path / "ct.nii", stored, scl_slope=1, scl_inter=-1024)
    (tmp_path / "ct.nii.gz").write_bytes(gzip.compress(plain.read_bytes(), 1))
    tracemalloc.start()
    scan = read_scan(tmp_path / "ct.nii.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scan.voxels.dtype == np.int16
    assert peak < 1.3 * stored.nbytes
