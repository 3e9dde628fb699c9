"""Reading text, Markdown, notebooks and PDF. A file is one document, however long."""

import json
import logging
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tunesmith.data.readers import json_files, records
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Doubt, Hints, LimitError, Notice, Passage, Record
from tunesmith.data.secrets.scanner import safe_cut
from tunesmith.errors import DataError, gist

MAX_PAGE_BYTES = 2**24  # of a PDF page's drawing instructions, unpacked
PASSAGE = 2**17  # characters encoded at once; `tokenizers` needs about 100 bytes for each

# No usual pre-tokenizer or merge reaches across these: a lone line end between a mark and a
# letter, or failing that, the end of a word. Text with neither is cut where it must be.
_CUTS = (re.compile(r"(?<=\S\n)(?=[^\W\d_])"), re.compile(r"(?<=[^\W_])(?=[ \n\u3002\uff0c])"))
_MOST_GROWTH = 100  # of all pages' instructions, over the PDF's size
_MOST_SCANS = 0.05  # of a PDF's pages: so few are taken for illustrations
_STAMP = 100  # characters: a scan may bear a page number, or its scanner's name
_OUTLINES = 2**14  # bytes of drawing instructions that may be text, turned into curves
_SAMPLE = 2**16  # characters that are searched for tags
_CLOSING_TAG = re.compile(r"</[\w:.-]+>")
_FEW_TAGS = 2
_MAY_HOLD_TAGS = {".md", ".markdown", ".mdx"}


def read_text(file: File, hints: Hints) -> records.Records:
    """Yield a text file as it is."""
    if file.suffix not in _MAY_HOLD_TAGS and _is_markup(file.head(_SAMPLE)):
        yield Doubt(
            "it holds XML or HTML, whose tags would be trained as text. If it is HTML, name it "
            ".html to train only its text; otherwise save its text as .txt or its rows as JSONL"
        )
    yield from as_document(file.blocks())


def read_notebook(file: File, hints: Hints) -> records.Records:
    """Yield a Jupyter notebook as one Markdown document, with its code in fences."""
    source = file.whole_text("a notebook")
    try:
        json_files.check_size(source, records.MAX_VALUES)
        cells = json.loads(source)["cells"]
        texts = [(cell["cell_type"], "".join(cell["source"]).strip("\n")) for cell in cells]
    except LimitError as error:
        raise DataError(f"{file.name}: {error}.", "Clear its outputs, and save it.") from None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise file.damaged(error) from None
    if any(cell.get("outputs") for cell in cells):
        yield Notice("the notebook's text and code are read, and its outputs are left out")
    parts = (f"```\n{text}\n```" if kind == "code" else text for kind, text in texts if text)
    yield from as_document(["\n\n".join(parts)])


def read_pdf(file: File, hints: Hints) -> records.Records:
    """Yield the text of a PDF's pages, with a blank line between them."""
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it remarks on each flaw that it mends
    with file.parsing() as stream:
        try:
            reader = pypdf.PdfReader(stream)
            _check_page_sizes(reader.pages, file)
            pages = [page.extract_text().strip() for page in reader.pages]
            scans = [n for n, text in enumerate(pages) if _is_a_scan(reader.pages[n], text)]
        except pypdf.errors.LimitReachedError as error:
            raise DataError(
                f"{file.name}: too large to read as PDF ({gist(error)}).",
                "Save its text as .txt, as `pdftotext` does.",
            ) from None
        except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
            raise DataError(
                f"{file.name} is encrypted.", "Save a copy with no password, or print it to PDF."
            ) from None
    if not any(pages):
        raise (DataError if hints.as_is else records.DoubtError)(
            f"{file.name}: no page holds text, so it may be a scan.",
            "Run it through OCR first, as with `ocrmypdf`. In a folder, --as-is passes over it.",
        )
    if scans:
        is_a_cover = scans[0] == 0 and len(pages) - len(scans) > 2
        kind = Doubt if len(scans) - is_a_cover > _MOST_SCANS * len(pages) else Notice
        yield kind(
            f"pages that are pictures, which cannot be read: {', '.join(str(n + 1) for n in scans)}"
            ". If they are scans, run it through OCR first, as with `ocrmypdf --redo-ocr`"
        )
    text = "\n\n".join(filter(None, pages))
    yield from as_document([text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")])


def as_document(blocks: Iterable[str]) -> Iterator[Record]:
    """Yield a text as one record, or as its passages if it is long."""
    stretches = passages(blocks)
    text, is_first = next(stretches, ""), True
    for following in stretches:
        yield Record(1, Passage(text, is_first, is_last=False), len(text))
        text, is_first = following, False
    yield Record(1, {"text": text} if is_first else Passage(text, False, is_last=True), len(text))


def passages(blocks: Iterable[str]) -> Iterator[str]:
    """Yield a text in stretches of up to twice `PASSAGE` characters, cut where tokens end."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > 2 * PASSAGE:
            window = (start + PASSAGE, start + 2 * PASSAGE)
            found = filter(None, (cut.search(text, *window) for cut in _CUTS))
            end = safe_cut(text, start, next((match.start() for match in found), window[0]))
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def _is_markup(start: str) -> bool:
    start = start.lstrip()
    has_tags = start.startswith("<") and len(_CLOSING_TAG.findall(start)) > _FEW_TAGS
    return has_tags or start.startswith("<?xml")


def _is_a_scan(page: Any, text: str) -> bool:
    """Return whether a page has pictures and no text, or a stamp on a picture of its own shape."""
    if len(text) > _STAMP:
        return False
    if not text:
        contents = page.get_contents()
        return bool(page.images.keys()) or (bool(contents) and len(contents.get_data()) > _OUTLINES)
    short, long = sorted(map(abs, (page.mediabox.width, page.mediabox.height)))
    objects = page["/Resources"]["/XObject"] if "/XObject" in page.get("/Resources", ()) else {}
    images = [objects[name] for name in objects if "/Width" in objects[name]]
    sizes = (sorted((image["/Width"], image["/Height"])) for image in images)
    return any(b >= long and math.isclose(a * long, b * short, rel_tol=0.1) for a, b in sizes)


def _check_page_sizes(pages: Iterable[Any], file: File) -> None:
    """Enforce the limits before any page is parsed, which takes far longer than unpacking it."""
    total, most = 0, MAX_PAGE_BYTES + _MOST_GROWTH * file.size
    for page in pages:
        contents = page.get_contents()
        size = 0 if contents is None else len(contents.get_data())
        total += size
        file.check_limit(size, MAX_PAGE_BYTES, "bytes of drawing instructions", "a page")
        file.check_limit(total, most, "bytes of drawing instructions", "a PDF of its size")
