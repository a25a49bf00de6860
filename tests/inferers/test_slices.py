import errno
import io
import itertools

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from nibabel import orientations
from torch import nn

from hbformer_components import HBFormer
from hbformer_components.errors import ConfigError, IncompatibleInputError, InputError, OutputError, WeightsError
from hbformer_components.inferers import SliceStackInferer
from hbformer_components.io import IMAGE_2D_AFFINE, Scan
from hbformer_components.labels import Labels
from hbformer_components.metrics import compute_dice_scores
from hbformer_components.transforms import Slicing
from tests.phantoms import AFFINE, NearestIntensityNetwork, create_phantom

IMAGE, MASK = create_phantom()
LABELS = Labels(["liver", "tumour"], lesions=[2])


def create_inferer(spacing_mm=2.0, crop_size=48, window=(-40, 160), **options):
    return SliceStackInferer(Slicing(window, spacing_mm, 48, crop_size, context=1), LABELS, **options)


def predict_scan(scan, network=None, **options):
    inferer = create_inferer(**options)
    with inferer.create_predictor(network or NearestIntensityNetwork()) as predictor:
        return inferer.predict(scan, predictor)


def predict_volume(image, affine=AFFINE, network=None, **options):
    return predict_scan(Scan(image[None], affine), network, **options)


@pytest.mark.parametrize("options", [{}, {"crop_size": 16}, {"flips": ["left_right", "up_down"]}, {"spacing_mm": None}])
def test_predict_matches_reference_mask(options):
    assert np.array_equal(predict_volume(IMAGE, **options).mask, MASK)


@pytest.mark.parametrize("seed", range(5))
def test_resampling_round_trip_preserves_position(seed):
    spacing = np.random.default_rng(seed).uniform(1, 4, 3)
    mask = predict_volume(IMAGE, np.diag([*spacing, 1]), spacing_mm=0.7).mask
    assert compute_dice_scores(np.minimum(mask, 1), np.minimum(MASK, 1), LABELS)[1] > 0.96
    assert np.allclose(np.argwhere(mask).mean(0), np.argwhere(MASK).mean(0), atol=0.1)


def test_all_48_orientations_give_the_same_mask():
    network = nn.Conv2d(3, 3, 5, padding=2)
    expected = predict_volume(IMAGE, network=network, spacing_mm=1.7).mask
    assert len(np.unique(expected)) > 1
    for axes, flips in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        change = np.array([axes, flips]).T
        image, affine = (
            orientations.apply_orientation(IMAGE, change),
            AFFINE @ orientations.inv_ornt_aff(change, IMAGE.shape),
        )
        assert np.array_equal(
            predict_volume(image, affine, network, spacing_mm=1.7).mask,
            orientations.apply_orientation(expected, change),
        )


@pytest.mark.parametrize("padding", [np.nan, -3024])
def test_padding_values_count_as_air(padding):
    padded = np.pad(IMAGE.astype(np.float32), ((6, 6), (0, 0), (0, 0)), constant_values=padding)
    assert np.array_equal(predict_volume(padded).mask[6:-6], MASK)


@pytest.mark.parametrize("cut", [np.s_[..., 4:5], np.s_[:, 18:19], np.s_[10:30, :]])
def test_predict_accepts_single_slices_and_crops(cut):
    assert np.array_equal(predict_volume(IMAGE[cut], np.diag([2.0, 2, 2, 1])).mask, MASK[cut])


@pytest.mark.parametrize("top", [1, 255, 3000])
def test_ct_window_rejects_other_units(top):
    with pytest.raises(IncompatibleInputError):
        predict_volume((IMAGE + 1000.0) / 1200 * top)


def test_percentile_scaling_is_invariant_to_gain():
    masks = [predict_volume(IMAGE.clip(-40) * scale + 7, window=None, precision="fp32").mask for scale in (1.0, 64.0)]
    assert np.array_equal(*masks)
    assert np.array_equal(masks[0] == 1, MASK == 1)


def test_2d_image_counts_as_windowed():
    pixels = np.rint((IMAGE[..., 4:5].clip(-40, 160) + 40) * 1.275).astype(np.uint8)
    scan = Scan(pixels[None].repeat(3, 0), IMAGE_2D_AFFINE, has_spacing=False, is_2d_image=True)
    assert np.array_equal(predict_scan(scan).mask, MASK[..., 4:5])


def test_ensemble_averages_probabilities():
    members = [NearestIntensityNetwork(), NearestIntensityNetwork((0.1, 0.8, 0.3))]
    alone = [predict_volume(IMAGE, network=member, keep_probabilities=True).probabilities for member in members]
    both = predict_volume(IMAGE, keep_probabilities=True, ensemble=members[1:])
    assert np.abs(np.mean(alone, 0) - both.probabilities).max() <= 1
    assert np.abs(both.probabilities.sum(0, int) - 255).max() <= 2
    assert np.array_equal(both.confidence[both.mask > 0], both.probabilities.max(0)[both.mask > 0])


def test_call_uses_current_weights():
    image, network, run = (
        MetaTensor(IMAGE[None], torch.tensor(AFFINE))[None],
        NearestIntensityNetwork(),
        create_inferer(),
    )
    assert np.array_equal(run(image, network)[0, 0], MASK)
    network.load_state_dict(NearestIntensityNetwork((0.2, 0.5, 0.85)).state_dict())
    assert np.array_equal(run(image, network)[0, 0], np.array([0, 2, 1])[MASK])
    network.intensities.data[0, 1] = 9
    assert 1 not in run(image, network)


def test_untrained_network_is_rejected():
    with pytest.raises(WeightsError):
        predict_volume(IMAGE, network=HBFormer(3, 3))


@pytest.mark.parametrize("pixel_mm", [0.002, 400])
def test_implausible_pixel_size_is_rejected(pixel_mm):
    with pytest.raises(InputError, match="spacing"):
        predict_volume(IMAGE, np.diag([pixel_mm, pixel_mm, 1, 1]))


def test_untrained_flips_are_rejected():
    with pytest.raises(ConfigError, match="up_down"):
        create_inferer(flips=["left_right", "up_down"], trained_flips=["left_right"])


def test_flips_average_mirrored_predictions():
    network = nn.Conv2d(3, 3, 5, padding=2)
    options = {"network": network, "keep_probabilities": True, "precision": "fp32"}
    plain = predict_volume(IMAGE, **options).probabilities.astype(float)
    network.weight.data = network.weight.data.flip(-1)
    mirrored = predict_volume(IMAGE, **options).probabilities.astype(float)
    averaged = predict_volume(IMAGE, flips=["left_right"], **options).probabilities
    assert np.abs(plain - mirrored).max() > 10
    assert np.abs(averaged - (plain + mirrored) / 2).max() <= 1


def test_full_temporary_directory_is_an_output_error(monkeypatch):
    class FullFile(io.BytesIO):
        def writelines(self, lines):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", FullFile)
    with pytest.raises(OutputError, match="No space left"):
        predict_volume(IMAGE, keep_probabilities=True)
