"""What a notebook shows inline: progress bars, and a run's outcome or report."""

import time
from html import escape
from importlib import import_module
from pathlib import Path
from typing import Any

from rich.console import Console

from tunesmith import storage
from tunesmith.progress import ProgressTask

_REDRAW_SECONDS = 0.5


class Bars:
    """A progress bar for each task that is under way, in one output that needs no widgets."""

    def __init__(self) -> None:
        self._shown: dict[ProgressTask, str] = {}
        self._outputs: Any = None
        self._drawn = 0.0

    def draw(self, task: ProgressTask, status: str) -> None:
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


def show_outcome(text: str) -> None:
    """Show the lines that a run ends with, in an output that `framed` can take away again."""
    display = import_module("IPython.display").display
    display({"text/plain": text}, raw=True, display_id=_output_id(text))


def framed(report: Path, outcome: str) -> str | None:
    """A run's report as HTML, kept apart from the notebook's own styles and scripts.

    It has the verdict, and so replaces the run's `outcome` if the same cell has just shown that.
    """
    if not report.exists():
        return None
    if Console().is_jupyter:
        update = import_module("IPython.display").update_display
        update({"text/plain": ""}, raw=True, display_id=_output_id(outcome))
    frame = 'title="Report" sandbox="allow-scripts" style="width: 100%; height: 720px; border: 0"'
    return f'<iframe {frame} srcdoc="{escape(report.read_text("utf-8"))}"></iframe>'


def _output_id(text: str) -> str:
    cell = import_module("IPython").get_ipython().execution_count
    return storage.digest(cell, text)
