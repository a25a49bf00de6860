"""The preview image of a result."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from hbformer_components.files import write_atomically
from hbformer_components.labels import get_label_colour
from hbformer_components.reports.views import ScanViews

_IMAGE_SIZE_PX = 512
_MARGIN_PX = 14
_LINE_HEIGHT_PX = 24
_SWATCH_SIZE_PX = 12
_FONT_SIZE_PX = 15


def write_preview(views: ScanViews, path: Path) -> None:
    """Write the slice `views.start` as a PNG file, with its orientation letters and a legend."""
    view = views.slices[views.start]
    image = view.layers.flatten()
    width, height = (round(length * _IMAGE_SIZE_PX / max(image.size)) for length in image.size)
    font = ImageFont.load_default(size=_FONT_SIZE_PX)
    legend_lines = list(views.legend or [(0, "Nothing found")])
    if views.slice_count > 1:
        legend_lines.append((0, f"Slice {view.slice_number} of {views.slice_count}"))
    legend_width = round(max(font.getlength(text) for _, text in legend_lines)) + _LINE_HEIGHT_PX + 2 * _MARGIN_PX
    legend_height = len(legend_lines) * _LINE_HEIGHT_PX + 2 * _MARGIN_PX

    preview = Image.new("RGB", (width + legend_width, max(height, legend_height)))
    preview.paste(image.resize((width, height)))
    draw = ImageDraw.Draw(preview)
    letter_positions = (
        (width / 2, _MARGIN_PX),
        (width - _MARGIN_PX, height / 2),
        (width / 2, height - _MARGIN_PX),
        (_MARGIN_PX, height / 2),
    )
    for letter, position in zip(views.letters or "", letter_positions, strict=False):
        draw.text(position, letter, "white", font, anchor="mm", stroke_width=2, stroke_fill="black")
    x = width + _MARGIN_PX
    for row, (label_id, text) in enumerate(legend_lines):
        y = _MARGIN_PX + row * _LINE_HEIGHT_PX + _LINE_HEIGHT_PX // 2
        swatch_box = (x, y - _SWATCH_SIZE_PX // 2, x + _SWATCH_SIZE_PX, y + _SWATCH_SIZE_PX // 2)
        draw.rectangle(swatch_box, fill=get_label_colour(label_id))
        draw.text((x + _LINE_HEIGHT_PX, y), text, "white" if label_id else "silver", font, anchor="lm")
    with write_atomically(path) as partial_path:
        preview.save(partial_path, "png", compress_level=1)
