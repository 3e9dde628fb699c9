"""Rows that are not a file's: records, data frames and Hugging Face datasets."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tunesmith import storage
from tunesmith.config import suggest
from tunesmith.data.formats.messages import holds_turns
from tunesmith.data.readers import json_files, records
from tunesmith.data.readers.json_files import JsonText, parsed
from tunesmith.data.readers.records import Hints, Notice, Passage, Record, Records, Unreadable
from tunesmith.data.readers.tables import distinct_names
from tunesmith.errors import DataError, gist

MapRecord = Callable[[Any], Any]


@dataclass(frozen=True, slots=True)
class Rows:
    """Records that can be read any number of times, and a hash of their content."""

    fingerprint: str
    size: int
    read: Callable[[], Records]
    on_ray: bool = False  # they are tokenised on the cluster that they came from
    splits: tuple[str, ...] = ()  # all those that their dataset has


def holds_rows(value: object) -> bool:
    """Return whether a value is a collection of rows, rather than one row."""
    if isinstance(value, Mapping):
        return _has_splits(value)
    is_a_table = _is(value, "Dataset") or _is(value, "Table", "pyarrow")
    return isinstance(value, Iterable) or is_a_table or is_on_ray(value)


def is_on_ray(value: object) -> bool:
    return _is(value, "Dataset", "ray.data")


def is_streaming(value: object) -> bool:
    return _is(value, "IterableDataset") or _is(value, "IterableDatasetDict")


def splits_in(value: Any, hints: Hints) -> list[str]:
    """Return the names that `split` can choose between in a dataset or a dict."""
    return list(value if _has_splits(value) else json_files.splits_of(value, hints))


def of_split(value: Any, name: str, hints: Hints) -> Any:
    """Return the chosen split of a dataset that has several, or else the value itself."""
    return value[_choose_split(list(value), hints.split, name)] if _has_splits(value) else value


def rows_on_ray(dataset: Any) -> Iterator[Any]:
    """Yield a Ray dataset's rows in an order that repeats, which by default they do not."""
    from tunesmith.data.readers.columnar import rows_in

    dataset = dataset.copy(dataset, _deep_copy=True)
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    for table in dataset.iter_batches(batch_format="pyarrow"):
        yield from rows_in(table.to_batches())


def rows_of(value: Any, name: str, hints: Hints) -> Rows:
    """Return the rows of a dataset, a data frame, a table, a dict or any iterable."""
    value = of_split(value, name, hints)
    if is_on_ray(value):
        return replace(spooled(records.numbered(rows_on_ray(value))), on_ray=True)
    if _is(value, "Dataset") and value.format["type"] != "custom":
        return _of_dataset(value)
    if _is(value, "DataFrame", "pandas"):
        cells = value.astype(object).where(value.notna(), None)
        names = distinct_names([str(name) for name in value.columns])
        lines = cells.itertuples(index=False, name=None)
        value = (dict(zip(names, line, strict=True)) for line in lines)
    elif _is(value, "Table", "pyarrow"):
        from tunesmith.data.readers.columnar import rows_in

        value = rows_in(value.to_batches())
    elif isinstance(value, Mapping):
        value = json_files.rows_of(value, hints)
    elif not isinstance(value, Iterable):
        raise DataError(
            f"The data is of the type {type(value).__name__}.",
            "Give a file's name, records, a data frame or a dataset.",
        )
    return spooled(records.numbered(value))


def load_dataset(name: str, hints: Hints) -> Rows:
    """Return the rows of a dataset on the Hub, or of a folder that `datasets` wrote."""
    import datasets

    subset, split = hints.subset, hints.split
    hub_id = name.removeprefix("hf://").removeprefix("datasets/")
    with explained(hub_id):
        if not name.startswith("hf://"):
            saved = datasets.load_from_disk(name)
            return replace(rows_of(saved, name, hints), splits=tuple(splits_in(saved, hints)))
        builder = datasets.load_dataset_builder(hub_id, subset)
        known = tuple(map(str, builder.config.data_files or builder.info.splits or ["train"]))
        if split is None or split.isidentifier():  # and not a slice, as train[:100]
            split = _choose_split(list(known), split, hub_id)
        rows = _of_dataset(datasets.load_dataset(hub_id, subset, split=split))
        return replace(rows, splits=known)


def caches() -> list[Path]:
    """Return the folders of downloaded files, into which a dataset's image paths may lead."""
    if not (datasets := sys.modules.get("datasets")):
        return []
    from huggingface_hub.constants import HF_HUB_CACHE

    return [Path(HF_HUB_CACHE), Path(datasets.config.DOWNLOADED_DATASETS_PATH)]


def no_such_file(name: str) -> DataError:
    """Return the error for DATA that is not on disk, and is not surely on the Hub."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    remedy = f"Check the path; the working folder is {Path.cwd()}."
    if os.path.isdir(path.parent):  # noqa: PTH112
        guess = suggest(path.name, os.listdir(path.parent))  # noqa: PTH208
        remedy = guess if guess.startswith("Did") else remedy
    if name.count("/") == 1 and name[0].isalnum() and not path.suffix:
        remedy += f" If it is on the Hugging Face Hub, write hf://datasets/{name[:200]}"
    return DataError(f"{name[:200]}: no such file.", remedy)


def mapped(found: Records, function: MapRecord, name: str) -> Rows:
    """Return the rows that the user's `map_record` makes of these records."""
    return spooled(_mapped(found, function, name))


