"""The model card of a bundle that `hbformer new` or a training run writes."""

import codecs
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hbformer_components.data.seen_cases import SEEN_CASE_KEYS
from hbformer_components.files import write_atomically

# `docs/data_license.txt` states the terms.
_OMITTED_KEYS = (*SEEN_CASE_KEYS, "terms")
_USAGE_SECTION = """\
## Use

```
hbformer segment SCAN --bundle THIS_DIRECTORY --output OUT
hbformer train --bundle THIS_DIRECTORY --data DATA
```

This is research software, not a medical device. Trained weights inherit the terms of their training data, and of any
weights that they started from. Before you share the bundle, describe that data here, and its terms in
`docs/data_license.txt`.
"""
_OUTDATED_NOTE = b"""\
> Training has replaced this bundle's weights, and `models/provenance.json` describes the new ones. Any training data
> and scores below are those of earlier weights. Update them, and remove this note.

"""


def render_model_card(settings: Mapping[str, Any], provenance: Mapping[str, Any] | None = None) -> str:
    """Return Markdown that states a bundle's settings and, if it is trained, its validation scores."""
    sections = ["# Model card\n", f"## Settings\n\n{_render_yaml_block(settings)}"]
    if provenance:
        entries = {key: value for key, value in provenance.items() if key not in _OMITTED_KEYS}
        caveat = "The validation cases selected the checkpoint, so their scores are not an independent test."
        sections.append(f"## Training\n\n{caveat}\n\n{_render_yaml_block(entries)}")
    return "\n".join([*sections, _USAGE_SECTION])


def mark_card_outdated(path: Path) -> None:
    """Prepend a note that the card describes earlier weights. Its text, which may be the user's, is kept."""
    if path.exists():
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8).removeprefix(_OUTDATED_NOTE)
        with write_atomically(path) as partial_path:
            partial_path.write_bytes(_OUTDATED_NOTE + content)


def _render_yaml_block(content: Mapping[str, Any]) -> str:
    """Return a code block with one entry per line, so that a user's text cannot become markup."""
    lines = (f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in content.items())
    return "\n".join(["```yaml", *lines, "```", ""])
