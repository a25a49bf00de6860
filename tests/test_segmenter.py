import json
import logging
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from monai.transforms import LoadImage
from PIL import Image

from hbformer_components import Segmenter, segment
from hbformer_components.errors import ConfigError, IncompatibleInputError, InputError
from tests.dicom_files import write_series
from tests.phantoms import AFFINE, create_phantom, create_threshold_bundle, save_nifti

IMAGE, MASK = create_phantom()


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return create_threshold_bundle(tmp_path_factory.mktemp("segmenter") / "bundle")


@pytest.fixture(scope="module")
def segmenter(bundle):
    with Segmenter(bundle.root) as segmenter:
        yield segmenter


@pytest.mark.parametrize(
    "load_image", [str, nib.load, LoadImage(), LoadImage(ensure_channel_first=True), SimpleITK.ReadImage]
)
def test_every_input_type_gives_the_same_result(segmenter, tmp_path, load_image):
    result = segmenter(load_image(str(save_nifti(tmp_path / "ct.nii", IMAGE))))
    assert result.mask.dtype == np.uint8
    assert np.array_equal(result.mask, MASK.T if load_image is SimpleITK.ReadImage else MASK)
    assert np.allclose(result.affine, AFFINE)
    assert result.measurements == segmenter(IMAGE, affine=AFFINE).measurements


def test_result_equals_the_files_of_segment(bundle, segmenter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_series(tmp_path / "series", IMAGE, AFFINE)
    result = segmenter(tmp_path / "series")
    assert [path.name for path in tmp_path.iterdir()] == ["series"]
    segment(tmp_path / "series", bundle.root, "out", report=False)
    assert np.array_equal(result.mask, nib.load("out/series_seg.nii.gz").dataobj)
    assert (
        json.loads(json.dumps(result.measurements)).items()
        <= json.loads((tmp_path / "out/series.json").read_text()).items()
    )


def test_array_is_not_modified_and_may_have_any_strides(segmenter):
    image = IMAGE.astype(">f4")[::-1]
    image.flags.writeable = False
    assert np.array_equal(segmenter(image, affine=AFFINE).mask, MASK[::-1])


def test_2d_image_gives_a_mask_of_rows_and_columns(segmenter, tmp_path):
    pixels = np.rint((IMAGE[..., 4].clip(-40, 160) + 40) * 1.275).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "slice.png")
    for image in (pixels, tmp_path / "slice.png"):
        assert np.array_equal(segmenter(image).mask, MASK[..., 4])


def test_units_option_converts_offset_values(bundle):
    crop = np.s_[12:22, 14:22]
    result = Segmenter(bundle.root, units="hu+1024")(IMAGE[crop] + 1024, affine=AFFINE)
    assert np.array_equal(result.mask, MASK[crop])


def test_ensemble_and_study_directory_average_their_members(bundle, tmp_path):
    members = [
        create_threshold_bundle(tmp_path / f"study/base/fold{fold}_seed0", intensities=intensities).root
        for fold, intensities in enumerate([(0.2, 0.85, 0.5), (0.1, 0.8, 0.3)])
    ]

    def predict_probabilities(name, **options):
        return Segmenter(name, probabilities=True, **options)(IMAGE, affine=AFFINE).probabilities.astype(float)

    first, second = map(predict_probabilities, members)
    assert np.abs(first - second).max() > 100
    for averaged in (
        predict_probabilities(bundle.root, ensemble=members[1:]),
        predict_probabilities(tmp_path / "study"),
    ):
        assert np.abs(averaged - (first + second) / 2).max() <= 1
    create_threshold_bundle(tmp_path / "study/other/fold0_seed0")
    with pytest.raises(ConfigError, match="other"):
        Segmenter(tmp_path / "study")


def test_invalid_inputs_and_options_are_rejected(bundle, segmenter, tmp_path):
    with pytest.raises(InputError, match="affine"):
        segmenter(IMAGE)
    with pytest.raises(InputError):
        segmenter(tmp_path / "missing.nii")
    with pytest.raises(IncompatibleInputError):
        segmenter((IMAGE + 1000) / 1200, affine=AFFINE)
    for option in ({"formats": ["nrrd"]}, {"flips": ["up_down"]}, {"flip": []}):
        with pytest.raises(ConfigError, match=next(iter(option))):
            Segmenter(bundle.root, **option)


def test_process_wide_settings_are_unchanged(bundle):
    def get_settings():
        loggers = logging.root.manager.loggerDict.items()
        return sys.excepthook, {name: logger.level for name, logger in loggers if getattr(logger, "level", 0)}

    settings = get_settings()
    Segmenter(bundle.root)(IMAGE, affine=AFFINE)
    assert get_settings() == settings
