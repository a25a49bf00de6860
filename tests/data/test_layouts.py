import json
import os
import struct
import zlib

import h5py
import numpy as np
import pytest
from PIL import Image

from hbformer_components.bundle import Bundle
from hbformer_components.data import CaseReader, find_cases
from hbformer_components.errors import DatasetError, InputError, LabelError
from hbformer_components.io.geometry import view_as_slices
from hbformer_components.labels import Labels
from tests.phantoms import AFFINE, create_phantom, save_nifti

IMAGE, MASK = create_phantom()
LIVER_READER = CaseReader(Labels(["liver", "tumour"]))
SYNAPSE_READER = CaseReader(Labels(Bundle.find("synapse").read_config("train")["labels"]["names"]))


def save_image_2d(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path)


def read_only_case(directory, reader=LIVER_READER):
    (case,) = find_cases(directory).cases
    return reader(case)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("Images/{}.nii.gz", "LABELS/{}.nii"),
        ("imagesTr/liver_{}_0000.nii.gz", "labelsTr/liver_{}.nii.gz"),
        ("Training Batch {0}/volume-{0}.nii", "Training Batch {0}/segmentation-{0}.nii"),
        ("volume_pt{0}/volume-{0}.nii", "segmentations/segmentation-{0}.nii"),
        ("scans/é {}.v2.nii", "scans/é {}.v2_seg.nii"),
        ("p{}/ct.nii", "p{}/mask.nii"),
        ("case_{}/imaging.nii", "case_{}/segmentation.nii"),
    ],
)
def test_pairs_are_found_by_name(tmp_path, image, mask):
    for i in (1, 2, 10):
        save_nifti(tmp_path / image.format(i), IMAGE + i)
        save_nifti(tmp_path / mask.format(i), np.roll(MASK, i, 0))
    for hidden_name in (".DS_Store", "._1.nii", "Thumbs.db"):
        (tmp_path / hidden_name).write_bytes(b"invalid")
    index = find_cases(tmp_path)
    assert len({case.patient for case in index.cases}) == 3
    assert not index.left_out
    for item in map(LIVER_READER, index.cases):
        assert np.array_equal(item.mask, np.roll(MASK, item.scan.voxels.min() + 1000, 0))


def test_unpaired_files_are_listed(tmp_path):
    for name in ("images/a", "labels/a", "images/b", "labels/c"):
        save_nifti(tmp_path / f"{name}.nii", MASK)
    assert find_cases(tmp_path).left_out == [f"{tmp_path}/images/b.nii: no mask", f"{tmp_path}/labels/c.nii: no image"]


@pytest.mark.parametrize(
    ("orphan_image", "orphan_mask"),
    [
        ("site/images/p7", "site/labels/p9"),
        ("site/images/anna", "site/labels/bo"),
        ("other/p7", "other/p9_mask"),
        ("p7/images/slice1", "p9/labels/slice1"),
        ("train/images/p7", "test/labels/p7"),
    ],
)
def test_orphan_image_is_not_paired_with_orphan_mask(tmp_path, orphan_image, orphan_mask):
    for name in ("site/images/p1", "site/labels/p1", orphan_image, orphan_mask):
        save_image_2d(tmp_path / f"{name}.png", SLICE)
    assert find_cases(tmp_path).left_out == [
        f"{tmp_path / orphan_image}.png: no mask",
        f"{tmp_path / orphan_mask}.png: no image",
    ]


def test_monai_label_predictions_are_not_references(tmp_path):
    for name in ("a", "b", "labels/final/a", "labels/original/a", "labels/original/b"):
        save_nifti(tmp_path / f"{name}.nii", MASK)
    assert [case.masks for case in find_cases(tmp_path).cases] == [(tmp_path / "labels/final/a.nii",)]


def test_oversized_2d_image_is_rejected_from_its_header(tmp_path):
    for role in ("images", "labels"):
        save_image_2d(tmp_path / role / "a.png", SLICE)
    content = bytearray((tmp_path / "images/a.png").read_bytes())
    content[16:24] = struct.pack(">II", 60_000, 60_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "images/a.png").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.png"):
        find_cases(tmp_path)


