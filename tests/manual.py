"""Access to the examples in the manual."""

import re
from pathlib import Path


def read_code_blocks(page_name, language):
    text = (Path(__file__).parents[1] / "docs" / page_name).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
