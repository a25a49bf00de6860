import json

import numpy as np
import pytest
import shapely
from PIL import Image

from hbformer_components.errors import InputError
from hbformer_components.inferers import InferencePipeline
from hbformer_components.io import find_scans, slides
from hbformer_components.io.reading import resolve_source
from hbformer_components.morphology.regions import rank_regions
from hbformer_components.transforms import ScanPreprocessor
from hbformer_components.writers import PreviewWriter, SlideResult, SlideWriter
from tests.tissue import CLASSES, GLASS, LABELS, ColourNetwork, create_tile_inferer, draw_tissue, write_slide

GLANDS = [("Normal", 500, 600, 300), ("Adenocarcinoma", 1500, 420, 130)]


@pytest.fixture(scope="module")
def rgb():
    return draw_tissue((2603, 1501), GLANDS, tissue=(100, 150, 1800, 1000))


def segment_slide(path, **options):
    """Write the files of the slide at `path` into `out`, and return its measurements and its GeoJSON."""
    inferer = create_tile_inferer(**options)
    pipeline = InferencePipeline(ScanPreprocessor(inferer.tiling), inferer)
    source = resolve_source(path)
    with pipeline.create_predictor(ColourNetwork()) as predictor, pipeline.open_slide(source, predictor) as stream:
        result = SlideResult(source, LABELS, path.parent / "out", 1, stream)
        for writer in (SlideWriter(CLASSES, ["adenocarcinoma"]), PreviewWriter()):
            writer.write_slide(result)
    return [json.loads(result.get_path(suffix).read_bytes()) for suffix in (".json", ".geojson")]


@pytest.mark.parametrize(
    ("stored", "options"),
    [({}, {}), ({"levels": [1]}, {"model_mpp": 1.3}), ({"mpp": None}, {"mpp": 0.37}), ({"mpp": 9}, {"mpp": 0.5})],
)
def test_each_gland_gives_one_outline_in_level_0_coordinates(tmp_path, rgb, stored, options):
    result, geojson = segment_slide(write_slide(tmp_path / "slide.tif", rgb, **stored), **options)
    features = {feature["properties"]["classification"]["name"]: feature for feature in geojson["features"]}
    assert len(geojson["features"]) == 2
    for name, x, y, radius in GLANDS:
        polygon = shapely.geometry.shape(features[name]["geometry"])
        assert polygon.is_valid and polygon.hausdorff_distance(shapely.Point(x, y).buffer(radius)) < 4
        assert result["class_areas_mm2"][name] == pytest.approx(np.pi * (radius * result["mpp"] / 1000) ** 2, rel=0.03)
    (region,) = result["regions"]
    assert np.hypot(region["peak_x"] - 1500, region["peak_y"] - 420) < 250
    assert "unvalidated" in result["note"]


def test_background_is_skipped_and_heat_map_is_aligned(tmp_path, rgb):
    result, geojson = segment_slide(write_slide(tmp_path / "slide.tif", rgb))
    assert 40 <= result["tiles"] <= 60
    heat_map = Image.open(tmp_path / "out/slide_heatmap.png")
    step = result["heatmap_downsample"]
    colours = {item["properties"]["classification"]["name"]: item["properties"] for item in geojson["features"]}
    for name, x, y, _ in GLANDS:
        tint = colours[name]["classification"]["color"]
        assert heat_map.getpixel((x // step, y // step)) == pytest.approx(0.69 * np.array(tint) + 0.31 * 80, abs=8)
    assert heat_map.getpixel((2400 // step, 1300 // step)) == GLASS
    assert not find_scans([tmp_path / "out"]).sources


@pytest.mark.parametrize("shade", [0, 128, 244])
def test_blank_slide_gives_empty_result(tmp_path, shade):
    result, geojson = segment_slide(write_slide(tmp_path / "slide.tif", np.full((700, 130, 3), shade, np.uint8)))
    assert (result["tiles"], result["regions"], geojson["features"]) == (0, [], [])


@pytest.mark.parametrize("mpp", [None, 352.8])
def test_slide_without_mpp_is_rejected(tmp_path, rgb, mpp):
    with pytest.raises(InputError, match="--mpp"):
        segment_slide(write_slide(tmp_path / "slide.tif", rgb[:256, :256], mpp))


def test_damaged_slide_is_rejected(tmp_path):
    (tmp_path / "slide.svs").write_bytes(b"II*\0" + bytes(100))
    with pytest.raises(InputError, match="slide.svs"):
        segment_slide(tmp_path / "slide.svs")


def test_only_tiled_tiff_is_a_slide(tmp_path, rgb):
    Image.fromarray(rgb[:256, :256]).save(tmp_path / "a.tif")
    write_slide(tmp_path / "b.TIFF", rgb[:256, :256])
    assert [slides.is_slide(source) for source in find_scans([tmp_path]).sources] == [False, True]


def test_regions_are_ranked_by_peak_probability():
    probabilities = np.array([[[0.6, 0], [0.3, 0.4], [0, 0], [0.1, 0.8], [0, 0], [1, 0]]])
    foreground = np.array([[1, 0.5, 1, 1, 1, 0.01]])
    edges = (np.array([0, 100]), np.arange(7) * 100)
    regions = rank_regions(probabilities, "ab", foreground, edges, mpp=10)
    rows = [(row.rank, row.class_name, row.peak_probability, row.area_mm2, row.x, row.width) for row in regions]
    assert rows == [(1, "b", 0.9, 1, 300, 100), (2, "a", 0.7, 1.5, 0, 200)]
    assert rank_regions(probabilities[..., :0], [], foreground, edges, mpp=10) == []


def test_scanner_slide_is_read_at_its_mpp(real_data):
    with slides.Slide(real_data / "slide" / "CMU-1-Small-Region.svs") as slide:
        assert (slide.width, slide.height, slide.mpp) == (2220, 2967, 0.499)
        fine = slide.read_region(900, 900, 300, 300, 1)
        coarse = slide.read_region(300, 300, 100, 100, 3)
    assert np.abs(coarse - fine.reshape(100, 3, 100, 3, 3).mean((1, 3))).mean() < 4