def spooled(found: Records) -> Rows:
    """Keep records in a temporary file, since they come only once and may not fit in memory."""
    file, hashed = tempfile.TemporaryFile(), hashlib.sha256()  # noqa: SIM115 (goes with the Rows)
    with storage.explained(tempfile.gettempdir(), "or point TMPDIR at another folder"):
        for record in found:
            line = _to_line(record)
            file.write(line)
            hashed.update(line)
        file.flush()

    def read() -> Records:
        file.seek(0)
        return map(_from_line, file)

    return Rows(hashed.hexdigest(), file.tell(), read)


def _to_line(record: Record | Notice) -> bytes:
    if isinstance(record, Notice):
        return f"{json.dumps(record)}\t\n".encode()
    problem = astuple(record.value) if isinstance(record.value, Unreadable) else None
    value = "" if problem else json.dumps(record.value, default=astuple)
    return f"{json.dumps([record.row, record.where, problem])}\t{value}\n".encode()


def _from_line(line: bytes) -> Record | Notice:
    head, _, text = line.decode().partition("\t")
    if isinstance(about := json.loads(head), str):
        return Notice(about)
    row, where, problem = about
    return Record(row, Unreadable(*problem) if problem else JsonText(text), len(text), where)


def _mapped(found: Records, function: MapRecord, name: str) -> Records:
    passages: list[str] = []
    for record in found:
        if isinstance(record, Notice):
            yield record
            continue
        value = parsed(record.value)
        if isinstance(value, Passage):  # the function gets the whole document
            passages.append(value.text)
            if not value.is_last:
                continue
            value = {"text": "".join(passages)}
        if isinstance(value, Unreadable):
            yield record._replace(value=value)
            continue
        rows = _apply(function, value, f"{name}, row {record.row}")
        for number, row in enumerate(rows, 1):
            place = f"result {number} of map_record" if len(rows) > 1 else ""
            yield record._replace(value=row, where=", ".join(filter(None, (record.where, place))))


def _apply(function: MapRecord, value: object, where: str) -> list[object]:
    """Return the rows that the function makes of one record, or one that says why it made none."""
    try:
        made = function(records.for_a_function(value))
        if isinstance(made, Iterator):
            made = list(islice(made, records.MAX_VALUES))
        made = records.as_json(made)
        rows = made if isinstance(made, list) and not _is_one_chat(made) else [made]
        rows = [row for row in rows if row is not None]
        return rows or [Unreadable("map_record left it out", is_broken=False)]
    except records.LimitError as error:
        return [Unreadable(str(error))]
    except Exception as error:
        raise DataError(
            f"{where}: map_record raised {type(error).__name__}: {gist(error)}.",
            "Mend the function. It may return None for a row that is to be left out.",
        ) from error


def _is_one_chat(items: list[object]) -> bool:
    """Return whether a list holds messages or [prompt, answer] pairs, and so is a single row."""
    is_pairs = all(isinstance(item, list) and list(map(type, item)) == [str, str] for item in items)
    return bool(items) and (is_pairs or holds_turns(items))


def _of_dataset(dataset: Any) -> Rows:
    from tunesmith.data.readers.columnar import rows_in

    def read() -> Records:
        tables = dataset.with_format("arrow").iter(256)
        return records.numbered(rows_in(b for table in tables for b in table.to_batches()))

    # `datasets` keeps this hash of the content and of each step since, for its own cache.
    return Rows(storage.digest(dataset._fingerprint, len(dataset)), dataset.data.nbytes, read)


def _choose_split(known: list[str], asked: str | None, name: str) -> str:
    wanted = asked or (known[0] if len(known) == 1 else "train")
    if wanted not in known:
        remedy = f"Name one with --split. {suggest(wanted, known)}"
        raise DataError(f"{name} has no split {wanted!r}.", remedy)
    return wanted


@contextmanager
def uncounted() -> Iterator[None]:
    """Keep `datasets` from reporting each load, even of a local file, to a counting server."""
    import datasets

    counts = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        yield
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn what `datasets` raises while loading into a DataError with a remedy."""
    import datasets

    cache = datasets.config.HF_DATASETS_CACHE
    try:
        with uncounted(), storage.explained(cache, "or point HF_HOME at another folder"):
            yield
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        said = " ".join(str(error).partition("Example of usage")[0].split()).rstrip(".")
        if "config" in said.lower():
            raise DataError(f"{name}: {said}.", "Name one with --subset.") from None
        raise DataError(
            f"{name}: no such file here, and no dataset that can be loaded ({said}).",
            "Check the spelling and the connection. For a private or gated dataset, run "
            "`hf auth login` first.",
        ) from None


def _has_splits(value: object) -> bool:
    return _is(value, "DatasetDict") or _is(value, "IterableDatasetDict")


def _is(value: object, kind: str, library: str = "datasets") -> bool:
    """Test for a library's class without importing it. If nothing has, the answer is no."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))
