"""The page in headless Chromium, wide and narrow."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import lm
from pages import HOSTILE, write_sweep

pytestmark = pytest.mark.peer

FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
FLAGS += ["--disable-background-networking", "--disable-component-update"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND"]
WIDTHS = [1280, 400, 360]

# The page has no script, so another one holds it in a frame of each width, and measures it.
HARNESS = """<body>{frames}<pre></pre><script>
onload = () => document.querySelector("pre").textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(frame => {{
    const page = frame.contentDocument, all = query => [...page.querySelectorAll(query)];
    const box = element => element.getBoundingClientRect();
    const shown = () => all(".by").filter(chart => box(chart).width).map(c => c.classList[2]);
    const before = shown();
    page.querySelector("[value=flops]").click();
    const inside = (a, b) => box(a).left >= box(b).left && box(a).right <= box(b).right;
    const labels = all("svg text").filter(text => box(text).width);
    return {{
      before, after: shown(), title: page.title, text: page.body.innerText,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      requests: frame.contentWindow.performance.getEntriesByType("resource").length,
      active: all("script, img, iframe, [src], [href]:not([href^='#'], [href^=data])").length,
      clipped: all(".fit").filter(table => table.scrollWidth > table.clientWidth + 1).length,
      wrapped: all("td.figure, dd").filter(cell => {{
        const range = page.createRange();
        range.selectNodeContents(cell);
        return range.getClientRects().length > 1;
      }}).length,
      labels: labels.length,
      cut: labels.filter(text => !inside(text, text.closest(".card"))).length,
      lines: all(".by-flops .line").map(line => box(line).width),
    }};
  }}));
</script>"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH: see .ci/install-chromium")
    folder = tmp_path_factory.mktemp("browser")
    variants = {name: [2.0 + place, 2.2 + place] for place, name in enumerate(HOSTILE)}
    labelled = [json.dumps({"text": f"{t} {n}", "label": t}) for t in HOSTILE for n in range(10)]
    (folder / "rows.jsonl").write_text("\n".join(labelled))
    config = lm.load_config("classify:rules", {"data.train": str(folder / "rows.jsonl")})
    lm.train(config, folder / "run")
    lm.report([write_sweep(folder / "sweep", variants), folder / "run"], folder / "page.html")
    # Without its policy, so that it is the escaping that is tested.
    page, count = re.subn("<meta http-equiv.*", "", (folder / "page.html").read_text("utf-8"))
    assert count == 1 and "Confusion matrix" in page
    frames = "".join(f'<iframe width={w} srcdoc="{html.escape(page)}"></iframe>' for w in WIDTHS)
    harness = folder / "harness.html"
    harness.write_text("<meta charset=utf-8>" + HARNESS.format(frames=frames), "utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [chromium, *FLAGS, *as_root, f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    done = subprocess.run([*command, harness.as_uri()], capture_output=True, timeout=600)
    found = re.search("<pre>(.+?)</pre>", done.stdout.decode().rpartition("</iframe>")[2])
    assert found, done.stderr
    return dict(zip(WIDTHS, json.loads(html.unescape(found[1])), strict=True))


@pytest.mark.parametrize("width", WIDTHS)
def test_it_fits_the_screen(seen, width):
    assert seen[width]["overflow"] == seen[width]["cut"] == 0 < seen[width]["labels"]
    assert seen[width]["clipped"] == seen[width]["wrapped"] == 0
    assert min(seen[width]["lines"]) > 100


@pytest.mark.parametrize("width", WIDTHS)
def test_the_switch_changes_the_axis(seen, width):
    assert seen[width]["before"] == ["by-step"] * 3
    assert seen[width]["after"] == ["by-flops"] * 3


def test_it_runs_nothing_and_asks_for_nothing(seen):
    page = seen[WIDTHS[0]]
    assert page["requests"] == page["active"] == 0
    assert page["title"].endswith("lm report")
    assert all(text in page["text"] for text in HOSTILE)
