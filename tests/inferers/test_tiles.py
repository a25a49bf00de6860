import numpy as np
import pytest
import shapely
from monai.transforms import LoadImage
from PIL import Image
from scipy import ndimage

from hbformer_components import CRCHybrid
from hbformer_components.errors import ConfigError, IncompatibleInputError, WeightsError
from hbformer_components.inferers.outlines import outline_tissue, trace_polygons
from hbformer_components.io import IMAGE_2D_AFFINE, Scan, ScanReader
from hbformer_components.transforms.tiling import to_rgb
from tests.tissue import ColourNetwork, create_tile_inferer, draw_tissue


def predict_image(rgb, network=None, **options):
    inferer = create_tile_inferer(**options)
    scan = Scan(rgb.T[..., None], IMAGE_2D_AFFINE, has_spacing=False, is_2d_image=True)
    with inferer.create_predictor(network or ColourNetwork()) as predictor:
        return inferer.predict(scan, predictor)


@pytest.mark.parametrize("size", [(64, 64), (50, 30), (65, 64), (301, 170), (40, 200)])
@pytest.mark.parametrize("flips", [None, ["transpose", "up_down"]])
def test_predict_returns_mask_and_class_at_any_size(size, flips):
    rgb = draw_tissue(size, [("Adenocarcinoma", size[0] // 3, size[1] // 2, min(size) // 4)])
    prediction = predict_image(rgb, flips=flips)
    assert np.array_equal(prediction.mask[..., 0].T, rgb[..., 1] < 100)
    assert sum(prediction.class_probabilities.values()) == pytest.approx(1)
    assert prediction.class_probabilities["Adenocarcinoma"] > 0.95


@pytest.mark.parametrize("options", [{"mpp": 0.5}, {"mpp": 4}, {"input_size": 96}])
def test_predict_keeps_grid_at_another_scale(options):
    rgb = draw_tissue((330, 270), [("Normal", 120, 150, 70)])
    assert np.mean((rgb[..., 1] < 100) == predict_image(rgb, **options).mask[..., 0].T) > 0.995


def test_call_returns_mask_in_input_axis_order(tmp_path):
    rgb = draw_tissue((90, 70), [("Normal", 60, 20, 12)])
    Image.fromarray(rgb).convert("RGBA").save(tmp_path / "tile.png")
    image = LoadImage(ScanReader(), dtype=None, ensure_channel_first=True)(tmp_path / "tile.png")
    mask = create_tile_inferer()(image[None], ColourNetwork())
    assert np.array_equal(mask[0, 0].numpy().T, rgb[..., 1] < 100)
    assert np.array_equal(mask[0].affine, image.affine)


@pytest.mark.parametrize("convert", [lambda x: x.astype(np.uint16) * 257, lambda x: x / 255, lambda x: x])
def test_to_rgb_is_independent_of_bit_depth(convert):
    grey = np.arange(256, dtype=np.uint8).reshape(1, 32, 8, 1)
    assert np.array_equal(to_rgb(Scan(convert(grey), IMAGE_2D_AFFINE, is_2d_image=True)), grey[..., 0].T.repeat(3, 2))


def test_invalid_networks_options_and_images_are_rejected():
    rgb = draw_tissue((64, 64), [])
    with pytest.raises(WeightsError):
        predict_image(rgb, CRCHybrid(streams=["resunet"]))
    with pytest.raises(ConfigError, match="model_mpp"):
        predict_image(rgb, mpp=0.5, model_mpp=None)
    with pytest.raises(ConfigError, match="mpp"):
        create_tile_inferer(mpp=0)
    with pytest.raises(IncompatibleInputError):
        to_rgb(Scan(np.zeros((1, 8, 8, 8)), np.eye(4)))


@pytest.mark.parametrize(
    ("size", "options", "expected_view_count"),
    [
        (64, {}, 8),
        (64, {"trained_flips": ["left_right"]}, 2),
        (64, {"flips": []}, 1),
        (80, {}, 1),
        (80, {"flips": ["up_down"]}, 2),
    ],
)
def test_flips_default_to_the_trained_ones_for_a_single_tile(size, options, expected_view_count):
    network = ColourNetwork()
    network.size_divisor = 1
    batch_sizes = []
    network.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    predict_image(draw_tissue((size, size), []), network, **options)
    window_count = 1 if size == 64 else 4
    assert sum(batch_sizes) == window_count * expected_view_count


@pytest.mark.parametrize("rows", [1, 7, 32])
def test_tracing_in_bands_equals_tracing_whole(rows):
    field = (0.5 + 4 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(90, 120)), 2)).clip(0, 1)
    field = field.astype(np.float32)
    whole, banded = (sorted(trace_polygons(np.split(field, range(n, 90, n))), key=shapely.area) for n in (90, rows))
    assert len(banded) == len(whole) > 5
    assert all(a.is_valid and a.symmetric_difference(b).area < 1e-6 for a, b in zip(banded, whole, strict=True))
    y, x = np.indices(field.shape) + 0.5
    assert np.array_equal(shapely.contains_xy(shapely.union_all(banded), x, y), field > 0.5)


def test_outlines_match_gland_positions_and_classes():
    rgb = draw_tissue((400, 200), [("Normal", 90, 100, 70), ("Adenocarcinoma", 330, 60, 30), ("Normal", 250, 180, 1)])
    outlines = sorted(
        outline_tissue(rgb, create_tile_inferer(), ColourNetwork()), key=lambda outline: outline.class_index
    )
    assert [outline.class_index for outline in outlines] == [0, 1]
    for outline, (x, y, radius) in zip(outlines, [(90, 100, 70), (330, 60, 30)], strict=True):
        assert outline.polygon.hausdorff_distance(shapely.Point(x, y).buffer(radius)) < 1
