"""A mask has the same patient coordinates as its image in nibabel and in ITK, for any format and orientation."""

import itertools

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from hbformer_components.io import read_scan, write_mask, write_seg_nrrd
from hbformer_components.io.geometry import compute_slice_spacing_mm, view_as_slices
from hbformer_components.labels import Labels
from tests.dicom_files import write_enhanced, write_series

ORIENTATIONS = list(itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)))
RAS_TO_LPS = np.array([-1, -1, 1])


def create_marker_phantom(seed):
    """Create a slightly rotated grid in the seed's orientation, with a right, anterior and superior marker."""
    rng = np.random.default_rng(seed)
    order, signs = ORIENTATIONS[seed % 48]
    shape = rng.permutation([11, 13, 15])
    affine = np.eye(4)
    rotation = Rotation.from_rotvec(rng.uniform(-0.15, 0.15, 3)).as_matrix()
    affine[:3, :3] = rotation @ np.eye(3)[:, order] * signs * rng.uniform(0.5, 5, 3)
    affine[:3, 3] = rng.uniform(-200, 200, 3)
    marker = shape // 2 + np.array([2, 3, 4])[list(order)] * signs
    voxels = np.full(shape, -1000, np.int16)
    voxels[tuple(marker)] = 500
    return voxels, affine, nib.affines.apply_affine(affine, marker)


def write_with_nibabel(path, voxels, affine):
    nib.save(nib.Nifti1Image(voxels, affine), path)


def write_with_itk(path, voxels, affine):
    image = sitk.GetImageFromArray(voxels.T)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing)
    image.SetDirection((RAS_TO_LPS[:, None] * affine[:3, :3] / spacing).ravel())
    image.SetOrigin(RAS_TO_LPS * affine[:3, 3])
    sitk.WriteImage(image, path)


def locate_peak_with_nibabel(path):
    image = nib.load(path)
    return nib.affines.apply_affine(image.affine, np.unravel_index(image.get_fdata().argmax(), image.shape))


def locate_peak_with_itk(path):
    image = sitk.ReadImage(path)
    voxels = sitk.GetArrayFromImage(image).T
    return RAS_TO_LPS * image.TransformIndexToPhysicalPoint(np.argwhere(voxels == voxels.max())[0].tolist())


WRITERS = {
    "ct.nii.gz": write_with_nibabel,
    "ct.nrrd": write_with_itk,
    "ct.mha": write_with_itk,
    "series": write_series,
    "enhanced.dcm": write_enhanced,
}


@pytest.mark.parametrize("name", WRITERS)
def test_mask_matches_marker_position_in_every_orientation(tmp_path, name):
    for seed in range(48):
        voxels, affine, marker_mm = create_marker_phantom(seed)
        directory = tmp_path / str(seed)
        directory.mkdir()
        WRITERS[name](directory / name, voxels, affine)
        scan = read_scan(directory / name)

        # The index is fixed in the radiological view, so it hits the marker only if the orientation is read correctly.
        mask = np.zeros(scan.voxels.shape[1:], np.uint8)
        view = view_as_slices(mask, scan.affine)
        view[tuple(np.array(view.shape) // 2 + [4, -3, -2])] = 1
        write_mask(mask, scan, directory / "mask.nii.gz")
        write_seg_nrrd(mask, scan, Labels(["marker"]), directory / "mask.seg.nrrd")

        assert scan.voxels[0][mask == 1] == 500, seed
        for locate_peak in (locate_peak_with_nibabel, locate_peak_with_itk):
            np.testing.assert_allclose(
                locate_peak(directory / "mask.nii.gz"), marker_mm, atol=0.01, err_msg=f"seed {seed}"
            )
        np.testing.assert_allclose(locate_peak_with_itk(directory / "mask.seg.nrrd"), marker_mm, atol=0.01)


@pytest.mark.parametrize(("qform_code", "sform_code"), list(itertools.product(range(3), repeat=2)))
def test_mask_overlays_input_with_qform_or_sform(tmp_path, qform_code, sform_code):
    voxels, sform, _ = create_marker_phantom(5)
    image = nib.Nifti1Image(voxels, None)
    image.header.set_qform(create_marker_phantom(20)[1], qform_code)
    image.header.set_sform(sform, sform_code)
    nib.save(image, tmp_path / "ct.nii")

    scan = read_scan(tmp_path / "ct.nii")
    write_mask((scan.voxels[0] > 0).astype(np.uint8), scan, tmp_path / "mask.nii.gz")

    np.testing.assert_allclose(scan.affine, nib.load(tmp_path / "ct.nii").affine)
    assert ("orientation" in scan.note) == (bool(qform_code) == bool(sform_code))
    for locate_peak in (locate_peak_with_nibabel, locate_peak_with_itk):
        np.testing.assert_allclose(locate_peak(tmp_path / "mask.nii.gz"), locate_peak(tmp_path / "ct.nii"), atol=1e-4)


def test_sheared_nifti_keeps_its_affine(tmp_path):
    voxels, affine, _ = create_marker_phantom(3)
    affine[:3, 2] += 0.05 * affine[:3, 1]
    image = nib.Nifti1Image(voxels, affine)
    image.set_qform(affine, 1, update_affine=False)
    nib.save(image, tmp_path / "ct.nii")

    scan = read_scan(tmp_path / "ct.nii")
    write_mask((scan.voxels[0] > 0).astype(np.uint8), scan, tmp_path / "mask.nii.gz")

    np.testing.assert_allclose(nib.load(tmp_path / "mask.nii.gz").affine, affine, atol=1e-4)
    np.testing.assert_allclose(
        locate_peak_with_itk(tmp_path / "mask.nii.gz"), locate_peak_with_itk(tmp_path / "ct.nii"), atol=1e-4
    )


def test_mask_of_a_tilted_series_is_sheared_and_overlays_the_series_in_itk(tmp_path):
    voxels = create_marker_phantom(0)[0]
    affine = np.diag([-0.8, -0.8, 2.5, 1])
    affine[:3, 1] = Rotation.from_euler("x", 20, degrees=True).apply(affine[:3, 1])
    paths = write_series(tmp_path / "series", voxels, affine)

    scan = read_scan(tmp_path / "series")
    mask = (scan.voxels[0] > 0).astype(np.uint8)
    write_mask(mask, scan, tmp_path / "mask.nii.gz")
    write_seg_nrrd(mask, scan, Labels(["marker"]), tmp_path / "mask.seg.nrrd")

    marker_mm = nib.affines.apply_affine(affine, np.argwhere(voxels > 0)[0])
    np.testing.assert_allclose(locate_peak_with_nibabel(tmp_path / "mask.nii.gz"), marker_mm, atol=1e-3)
    np.testing.assert_allclose(locate_peak_with_itk(tmp_path / "mask.seg.nrrd"), marker_mm, atol=1e-3)
    np.testing.assert_allclose(
        locate_peak_with_itk(tmp_path / "mask.nii.gz"), locate_peak_with_itk(list(map(str, paths))), atol=1e-3
    )


def test_slice_spacing_matches_view_axes():
    affine = np.array([[0, 0, 1, 0], [-2, 0, 0, 0], [0, 3, 0, 0], [0, 0, 0, 1.0]])
    assert compute_slice_spacing_mm(affine).tolist() == [3, 2, 1]
    assert compute_slice_spacing_mm(affine, "coronal").tolist() == [2, 3, 1]
