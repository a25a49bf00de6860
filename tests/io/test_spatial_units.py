import nibabel as nib
import numpy as np
import pytest

from hbformer_components.errors import InputError
from hbformer_components.io import read_scan, write_mask
from tests.dicom_files import AXIAL, create_random_ct

CT = create_random_ct()
SPACING_MM = [0.8, 0.7, 2.5]
AXIAL_IN_METRES = np.diag([1e-3, 1e-3, 1e-3, 1]) @ AXIAL


def write_nrrd(path, *fields):
    lines = ["NRRD0004", "type: short", "dimension: 3", "sizes: 9 7 6", "endian: little", "encoding: raw", *fields]
    path.write_bytes("\n".join([*lines, "", ""]).encode() + CT.tobytes("F"))
    return path


def write_mha(path, *fields):
    lines = ["NDims = 3", "DimSize = 9 7 6", *fields, "ElementType = MET_SHORT", "ElementDataFile = LOCAL", ""]
    path.write_bytes("\n".join(lines).encode() + CT.tobytes("F"))
    return path


def create_nrrd_geometry(mm_per_unit):
    x, y, z = np.divide(SPACING_MM, mm_per_unit)
    return ["space: LPS", f"space directions: ({x},0,0) (0,{y},0) (0,0,{z})", f"space origin: ({x},0,0)"]


@pytest.mark.parametrize(("unit", "mm_per_unit"), [("m", 1000), ("cm", 10), ("mm", 1), ("microns", 0.001)])
def test_nrrd_space_units_are_converted(tmp_path, unit, mm_per_unit):
    units = f'space units: "{unit}" "{unit}" "{unit}"'
    scan = read_scan(write_nrrd(tmp_path / "ct.nrrd", *create_nrrd_geometry(mm_per_unit), units))
    np.testing.assert_allclose(scan.spacing_mm, SPACING_MM)
    np.testing.assert_allclose(scan.affine[:3, 3], [-0.8, 0, 0])


@pytest.mark.parametrize("units", ['"inch" "inch" "inch"', '"mm" "mm" "cm"'])
def test_unknown_or_mixed_space_units_are_rejected(tmp_path, units):
    with pytest.raises(InputError, match="space units"):
        read_scan(write_nrrd(tmp_path / "ct.nrrd", *create_nrrd_geometry(1), f"space units: {units}"))


def test_metres_without_unit_are_rejected(tmp_path):
    nib.save(nib.Nifti1Image(CT, AXIAL_IN_METRES), tmp_path / "ct.nii")
    write_nrrd(tmp_path / "ct.nrrd", *create_nrrd_geometry(1000))
    write_mha(tmp_path / "ct.mha", "ElementSpacing = 0.0008 0.0007 0.0025")
    for name in ("ct.nii", "ct.nrrd", "ct.mha"):
        with pytest.raises(InputError, match="xyzt_units"):
            read_scan(tmp_path / name)


@pytest.mark.parametrize(("unit", "scale"), [("meter", 1), ("mm", 1e-3)])
def test_stated_nifti_unit_is_used(tmp_path, unit, scale):
    image = nib.Nifti1Image(CT, AXIAL_IN_METRES)
    image.header.set_xyzt_units(unit)
    nib.save(image, tmp_path / "ct.nii")
    np.testing.assert_allclose(read_scan(tmp_path / "ct.nii").spacing_mm, np.multiply(SPACING_MM, scale), rtol=1e-6)


def test_missing_spacing_gives_measurements_in_voxels(tmp_path):
    header = nib.Nifti1Image(CT, None).header
    header["pixdim"] = 0
    header["vox_offset"] = 352
    (tmp_path / "ct.nii").write_bytes(header.binaryblock + bytes(4) + CT.tobytes("F"))
    for path in (write_nrrd(tmp_path / "ct.nrrd"), write_mha(tmp_path / "ct.mha"), tmp_path / "ct.nii"):
        scan = read_scan(path)
        np.testing.assert_array_equal(scan.voxels[0], CT)
        assert scan.spacing_mm is None
        assert scan.note


def test_nrrd_spacings_without_directions_warn_about_orientation(tmp_path):
    scan = read_scan(write_nrrd(tmp_path / "ct.nrrd", "spacings: 0.8 0.7 2.5"))
    np.testing.assert_allclose(scan.spacing_mm, SPACING_MM)
    assert "orientation" in scan.note


@pytest.mark.parametrize("sform", [np.eye(4), AXIAL @ np.diag([2, 2, 2, 1])])
def test_sform_that_contradicts_pixdim_gives_measurements_in_voxels(tmp_path, sform):
    image = nib.Nifti1Image(CT, None)
    image.header.set_qform(AXIAL, 1)
    image.header.set_sform(sform, 1)
    nib.save(image, tmp_path / "ct.nii")

    scan = read_scan(tmp_path / "ct.nii")
    write_mask(np.zeros(CT.shape, np.uint8), scan, tmp_path / "mask.nii")

    assert scan.spacing_mm is None
    assert "pixdim" in scan.note
    np.testing.assert_allclose(nib.load(tmp_path / "mask.nii").affine, sform, atol=1e-6)


def test_tilted_sform_with_perpendicular_pixdim_keeps_spacing(tmp_path):
    sform = AXIAL.copy()
    sform[1, 2] = 1
    image = nib.Nifti1Image(CT, None)
    image.header.set_qform(AXIAL, 1)
    image.header.set_sform(sform, 1)
    nib.save(image, tmp_path / "ct.nii")
    assert read_scan(tmp_path / "ct.nii").has_spacing
