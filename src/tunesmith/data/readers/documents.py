"""Text, Markdown and PDF. A file is one document, however long."""

import logging
from collections.abc import Iterable, Iterator

from tunesmith.data.readers.cutting import passages
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import Hints, Notice, Passage, Record, Records
from tunesmith.errors import DataError

_BLOCK = 2**16


def read_text(file: File, hints: Hints) -> Records:
    with file.text() as text:
        yield from _document(iter(lambda: text.read(_BLOCK), ""))


def read_pdf(file: File, hints: Hints) -> Records:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it remarks on each flaw that it mends
    with file.seekable() as stream:
        try:
            pages = [page.extract_text().strip() for page in pypdf.PdfReader(stream).pages]
        except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
            raise DataError(
                f"{file.name} is encrypted.", "Save a copy with no password, or print it to PDF."
            ) from None
        except Exception as error:  # a damaged file can fail anywhere in the parser
            raise file.damaged(error) from None
    if not any(pages):
        raise DataError(
            f"{file.name}: no page holds text, so it may be a scan.",
            "Run it through OCR first, as with `ocrmypdf`.",
        )
    if blank := [str(number) for number, page in enumerate(pages, 1) if not page]:
        yield Notice(f"pages with no text, which may be scans: {', '.join(blank)}")
    text = "\n\n".join(filter(None, pages))
    yield from _document([text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")])


def _document(blocks: Iterable[str]) -> Iterator[Record]:
    stretches = passages(blocks)
    text, is_first = next(stretches, ""), True
    for following in stretches:
        yield Record(1, Passage(text, is_first, is_last=False), len(text))
        text, is_first = following, False
    yield Record(1, {"text": text} if is_first else Passage(text, False, is_last=True), len(text))
