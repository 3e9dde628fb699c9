"""Training on a stream, which the user's process tokenises a window of rows at a time.

The windows reach the workers through a shelf: a folder that all can read. Rank 0 writes a note
that names the windows that it is in. The feeder keeps those and the next on the shelf, and deletes
the others. The feeder knows nothing of checkpoints: after a resume, the note asks for an earlier
window.
"""

import json
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tenacity

from tunesmith import progress, storage
from tunesmith.config import DataOptions
from tunesmith.data import objections, validation
from tunesmith.data.batching.blocks import Blocks
from tunesmith.data.batching.ordering import Numbers, Subset, shuffled
from tunesmith.data.sources.source import Source
from tunesmith.data.sources.streams import Place, Stream, Window
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.examples import Example
from tunesmith.data.tokenize.preparing import tokenise_into
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.errors import DataError, StorageError, TunesmithError, gist
from tunesmith.remote import Remote, is_url
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.layout import WINDOWS
from tunesmith.setup.run_data import arranged, marked_as_held_out
from tunesmith.setup.run_spec import RunSpec
from tunesmith.training.signals import StopSignal
from tunesmith.training.step import TrainState

_AHEAD = 1  # windows
_LAST_SECONDS = 30  # for a source that has stopped answering
_NOTE, _FAILURE, _LABEL = "wanted.json", "failure.json", "window.json"

_through_outages = tenacity.retry(
    retry=tenacity.retry_if_exception_type(StorageError),
    stop=tenacity.stop_after_delay(300),
    wait=tenacity.wait_fixed(1),
    reraise=True,
)


@contextmanager
def feeding(folder: RunFolder, spec: RunSpec, stream: Stream | None) -> Iterator[None]:
    """Tokenise the stream ahead of the workers, in a thread, for as long as the block lasts."""
    if stream is None:
        yield
        return
    shelf, settings, done = _shelf(folder, spec), spec.settings, threading.Event()
    shelf.delete(shelf.sizes())
    options = DataOptions.parse(settings.select(DataOptions).flat())
    preprocessor = Preprocessor(spec.chat, settings.data.max_length, options).on(
        settings.data.template_date
    )
    thread = threading.Thread(
        target=_Feeder(shelf, stream, preprocessor).run, args=(done,), daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_LAST_SECONDS)
        with suppress(StorageError):
            shelf.delete(shelf.sizes())


class _Feeder:
    """Tokenises the stream's windows onto the shelf, one ahead of the workers."""

    def __init__(self, shelf: Remote, stream: Stream, rules: Preprocessor) -> None:
        self._shelf, self._stream, self._rules = shelf, stream, rules
        self._losses = Counter[str]()  # since the run began or was resumed
        self._shelved: set[int] = set()
        self._coming: Iterator[Window] = iter(())
        self._next: int | None = None  # the number that `_coming` gives next

    def run(self, done: threading.Event) -> None:
        """Feed until `done` is set. A failure is left on the shelf for the workers to raise."""
        try:
            with progress.hidden():
                while not done.is_set():
                    if not self._work():
                        done.wait(_pause(self._shelf))
        except Exception as error:  # or the workers would wait for ever
            if not isinstance(error, TunesmithError):
                error = DataError(f"{self._stream.name}: {gist(error)}.", "Fix that, and resume.")
            text = json.dumps([error.problem, error.remedy]).encode()
            _through_outages(self._shelf.write)(_FAILURE, text)

    @_through_outages
    def _work(self) -> bool:
        """Delete spent windows and advance by one. Returns whether a window was wanted."""
        if not (note := self._shelf.read_json(_NOTE)):
            return False
        first = Place(**note["first"])
        wanted = range(first.number, note["last"] + _AHEAD + 1)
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
            tokens = tokenise_into(Path(scratch, "tokens"), source, self._rules)
            folder, report = tokens.folder, tokens.files[0]
            del tokens  # Windows cannot delete a file that is mapped
            names = storage.files_under(folder)
            for name in names:
                self._shelf.put(folder / name, f"{number}-{name}")
        if number and not window.place.epoch:  # the first was described when the run began
            validation.warn(report)
        if not window.place.epoch:
            self._losses += objections.losses(report)
            objections.require_sound_stream(self._losses, report, self._rules.options.max_broken)
        label = {"place": asdict(window.place), "after": asdict(window.after), "files": names}
        self._shelf.write(f"{number}-{_LABEL}", json.dumps(label).encode())
        self._shelved.add(number)


