"""From a file to its records. What it holds decides how it is read, and then its extension."""

from collections.abc import Callable
from importlib import import_module

from tunesmith.data.readers import csv_files, documents, json_files
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Hints, Notice, Records
from tunesmith.errors import DataError

Reader = Callable[[File, Hints], Records]


def _late(module: str, function: str) -> Reader:
    """Its library takes a while to import, in each process that tokenises."""
    return lambda *args: getattr(import_module(f"{__name__}.{module}"), function)(*args)


_BY_START: dict[bytes, Reader] = {
    b"PAR1\x15": _late("columnar", "read_parquet"),
    b"ARROW1\0": _late("columnar", "read_arrow"),
    b"\xff\xff\xff\xff": _late("columnar", "read_arrow"),
    b"PK\x03\x04": _late("workbooks", "read_workbook"),
    b"\x89HDF\r\n": _late("shards", "read_shard"),
    b"%PDF-": documents.read_pdf,
}
_BY_SUFFIX: dict[str, Reader] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_files.read_json),
    **dict.fromkeys((".csv", ".tsv", ".tab"), csv_files.read_csv),
    **dict.fromkeys((".yaml", ".yml"), _late("yaml_files", "read_yaml")),
}
_NEVER_TEXT = {".arrow", ".feather", ".parquet", ".pdf", ".xlsx", ".xls", ".doc", ".docx", ".rtf"}
SHARD_SUFFIXES = {".h5", ".hdf5"}
ROW_SUFFIXES = {*_BY_SUFFIX, *SHARD_SUFFIXES, ".arrow", ".feather", ".parquet", ".xlsx"}


def is_readable(file: File) -> bool:
    """A zip archive may be anything, so in a folder only its name makes it a workbook."""
    if file.start.startswith(b"PK\x03\x04"):
        return file.suffix == ".xlsx"
    return file.start.startswith(tuple(_BY_START)) or not file.is_binary


def read_file(name: str, hints: Hints) -> Records:
    file = File(name)
    for start, reader in _BY_START.items():
        if file.start.startswith(start):
            yield from reader(file, hints)
            return
    if file.start.startswith(b"version https://git-lfs"):
        raise DataError(f"{name} is only a pointer to a file in Git LFS.", "Run `git lfs pull`.")
    if file.is_binary or (file.suffix in _NEVER_TEXT and file.start):
        raise DataError(
            f"{name}: this is not a text file, nor xlsx, Parquet, Arrow or PDF that can be read.",
            "Save it as one of those, or as CSV or JSONL in UTF-8.",
        )
    if file.encoding == "cp1252":
        yield Notice("it is not UTF-8, and is read as Windows-1252")
    yield from _text_reader(file, hints)(file, hints)


def _text_reader(file: File, hints: Hints) -> Reader:
    with file.text() as text:
        start = text.read(4096)
    by_suffix = _BY_SUFFIX.get(file.suffix)
    if json_files.looks_like_json(start) and file.suffix not in (".yaml", ".yml"):
        return json_files.read_json
    if not by_suffix and csv_files.looks_like_a_table(start, hints):
        return csv_files.read_csv
    return by_suffix or documents.read_text
