import numpy as np
import pytest

from hbformer_components.io import Scan
from hbformer_components.transforms import Slicing

PIXEL_MM = 0.8
Y, X = (np.indices((512, 512)) - 255.5) * PIXEL_MM


def create_obese_patient(nodule_angle=None):
    """Return a CT with 60 mm of subcutaneous fat, and the mask of a 6 mm nodule in one slice of that fat."""
    radius = np.hypot(X, Y)
    image = np.select([radius < 110, radius < 170], [40, -110], -1000).astype(np.int16)[..., None].repeat(3, 2)
    nodule = np.zeros(image.shape, bool)
    if nodule_angle is not None:
        nodule[..., 1] = np.hypot(X - 160 * np.cos(nodule_angle), Y - 160 * np.sin(nodule_angle)) < 3
    return np.where(nodule, np.int16(50), image), nodule


def crop_like_inference(image, array, window_hu):
    scan = Scan(image[None], np.diag([PIXEL_MM, PIXEL_MM, 5, 1]), units="HU")
    return Slicing(window_hu, 1.0, 394, 256).extract_slices(scan).crop(array)


@pytest.mark.parametrize("window_hu", [(-100, 150), (-40, 160)])
@pytest.mark.parametrize("angle", np.arange(8) * np.pi / 4 + 0.05)
def test_crop_contains_subcutaneous_nodule(window_hu, angle):
    image, nodule = create_obese_patient(angle)
    assert crop_like_inference(image, nodule, window_hu).sum() == nodule.sum()


def test_crop_contains_the_body_and_removes_air():
    image, _ = create_obese_patient()
    body = crop_like_inference(image, image > -500, (-100, 150))
    assert body.sum() == (image > -500).sum()
    assert max(body.shape) < 450


def test_fat_below_the_window_is_cropped_if_it_has_no_nodule():
    image, _ = create_obese_patient()
    assert max(crop_like_inference(image, image, (-40, 160)).shape) < 340