class _OpenWindow(NamedTuple):
    place: Place
    after: Place
    examples: Subset | Blocks
    order: Numbers
    folder: tempfile.TemporaryDirectory[str]  # it is deleted with the window


class Windows:
    """One worker's reader of the shelf. Examples are shuffled within each window."""

    def __init__(
        self, folder: RunFolder, spec: RunSpec, state: TrainState, stop: StopSignal
    ) -> None:
        self._shelf, self._spec, self._stop = _shelf(folder, spec), spec, stop
        start = Place(fingerprint=spec.data.train.files[0].fingerprint)
        # The window in which the next step begins, and how many of its examples are used.
        self._place = Place(**state.stream["place"]) if state.stream else start
        self._taken: int = state.stream["taken"] if state.stream else 0
        self._window: _OpenWindow | None = None
        self._last: tuple[int, list[Example]] | None = None

    def examples(self, step: int) -> list[Example]:
        """A step's examples. Steps come in order, but the last may be repeated after an OOM."""
        if self._last is None or self._last[0] != step:
            self._last = (step, self._take(self._spec.settings.optimizer.batch_size))
        return self._last[1]

    def bookmark(self) -> dict[str, Any]:
        """The position in the stream, for a checkpoint."""
        return {"place": asdict(self._place), "taken": self._taken}

    def _take(self, count: int) -> list[Example]:
        found: list[Example] = []
        window = self._window or self._open(self._place)
        while len(found) < count:
            if self._taken == len(window.order):
                window, self._taken = self._open(window.after), 0
            places = window.order[self._taken :][: count - len(found)]
            found += window.examples.take(places)
            self._taken += len(places)
        self._window, self._place = window, window.place
        return found

    @_through_outages
    def _open(self, wanted: Place) -> _OpenWindow:
        """Wait for a window. All workers are in this step, so none needs one before `_place`."""
        if self._stop.world.is_main:
            note = {"first": asdict(self._place), "last": wanted.number}
            self._shelf.write(_NOTE, json.dumps(note).encode())
        while not (label := self._shelf.read_json(f"{wanted.number}-{_LABEL}")):
            if failure := self._shelf.read_json(_FAILURE):
                raise DataError(*failure)
            self._stop.check()
            time.sleep(_pause(self._shelf))
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        for name in label["files"]:
            self._shelf.get(f"{wanted.number}-{name}", Path(folder.name, name))
        examples = self._to_train(TokenStore(Path(folder.name)))
        order = shuffled(len(examples), self._spec.batches.shuffle_seed, wanted.number)
        return _OpenWindow(
            Place(**label["place"]), Place(**label["after"]), examples, order, folder
        )

    def _to_train(self, tokens: TokenStore) -> Subset | Blocks:
        """A window's examples, without those that the run holds out."""
        spec = self._spec
        drawn = spec.held_out.numbers[: 0 if spec.data.eval else None]  # from the stream itself
        is_held_out = np.isin(
            tokens.column("content"), spec.held_out.store.column("content")[drawn]
        )
        if not marked_as_held_out(spec.data.train).all():
            is_held_out |= marked_as_held_out(tokens)
        kept = Subset(tokens, np.flatnonzero(~is_held_out))
        return arranged(kept, spec.settings, spec.chat.tokenizer)


def _shelf(folder: RunFolder, spec: RunSpec) -> Remote:
    """The folder or URL in which a stream's tokens wait for the workers."""
    has_workers = spec.settings.parallel.devices > 1 or spec.settings.parallel.ray
    root = folder.url.rstrip("/") if folder.url and has_workers else folder.path
    return Remote(f"{root}/{WINDOWS}")


def _pause(shelf: Remote) -> float:
    """The seconds between two looks at the shelf."""
    return 0.5 if is_url(shelf.url) else 0.02
