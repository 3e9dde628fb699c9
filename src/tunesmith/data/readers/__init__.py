"""Reading a file as records. Its content chooses the reader, and failing that, its extension."""

import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

from tunesmith.data.readers import csv_files, documents, json_files, json_values
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Doubt, DoubtError, Hints, Records
from tunesmith.errors import DataError

Reader = Callable[[File, Hints], Records]


def _lazy(module: str, function: str) -> Reader:
    """Return a reader whose library, which is slow to import, is imported on first use."""
    return lambda *args: getattr(import_module(f"{__name__}.{module}"), function)(*args)


_read_docx, _read_html = _lazy("markup", "read_docx"), _lazy("markup", "read_html")
_read_workbook, _read_yaml = _lazy("workbooks", "read_workbook"), _lazy("yaml_files", "read_yaml")

_ZIP = b"PK\x03\x04"
_BY_START: dict[bytes, Reader] = {
    b"PAR1\x15": _lazy("columnar", "read_parquet"),
    b"ARROW1\0": _lazy("columnar", "read_arrow"),
    b"\xff\xff\xff\xff": _lazy("columnar", "read_arrow"),
    b"\x89HDF\r\n": _lazy("shards", "read_shard"),
    b"%PDF-": documents.read_pdf,
}
_BY_SUFFIX: dict[str, Reader] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_files.read_json),
    **dict.fromkeys((".csv", ".tsv", ".tab"), csv_files.read_csv),
    **dict.fromkeys((".yaml", ".yml"), _read_yaml),
}
_NEVER_TEXT = {".arrow", ".feather", ".parquet", ".pdf", ".xlsx", ".xls", ".doc", ".docx", ".rtf"}
_HTML_SUFFIXES = {".html", ".htm", ".xhtml"}
_OPENS_A_PAGE = re.compile(r"(?is)(?>\s+|<\?xml.*?>|<!--.*?-->)*+<(!doctype\s+html|html[\s>])")
_OPENS_A_NOTEBOOK = re.compile(r'\s*\{\s*"cells"\s*:\s*\[\s*\{.*"cell_type"', re.DOTALL)

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
SHARD_SUFFIXES = {".h5", ".hdf5"}
ROW_SUFFIXES = {*_BY_SUFFIX, *SHARD_SUFFIXES, ".arrow", ".feather", ".parquet", ".xlsx"}
DOCUMENT_SUFFIXES = {".txt", ".md", ".pdf", ".docx", *_HTML_SUFFIXES}


def read_file(name: str, hints: Hints) -> Records:
    """Yield a file's records, and any notices about how it was read."""
    file = File(name, hints.encoding)
    reader = _binary_reader(file) or _text_reader(file, hints)
    for record in reader(file, hints):
        if isinstance(record, Doubt) and not hints.as_is:
            raise DoubtError(f"{name}: {record}.", "To read the file as it is, add --as-is.")
        yield record


def is_readable(file: File) -> bool:
    """Return whether a file in a folder has a reader. A zip archive needs a telling name."""
    if file.start.startswith(_ZIP):
        return file.suffix in (".xlsx", ".docx")
    return file.start.startswith(tuple(_BY_START)) or not file.is_binary


def splits_in(name: str, hints: Hints) -> list[str]:
    """Return the names that `--split` can choose between in a file."""
    file = File(name, hints.encoding)
    reader = _binary_reader(file) or _text_reader(file, hints)
    if reader is _read_yaml:
        from tunesmith.data.readers import yaml_files

        return yaml_files.splits_in(file, hints)
    return json_files.splits_in(file, hints) if reader is json_files.read_json else []


def has_subsets(name: str) -> bool:
    """Return whether `--subset` can choose a part of a file, as it does a workbook's sheet."""
    return _binary_reader(File(name)) is _read_workbook


def _binary_reader(file: File) -> Reader | None:
    if file.start.startswith(_ZIP):
        return _read_docx if _is_docx(file) else _read_workbook
    return next((read for start, read in _BY_START.items() if file.start.startswith(start)), None)


def _is_docx(file: File) -> bool:
    with file.seekable() as stream, suppress(zipfile.BadZipFile):
        if "word/document.xml" in zipfile.ZipFile(stream).namelist():
            return True
    return file.suffix == ".docx"


def _text_reader(file: File, hints: Hints) -> Reader:
    _require_text(file)
    with file.text() as text:
        start = text.read(4096)
    by_suffix = _BY_SUFFIX.get(file.suffix)
    is_notebook = file.suffix == ".ipynb" or _OPENS_A_NOTEBOOK.match(start)
    if is_notebook and not hints.is_header(["cell_type", "source"]):  # unless cells are the rows
        return documents.read_notebook
    if json_values.looks_like_json(start) and by_suffix is not _read_yaml:
        return json_files.read_json
    if by_suffix:
        return by_suffix
    if file.suffix in _HTML_SUFFIXES or _OPENS_A_PAGE.match(start):
        return _read_html
    return csv_files.read_csv if csv_files.looks_like_a_table(start, hints) else documents.read_text


def _require_text(file: File) -> None:
    if file.start.startswith(b"version https://git-lfs"):
        raise DataError(
            f"{file.name} is only a pointer to a file in Git LFS.", "Run `git lfs pull`."
        )
    if file.start.startswith(b"{\\rtf"):
        raise DataError(
            f"{file.name}: this is RTF, whose markup would be trained as text.",
            "Save it as .docx or as plain text.",
        )
    if file.suffix in IMAGE_SUFFIXES:
        raise DataError(
            f"{file.name}: this is not a text file, but an image.",
            "Name its folder, or a file of rows that has its path in an `image` column.",
        )
    if file.is_binary or (file.suffix in _NEVER_TEXT and file.start):
        why = " (it holds NUL bytes)" * file.is_binary
        raise DataError(
            f"{file.name}: this is not a text file{why}, nor xlsx, docx, Parquet, Arrow or PDF "
            "that can be read.",
            "Save it as one of those, or as CSV or JSONL in UTF-8. If it is UTF-16 with no "
            "byte-order mark, add --encoding utf-16-le, or for UTF-32, --encoding utf-32.",
        )
