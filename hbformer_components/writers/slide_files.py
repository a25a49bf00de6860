"""The GeoJSON, region table, heat map and measurements of a whole slide."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import shapely
from PIL import Image

from hbformer_components.files import write_atomically, write_csv, write_json
from hbformer_components.inferers.outlines import Outline
from hbformer_components.inferers.wsi.inferer import WholeSlideInferer
from hbformer_components.labels import Labels, get_label_colour
from hbformer_components.morphology.regions import MIN_FOREGROUND_FRACTION, rank_regions
from hbformer_components.writers.base import GEOJSON_SUFFIX, MEASUREMENTS_SUFFIX

NOTE = "Results on whole slides are unvalidated: the model was trained and scored on small 2D images only."
_MAX_OPACITY = 0.7
_MIN_TISSUE_FRACTION = 0.5
_COORDINATE_STEP = 0.125
# The label ids whose colours run from blue to red and pink, as the classes run from normal to cancer.
_CLASS_COLOUR_IDS = (7, 2, 3, 4, 5, 6, 1)


def get_colour_id(class_index: int) -> int:
    """Return the label id whose colour a class has on a slide."""
    return _CLASS_COLOUR_IDS[class_index] if class_index < len(_CLASS_COLOUR_IDS) else class_index + 1


def create_colour_labels(classes: Labels) -> Labels:
    """Return labels that give each class's name to its `get_colour_id`."""
    names = {get_colour_id(index): name for index, name in enumerate(classes.names)}
    return Labels([names.get(colour_id, "") for colour_id in range(1, max(names) + 1)])


def write_slide_files(stream: WholeSlideInferer, suspicious: Sequence[int], get_path: Callable[[str], Path]) -> None:
    """Consume `stream`, and write the GeoJSON, the table of regions, the heat map and the measurements.

    Args:
        stream: the slide's outlines.
        suspicious: the indices of the classes by which regions are ranked.
        get_path: returns the path for a suffix.
    """
    slide = stream.slide
    classes = stream.inferer.classes
    class_map = stream.class_map
    areas_px = write_geojson(get_path(GEOJSON_SUFFIX), stream.iterate_outlines(), classes)
    areas_mm2 = areas_px * (slide.mpp / 1000) ** 2

    limits = zip(stream.grid.cell_edges, (slide.height, slide.width), strict=True)
    edges = [np.minimum(axis_edges * stream.downsample, limit) for axis_edges, limit in limits]
    names = [classes.names[i] for i in suspicious]
    ranked = rank_regions(
        class_map.probabilities[..., list(suspicious)], names, class_map.foreground_fractions, edges, slide.mpp
    )
    regions = [asdict(region) for region in ranked]
    write_csv(get_path("_regions.csv"), regions)

    heat_map, _ = draw_heat_map(stream)
    with write_atomically(get_path("_heatmap.png")) as partial_path:
        Image.fromarray(heat_map).save(partial_path, compress_level=1)
    total = {"voxels": round(areas_px.sum()), "area_mm2": round(areas_mm2.sum(), 4)}
    content = {
        "unit": "px",
        "note": NOTE,
        "width": slide.width,
        "height": slide.height,
        "mpp": slide.mpp,
        "model_mpp": stream.inferer.model_mpp,
        "heatmap_downsample": stream.downsample * stream.overview_downsample,
        "tiles": int(np.count_nonzero(stream.tissue_fractions)),
        "class_areas_mm2": dict(zip(classes.names, areas_mm2.round(4).tolist(), strict=True)),
        "regions": regions,
        "structures": [{"id": 1, "name": stream.inferer.labels.get_name(1), **total}],
        "lesions": [],
    }
    write_json(get_path(MEASUREMENTS_SUFFIX), content)


def write_geojson(path: Path, outlines: Iterable[Outline], classes: Labels) -> np.ndarray:
    """Write QuPath annotations as a stream, and return each class's area in square pixels."""
    areas = np.zeros(len(classes.names))
    with write_atomically(path) as partial_path, partial_path.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for number, outline in enumerate(outlines):
            index = outline.class_index
            probabilities = outline.probabilities.round(4).tolist()
            # Unlike rounding each coordinate, this keeps a polygon valid.
            geometry = shapely.set_precision(outline.polygon, _COORDINATE_STEP)
            properties = {
                "objectType": "annotation",
                "classification": {"name": classes.names[index], "color": get_label_colour(get_colour_id(index))},
                "measurements": dict(zip(classes.names, probabilities, strict=True)),
            }
            feature = {
                "type": "Feature",
                "geometry": json.loads(shapely.to_geojson(geometry)),
                "properties": properties,
            }
            file.write((",\n" if number else "\n") + json.dumps(feature, separators=(",", ":")))
            areas[index] += geometry.area
        file.write("\n]}\n")
    return areas


def draw_heat_map(stream: WholeSlideInferer) -> tuple[np.ndarray, np.ndarray]:
    """Overlay each window's class colour on the grey overview, with an opacity proportional to its probability.

    Returns:
        The RGB image, (height, width, 3), and the `get_colour_id` of each pixel, (height, width).
    """
    class_map = stream.class_map
    cells = stream.get_overview_cell_indices()
    colour_ids = np.array([get_colour_id(index) for index in range(class_map.probabilities.shape[2])], np.uint8)
    is_foreground = class_map.foreground_fractions >= MIN_FOREGROUND_FRACTION
    cell_ids = np.where(is_foreground, colour_ids[class_map.probabilities.argmax(2)], 0)
    ids = np.where(stream.tissue_map > _MIN_TISSUE_FRACTION, cell_ids[cells], 0)
    cell_opacity = (class_map.probabilities.max(2) * _MAX_OPACITY * 255).astype(np.uint8)
    opacity = np.where(ids > 0, cell_opacity[cells], 0)
    palette = np.array([get_label_colour(i) for i in range(int(colour_ids.max()) + 1)], np.uint8)
    grey = Image.fromarray(stream.overview).convert("L").convert("RGB")
    return np.asarray(Image.composite(Image.fromarray(palette[ids]), grey, Image.fromarray(opacity))), ids