def test_symlink_cycle_adds_no_cases(tmp_path):
    for role in ("images", "labels"):
        save_nifti(tmp_path / role / "a.nii", MASK)
    (tmp_path / "images" / "all").symlink_to(tmp_path)
    index = find_cases(tmp_path)
    assert ([case.name for case in index.cases], index.left_out) == (["a"], [])


def test_unreadable_directory_is_skipped(tmp_path, monkeypatch):
    for role in ("images", "labels"):
        save_nifti(tmp_path / role / "a.nii", MASK)
    (tmp_path / "lost+found").mkdir()

    def scandir(path, original_scandir=os.scandir):
        if str(path).endswith("lost+found"):
            raise PermissionError(13, "Permission denied", path)
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", scandir)
    assert [case.name for case in find_cases(tmp_path).cases] == ["a"]


def test_empty_dataset_is_an_error(tmp_path):
    with pytest.raises(DatasetError):
        find_cases(tmp_path)


def test_raw_btcv_values_map_to_synapse_ids(tmp_path):
    raw = np.arange(14, dtype=np.uint8).reshape(14, 1, 1) * np.ones((1, 2, 2), np.uint8)
    save_nifti(tmp_path / "RawData/Training/img/img0005.nii.gz", raw)
    save_nifti(tmp_path / "RawData/Training/label/label0005.nii.gz", raw)
    save_nifti(tmp_path / "RawData/Testing/img/img0061.nii.gz", raw)
    item = read_only_case(tmp_path, SYNAPSE_READER)
    assert (item.case.collection, item.case.patient) == ("synapse", "0005")
    assert item.mask[:, 0, 0].tolist() == [0, 7, 4, 3, 2, 0, 5, 8, 1, 0, 0, 6, 0, 0]
    save_nifti(tmp_path / "RawData/Training/label/label0005.nii.gz", raw % 9)
    with pytest.raises(LabelError, match="label0005"):
        read_only_case(tmp_path, SYNAPSE_READER)


@pytest.mark.parametrize("rotation_count", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_transunet_orientation_is_inferred(tmp_path, rotation_count, mirrored):
    expected_mask = np.zeros((12, 16, 16), np.float32)
    expected_mask[:, 4:8, 2:6] = 5
    expected_mask[:, 8:12, 12:14] = 7
    expected_mask[:, 2:4, 8:10] = 8
    expected_mask[:, 12:14, 6:10] = 3
    stored = np.rot90(expected_mask[..., ::-1] if mirrored else expected_mask, rotation_count, (1, 2))
    for directory in ("train_npz", "test_vol_h5"):
        (tmp_path / directory).mkdir()
    for z, label in enumerate(stored):
        np.savez(tmp_path / f"train_npz/case0005_slice{z:03}.npz", image=label / 8, label=label)
    with h5py.File(tmp_path / "test_vol_h5/case0001.npy.h5", "w") as file:
        file["image"] = stored / 8
        file["label"] = stored

    cases = find_cases(tmp_path).cases
    assert [(case.patient, case.split) for case in cases] == [("0005", None), ("0001", "test")]
    for item in map(SYNAPSE_READER, cases):
        assert np.array_equal(view_as_slices(item.mask, item.scan.affine), expected_mask)
        assert (item.scan.voxels.min(), item.scan.voxels.max()) == (-125, 275)


@pytest.mark.parametrize(
    "description",
    [
        {
            "labels": {"0": "bg", "1": "Tumor", "2": "Liver"},
            "training": [{"image": "./imagesTr/a.nii", "label": "./labelsTr/a.nii"}],
            "test": ["x.nii"],
        },
        {"labels": {"background": 0, "tumor": 1, "liver": 2}, "channel_names": {"0": "T1", "1": "T2"}},
    ],
)
def test_nnunet_channels_are_joined_and_labels_matched_by_name(tmp_path, description):
    for channel in (0, 1):
        save_nifti(tmp_path / f"imagesTr/a_000{channel}.nii", IMAGE + channel)
    save_nifti(tmp_path / "labelsTr/a.nii", MASK)
    (tmp_path / "dataset.json").write_text(json.dumps(description), encoding="utf-8-sig")
    item = read_only_case(tmp_path)
    assert np.array_equal(item.scan.voxels, [IMAGE, IMAGE + 1])
    assert np.array_equal(item.mask, np.array([0, 2, 1])[MASK])


def test_datalist_keeps_its_validation_cases(tmp_path):
    entries = [
        {
            "image": str(save_nifti(tmp_path / f"x{i}.nii", IMAGE)),
            "label": save_nifti(tmp_path / f"y{i}.nii", MASK).name,
        }
        for i in (0, 1)
    ]
    (tmp_path / "list.json").write_text(json.dumps({"training": entries[:1], "validation": entries[1:]}))
    assert [case.split for case in find_cases(tmp_path / "list.json").cases] == [None, "validation"]


def test_unmatched_value_name_is_rejected(tmp_path):
    save_nifti(tmp_path / "images/a.nii", IMAGE)
    save_nifti(tmp_path / "labels/a.nii", MASK)
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"1": "spleen", "2": "cyst"}}))
    with pytest.raises(LabelError, match="cyst"):
        read_only_case(tmp_path, SYNAPSE_READER)


