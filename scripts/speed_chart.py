"""Draws `speed.svg` from the speed table in `docs/internals/benchmarks.md`."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs" / "internals"
WIDTH, LEFT, LONGEST, LINE = 720, 180, 400, 19  # pixels
COLOURS = {"tunesmith": "#1a7f5a", "tunesmith, fp32": "#8cc7b0"}


def read_table(page: str) -> dict[str, list[tuple[str, int, str]]]:
    """For each workload: the trainers, their tokens/s, and that over the faster peer's."""
    table = page.partition("| Workload | Trainer |")[2].partition("\n\n")[0]
    workloads = {}
    for line in table.splitlines()[2:]:
        workload, trainer, speed, times, *_ = (cell.strip(" *") for cell in line.split("|")[1:])
        bars = workloads.setdefault(workload, []) if workload else [*workloads.values()][-1]
        bars.append((trainer, int(re.sub(r",| .*", "", speed)), times))
    return workloads


def draw(workloads: dict[str, list[tuple[str, int, str]]]) -> str:
    parts, y = [], 26
    parts.append(f'<text x="16" y="{y}">Tokens a second on two CPU cores, each to its scale</text>')
    for workload, bars in workloads.items():
        y += 3 * LINE // 2
        parts.append(f'<text x="16" y="{y}" font-weight="bold">{escape(workload)}</text>')
        for trainer, speed, times in bars:
            y += LINE
            length = round(LONGEST * speed / max(speed for _, speed, _ in bars))
            label = f"{speed:,} ({times} times)" if trainer in COLOURS else f"{speed:,}"
            parts += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{escape(trainer)}</text>',
                f'<rect x="{LEFT}" y="{y - 12}" width="{length}" height="15" '
                f'fill="{COLOURS.get(trainer, "#aab0b6")}"/>',
                f'<text x="{LEFT + length + 6}" y="{y}">{escape(label)}</text>',
            ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + LINE}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def source() -> str:
    return draw(read_table((DOCS / "benchmarks.md").read_text("utf-8")))
