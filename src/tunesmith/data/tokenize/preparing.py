"""Tokenising sources into a store on every core, through a cache keyed by all that affects the ids.

The workers are loky's processes. They start afresh and never import the user's script, so they are
safe beside torch's threads, and a script needs no `if __name__ == "__main__"`.
"""

import copy
import datetime
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import accumulate, chain, groupby, islice
from pathlib import Path
from typing import Any

import loky
import psutil
from filelock import FileLock

from tunesmith import progress, storage
from tunesmith.data import objections, store
from tunesmith.data.chat import images
from tunesmith.data.readers.files import suffix_of
from tunesmith.data.readers.records import Notice, Passage
from tunesmith.data.sources.source import Source
from tunesmith.data.store import StoredRow, StoreWriter, TokenStore
from tunesmith.data.tally import FileReport, count
from tunesmith.data.tokenize import encoder
from tunesmith.data.tokenize.encoder import Chunk, EncodedChunk, PassageIds
from tunesmith.data.tokenize.examples import Splitter
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.errors import DataError
from tunesmith.vision.pictures import Picture

Encode = Callable[[Chunk], EncodedChunk]

CHUNK_CHARACTERS = 2**17

_CACHE_DAYS = 30
_ROW_COST = 200  # characters that take as long as any row does
_ROWS_WITH_IMAGES = 32  # in a chunk, which holds their files
_MEGABYTE = 10**6
_CHUNKS_FOR_A_WORKER = 12  # fewer do not repay its start
_AHEAD = 3  # chunks in flight for each worker
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}

_encode: Encode  # in a worker


def prepare(sources: list[Source], rules: Preprocessor) -> TokenStore:
    """Return the sources' tokens. A row that is left out is in its file's report, with a reason."""
    if len(sources) == 1 and sources[0].prepared:
        sources[0].prepared.verify()
        tokens = copy.copy(sources[0].prepared)
        tokens.files = _reports(sources[0])
        return tokens
    cache = storage.private_cache("tokens")
    with storage.explained(cache, "or point TUNESMITH_CACHE at another folder"):
        reports = [_reports(source) for source in sources]
        flat = [report for group in reports for report in group]
        contents: list[object] = [(suffix_of(r.name), r.fingerprint, r.is_optional) for r in flat]
        contents += [asdict(source.prepared.recipe) for source in sources if source.prepared]
        contents += [(source.heading, source.notices, source.split) for source in sources]
        if rules.chat.processor:  # the same rows may name other images in another folder
            contents += [str(source.folder) for source in sources]
        if rules.chat.writes_date and not rules.options.template_date:
            key, today = storage.digest(contents), datetime.date.today().isoformat
            rules = rules.on(storage.remembered("dates", key, today))
        folder = cache / storage.digest(rules.fingerprint(), contents)
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            tokens = _cached(folder) or _build(folder, sources, reports, rules)
        storage.restrict(folder, permissions_for(sources, folder, tokens))
        _evict(cache)
    for stored, now in zip(tokens.files, flat, strict=True):  # the same content may have moved
        stored.name, stored.path = now.name, now.path
        stored.part, stored.label = now.part, now.label
    return tokens


def tokenise_into(folder: Path, source: Source, rules: Preprocessor) -> TokenStore:
    """Tokenise one source without the cache, which a stream would fill without end."""
    return _build(folder, [source], [_reports(source)], rules)


def permissions_for(sources: list[Source], copy: Path, *stores: TokenStore) -> int:
    """The widest permissions for a `copy` that quotes the sources or their stores' images."""
    pictures = [path for tokens in stores for report in tokens.files for path in report.image_files]
    return storage.permissions_of([*(s.path or s.name for s in sources), *pictures], copy)


def save(
    tokens: TokenStore, tokenizer: Tokenizer, folder: Path, overwrite: bool, allowed: int
) -> None:
    """Save prepared data with its tokenizer, which a new model may have nowhere else."""
    check_free(folder, overwrite)
    with storage.staged(folder) as staged:
        storage.restrict(staged, allowed)
        tokens.copy_to(staged)
        (staged / store.TOKENIZER).mkdir()
        tokenizer.save(staged / store.TOKENIZER, tokenizer.chat_template)
        storage.restrict(staged, allowed)


def check_free(folder: Path, overwrite: bool) -> None:
    """Raise unless `folder` is empty, or holds only prepared data that may be overwritten."""
    if folder.is_file() or storage.contents(folder) - store.FILES:
        raise DataError(
            f"{folder} is not empty, and holds more than prepared data.",
            "Name a new or empty folder with -o.",
        )
    if storage.contents(folder) and not overwrite:
        raise DataError(
            f"{folder} holds prepared data already.",
            "Name another folder with -o, or replace it with --overwrite.",
        )


def _reports(source: Source) -> list[FileReport]:
    if source.prepared:  # it stands on its own, whatever has become of its files
        reports = [replace(r, path=None, image_files={}) for r in source.prepared.files]
        reports[0].notices = [*source.notices, *reports[0].notices]
    else:
        report = FileReport(name=source.name, path=source.path, fingerprint=source.fingerprint())
        reports = [replace(report, is_optional=source.is_optional)]
    return [replace(report, part=source.part, label=source.label) for report in reports]


def _cached(folder: Path) -> TokenStore | None:
    try:
        tokens = TokenStore(folder)
        tokens.verify()
    except DataError:
        return None
    files = (pair for report in tokens.files for pair in report.image_files.items())
    if any(images.fingerprint(path) != was for path, was in files):
        return None
    if tokens.recipe.options.get("fetch_images") and any(r.broken for r in tokens.files):
        return None  # a download may work this time
    folder.touch()
    return tokens


