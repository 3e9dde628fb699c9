"""Rewrites the files that are generated from the source: `python -m scripts.generate`."""

import subprocess
import sys
from pathlib import Path

from scripts import aliases_page, families_page, keywords, options_page, python_page, speed_chart

ROOT = Path(__file__).parents[1]


def _keywords() -> str:
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", "keywords.py"]
    return subprocess.check_output(command, input=keywords.source(), encoding="utf-8", cwd=ROOT)


GENERATED = {
    "src/tunesmith/config/keywords.py": _keywords,
    "docs/reference/options.md": options_page.source,
    "docs/reference/models.md": families_page.source,
    "docs/reference/python.md": python_page.source,
    "docs/guides/migrating.md": aliases_page.source,
    "docs/internals/speed.svg": speed_chart.source,
}

if __name__ == "__main__":
    for name, make in GENERATED.items():
        (ROOT / name).write_text(make(), encoding="utf-8")
