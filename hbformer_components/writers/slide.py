"""The writer of a whole slide's files."""

from collections.abc import Sequence

from hbformer_components.errors import ConfigError
from hbformer_components.labels import Labels
from hbformer_components.writers.base import ScanResult, SlideResult, Writer


class SlideWriter(Writer):
    """Writes `<name>.geojson`, `<name>_regions.csv`, `<name>_heatmap.png` and `<name>.json` for a whole slide.

    Args:
        classes: the tissue classes.
        suspicious: the names of the classes by which regions are ranked.
    """

    def __init__(self, classes: Labels, suspicious: str | Sequence[str] = ()) -> None:
        names = [suspicious] if isinstance(suspicious, str) else suspicious
        class_ids = {name: classes.find_id(str(name)) for name in names}
        if unknown := [name for name, class_id in class_ids.items() if class_id is None]:
            raise ConfigError(f"suspicious must be among {', '.join(classes.names)}, got {unknown[0]!r}.")
        self.suspicious_indices = sorted({class_id - 1 for class_id in class_ids.values() if class_id})

    def write(self, result: ScanResult) -> None:
        """Write nothing for an image that is not a whole slide."""

    def write_slide(self, result: SlideResult) -> None:
        # This module needs the `slide` extra.
        from hbformer_components.writers.slide_files import write_slide_files

        write_slide_files(result.stream, self.suspicious_indices, result.get_path)
