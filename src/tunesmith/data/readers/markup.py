"""Reading the text of web pages and Word documents. A file is one document."""

import re
import zipfile
from typing import Any

import html_text
import lxml.etree
import lxml.html
import mammoth

from tunesmith.data.readers.documents import as_document
from tunesmith.data.readers.files import File, is_our_page
from tunesmith.data.readers.records import Doubt, Hints, Records
from tunesmith.errors import DataError

MAX_TAGS = 10**6
MAX_DOCX_BYTES = 2**25  # of XML, unpacked

# What a reader does not see, and what leads to other pages.
_NOT_CONTENT = lxml.etree.XPath(
    "//head | //script | //style | //noscript | //template | //svg | //iframe | //select | //nav"
    " | //*[@hidden or @role='navigation' or @role='banner' or @role='contentinfo']"
    " | //*[contains(translate(@style, ' ', ''), 'display:none')]"
    " | //footer[not(ancestor::main or ancestor::article or ancestor::blockquote)]"
)
_NOT_IN_XML = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_CELL_SEPARATOR = " | "
_LINES = html_text.NEWLINE_TAGS | {"address", "caption", "section", "summary"}
_BLOCKS = _LINES | html_text.DOUBLE_NEWLINE_TAGS
# html_text collapses all white space, so that of <pre> passes through it as noncharacters.
_SPACES, _STAND_INS = " \t\n", "\ufdd0\ufdd1\ufdd2"
_HIDE, _RESTORE = str.maketrans(_SPACES, _STAND_INS), str.maketrans(_STAND_INS, _SPACES)


def read_html(file: File, hints: Hints) -> Records:
    """Yield the text that a web page shows."""
    if is_our_page(file.start):
        yield Doubt("it is a report that tunesmith wrote, and not data. Leave it out of DATA")
    yield from as_document([_text_of(file.whole_text("HTML"), file)])


def read_docx(file: File, hints: Hints) -> Records:
    """Yield a Word document's text, with its lists, tables, text boxes and footnotes."""
    with file.parsing() as stream:
        xml = _checked_xml(zipfile.ZipFile(stream), file)
        html = mammoth.convert_to_html(
            stream, convert_image=lambda _: [], include_embedded_style_map=False
        ).value
    if b"<m:oMath" in xml:
        yield Doubt("its equations cannot be read. To train them, write them as text or LaTeX")
    without_backlinks = re.sub(r' <a href="#(foot|end)note-ref-\d+">↑</a>', "", html)
    yield from as_document([_text_of(without_backlinks, file)])


def _checked_xml(archive: zipfile.ZipFile, file: File) -> bytes:
    """Return a document's XML parts, if they are within the limits. Pictures are never unpacked."""
    parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".rels"))]
    unpacked = sum(part.file_size for part in parts)
    file.check_limit(unpacked, MAX_DOCX_BYTES, "bytes of XML", ".docx")
    xml = b"".join(archive.open(part).read(part.file_size) for part in parts)
    file.check_limit(xml.count(b"<"), MAX_TAGS, "tags", ".docx")
    return xml


def _text_of(html: str, file: File) -> str:
    """Return a page's text as it is laid out, without scripts, styles or navigation."""
    file.check_limit(html.count("<"), MAX_TAGS, "tags", "a document")
    parser = lxml.html.HTMLParser(
        encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True
    )
    # The parser drops whatever follows these, though a browser shows it.
    html = re.sub(r"(?i)</(body|html)\s*>", "", html)
    page = lxml.etree.fromstring(html.encode(), parser)
    if page is None:
        return ""
    if parser.error_log.filter_from_fatals():  # the parser has stopped short of the end
        raise DataError(f"{file.name}: its tags are nested too deeply.", "Save it as plain text.")
    for element in _NOT_CONTENT(page):
        element.clear(keep_tail=True)
    for element in page.iter():  # lxml parses control characters, but will not store them again
        element.text = element.text and _NOT_IN_XML.sub(" ", element.text)
        element.tail = element.tail and _NOT_IN_XML.sub(" ", element.tail)
    _mark_layout(page)
    # html_text puts a space between any two elements, even within a word.
    lxml.etree.strip_tags(page, *{element.tag for element in page.iter()} - _BLOCKS)
    return html_text.etree_to_text(page, newline_tags=_LINES).translate(_RESTORE)


def _mark_layout(page: Any) -> None:
    """Write into the text what only the tags say: cells, list markers and preformatted space."""
    for row in page.iter("tr"):
        cells = list(row.iterchildren("td", "th"))
        for cell in cells:
            _inline_first_paragraph(cell)
            if cell is not cells[-1]:
                cell.tail = _CELL_SEPARATOR + (cell.tail or "")
    for items in page.iter("ol", "ul"):
        start = items.get("start", "")
        first = int(start) if re.fullmatch(r"\d{1,9}", start) else 1
        for number, item in enumerate(items.iterchildren("li"), first):
            _inline_first_paragraph(item)
            item.text = (f"{number}. " if items.tag == "ol" else "- ") + (item.text or "")
    for block in page.xpath("//pre[not(ancestor::pre)]"):
        for line_break in block.iter("br"):
            line_break.text = "\n"
        text = block.text_content().strip("\n")
        block.clear(keep_tail=True)
        block.text = text.translate(_HIDE)


def _inline_first_paragraph(element: Any) -> None:
    """Keep a cell's or an item's text on its line. Word wraps each in a paragraph."""
    if len(element) and element[0].tag == "p" and not (element.text or "").strip():
        element[0].tag = "span"
