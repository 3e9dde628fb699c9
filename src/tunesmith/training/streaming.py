"""Both ends of a stream in a run: the thread that tokenises ahead, and a worker's windows."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from tunesmith.config import DataOptions
from tunesmith.data.batching.blocks import Blocks
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.windows import Feeder, Windows
from tunesmith.data.sources.streams import Place, Stream
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.errors import StorageError
from tunesmith.remote import Remote
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.layout import WINDOWS
from tunesmith.setup.run_data import arranged, marked_as_held_out
from tunesmith.setup.run_spec import RunSpec
from tunesmith.training.signals import StopSignal
from tunesmith.training.step import TrainState

_LAST_SECONDS = 30  # for a source that has stopped answering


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
        target=Feeder(shelf, stream, preprocessor).run, args=(done,), daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_LAST_SECONDS)
        with suppress(StorageError):
            shelf.delete(shelf.sizes())


def windows_for(folder: RunFolder, spec: RunSpec, state: TrainState, stop: StopSignal) -> Windows:
    """One worker's view of the stream, from where `state` says that the next step begins."""
    settings, held_out = spec.settings, spec.held_out
    drawn = held_out.numbers[: 0 if spec.data.eval else None]  # from the stream itself
    unseen = held_out.store.column("content")[drawn]

    def arrange(tokens: TokenStore) -> Subset | Blocks:
        is_held_out = np.isin(tokens.column("content"), unseen)
        if not marked_as_held_out(spec.data.train).all():
            is_held_out |= marked_as_held_out(tokens)
        return arranged(Subset(tokens, np.flatnonzero(~is_held_out)), settings, spec.chat.tokenizer)

    start = Place(fingerprint=spec.data.train.files[0].fingerprint)
    return Windows(
        _shelf(folder, spec),
        arrange,
        settings.optimizer.batch_size,
        spec.batches.shuffle_seed,
        stop.world.is_main,
        stop.check,
        Place(**state.stream["place"]) if state.stream else start,
        state.stream["taken"] if state.stream else 0,
    )


def _shelf(folder: RunFolder, spec: RunSpec) -> Remote:
    """The folder or URL in which a stream's tokens wait for the workers."""
    has_workers = spec.settings.parallel.devices > 1 or spec.settings.parallel.ray
    root = folder.url.rstrip("/") if folder.url and has_workers else folder.path
    return Remote(f"{root}/{WINDOWS}")
