"""Passing a stream's tokenised windows to the workers, through a shelf: a folder that all can read.

Rank 0 writes a note that names the windows that it is in. The process that holds the stream keeps
those and the next on the shelf, and deletes the others. It knows nothing of checkpoints: after a
resume, the note simply asks for an earlier window.
"""

import json
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import tenacity

from tunesmith import progress, storage
from tunesmith.data import objections, validation
from tunesmith.data.batching.blocks import Blocks
from tunesmith.data.batching.ordering import Numbers, Subset, shuffled
from tunesmith.data.sources.find import Source
from tunesmith.data.sources.streams import Place, Stream, Window
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.examples import Example
from tunesmith.data.tokenize.preparing import tokenise_into
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.errors import DataError, StorageError, TunesmithError, gist
from tunesmith.remote import Remote, is_url

T = TypeVar("T")

AHEAD = 1  # windows
_OUTAGE_SECONDS = 300

_NOTE, _FAILURE, _LABEL = "wanted.json", "failure.json", "window.json"


def _pause(shelf: Remote) -> float:
    return 0.5 if is_url(shelf.url) else 0.02


def _patiently(work: Callable[[], T]) -> T:
    """Call `work`, retrying through an outage of the store of up to five minutes."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(StorageError),
        stop=tenacity.stop_after_delay(_OUTAGE_SECONDS),
        wait=tenacity.wait_fixed(1),
        reraise=True,
    )
    return retrying(work)


class Feeder:
    """Tokenises the stream's windows onto the shelf, one ahead of the workers."""

    def __init__(self, shelf: Remote, stream: Stream, encoding: Preprocessor) -> None:
        self._shelf, self._stream, self._encoding = shelf, stream, encoding
        self._losses = Counter[str]()  # since the run began or was resumed
        self._shelved: set[int] = set()
        self._coming: Iterator[Window] = iter(())
        self._next: int | None = None  # the number that `_coming` gives next

    def run(self, done: threading.Event) -> None:
        """Feed until `done` is set. A failure is left on the shelf for the workers to raise."""
        try:
            with progress.hidden():
                while not done.is_set():
                    if not _patiently(self._work):
                        done.wait(_pause(self._shelf))
        except Exception as error:  # or the workers would wait for ever
            if not isinstance(error, TunesmithError):
                error = DataError(f"{self._stream.name}: {gist(error)}.", "Fix that, and resume.")
            text = json.dumps([error.problem, error.remedy]).encode()
            _patiently(lambda: self._shelf.write(_FAILURE, text))

    def _work(self) -> bool:
        """Delete spent windows and advance by one. Returns whether a window was wanted."""
        if not (note := self._shelf.read_json(_NOTE)):
            return False
        first = Place(**note["first"])
        wanted = range(first.number, note["last"] + AHEAD + 1)
        if spent := self._shelved.difference(wanted):
            names = [name for name in self._shelf.sizes() if name.partition("-")[0].isdigit()]
            self._shelf.delete(name for name in names if int(name.partition("-")[0]) in spent)
            self._shelved -= spent
        if (missing := next((n for n in wanted if n not in self._shelved), None)) is None:
            return False
        if self._next is None or not first.number <= self._next <= missing:
            self._coming = self._stream.windows(first)
        window = next(self._coming)
        self._next = window.after.number
        if window.place.number not in self._shelved:
            self._shelve(window)
        return True

    def _shelve(self, window: Window) -> None:
        number, source = window.place.number, Source(self._stream.name, rows=window.rows)
        with tempfile.TemporaryDirectory() as scratch:
            tokens = tokenise_into(Path(scratch, "tokens"), source, self._encoding)
            folder, report = tokens.folder, tokens.files[0]
            del tokens  # Windows cannot delete a file that is mapped
            names = storage.files_under(folder)
            for name in names:
                self._shelf.put(folder / name, f"{number}-{name}")
        if number and not window.place.epoch:  # the first was described when the run began
            validation.warn(report)
        if not window.place.epoch:
            self._losses += objections.losses(report)
            objections.require_sound_stream(self._losses, report, self._encoding.options.max_broken)
        label = {"place": asdict(window.place), "after": asdict(window.after), "files": names}
        self._shelf.write(f"{number}-{_LABEL}", json.dumps(label).encode())
        self._shelved.add(number)


@dataclass(frozen=True, slots=True)
class _Open:
    place: Place
    after: Place
    examples: Subset | Blocks
    order: Numbers
    folder: tempfile.TemporaryDirectory[str]  # it goes with the window


@dataclass(slots=True)
class Windows:
    """One worker's reader of the shelf: `batch_size` examples a step, shuffled within a window."""

    shelf: Remote
    arrange: Callable[[TokenStore], Subset | Blocks]
    batch_size: int
    seed: int | None
    is_main: bool
    between: Callable[[], None]  # called while it waits, and may raise
    place: Place  # of the window in which the next step begins
    taken: int  # of that window's examples
    _open: _Open | None = None
    _last: tuple[int, list[Example]] | None = None

    def examples(self, step: int) -> list[Example]:
        """A step's examples. Steps come in order, but the last may be repeated after an OOM."""
        if self._last is None or self._last[0] != step:
            self._last = (step, self._take())
        return self._last[1]

    def bookmark(self) -> dict[str, Any]:
        """The position in the stream, for a checkpoint."""
        return {"place": asdict(self.place), "taken": self.taken}

    def _take(self) -> list[Example]:
        found: list[Example] = []
        first, window = self.place, self._open or self._fetch(self.place, self.place)
        while len(found) < self.batch_size:
            if self.taken == len(window.order):
                window, self.taken = self._fetch(first, window.after), 0
            places = window.order[self.taken :][: self.batch_size - len(found)]
            found += window.examples.take(places)
            self.taken += len(places)
        self._open, self.place = window, window.place
        return found

    def _fetch(self, first: Place, wanted: Place) -> _Open:
        return _patiently(lambda: self._wait_for(first, wanted))

    def _wait_for(self, first: Place, wanted: Place) -> _Open:
        """Wait for a window and open it. All workers are in this step, so none precedes `first`."""
        if self.is_main:
            note = {"first": asdict(first), "last": wanted.number}
            self.shelf.write(_NOTE, json.dumps(note).encode())
        while not (label := self.shelf.read_json(f"{wanted.number}-{_LABEL}")):
            if failure := self.shelf.read_json(_FAILURE):
                raise DataError(*failure)
            self.between()
            time.sleep(_pause(self.shelf))
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        for name in label["files"]:
            self.shelf.get(f"{wanted.number}-{name}", Path(folder.name, name))
        examples = self.arrange(TokenStore(Path(folder.name)))
        order = shuffled(len(examples), self.seed, wanted.number)
        return _Open(Place(**label["place"]), Place(**label["after"]), examples, order, folder)
