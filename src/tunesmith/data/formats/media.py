"""Media in a row: images get their place in a turn, and audio and video refuse the row."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from tunesmith.data.formats import metadata
from tunesmith.data.formats.content import IMAGE, BrokenRowError, Message, Task
from tunesmith.data.formats.fields import (
    Fields,
    as_list,
    fields_of,
    first_of,
    flag_of,
    is_blank,
    unpacked,
)
from tunesmith.data.readers.records import Unreadable
from tunesmith.vision.decoding import is_embedded

MARK = "<image>"

_IN_A_COLUMN = ""  # the source of an image part that only marks a place
_NOUNS = {Task.IMAGES: "an image", Task.AUDIO: "audio", Task.VIDEO: "a video"}
# In these two patterns, the group that matches is named for the medium.
_FIELD_NAME = re.compile(
    r"(?:input_|decoded_)?(?:(?P<images>image|img|picture|photo|screenshot)"
    r"|(?P<audio>audio|speech_file|wav)|(?P<video>video))s?"
    r"(?:_?(?:url|uri|path|file|filename|name|bytes|base64|data|\d+)s?)?"
)
_FILE_NAME = re.compile(
    r"\S{1,300}\.(?:(?P<images>png|jpe?g|gif|webp|bmp|tiff?)"
    r"|(?P<audio>wav|mp3|flac|ogg|m4a)|(?P<video>mp4|avi|mov|mkv|webm))",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(
    r"\A<(image|audio|video)>(?! [a-z])|\n<(image|audio|video)>\s*\Z|\APicture 1: <img>"
)
_TAGGED_FILE = re.compile(r"<(img|audio|video)>[^<>\s]{0,2000}[./][^<>\s./]{1,200}</\1>")  # Qwen's
_MARKED = re.compile(rf"\n?{MARK}\n?")  # the line break only sets the mark apart from the text
_LOCATOR = re.compile(r"(.*_)?(url|uri|path|file|filename|name)s?")
# Where `datasets`, OpenAI, Anthropic, Gemini and Bedrock keep the image. Its content comes first.
_SOURCE_KEYS = (
    *("bytes", "data", "base64", "image", "image_url", "url", "path", "src", "source"),
    *("inline_data", "inlinedata", "file_data", "filedata", "file_uri", "fileuri"),
)


def refusal(medium: Task, where: str) -> BrokenRowError:
    """The error for a row that needs a medium which the model cannot read."""
    return BrokenRowError(f"it needs {_NOUNS[medium]} (`{where}`)", task=medium)


def refuse_media(fields: Fields, prefix: str = "") -> None:
    """Raise if a field holds or names media. `prefix` goes before its name in the message."""
    for key, value in fields.items():
        if medium := _medium_in(key, value):
            raise refusal(medium, prefix + key)


def refuse_placeholder(prompt: str) -> None:
    """Raise if a prompt marks a place for media that it lacks, as LLaVA's `<image>` does."""
    if "<" not in prompt:
        return
    if tagged := _TAGGED_FILE.search(prompt):
        raise refusal(medium_of(tagged[1]) or Task.IMAGES, f"<{tagged[1]}>")
    if found := _PLACEHOLDER.search(prompt):
        name = found[1] or found[2] or "image"
        if f"</{name}>" not in prompt:  # or it is HTML
            raise refusal(medium_of(name) or Task.IMAGES, f"<{name}>")


def medium_of(kind: str) -> Task | None:
    """The medium that a part's type or a MIME type names, as `image_url` or `audio/wav` does."""
    return next((medium for medium in _NOUNS if medium.removesuffix("s") in kind), None)


def source_of(value: object, where: str) -> str:
    """The path or the URL of an image, however deeply nested. Readers make bytes a data URL."""
    if isinstance(value, Mapping) and value.get("type") in (None, "image", "base64", "url"):
        return source_of(first_of(fields_of(value), *_SOURCE_KEYS), where)
    if value is None or isinstance(value, str):
        return (value or _IN_A_COLUMN).strip()
    if isinstance(value, Unreadable):
        raise BrokenRowError(value.reason)
    raise BrokenRowError(
        f"`{where}` holds no image file",
        "Give an image as a path, a URL, a data URL, the bytes of its file, or a Pillow image.",
    )


