"""Rendering of the HTML templates."""

from math import isfinite
from pathlib import Path
from typing import Any

from hbformer_components import __version__
from hbformer_components.files import write_atomically
from hbformer_components.labels import get_label_colour


def write_page(path: Path, template: str, **context: Any) -> None:
    """Write one self-contained page. Every value in `context` is HTML-escaped."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_format_number, colour=format_css_colour)
    page = environment.get_template(template).stream(version=__version__, **context)
    with write_atomically(path) as partial_path:
        # A file name that is not valid UTF-8 reaches Python as lone surrogates, which cannot be encoded.
        page.dump(str(partial_path), errors="replace")


def format_css_colour(label_id: int) -> str:
    """Return the colour of `label_id` as ``#rrggbb``."""
    return f"#{bytes(get_label_colour(label_id)).hex()}"


def _format_number(value: float | None, spec: str = ".3f") -> str:
    return "–" if value is None or not isfinite(value) else format(value, spec)
