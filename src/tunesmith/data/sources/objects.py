"""Rows that are in no file: records, data frames, and Hugging Face and Ray datasets."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunesmith import storage
from tunesmith.config import suggest
from tunesmith.data.readers import json_files, records
from tunesmith.data.readers.records import Hints, Records
from tunesmith.data.readers.tables import distinct_names
from tunesmith.data.sources.source import RowSet, Source, spooled
from tunesmith.errors import DataError


def holds_rows(value: object) -> bool:
    """Return whether a value is a collection of rows, rather than one row."""
    if isinstance(value, Mapping):
        return _has_splits(value)
    is_a_table = _is(value, "datasets.Dataset") or _is(value, "pyarrow.Table")
    return isinstance(value, Iterable) or is_a_table or is_on_ray(value)


def is_on_ray(value: object) -> bool:
    return _is(value, "ray.data.Dataset")


def is_a_stream(value: object) -> bool:
    """Return whether a value is a dataset of unknown length."""
    kinds = ("datasets.IterableDataset", "datasets.IterableDatasetDict", "ray.data.Dataset")
    return any(_is(value, kind) for kind in kinds)


def choose_split(value: Any, name: str, hints: Hints) -> tuple[Any, tuple[str, ...]]:
    """Return the chosen split of a dataset, or else the value itself, and each split's name."""
    if _has_splits(value):
        return value[_known_split(list(value), hints.split, name)], tuple(value)
    return value, tuple(json_files.splits_of(value, hints))


def source_of(value: Any, name: str, hints: Hints) -> Source:
    """Return the source for a dataset, a data frame, an Arrow table, a dict or any iterable."""
    value, splits = choose_split(value, name, hints)
    if _is(value, "datasets.Dataset") and value.format["type"] != "custom":
        return Source(name, rows=_rows_of_dataset(value), splits=splits)
    rows = spooled(records.numbered(_each_row(value, hints)), is_on_ray(value))
    return Source(name, rows=rows, splits=splits)


def rows_on_ray(dataset: Any) -> Iterator[Any]:
    """Yield a Ray dataset's rows in an order that repeats, which by default they do not."""
    dataset = dataset.copy(dataset, _deep_copy=True)
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    yield from _rows_in(dataset.iter_batches(batch_format="pyarrow"))


def _each_row(value: Any, hints: Hints) -> Iterator[Any]:
    if is_on_ray(value):
        yield from rows_on_ray(value)
    elif _is(value, "pyarrow.Table"):
        yield from _rows_in([value])
    elif _is(value, "pandas.DataFrame"):
        names = distinct_names([str(name) for name in value.columns])
        cells = value.astype(object).where(value.notna(), None)
        for line in cells.itertuples(index=False, name=None):
            yield dict(zip(names, line, strict=True))
    elif isinstance(value, Iterable):
        yield from json_files.rows_of(value, hints) if isinstance(value, Mapping) else value
    else:
        raise DataError(
            f"The data is of the type {type(value).__name__}.",
            "Give a file's name, records, a data frame or a dataset.",
        )


def load_dataset(location: str, name: str, hints: Hints) -> Source:
    """Return the source for a dataset at `hf://`, or in a folder that `datasets` wrote."""
    import datasets

    hub_id = location.removeprefix("hf://").removeprefix("datasets/")
    with explained(hub_id):
        if not location.startswith("hf://"):
            return source_of(datasets.load_from_disk(location), name, hints)
        builder, split = datasets.load_dataset_builder(hub_id, hints.subset), hints.split
        known = list(map(str, builder.config.data_files or builder.info.splits or ["train"]))
        if split is None or split.isidentifier():  # and not a slice, as train[:100]
            split = _known_split(known, split, hub_id)
        rows = _rows_of_dataset(datasets.load_dataset(hub_id, hints.subset, split=split))
        return Source(name, rows=rows, splits=tuple(known))


def caches() -> list[Path]:
    """Return the folders of downloaded files, into which a dataset's image paths may lead."""
    if not (datasets := sys.modules.get("datasets")):
        return []
    from huggingface_hub.constants import HF_HUB_CACHE

    return [Path(HF_HUB_CACHE), Path(datasets.config.DOWNLOADED_DATASETS_PATH)]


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


def _rows_in(tables: Iterable[Any]) -> Iterator[dict[str, object]]:
    from tunesmith.data.readers.columnar import rows_in  # pyarrow is slow to import

    return rows_in(batch for table in tables for batch in table.to_batches())


def _rows_of_dataset(dataset: Any) -> RowSet:
    def read() -> Records:
        return records.numbered(_rows_in(dataset.with_format("arrow").iter(256)))

    # `datasets` keeps this hash of the content and of each step since, for its own cache.
    return RowSet(storage.digest(dataset._fingerprint, len(dataset)), dataset.data.nbytes, read)


def _known_split(known: list[str], asked: str | None, name: str) -> str:
    wanted = asked or (known[0] if len(known) == 1 else "train")
    if wanted not in known:
        remedy = f"Name one with --split. {suggest(wanted, known)}"
        raise DataError(f"{name} has no split {wanted!r}.", remedy)
    return wanted


def _has_splits(value: object) -> bool:
    return _is(value, "datasets.DatasetDict") or _is(value, "datasets.IterableDatasetDict")


def _is(value: object, class_name: str) -> bool:
    """Test for a library's class without importing the library. If nothing has, it is False."""
    library, _, kind = class_name.rpartition(".")
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))