def sources_of(value: object, where: str) -> list[str]:
    """The images that a field holds or lists."""
    sources = (source_of(item, where) for item in as_list(unpacked(value)) if not is_blank(item))
    return [source for source in sources if source]


def image_keys(fields: Fields) -> list[str]:
    """The fields that hold or name an image."""
    return [key for key, value in fields.items() if _medium_in(key, value) is Task.IMAGES]


def in_columns(columns: Fields) -> list[str]:
    """The images in these columns. Beside the image itself, an `image_url` is only its origin."""
    ranked: dict[tuple[bool, ...], list[str]] = {}
    for key, value in columns.items():
        if "rejected" in key:
            raise BrokenRowError(f"`{key}` gives the rejected answer an image of its own")
        sources, is_a_name = sources_of(value, key), bool(_LOCATOR.fullmatch(key))
        is_a_url = any("://" in source[:10] for source in sources)
        rank = not any(map(is_embedded, sources)), is_a_name, is_a_name and is_a_url
        ranked.setdefault(rank, []).extend(sources)
    return ranked[min(ranked)] if ranked else []


def placed(turns: list[Message], sources: Sequence[str]) -> list[Message]:
    """The turns, with a row's images at their parts or marks, or else before the question."""
    if sources and not any(turn.images for turn in turns):
        turns = _with_places(turns, len(sources))
    parts = [image for turn in turns for image in turn.images]
    places = parts.count(_IN_A_COLUMN)
    if not parts or not (sources or places):
        return turns
    replaces_all = len(sources) == len(parts)  # a part's own path is often stale beside a column
    if not replaces_all and len(sources) != places:
        raise BrokenRowError(
            f"its messages mark {places or len(parts)} images, and it has {len(sources)}",
            f"Give each image one {MARK} or one image part, or mark none of them.",
        )
    left = iter(sources)
    filled = (next(left) if replaces_all or not part else part for part in parts)
    return [replace(turn, images=tuple(next(filled) for _ in turn.images)) for turn in turns]


def _with_places(turns: list[Message], images: int) -> list[Message]:
    """The turns with an empty image part at each mark, or if there is none, before the question."""
    questions = [n for n, turn in enumerate(turns) if turn.role == "user"]
    texts = {n: _MARKED.sub(IMAGE, turns[n].content.replace(IMAGE, "")) for n in questions}
    if questions and not any(IMAGE in text for text in texts.values()):
        texts[questions[0]] = IMAGE * images + texts[questions[0]]
    turns = list(turns)
    for n, text in texts.items():
        turns[n] = replace(turns[n], content=text, images=(_IN_A_COLUMN,) * text.count(IMAGE))
    return turns


@lru_cache(maxsize=4096)
def _medium_named(key: str) -> Task | None:
    found = _FIELD_NAME.fullmatch(key)
    return Task(str(found.lastgroup)) if found else None


def _medium_in(key: str, value: object) -> Task | None:
    """The medium that a field holds or refers to, by the field's name or by a file's suffix."""
    named = _medium_named(key)
    value = unpacked(value) if named else value
    first = next(filter(None, value), None) if isinstance(value, list) else value
    are_samples = isinstance(value, list) and isinstance(first, list | float)  # or pixels
    if are_samples or isinstance(first, Mapping | bytes | Unreadable):
        return named
    if not isinstance(first, str) or flag_of(first) is not None or first in ("None", "null", "nan"):
        return None
    if named or (metadata.has_metadata_name(key) and key != "file_name"):  # as `datasets` names it
        return named
    file = _FILE_NAME.fullmatch(first)
    return Task(str(file.lastgroup)) if file else None