COLOURS = np.array([(0, 0, 0), (0, 0, 255), (200, 10, 0)], np.uint8)
SLICE = np.ascontiguousarray(MASK[..., 4].T)


def create_palette_image(pixels):
    image = Image.fromarray(pixels)
    image.putpalette(COLOURS.tobytes())
    return image


@pytest.mark.parametrize(
    ("stored", "mask_values"),
    [
        (np.array([0, 128, 255], np.uint8)[SLICE], {"128": 1, "255": 2}),
        (np.array([0, 128, 255], np.uint8)[SLICE][..., None].repeat(3, 2), {"128": 1, "255": 2}),
        (np.array([20, 100, 180], np.uint8)[SLICE], {"1-63": 0, "64-127": 1, "128-255": 2}),
        (COLOURS[SLICE], {"0,0,255": 1, "200,10,0": 2}),
        (create_palette_image(SLICE), None),
    ],
)
def test_2d_masks_are_mapped_by_mask_values(tmp_path, stored, mask_values):
    for name in ("7-IM1", "7-IM10", "7-IM2"):
        save_image_2d(tmp_path / f"Images/{name}.png", SLICE + int(name[4:]))
        save_image_2d(tmp_path / f"Labels/{name}.png", stored)
    item = read_only_case(tmp_path, CaseReader(LIVER_READER.labels, mask_values))
    assert item.scan.voxels[0, 0, 0].tolist() == [1, 2, 10]
    assert np.array_equal(item.mask, SLICE.T[..., None].repeat(3, 2))


@pytest.mark.parametrize(("value", "expected_text"), [(2.0, None), (7.0, "7"), (1.5, "1.5"), (np.nan, "nan")])
def test_float_masks_must_hold_declared_values(tmp_path, value, expected_text):
    save_nifti(tmp_path / "images/a.nii", IMAGE)
    save_nifti(tmp_path / "labels/a.nii", np.where(MASK == 2, value, MASK))
    if expected_text is None:
        assert np.array_equal(read_only_case(tmp_path).mask, MASK)
    else:
        with pytest.raises(LabelError, match=rf"a\.nii.* {expected_text},"):
            read_only_case(tmp_path)


def test_reoriented_mask_is_aligned_by_geometry(tmp_path):
    transform = np.array([[0, -1, 0, len(MASK) - 1], [0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
    save_nifti(tmp_path / "images/a.nii", IMAGE)
    save_nifti(tmp_path / "labels/a.nii", MASK[::-1].transpose(2, 0, 1), AFFINE @ transform + 1e-4 * np.eye(4, k=1))
    assert np.array_equal(read_only_case(tmp_path).mask, MASK)


def test_grid_mismatch_is_rejected_except_in_lits(tmp_path):
    for directory, image, mask in (("own", "images/a", "labels/a"), ("lits", "volume-3", "segmentation-3")):
        save_nifti(tmp_path / directory / f"{image}.nii", IMAGE)
        save_nifti(tmp_path / directory / f"{mask}.nii", MASK, np.eye(4))
    with pytest.raises(LabelError, match="1×1×1.*2×2×3"):
        read_only_case(tmp_path / "own")
    assert np.array_equal(read_only_case(tmp_path / "lits").mask, MASK)
