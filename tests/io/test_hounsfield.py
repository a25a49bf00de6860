import tracemalloc
from dataclasses import replace

import numpy as np
import pydicom
import pytest

from hbformer_components.errors import ConfigError, IncompatibleInputError
from hbformer_components.io import Scan, convert_to_hounsfield, is_ct_scan, read_scan
from tests.dicom_files import AXIAL, create_series_datasets, save_datasets, write_series
from tests.phantoms import create_phantom

CT, MASK = create_phantom()
IS_OUTSIDE_FIELD_OF_VIEW = np.zeros(CT.shape, bool)
IS_OUTSIDE_FIELD_OF_VIEW[:6, :4] = True
NOISE = np.random.default_rng(0).normal(size=CT.shape)
LIVER_CROP = np.rint(100 + 12 * NOISE).astype(np.int16)


def create_scan(voxels, **fields):
    return Scan(voxels[None], AXIAL, **fields)


def pad(voxels, value):
    return np.where(IS_OUTSIDE_FIELD_OF_VIEW, value, voxels)


def write_padded_series(directory, hounsfield, *, padding_value, range_limit=None):
    datasets = create_series_datasets(hounsfield)
    for dataset in datasets:
        dataset.add_new("PixelPaddingValue", "US" if padding_value > 0 else "SS", padding_value)
        if range_limit:
            dataset.add_new("PixelPaddingRangeLimit", "US", range_limit)
    save_datasets(directory, datasets)
    return directory


@pytest.mark.parametrize(
    "voxels",
    [
        pytest.param(CT, id="unchanged"),
        pytest.param(CT.clip(-125, 275), id="window -125 to 275"),
        pytest.param(CT.clip(-40, 160), id="window -40 to 160"),
        pytest.param(pad(CT, 2000).clip(-200, 1000), id="window -200 to 1000"),
        pytest.param(pad(CT, 1000), id="bone at 1000"),
        pytest.param(pad(CT, np.nan), id="NaN"),
        pytest.param(pad(CT, -3024), id="padding"),
        pytest.param(np.where(CT < -500, -3024, CT), id="padding without air"),
        pytest.param(pad(LIVER_CROP, -100 + 10 * NOISE), id="crop with fat"),
        pytest.param(np.full(CT.shape, -1000), id="air"),
    ],
)
def test_hounsfield_values_are_accepted_without_copy(voxels):
    converted = convert_to_hounsfield(create_scan(voxels))
    assert converted.units == "HU"
    assert np.shares_memory(converted.voxels, voxels)
    assert is_ct_scan(create_scan(voxels))


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_offset_with_padding_is_converted(dtype):
    stored = pad(CT + 1024, -2000).astype(dtype)
    converted = convert_to_hounsfield(create_scan(stored))
    np.testing.assert_array_equal(converted.voxels[0], pad(CT, -3024))
    assert converted.voxels.dtype == dtype
    assert convert_to_hounsfield(converted, "hu+1024") is converted
    np.testing.assert_array_equal(stored, pad(CT + 1024, -2000))


def test_dicom_ct_without_intercept_is_converted(tmp_path):
    write_series(tmp_path, CT, RescaleIntercept=None)
    np.testing.assert_array_equal(convert_to_hounsfield(read_scan(tmp_path)).voxels[0], CT)


@pytest.mark.parametrize("stored", [(CT + 1024).astype(np.uint16), pad(CT + 1024, -1024)], ids=["unsigned", "-1024"])
def test_ambiguous_offset_requires_units(stored):
    with pytest.raises(IncompatibleInputError, match="--units"):
        convert_to_hounsfield(create_scan(stored))
    converted = convert_to_hounsfield(create_scan(stored), "hu+1024")
    np.testing.assert_array_equal(converted.voxels[0], stored.astype(int) - 1024)


