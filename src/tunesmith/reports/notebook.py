"""What a notebook shows inline: progress bars, and a run's report."""

import time
from html import escape
from importlib import import_module
from pathlib import Path
from typing import Any

from tunesmith.progress import Task

_REDRAW_SECONDS = 0.5


class Bars:
    """A progress bar for each task that is under way, in one output that needs no widgets."""

    def __init__(self) -> None:
        self._shown: dict[Task, str] = {}
        self._outputs: Any = None
        self._drawn = 0.0

    def draw(self, task: Task, status: str) -> None:
        """Show the task's state, or take it away if it has finished."""
        is_new = task not in self._shown
        value = f' max="{task.total}" value="{task.done}"' if task.total else ""
        self._shown[task] = (
            f"<div>{escape(task.name)} <progress{value}></progress> {escape(status)}</div>"
        )
        if task.finished:
            del self._shown[task]
        if is_new or task.finished or time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._drawn, bars = time.monotonic(), {"text/html": "".join(self._shown.values())}
            if self._outputs:
                self._outputs.update(bars, raw=True)
            else:
                display = import_module("IPython.display").display
                self._outputs = display(bars, raw=True, display_id=True)
        if not self._shown:
            self._outputs = None  # so that the next bar comes below the messages before it


def framed(page: Path) -> str | None:
    """A page as HTML for a cell's output, kept apart from the notebook's own styles and scripts."""
    if not page.exists():
        return None
    frame = 'title="Report" sandbox="allow-scripts" style="width: 100%; height: 720px; border: 0"'
    return f'<iframe {frame} srcdoc="{escape(page.read_text("utf-8"))}"></iframe>'
