"""`run.log`: everything that the user was told."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class RunLog(logging.Handler):
    """Holds its lines until the run has a folder."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._waiting: list[str] = []
        self._path: Path | None = None

    def write_to(self, path: Path) -> None:
        self._path = path
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._waiting.append(self.format(record) + "\n")
        self.flush()

    def flush(self) -> None:
        if self._path is None or not self._waiting:
            return
        # A full disk is reported by the next write that matters.
        with suppress(OSError), self._path.open("a", encoding="utf-8", errors="replace") as file:
            file.writelines(self._waiting)
        self._waiting.clear()


@contextmanager
def keeping() -> Iterator[RunLog]:
    logger, book = logging.getLogger("tunesmith"), RunLog()
    logger.addHandler(book)
    try:
        yield book
    except BaseException as error:
        stop = {"msg": f"Stopped: {str(error) or type(error).__name__}", "levelname": "ERROR"}
        book.emit(logging.makeLogRecord(stop))
        raise
    finally:
        logger.removeHandler(book)
