import os
import shutil

import numpy as np
import pytest
import torch
from monai.transforms import Compose, RandAffined, RandFlipd, RandGaussianNoised
from torch.utils.data import default_collate

from hbformer_components.data import Case, CaseReader, SampleLoader, SliceDataset
from hbformer_components.data.preparation import get_file_stamps
from hbformer_components.labels import IGNORE_ID, Labels
from hbformer_components.transforms import SliceAugmentation, Slicing
from tests.phantoms import create_phantom, save_nifti

LABELS = Labels(["liver", "tumour"], lesions=[2])
SLICING = Slicing([-40, 160], 2.0, 48, 32, context=1)
# Halfway between the windowed intensities of the phantom's body and of its liver.
LIVER_THRESHOLD = (0.2 + 0.85) / 2


def create_dataset(directory, image, mask, slicing=SLICING, mask_values=None, **options):
    case = {"image": save_nifti(directory / "image.nii", image), "label": save_nifti(directory / "label.nii", mask)}
    return SliceDataset([case], CaseReader(LABELS, mask_values), slicing, **options)


def assert_aligned(image, mask):
    is_bright = image > LIVER_THRESHOLD
    assert (is_bright & (mask > 0)).sum() / is_bright.sum() > 0.96
    assert (is_bright & (mask == 1)).sum() / (mask == 1).sum() > 0.92


def test_small_and_large_lesions_are_equally_likely_and_inside_crop(tmp_path):
    image = np.full((160, 160, 6), 50, np.int16)
    image[:2] = -1000
    mask = np.zeros(image.shape, np.uint8)
    mask[20:23, 30:33, 0] = 2
    mask[90:150, 90:150, 2:] = 2
    dataset = create_dataset(tmp_path, image, mask, foreground_fraction=1)
    batch = default_collate([dataset[number] for number in range(300)])
    sizes = (SliceAugmentation(LABELS, 32, rotation_degrees=20)(batch, "cpu")[1] == 2).sum((1, 2, 3))
    assert sizes.min() > 0
    assert 0.4 < (sizes < 20).float().mean() < 0.6


@pytest.mark.parametrize("spacing_mm", [1.3, 2.0, None])
def test_augmented_mask_is_aligned_with_image(tmp_path, spacing_mm):
    dataset = create_dataset(tmp_path, *create_phantom(), Slicing([-40, 160], spacing_mm, 70, 48))
    augment = SliceAugmentation(LABELS, 48, 0, rotation_degrees=180, zoom=0.3, shear=0.2, warp=0.04, flip_up_down=True)
    image, mask = augment(next(iter(SampleLoader(dataset, 32))), "cpu")
    is_bright = image > LIVER_THRESHOLD
    assert (is_bright & (mask > 0)).sum() / is_bright.sum() > 0.97
    assert (is_bright & (mask == 1)).sum() / (mask == 1).sum() > 0.95


def test_spatial_sample_transforms_keep_mask_aligned_and_depend_on_sample_number(tmp_path):
    keys = ["image", "label"]
    affine = RandAffined(keys, prob=1, rotate_range=1, translate_range=6, mode=["bilinear", "nearest"])
    slicing = Slicing([-40, 160], 1.0, 70, 64)
    dataset = create_dataset(tmp_path, *create_phantom(), slicing, transform=Compose([RandFlipd(keys, 0.5), affine]))
    batch = next(iter(SampleLoader(dataset, 16)))
    assert_aligned(*SliceAugmentation(LABELS, 64, 0)(batch, "cpu"))
    assert torch.equal(dataset[3]["image"], batch["image"][3])
    assert not torch.equal(SliceDataset(dataset.data, CaseReader(LABELS), slicing)[3]["label"], batch["label"][3])


def test_intensity_sample_transform_keeps_label_resolution(tmp_path):
    plain = create_dataset(tmp_path, *create_phantom(), Slicing([-40, 160], 3.0, 48, 32))
    noisy = SliceDataset(plain.data, CaseReader(LABELS), plain.slicing, transform=RandGaussianNoised("image", 1))
    assert torch.equal(noisy[0]["label"], plain[0]["label"])
    assert not torch.equal(noisy[0]["image"], plain[0]["image"].float())