@pytest.mark.parametrize(
    "voxels",
    [
        pytest.param(np.array([0, 6000, 15000])[MASK] + 400 * NOISE, id="PET with negative noise"),
        pytest.param(np.array([0, 100, 200])[MASK] + 30 * NOISE, id="low-count PET"),
        pytest.param((CT.clip(-200) + 200) * 2 + 25 * NOISE, id="MR with negative noise"),
        pytest.param((CT.clip(-200) + 200) * 2.0 - 100, id="MR with a negative background"),
        pytest.param((CT.clip(-40, 160) + 40) * 1.275, id="0 to 255"),
        pytest.param(CT - 1024, id="intercept applied twice"),
        pytest.param(np.full(CT.shape, np.nan), id="NaN"),
    ],
)
def test_other_values_are_rejected(voxels):
    with pytest.raises(IncompatibleInputError, match="--units"):
        convert_to_hounsfield(create_scan(voxels))
    assert not is_ct_scan(create_scan(voxels))


def test_crop_without_fat_or_air_requires_header_or_units(tmp_path):
    write_series(tmp_path, LIVER_CROP)
    for scan in (convert_to_hounsfield(read_scan(tmp_path)), convert_to_hounsfield(create_scan(LIVER_CROP), "hu")):
        np.testing.assert_array_equal(scan.voxels[0], LIVER_CROP)
    with pytest.raises(IncompatibleInputError, match="--units"):
        convert_to_hounsfield(create_scan(LIVER_CROP))


def test_ct_header_does_not_admit_8_bit_window():
    with pytest.raises(IncompatibleInputError):
        convert_to_hounsfield(create_scan((CT.clip(-40, 160) + 40).astype(np.uint8), modality="CT"))


def test_declared_padding_above_tissue_becomes_air(tmp_path):
    padded = pad(CT, 3000 + (NOISE > 0))
    scan = read_scan(write_padded_series(tmp_path, padded, padding_value=4025, range_limit=4024))
    np.testing.assert_array_equal(convert_to_hounsfield(scan).voxels[0], pad(CT, -1024))


@pytest.mark.parametrize("padding_value", [-2000, 63536])
def test_padding_value_takes_signedness_of_pixels(tmp_path, padding_value):
    scan = read_scan(write_padded_series(tmp_path, pad(CT, -3024), padding_value=padding_value))
    assert pydicom.dcmread(next(tmp_path.iterdir())).PixelPaddingValue == padding_value
    assert scan.padding_range == (-3024, -3024)


def test_declared_padding_within_tissue_range_is_not_replaced():
    converted = convert_to_hounsfield(create_scan(CT, modality="CT", padding_range=(0, 0)))
    np.testing.assert_array_equal(converted.voxels[0], CT)


def test_unknown_units_are_a_config_error():
    with pytest.raises(ConfigError, match="'HU-1000'"):
        convert_to_hounsfield(create_scan(CT), "HU-1000")


def test_inference_reads_only_a_subsample():
    voxels = np.tile(CT, (8, 8, 16))
    tracemalloc.start()
    convert_to_hounsfield(create_scan(voxels))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < voxels.nbytes / 4


@pytest.mark.parametrize("name", ["chaos_ct/dicom.zip", "ct_3mm/example_ct.nii.gz"])
def test_real_ct_is_recognized_without_header(real_data, name):
    scan = replace(read_scan(real_data / name), modality="")
    hounsfield = scan.voxels[0, ::2, ::2]
    for window in [(None, 3071), (-125, 275), (-40, 160)]:
        assert is_ct_scan(create_scan(hounsfield.clip(*window)))
    stored = hounsfield + 1024
    stored[:8] = -2000
    np.testing.assert_array_equal(convert_to_hounsfield(create_scan(stored)).voxels[0, 8:], hounsfield[8:])


def test_real_mr_with_negative_noise_is_rejected(real_data):
    for path in sorted((real_data / "Task04_Hippocampus/imagesTr").glob("hippocampus*"))[:10]:
        voxels = read_scan(path).voxels[0]
        noise = np.random.default_rng(0).normal(0, voxels.std() / 2, voxels.shape)
        assert not is_ct_scan(create_scan(voxels + noise))


@pytest.mark.parametrize("padding", [-1024, -976])
def test_offset_scan_of_a_small_body_with_air_valued_padding_is_rejected(padding):
    hounsfield = np.pad(
        np.where((CT > -500) & (MASK == 0), -100 + 10 * NOISE, CT.clip(max=50)), ((40, 40), (40, 40), (0, 0)), "edge"
    )
    stored = hounsfield + 1024
    stored[:20] = padding
    with pytest.raises(IncompatibleInputError, match="--units"):
        convert_to_hounsfield(create_scan(stored))
