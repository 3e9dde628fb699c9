"""Reading a file as records. Its content chooses the reader, and failing that, its extension.

To add a file format, see docs/internals/architecture.md#a-file-format.
"""

import pkgutil
import re
import zipfile
from contextlib import suppress
from typing import NamedTuple

from tunesmith.data.readers import csv_files, json_files
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Doubt, DoubtError, Hints, Records
from tunesmith.errors import DataError


class FileFormat(NamedTuple):
    reader: str  # "module:function" in this package, which is imported on first use
    suffixes: tuple[str, ...]
    first_bytes: tuple[bytes, ...] = ()  # of a binary format, which is known only by these
    holds_rows: bool = True  # False if a file is one document


_ZIP = b"PK\x03\x04"
_ARROW = (b"ARROW1\0", b"\xff\xff\xff\xff")  # a file, and a stream
FORMATS = {
    "JSON": FileFormat("json_files:read_json", (".json", ".jsonl", ".ndjson")),
    "CSV": FileFormat("csv_files:read_csv", (".csv", ".tsv", ".tab")),
    "YAML": FileFormat("yaml_files:read_yaml", (".yaml", ".yml")),
    "xlsx": FileFormat("workbooks:read_workbook", (".xlsx",), (_ZIP,)),
    "Parquet": FileFormat("columnar:read_columns", (".parquet",), (b"PAR1\x15",)),
    "Arrow": FileFormat("columnar:read_columns", (".arrow", ".feather"), _ARROW),
    "HDF5": FileFormat("shards:read_shard", (".h5", ".hdf5"), (b"\x89HDF\r\n",)),
    "PDF": FileFormat("documents:read_pdf", (".pdf",), (b"%PDF-",), holds_rows=False),
    "docx": FileFormat("markup:read_docx", (".docx",), (_ZIP,), holds_rows=False),
    "HTML": FileFormat("markup:read_html", (".html", ".htm", ".xhtml"), holds_rows=False),
    "notebook": FileFormat("documents:read_notebook", (), holds_rows=False),
    "text": FileFormat("documents:read_text", (".txt", ".md"), holds_rows=False),
}

_BY_SUFFIX = {suffix: name for name, format_ in FORMATS.items() for suffix in format_.suffixes}
ROW_SUFFIXES = {suffix for suffix, name in _BY_SUFFIX.items() if FORMATS[name].holds_rows}
DOCUMENT_SUFFIXES = _BY_SUFFIX.keys() - ROW_SUFFIXES
IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}

_OPENS_A_PAGE = re.compile(r"(?is)(?>\s+|<\?xml.*?>|<!--.*?-->)*+<(!doctype\s+html|html[\s>])")
_OPENS_A_NOTEBOOK = re.compile(r'\s*\{\s*"cells"\s*:\s*\[\s*\{.*"cell_type"', re.DOTALL)


def read_file(name: str, hints: Hints) -> Records:
    """Yield a file's records, and any notices about how it was read."""
    file = File(name, hints.encoding)
    format_ = FORMATS[binary_format(file) or _text_format(file, hints)]
    for record in pkgutil.resolve_name(f"{__name__}.{format_.reader}")(file, hints):
        if isinstance(record, Doubt) and not hints.as_is:
            raise DoubtError(f"{name}: {record}.", "To read the file as it is, add --as-is.")
        yield record


def is_readable(file: File) -> bool:
    """Return whether a file in a folder has a reader. A zip archive needs a telling name."""
    if file.start.startswith(_ZIP):
        return file.suffix in _BY_SUFFIX and _ZIP in FORMATS[_BY_SUFFIX[file.suffix]].first_bytes
    return file.suffix != ".rtf" and bool(binary_format(file) or not file.is_binary)


def splits_in(name: str, hints: Hints) -> list[str]:
    """Return the names that `--split` can choose between in a file."""
    file = File(name, hints.encoding)
    format_name = binary_format(file) or _text_format(file, hints)
    if format_name == "YAML":
        from tunesmith.data.readers import yaml_files

        return yaml_files.splits_in(file, hints)
    return json_files.splits_in(file, hints) if format_name == "JSON" else []


def binary_format(file: File) -> str | None:
    """Return the key in FORMATS that a file's first bytes call for, if there is one."""
    fitting = [name for name, one in FORMATS.items() if file.start.startswith(one.first_bytes)]
    if "docx" in fitting:
        with file.seekable() as stream, suppress(zipfile.BadZipFile):
            if "word/document.xml" in zipfile.ZipFile(stream).namelist():
                return "docx"
    named = _BY_SUFFIX.get(file.suffix)
    return named if named in fitting else next(iter(fitting), None)


def _text_format(file: File, hints: Hints) -> str:
    _require_text(file)
    start, named = file.head(4096), _BY_SUFFIX.get(file.suffix, "text")
    is_notebook = file.suffix == ".ipynb" or _OPENS_A_NOTEBOOK.match(start)
    if is_notebook and not hints.is_header(["cell_type", "source"]):  # unless cells are the rows
        return "notebook"
    if json_files.looks_like_json(start) and named != "YAML":
        return "JSON"
    if named != "text" and not FORMATS[named].first_bytes:
        return named
    if _OPENS_A_PAGE.match(start):
        return "HTML"
    return "CSV" if csv_files.looks_like_a_table(start, hints) else "text"


def _require_text(file: File) -> None:
    if file.start.startswith(b"version https://git-lfs"):
        raise DataError(f"{file.name} is only a pointer to Git LFS.", "Run `git lfs pull`.")
    if file.suffix in IMAGE_SUFFIXES:
        raise DataError(
            f"{file.name}: this is not a text file, but an image.",
            "Name its folder, or a file of rows that has its path in an `image` column.",
        )
    named = FORMATS[_BY_SUFFIX.get(file.suffix, "text")]
    is_rtf = file.start.startswith(b"{\\rtf")  # whose markup would be trained as text
    is_never_text = is_rtf or named.first_bytes or file.suffix in (".xls", ".doc", ".rtf")
    if file.is_binary or (is_never_text and file.start):
        why = " (it holds NUL bytes)" * file.is_binary
        raise DataError(
            f"{file.name}: this is not a text file{why}, nor xlsx, docx, Parquet, Arrow or PDF "
            "that can be read.",
            "Save it as one of those, or as CSV or JSONL in UTF-8. If it is UTF-16 with no "
            "byte-order mark, add --encoding utf-16-le, or for UTF-32, --encoding utf-32.",
        )
