"""`run.log`: every message that the user was shown."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class RunLog(logging.Handler):
    """A log handler that buffers its records until the run has a folder."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._buffered: list[str] = []
        self._file: BinaryIO | None = None

    def write_to(self, path: Path) -> None:
        """Append to `path` from now on. It stays open, and so follows a folder that is renamed."""
        self.close_file()
        with suppress(OSError):
            self._file = path.open("ab", buffering=0)
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        # `tail` would obey an escape sequence, and a line at the margin would pass for a record.
        text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], self.format(record))
        self._buffered.append(text.replace("\n", "\n  ") + "\n")
        self.flush()

    def flush(self) -> None:
        if self._file is None:
            return
        text, self._buffered = "".join(self._buffered), []
        with suppress(OSError):  # a full disk is reported by the next write that matters
            self._file.write(text.encode(errors="backslashreplace"))

    def close_file(self) -> None:
        """Close the file. `close` does not: any library's `dictConfig` calls it in mid-run."""
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()


@contextmanager
def keeping() -> Iterator[RunLog]:
    """Record tunesmith's log during the block, and the error that ends it, if any."""
    logger, handler = logging.getLogger("tunesmith"), RunLog()
    logger.addHandler(handler)
    try:
        yield handler
    except BaseException as error:
        stop = {"msg": f"Stopped: {str(error) or type(error).__name__}", "levelname": "ERROR"}
        handler.emit(logging.makeLogRecord(stop))
        raise
    finally:
        logger.removeHandler(handler)
        handler.close_file()
