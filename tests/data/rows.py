"""Reading a file, and saying what its records mean, in few words."""

from tunesmith.config import DataOptions
from tunesmith.data.formats.content import Document
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers import json_files, read_file
from tunesmith.data.readers.records import Notice


def read(tmp_path, content, name="data.jsonl", notices=None, **options):
    if content is not None:
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    hints = RowFormats(DataOptions.parse(options)).hints
    found = list(read_file(str(tmp_path / name), hints))
    if notices is not None:
        notices += [item for item in found if isinstance(item, Notice)]
    return [
        r._replace(value=json_files.parsed(r.value)) for r in found if not isinstance(r, Notice)
    ]


def contents(record, **options):
    return RowFormats(DataOptions.parse(options)).read(record)[1]


def meaning(record, **options):
    """A document's text, or each turn's initial, with a star if it is trained, and its text."""
    (content,) = contents(record, **options)
    if isinstance(content, Document):
        return content.text
    return [(m.role[0] + "*" * m.is_answer, m.content) for m in content.messages]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}
