import json
import os
import re
import shutil
import subprocess

import pytest

from hbformer_components.morphology.measurements import measure_mask
from hbformer_components.reports import SegmentEntry, render_scan, write_segment_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")]

INTERACTION_SCRIPT = """<script>
addEventListener("load", () => {
  const card = document.querySelector(".scan");
  const slider = card.querySelector("input[type=range]");
  const readState = () => ({
    slice: card.querySelector("output").value,
    images: [...card.querySelectorAll(".screen img")]
      .filter((image) => image.checkVisibility() && image.naturalWidth && image.clientHeight)
      .map((image) => image.src),
  });
  const states = { opened: readState() };
  slider.stepUp(3);
  slider.dispatchEvent(new Event("input"));
  states.slid = readState();
  card.querySelectorAll(".close-ups button")[1].click();
  states.clicked = readState();
  card.querySelector("[name=outline]").click();
  states.unchecked = readState();
  states.lastScanImages = document.querySelectorAll(".scan:last-of-type img").length;
  document.body.innerHTML = `<pre>${JSON.stringify(states)}</pre>`;
});
</script>"""


def test_slider_close_ups_and_outline_toggle(scan, mask, labels, tmp_path):
    views = render_scan(scan, mask, labels, window=(0, 200))
    entry = SegmentEntry(
        "<script>document.write('<plaintext>')</script>", measure_mask(scan, mask, labels).to_json(), views
    )
    page = tmp_path / "report.html"
    write_segment_report(page, [entry] * 30)
    page.write_text(page.read_text(encoding="utf-8") + INTERACTION_SCRIPT, encoding="utf-8")

    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [CHROMIUM, *flags, "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout

    def build_state(number, layers=("image", "outline")):
        return {"slice": str(number), "images": [getattr(views.slices[number - 1].layers, name) for name in layers]}

    assert json.loads(re.search("<pre>(.*)</pre>", dom)[1]) == {
        "opened": build_state(7),
        "slid": build_state(10),
        "clicked": build_state(14),
        "unchecked": build_state(14, ["image"]),
        "lastScanImages": 0,
    }
