"""MkDocs' hooks for `make site`: the pages keep their places in the repository."""

import json
import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOK = "docs/tour.ipynb"


def on_files(files: Files, config: Any) -> Files:
    """All of `docs/`, the pages beside it, and the source files that they link to."""
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    linked = (
        Path(os.path.normpath(page.parent / target))
        for page in pages
        for target in re.findall(r"\]\(([^)#\s]+)", page.read_text("utf-8"))
    )
    paths = {path for path in (*pages, *linked, ROOT / NOTEBOOK) if path.is_file()}
    ours = [File(str(p.relative_to(ROOT)), str(ROOT), config.site_dir, False) for p in paths]
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    return Files([*of_theme, *ours, File.generated(config, "docs/tour.md", content=_tour())])


def _tour() -> str:
    cells = json.loads((ROOT / NOTEBOOK).read_text("utf-8"))["cells"]
    forms = {"markdown": "{}", "code": "```python\n{}\n```"}
    parts = [forms[cell["cell_type"]].format("".join(cell["source"])) for cell in cells]
    return "\n\n".join([parts[0], "[Download the notebook](tour.ipynb).", *parts[1:]])
