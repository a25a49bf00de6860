"""The segment names of a mask, from a 3D Slicer segmentation file or from MONAI Label's datastore."""

from pathlib import Path
from typing import Any

from hbformer_components.data.masks import find_values
from hbformer_components.errors import LabelError, wrap_read_errors
from hbformer_components.files import read_json_object
from hbformer_components.io import read_mask
from hbformer_components.io.itk_formats import read_segment_names

DATASTORE_FILE_NAME = "datastore_v2.json"


def read_value_names(mask_path: Path) -> dict[int, str]:
    """Return the segment name of each value of a mask, or `{}` if the mask has no segment names.

    Raises:
        LabelError: if the datastore's segments can be assigned to the mask's values in more than one way.
    """
    if mask_path.suffix.lower() in (".nrrd", ".nhdr"):
        with wrap_read_errors(mask_path):
            if names := read_segment_names(mask_path):
                return names
    segments = _read_datastore_segments(mask_path)
    names_by_position = {position: segment["name"] for position, segment in enumerate(segments, 1)}
    names_by_index = {
        int(segment.get("idx", segment.get("segmentIndex", position))): segment["name"]
        for position, segment in enumerate(segments, 1)
    }
    if names_by_index == names_by_position:
        return names_by_position

    # 3D Slicer's indices count the background and scribble segments, which it omits from the mask.
    values = [value for value in find_values(read_mask(mask_path).voxels, mask_path) if value]
    candidates = [names for names in (names_by_index, names_by_position) if all(value in names for value in values)]
    if len({tuple(names[value] for value in values) for names in candidates}) != 1:
        raise LabelError(
            f"{mask_path}: the values {values} cannot be assigned to the segments {names_by_index}. Submit the mask "
            "again without scribbles."
        )
    return candidates[0]


def _read_datastore_segments(mask_path: Path) -> list[dict[str, Any]]:
    """Return the `label_info` that the datastore has for `<studies>/labels/<tag>/<mask>`."""
    datastore_path = mask_path.parent.parent.parent / DATASTORE_FILE_NAME
    if not datastore_path.is_file():
        return []
    for image in read_json_object(datastore_path).get("objects", {}).values():
        info = image.get("labels", {}).get(mask_path.parent.name, {}).get("info", {})
        if info.get("name") == mask_path.name:
            return info.get("label_info", [])
    return []
