import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from hbformer_components.data import TileDataset, TileReader, TileSplit
from hbformer_components.data.layouts.class_directories import find_tiles
from hbformer_components.errors import LabelError, SplitError
from hbformer_components.labels import Labels
from hbformer_components.losses import TileLoss
from hbformer_components.transforms import TileAugmentation, Tiling
from tests.tissue import CLASSES, LABELS, write_dataset

READER = TileReader(LABELS, {"0-127": 0, "128-255": 1})
TILING = Tiling(64, 64)


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "download" / "EBHI-SEG", patients=10)


def test_images_pair_within_their_class_and_unpaired_files_are_listed(data):
    (data / "Normal/label/GT0-1-400-001.png").unlink()
    (data / "Adenocarcinoma/image/GT0-1-400-001.png").unlink()
    index = find_tiles(data.parent, "^[^-]+")
    assert len({case.name for case in index.cases}) == 18
    assert all(case.masks[0] == data / case.class_name / "label" / case.images[0].name for case in index.cases)
    assert sorted(line.rpartition(": ")[2] for line in index.left_out) == ["no image", "no mask"]


def test_patient_has_one_split_across_classes_and_letter_case(data):
    for path in data.glob("Normal/*/*.png"):
        path.rename(path.with_name(path.name.lower()))
    split = TileSplit(str(data), patient_pattern="^[^-]+")
    assert (len(split.train), len(split.validation)) == (16, 4)
    assert len({case.patient for case in split.validation}) == 2


def test_random_split_is_70_15_15_and_rejects_split_table(data):
    split = TileSplit(str(data), split_by="random")
    assert [len(cases) for cases in (split.train, split.validation, split.test)] == [14, 3, 3]
    with pytest.raises(SplitError, match="split_table"):
        _ = TileSplit(str(data), split_table="split.csv", split_by="random").train


def test_published_sample_is_read(real_data):
    index = find_tiles(real_data / "ebhi_sample", "^[^-]+")
    assert (len(index.cases), len(index.left_out)) == (40, 1)
    assert np.array_equal(READER(index.cases[0]).mask[..., 0].T, np.array(Image.open(index.cases[0].masks[0])) > 127)


def test_oversampling_and_weights_follow_class_sizes(data):
    cases = find_tiles(data).cases[:12]
    natural, even = (TileDataset(cases, READER, CLASSES, TILING, oversampling=power) for power in (0, 1))
    for dataset, expected_fraction in ((natural, 10 / 12), (even, 0.5)):
        assert np.mean([dataset[n]["class"] for n in range(400)]) == pytest.approx(expected_fraction, abs=0.07)
    assert natural.compute_class_weights(1) == pytest.approx([3, 0.6])
    assert torch.equal(even[7]["image"], even[7]["image"])


def test_case_without_class_trains_only_mask_logits(data):
    image = data / "Normal/image/GT0-1-400-001.png"
    label = data / "ids.png"
    Image.fromarray(np.eye(64, dtype=np.uint8)).save(label)
    sample = TileDataset([{"image": image, "label": label}], READER, CLASSES, TILING)[0]
    assert sample["label"].sum() == 64
    logits = torch.randn(1, 4, 64, 64, requires_grad=True)
    TileLoss([1.0, 1.0], 0.1)(logits, (sample["label"][None], sample["class"][None])).backward()
    assert logits.grad[:, :2].any()
    assert not logits.grad[:, 2:].any()


def test_deleted_cache_file_is_rebuilt(data):
    dataset = TileDataset(find_tiles(data).cases[:1], READER, CLASSES, TILING)
    expected = dataset[0]
    dataset.cache_paths[0].unlink()
    torch.testing.assert_close(dataset[0], expected)
    assert dataset.list_unannotated_names() == ["Normal"]


def test_unknown_class_directory_is_an_error(data):
    shutil.move(data / "Normal", data / "Colitis")
    with pytest.raises(LabelError, match="'Colitis'"):
        TileDataset(find_tiles(data).cases, READER, Labels(["Adenocarcinoma"]), TILING)


@pytest.mark.parametrize("tiling", [TILING, Tiling(48, 96), Tiling(80, 40)])
def test_augmented_mask_is_aligned_with_image(data, tiling):
    dataset = TileDataset(find_tiles(data).cases, READER, CLASSES, tiling)
    augment = TileAugmentation(tiling, 0, True, rotation_degrees=30, zoom=0.2, shift=0.2, flip_left_right=True)
    image, (mask, _) = augment(default_collate([dataset[n] for n in range(8)]), "cpu")
    assert image.shape == (8, 3, tiling.input_size, tiling.input_size)
    assert ((image[:, 1:2] < 0.45) == mask).float().mean() > 0.98


def test_stains_vary_between_samples_and_stay_in_range(data):
    batch = default_collate([TileDataset(find_tiles(data).cases, READER, CLASSES, TILING)[0]] * 16)
    image, _ = TileAugmentation(TILING)(batch, "cpu")
    assert image.min() >= 0
    assert image.max() <= 1
    assert 0.02 < image.mean((2, 3)).std(0).min() < 0.2
