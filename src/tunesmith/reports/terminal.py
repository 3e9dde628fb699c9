"""Messages and progress bars on stderr, and text made safe for a terminal."""

import errno
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, TextIO

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.segment import Segment, Segments
from rich.table import Column
from rich.text import Text

from tunesmith.progress import ProgressTask
from tunesmith.reports import notebook

outcome_log = logging.getLogger("tunesmith.outcome")
"""Gets the lines that a run ends with, which hold its verdict."""

_LINE_SECONDS = 10  # between lines of progress, where there is no terminal to draw a bar on
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a terminal cannot obey them."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def one_line(text: object) -> str:
    """A name or path as printable text, with its line breaks spelled out too."""
    return printable(str(text)).replace("\n", "\\n")


def shortened(text: str, length: int = 160) -> str:
    """A prompt or a reply as one printable line of at most `length` characters."""
    line = " ".join(text.split())
    return printable(line if len(line) <= length else f"{line[: length - 3]}...")


def show(result: RenderableType, soft_wrap: bool = False) -> None:
    """Prints a result on stdout, with any control characters in its text spelled out."""
    console = Console(highlight=False)
    options = console.options
    if soft_wrap:
        options = options.update(no_wrap=True, overflow="ignore")
    pieces = [Segment(printable(text), style) for text, style, _ in console.render(result, options)]
    console.print(Segments(pieces), crop=not soft_wrap)


def clock(seconds: float) -> str:
    """A duration as `MM:SS` or `H:MM:SS`."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}".removeprefix("0:")


@contextmanager
def showing() -> Iterator[None]:
    """Shows tunesmith's log, unless the program has given that logger a handler of its own."""
    logger = logging.getLogger("tunesmith")
    if logger.handlers:
        yield
        return
    display, level, propagate = _Display(), logger.level, logger.propagate
    logger.addHandler(display)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    try:
        with outliving("stderr"):
            yield
    finally:
        logger.removeHandler(display)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def withholding_outcome() -> Iterator[None]:
    """Keeps a run's outcome out of the log, for the command line, which prints it on stdout."""
    outcome_log.disabled = True
    try:
        yield
    finally:
        outcome_log.disabled = False


@contextmanager
def outliving(name: Literal["stdout", "stderr"]) -> Iterator[None]:
    """Lets the program go on if this stream's pipe is closed, or its terminal goes away.

    The stream itself is wrapped, so that other libraries' output is covered too.
    """
    stream = getattr(sys, name)
    if stream is None:  # closed before Python started
        yield
        return
    setattr(sys, name, wrapped := _Expendable(stream))
    try:
        yield
    finally:
        setattr(sys, name, stream)
        wrapped.flush()  # or Python's own last flush would fail, and change the exit status


def discard(stream: TextIO) -> None:
    """Sends a stream's output, from now on, to the null device."""
    with open(os.devnull, "wb") as null:  # noqa: PTH123
        os.dup2(null.fileno(), stream.fileno())


class _Expendable:
    """A text stream that discards its output once nothing reads it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._unless_gone():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._unless_gone():
            self._stream.flush()

    @contextmanager
    def _unless_gone(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.EIO):
                raise
            discard(self._stream)


class _Display(logging.Handler):
    """Prints log records, and draws those that carry a task as progress bars."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, highlight=False)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=14),
            TextColumn("{task.fields[status]}", markup=False, table_column=Column()),  # it wraps
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._shown: dict[ProgressTask, TaskID] = {}
        self._inline = notebook.Bars()
        self._last_line = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == outcome_log.name and self._console.is_jupyter:
            notebook.show_outcome(record.getMessage())
        elif not isinstance(record.msg, ProgressTask):
            warning = record.levelno >= logging.WARNING
            message = ("Warning: " if warning else "") + record.getMessage()
            self._print(message, "yellow" if warning else "")
        elif self._console.is_jupyter:
            self._inline.draw(record.msg, _status(record.msg))
        elif self._console.is_interactive:
            self._draw(record.msg)
        else:
            self._write_line(record.msg)

    def _draw(self, task: ProgressTask) -> None:
        if task not in self._shown:
            self._bars.start()
            self._shown[task] = self._bars.add_task(
                printable(task.name), total=task.total, status=""
            )
        self._bars.update(self._shown[task], completed=task.done, status=_status(task))
        if task.finished:
            self._bars.remove_task(self._shown.pop(task))
            if not self._shown:
                self._bars.stop()

    def _write_line(self, task: ProgressTask) -> None:
        is_last = task.finished and task.detail and task.done == task.total
        is_due = not task.finished and time.monotonic() - self._last_line > _LINE_SECONDS
        if is_last or (is_due and task.done and task.done != task.total):
            self._print(f"{task.name} {_status(task)}")
            self._last_line = time.monotonic()

    def _print(self, message: str, style: str = "") -> None:
        self._console.print(Text(printable(message), style), soft_wrap=True)


def _status(task: ProgressTask) -> str:
    count = f"{task.done:,}" + (f"/{task.total:,}" if task.total else "")
    left = "" if task.seconds_left is None else f"{clock(task.seconds_left)} left"
    return "  ".join(filter(None, (count, task.detail, left)))
