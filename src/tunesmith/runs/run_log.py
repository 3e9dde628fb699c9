"""`run.log`: every message that the user was shown."""

import io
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
        self._buffer = io.BytesIO()
        self.file: BinaryIO = self._buffer

    def write_to(self, path: Path) -> None:
        """Append to `path` from now on. It stays open, and so follows a folder that is renamed."""
        with suppress(OSError):
            self.file = path.open("ab", buffering=0)
            self.file.write(self._buffer.getvalue())

    def emit(self, record: logging.LogRecord) -> None:
        # `tail` would obey an escape sequence, and a line at the margin would pass for a record.
        text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], self.format(record))
        indented = text.replace("\n", "\n  ") + "\n"
        with suppress(OSError):  # a full disk is reported by the next write that matters
            self.file.write(indented.encode(errors="backslashreplace"))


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
        with suppress(OSError):  # not in `close`, which a library's `dictConfig` calls in mid-run
            handler.file.close()