def test_mirroring_swaps_left_and_right_ids():
    label = torch.ones(64, 1, 24, 24, dtype=torch.uint8)
    label[..., 12:] = 2
    augment = SliceAugmentation(Labels(["right kidney", "Kidney_Left"]), 8, 0, flip_left_right=True)
    image, mask = augment({"image": label[..., ::2, ::2] / 2, "label": label}, "cpu")
    assert 0 < (image[:, 0, 0, 0] > 0.75).sum() < 64
    assert torch.equal(mask, label[..., 8:16, 8:16].long())


def test_ignored_voxels_are_no_foreground_region_and_survive_augmentation(tmp_path):
    dataset = create_dataset(tmp_path, *create_phantom(), mask_values={"1": 1, "2": IGNORE_ID})
    assert dataset.cached_cases[0].region_ids.tolist() == [1]
    _, mask = SliceAugmentation(LABELS, 32, flip_left_right=True)(next(iter(SampleLoader(dataset, 8))), "cpu")
    assert mask.unique().tolist() == [0, 1, IGNORE_ID]


def test_loader_continues_from_any_batch(tmp_path):
    loader = SampleLoader(create_dataset(tmp_path, *create_phantom()), 3)
    batches = [batch["image"] for _, batch in zip(range(5), loader, strict=False)]
    loader.seek(4)
    assert len(loader) == 3
    assert torch.equal(next(iter(loader))["image"], batches[4])
    assert not torch.equal(batches[3], batches[4])


def test_cache_is_reused_until_data_or_slicing_changes(tmp_path):
    image, mask = create_phantom()
    dataset = create_dataset(tmp_path, image, mask)
    (cached,) = dataset.cached_cases
    image_path = cached.directory / "image.npy"
    os.utime(image_path, (1, 1))
    SliceDataset(dataset.data, CaseReader(LABELS), SLICING)
    assert image_path.stat().st_mtime == 1

    (finer,) = SliceDataset(dataset.data, CaseReader(LABELS), Slicing([-40, 160], 1.0, 48, 32)).cached_cases
    assert finer.open_arrays()[0].shape[-1] == 2 * cached.open_arrays()[0].shape[-1]
    assert create_dataset(tmp_path, image, np.minimum(mask, 1)).cached_cases[0].open_arrays()[1].max() == 1


def test_deleted_or_truncated_cache_file_is_rebuilt(tmp_path):
    dataset = create_dataset(tmp_path, *create_phantom())
    expected = dataset[0]
    directory = dataset.cached_cases[0].directory
    for path in list(directory.iterdir()):
        for size in (0, path.stat().st_size // 2):
            os.truncate(path, size)
            torch.testing.assert_close(SliceDataset(dataset.data, CaseReader(LABELS), SLICING)[0], expected)
    shutil.rmtree(directory)
    torch.testing.assert_close(dataset[0], expected)


def test_file_stamps_include_detached_data(tmp_path):
    header_path = tmp_path / "image.mhd"
    header_path.write_text("NDims = 3\nDimSize = 1 1 1\nElementType = MET_UCHAR\nElementDataFile = image.raw\n")
    (tmp_path / "image.raw").write_bytes(b"\0")
    case = Case("case", "case", (header_path,), ())
    stamps = get_file_stamps(case)
    os.utime(tmp_path / "image.raw", (1, 1))
    assert get_file_stamps(case) != stamps


@pytest.mark.parametrize(("names", "expected"), [({1: "liver"}, ["tumour"]), ({1: "liver", 2: "tumour"}, [])])
def test_missing_segment_is_unannotated_and_empty_segment_is_not(tmp_path, names, expected):
    image, mask = create_phantom()
    paths = [(save_nifti(tmp_path / name, array),) for name, array in (("a.nii", image), ("b.nii", mask.clip(0, 1)))]
    case = Case("case", "case", *paths, value_names=names, has_per_file_values=True)
    assert SliceDataset([case], CaseReader(LABELS), SLICING).list_unannotated_names() == expected
