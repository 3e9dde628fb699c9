"""Finding a row's images, in its columns and its messages, and giving each its place in a turn."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tunesmith.data.formats import tasks
from tunesmith.data.formats.content import IMAGE, BrokenRowError, Message, Task
from tunesmith.data.formats.fields import Fields, fields_of, first_of, is_blank, kind_of, unpacked
from tunesmith.data.readers.records import Unreadable
from tunesmith.vision.reading import is_embedded

MARK = "<image>"
IN_A_COLUMN = ""  # the source of an image part that only marks a place

_MARKED = re.compile(rf"\n?{MARK}\n?")  # the line break only sets it apart from the text
_LOCATOR = re.compile(r"(.*_)?(url|uri|path|file|filename|name)s?")
# Where `datasets`, OpenAI, Anthropic, Gemini and Bedrock keep the image. Its content comes first.
_SOURCE_KEYS = (
    *("bytes", "data", "base64", "image", "image_url", "url", "path", "src", "source"),
    *("inline_data", "inlinedata", "file_data", "filedata", "file_uri", "fileuri"),
)
_FORMS = "Give an image as a path, a URL, a data URL, the bytes of its file, or one of Pillow's."


def source_of(value: object, where: str) -> str:
    """The path or the URL that a value holds, however deep. Bytes have become a data URL."""
    if isinstance(value, Mapping) and value.get("type") in (None, "image", "base64", "url"):
        return source_of(first_of(fields_of(value), *_SOURCE_KEYS), where)
    if value is None or isinstance(value, str):
        return (value or IN_A_COLUMN).strip()
    if isinstance(value, Unreadable):
        raise BrokenRowError(value.reason)
    kind = "no image file" if isinstance(value, Mapping) else f"{kind_of(value)}, not an image"
    raise BrokenRowError(f"`{where}` holds {kind}", _FORMS)


def sources_of(value: object, where: str) -> list[str]:
    """The images that a field holds or lists."""
    items = listed if isinstance(listed := unpacked(value), list) else [listed]
    return [source for item in items if not is_blank(item) and (source := source_of(item, where))]


def image_keys(fields: Fields) -> list[str]:
    """The fields that hold or name an image."""
    return [found.key for found in tasks.media_in(fields) if found.task is Task.IMAGES]


def in_columns(fields: Fields) -> tuple[list[str], list[str]]:
    """The fields that hold or name a row's images, and those images in order.

    Beside the image itself, a column such as `image_url` only says where it came from.
    """
    keys = image_keys(fields)
    if rejected := next((key for key in keys if "rejected" in key), None):
        raise BrokenRowError(f"`{rejected}` gives the worse answer an image of its own")
    columns = {key: sources_of(fields[key], key) for key in keys}

    def rank(key: str) -> tuple[bool, ...]:
        is_a_name = bool(_LOCATOR.fullmatch(key))
        is_a_url = any("://" in source[:10] for source in columns[key])
        return not any(map(is_embedded, columns[key])), is_a_name, is_a_name and is_a_url

    best = min(map(rank, keys), default=None)
    return keys, [source for key in keys if rank(key) == best for source in columns[key]]


def placed(turns: list[Message], sources: Sequence[str]) -> list[Message]:
    """The turns, with a row's images at their parts or marks, or else before the question."""
    parts = [image for turn in turns for image in turn.images]
    if not sources and IN_A_COLUMN not in parts:
        return turns
    if not parts:
        turns = [_with_open_parts(turn) if turn.role == "user" else turn for turn in turns]
        parts = [image for turn in turns for image in turn.images]
    if not parts:
        first = next((n for n, turn in enumerate(turns) if turn.role == "user"), None)
        return [with_images(t, sources) if n == first else t for n, t in enumerate(turns)]
    are_all = len(sources) == len(parts)  # a part's own path is often stale beside a column
    if not are_all and len(sources) != (places := parts.count(IN_A_COLUMN)):
        raise BrokenRowError(
            f"its messages mark {places or len(parts)} images, and it has {len(sources)}",
            f"Give each image one {MARK} or one image part, or mark none of them.",
        )
    left = iter(sources)
    return [
        replace(turn, images=tuple(next(left) if are_all or not i else i for i in turn.images))
        for turn in turns
    ]


def with_images(turn: Message, sources: Sequence[str]) -> Message:
    """The turn with more images, in front of its text."""
    content = turn.content if turn.images else turn.content.replace(IMAGE, "")
    return replace(turn, content=IMAGE * len(sources) + content, images=(*sources, *turn.images))


def _with_open_parts(turn: Message) -> Message:
    content, count = _MARKED.subn(IMAGE, turn.content.replace(IMAGE, ""))
    return replace(turn, content=content, images=(IN_A_COLUMN,) * count)