def _build(
    folder: Path, sources: list[Source], reports: list[list[FileReport]], rules: Preprocessor
) -> TokenStore:
    """Write a store. Neighbouring files are tokenised together, and prepared data is copied."""
    flat = [report for group in reports for report in group]
    numbered = zip(accumulate(map(len, reports), initial=0), sources, strict=False)
    with storage.staged(folder) as staged:
        writer = StoreWriter(staged, has_extras=rules.traits.has_teacher)
        for prepared, run in groupby(numbered, lambda pair: pair[1].prepared):
            if prepared is None:
                _tokenise(dict(run), flat, rules, writer)
                continue
            for first_report, _ in run:
                for block in prepared.blocks():
                    block.examples["file"] += first_report
                    writer.add(block)
            for picture, length in prepared.pictures:
                writer.add_picture(picture, length)
        writer.finish(flat, rules.fitted_to(flat).recipe)
    return TokenStore(folder)


def _tokenise(
    sources: dict[int, Source], reports: list[FileReport], rules: Preprocessor, writer: StoreWriter
) -> None:
    """Tokenise sources, each under the number of its report."""
    folders = {n: source.folder for n, source in sources.items() if rules.chat.processor}
    encode = partial(encoder.encode_chunk, rules, folders)
    on_ray = any(source.rows and source.rows.on_ray for source in sources.values())
    run = _on_ray if on_ray else _on_every_core
    total = sum(source.size for source in sources.values()) // _MEGABYTE
    size = rows = 0
    with (
        progress.task("Tokenising, in MB", total or None) as task,
        closing(run(encode, _chunks(sources, reports, rules))) as results,
    ):
        for tokens, tallies, characters, pictures in results:
            for number, tally in tallies.items():
                reports[number].add(tally)
                objections.give_up_early(reports[number])
                rows += tally.read
            if isinstance(tokens, PassageIds):
                if tokens.is_first:
                    splitter = Splitter(rules.chat.tokenizer, rules.max_length)
                pieces = list(splitter.add(tokens.ids, tokens.is_last))
                encoder.count_examples(pieces, reports[tokens.source])
                group = int(reports[tokens.source].fingerprint[:16], 16)
                tokens = store.block_of([StoredRow(pieces, tokens.source, 1, group=group)])
            writer.add(tokens)
            for record, length in pictures:
                writer.add_picture(Picture(record), length)
            size += characters
            if size // _MEGABYTE > total:  # the file was compressed
                task.total = None
            task.advance(size // _MEGABYTE - task.done, count(rows, "row"))


def _chunks(
    sources: dict[int, Source], reports: list[FileReport], rules: Preprocessor
) -> Iterator[Chunk]:
    """Group records into jobs for the workers. A passage of a long document is a job alone."""
    row_cost = CHUNK_CHARACTERS // _ROWS_WITH_IMAGES if rules.chat.processor else _ROW_COST
    chunk: Chunk = []
    size = 0
    for number, source in sources.items():
        for record in source.read(rules.formats.hints):
            if isinstance(record, Notice):
                reports[number].notices.append(str(record))
                continue
            is_passage = isinstance(record.value, Passage)
            if chunk and (is_passage or size >= CHUNK_CHARACTERS):
                yield chunk
                chunk, size = [], 0
            chunk.append((number, record))
            size += CHUNK_CHARACTERS if is_passage else record.size + row_cost
    if chunk:
        yield chunk


def _evict(cache: Path) -> None:
    """Remove cache entries that are long unused. Each run has its own copy of its tokens."""
    for entry in list(cache.iterdir()):
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime > _CACHE_DAYS * 86400:
                storage.remove(entry)


def _on_every_core(encode: Encode, chunks: Iterator[Chunk]) -> Generator[EncodedChunk]:
    """Encode chunks in order and in bounded memory: in workers, or here if the chunks are few."""
    first = deque(islice(chunks, _CHUNKS_FOR_A_WORKER * loky.cpu_count()))
    count = len(first) // _CHUNKS_FOR_A_WORKER
    chunks = chain((first.popleft() for _ in range(len(first))), chunks)
    if count < 2:
        yield from map(encode, chunks)
        return
    with loky.ProcessPoolExecutor(
        count, initializer=_start_worker, initargs=(encode, os.getpid()), env=_ONE_THREAD
    ) as pool:
        for future in _ahead((pool.submit(_run, one) for one in chunks), _AHEAD * count):
            yield future.result()


def _on_ray(encode: Encode, chunks: Iterator[Chunk]) -> Generator[EncodedChunk]:
    """Encode chunks as Ray tasks. They reserve no CPU, for training may hold all."""
    import ray

    task = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(lambda call, chunk: call(chunk))
    shared = ray.put(encode)
    yield from map(ray.get, _ahead((task.remote(shared, c) for c in chunks), len(ray.nodes()) + 1))


def _ahead(submitted: Iterator[Any], count: int) -> Iterator[Any]:
    """Yield the same items, with `count` of them drawn before the first is yielded."""
    pending = deque(islice(submitted, count))
    while pending:
        yield pending.popleft()
        pending.extend(islice(submitted, 1))


def _start_worker(encode: Encode, parent: int) -> None:
    global _encode
    _encode = encode
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to answer
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _run(chunk: Chunk) -> EncodedChunk:
    return _encode(chunk)


def _exit_with(parent: int) -> None:
    while psutil.pid_exists(parent):
        time.sleep(1)
    os._exit(1)
