"""Streams the parts of an xlsx file (ECMA-376, SpreadsheetML), within limits.

openpyxl's streaming mode leaves out merged ranges and hidden rows, cannot tell a formula with no
saved value from an empty cell, and builds a row of any size before it can be measured.
"""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from xml.etree.ElementTree import Element, SubElement
from xml.parsers import expat
from zipfile import ZipFile

from openpyxl.utils.escape import unescape

from tunesmith.data.readers import records
from tunesmith.errors import DataError

MAX_UNPACKED_BYTES = 2**31
MAX_STRINGS_BYTES = 2**29  # the shared strings, which are held in memory
MAX_INDEX_BYTES = 2**26  # the list of sheets, and the styles

_WORKBOOK = "xl/workbook.xml"
_MAX_ELEMENTS = 2**18  # in one row or string; a full row of 16,384 cells has a fifth of this
_BLOCK = 2**20


@dataclass(frozen=True, slots=True)
class Sheet:
    """A worksheet's entry in its workbook."""

    title: str
    part: str  # its path in the archive
    is_hidden: bool


class Workbook:
    """An open xlsx archive: its sheets, its shared strings and its number formats."""

    def __init__(self, archive: ZipFile, name: str) -> None:
        self.name, self._archive = name, archive
        if _WORKBOOK not in archive.namelist():
            raise DataError(
                f"{name}: a zip archive or an office file, but not an xlsx workbook.",
                "Unpack it and name the folder, or save it as xlsx, CSV, text or PDF.",
            )
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise self.past_limit("over 2 GiB unpacked")
        links = {
            link.attrib["Id"]: (
                posixpath.basename(link.attrib["Type"]),
                posixpath.normpath(posixpath.join("/xl", link.attrib["Target"])).lstrip("/"),
            )
            for link in self._index("xl/_rels/workbook.xml.rels", "Relationship")
        }
        self._parts = dict(links.values())
        self.sheets: list[Sheet] = []
        self.is_1904 = False  # whether its dates count from 1904, as on old Macs
        for element in self._index(_WORKBOOK, "workbookPr", "sheet"):
            if element.tag == "workbookPr":
                self.is_1904 = self.is_1904 or is_set(element, "date1904")
                continue
            link = next((value for key, value in element.items() if key.endswith(":id")), "")
            kind, part = links.get(link, ("", ""))
            if kind == "worksheet":
                is_hidden = element.get("state", "visible") != "visible"
                self.sheets.append(Sheet(element.attrib["name"], part, is_hidden))

    @cached_property
    def strings(self) -> list[bytes]:
        """The shared strings in UTF-8, in which they take no more memory than in the file."""
        if not (part := self._parts.get("sharedStrings")):
            return []
        if self._archive.getinfo(part).file_size > MAX_STRINGS_BYTES:
            raise self.past_limit("over 512 MiB of text")
        return [text_of(item).encode() for item in self.elements(part, "si")]

    @cached_property
    def formats(self) -> list[str | int]:
        """Each cell style's number format: its code, or the id of a built-in one."""
        codes: dict[int, str] = {}
        ids: list[int] = []
        part = self._parts.get("styles")
        for group in self._index(part, "numFmts", "cellXfs") if part else ():
            if group.tag == "numFmts":
                codes = {int(f.attrib["numFmtId"]): f.attrib["formatCode"] for f in group}
            else:
                ids = [int(style.get("numFmtId", 0)) for style in group]
        return [codes.get(id_, id_) for id_ in ids]

    def elements(self, part: str, *tags: str, where: str = "") -> Iterator[Element]:
        """Yields each element of a part that has one of these tags, and keeps nothing else."""
        collector = _Collector(tags)
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = collector.start, collector.end
        parser.CharacterDataHandler = collector.text
        parser.StartDoctypeDeclHandler = _refuse_doctype
        with self._archive.open(part) as stream:
            try:
                while block := stream.read(_BLOCK):
                    parser.Parse(block)
                    yield from collector.take()
                    if stream.tell() - parser.CurrentByteIndex > 8 * _BLOCK:
                        raise records.LimitError("an XML tag of over 8 MiB")
                parser.Parse(b"", True)
                yield from collector.take()
            except records.LimitError as error:
                row = f"row {collector.row}" if collector.row else ""
                raise self.past_limit(str(error), where, row) from None

    def past_limit(self, what: str, *places: str) -> DataError:
        return DataError(
            f"{', '.join(filter(None, [self.name, *places]))}: {what}, a workbook's limit.",
            "Take out what is not training data, or split it into several workbooks or CSV files.",
        )

    def _index(self, part: str, *tags: str) -> Iterator[Element]:
        if self._archive.getinfo(part).file_size > MAX_INDEX_BYTES:
            raise self.past_limit(f"over 64 MiB in {part}")
        return self.elements(part, *tags)


def text_of(string: Element) -> str:
    """The text of a shared or inline string: all of its runs, without phonetic guides."""
    runs = (run.findtext("t") if run.tag == "r" else run.text for run in string if run.tag != "rPh")
    return unescaped("".join(filter(None, runs)))


def unescaped(text: str) -> str:
    """Text with its _xHHHH_ escapes decoded, and LF for CRLF."""
    if "_x" in text:  # a pair of escapes may be the two halves of one character
        text = unescape(text).encode("utf-16", "surrogatepass").decode("utf-16")
    return text.replace("\r\n", "\n")


def is_set(element: Element, flag: str) -> bool:
    return element.get(flag) in ("1", "true")


def _refuse_doctype(*_: object) -> None:
    raise ValueError("it declares XML entities, which no spreadsheet does")


class _Collector:
    """Expat's handlers. They build the wanted elements, without namespaces, within limits."""

    def __init__(self, tags: tuple[str, ...]) -> None:
        self.row: str | None = None  # the number of the row that is being built
        self._tags = tags
        self._done: list[Element] = []
        self._open: list[Element] = []
        self._text: list[str] = []
        self._depth = self._elements = self._characters = 0

    def take(self) -> list[Element]:
        done, self._done = self._done, []
        return done

    def start(self, name: str, attributes: dict[str, str]) -> None:
        tag = name.rpartition(":")[2]
        self._depth += 1
        if self._depth > records.MAX_DEPTH:
            raise records.LimitError(f"XML that is nested over {records.MAX_DEPTH} levels deep")
        if self._open:
            self._elements += 1
            if self._elements > _MAX_ELEMENTS:
                raise records.LimitError(f"over {_MAX_ELEMENTS:,} XML elements in one place")
            self._open.append(SubElement(self._open[-1], tag, attributes))
            self._text.clear()
        elif tag in self._tags:
            self._open.append(Element(tag, attributes))
            self._elements = self._characters = 0
            self.row = attributes.get("r")

    def text(self, text: str) -> None:
        if self._open:
            self._characters += len(text)
            if self._characters > records.MAX_CHARACTERS:
                raise records.LimitError(f"over {records.MAX_CHARACTERS:,} characters in a row")
            self._text.append(text)

    def end(self, name: str) -> None:
        self._depth -= 1
        if self._open:
            element = self._open.pop()
            if self._text and not len(element):
                element.text = "".join(self._text)
            self._text.clear()
            if not self._open:
                self._done.append(element)
                self.row = None
