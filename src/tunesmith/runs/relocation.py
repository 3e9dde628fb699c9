"""Following a run folder that is renamed, moved or deleted while the run goes on."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

from tunesmith import storage
from tunesmith.runs.layout import CONFIG, MARKER

log = logging.getLogger(__name__)


class FolderHandle:
    """Holds a run folder open, which lets the system say where it is now."""

    def __init__(self, path: Path) -> None:
        self._path, self._handle = path, _open(path)
        self._identity: dict[str, bytes] = {}
        self.remember()

    def remember(self) -> None:
        """Note the marker and the config, which identify the run once it has begun."""
        self._identity = {}
        with suppress(FileNotFoundError):
            self._identity = {name: (self._path / name).read_bytes() for name in (MARKER, CONFIG)}

    def path(self) -> Path:
        """Where the run is. If its folder is gone, a new one is made for what is still to come."""
        if not self._identity or (self._is_at(self._path) and (self._path / CONFIG).exists()):
            return self._path
        old, moved = self._path, self._moved_to()
        self._path = moved or self._free_name()
        self._path.mkdir(parents=True, exist_ok=True)
        for name, content in self._identity.items():
            if not (self._path / name).exists():
                storage.write_text(self._path / name, content.decode())
        if moved is None:
            self.close()
            self._handle = _open(self._path)
            log.warning(f"{old} was deleted in mid-run. The weights will be saved in {self._path}.")
        elif moved != old:
            log.warning(f"{old} was moved in mid-run. The run goes on in {moved}.")
        return self._path

    def close(self) -> None:
        if self._handle is not None:
            os.close(self._handle)

    def _is_at(self, path: Path) -> bool:
        try:
            return (path / MARKER).read_bytes() == self._identity[MARKER]
        except OSError:
            return False

    def _moved_to(self) -> Path | None:
        """The path of the open folder, or None if it has been deleted."""
        if self._handle is None:
            return self._path if self._path.is_dir() else None
        with suppress(OSError):
            if sys.platform == "darwin":
                import fcntl

                found = fcntl.fcntl(self._handle, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
                path = Path(os.fsdecode(found))
            else:
                path = Path(f"/proc/self/fd/{self._handle}").readlink()
            if os.path.samestat(path.stat(), os.fstat(self._handle)):
                return self._path if self._path.resolve() == path else path
        return None

    def _free_name(self) -> Path:
        """The old path if it is still free, or else a sibling that every worker names alike."""
        if self._is_at(self._path) or not (self._path.is_file() or storage.contents(self._path)):
            return self._path
        return self._path.with_name(f"{self._path.name}-{self._identity[MARKER].decode()[:6]}")


def _open(folder: Path) -> int | None:
    # Windows cannot open a folder, and refuses to rename one in which a file is open.
    return None if sys.platform == "win32" else os.open(folder, os.O_RDONLY)
