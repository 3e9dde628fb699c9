"""Deciding a row's task from all of its fields, and refusing those that SFT cannot train."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from tunesmith.data.formats import metadata
from tunesmith.data.formats.content import BrokenRowError, Task
from tunesmith.data.formats.fields import Fields, flag_of, is_blank, key_of, unpacked
from tunesmith.data.readers.records import Unreadable


class Refusal(NamedTuple):
    row: str  # why one row is skipped
    file: str  # what a file of such rows holds


NOT_FOR_SFT = {
    Task.PREFERENCE: Refusal("it is a preference pair", "preference pairs, as for DPO"),
    Task.LABELLED: Refusal(
        "its answer is labelled as bad", "answers labelled as good or bad, as for KTO"
    ),
    Task.PROMPTS: Refusal(
        "it is a prompt with no answer", "prompts without answers, as for GRPO with a reward"
    ),
    Task.IMAGES: Refusal("it needs an image", "examples with images"),
    Task.AUDIO: Refusal("it needs audio", "examples with audio"),
    Task.VIDEO: Refusal("it needs a video", "examples with video"),
}

# The objective that `auto` takes for data of such a task.
OBJECTIVES = {Task.PREFERENCE: "dpo", Task.LABELLED: "kto"}

_ANSWER_WORDS = ("response", "messages", "answer", "output", "completion", "text", "conversation")
_PAIRS = {  # the better answer's field, and the worse one's
    "chosen": "rejected",
    **{f"chosen_{word}": f"rejected_{word}" for word in _ANSWER_WORDS},
    **{f"{word}_chosen": f"{word}_rejected" for word in _ANSWER_WORDS},
    "preferred_output": "non_preferred_output",
    "response_j": "response_k",
}
CHOSEN_KEYS, REJECTED_KEYS = tuple(_PAIRS), tuple(_PAIRS.values())
# Beside a prompt, these hold what a reward function checks a sampled answer against.
_REWARD_KEYS = {"reward_model", "reward", "ground_truth", "reference_answer", "verification_info"}

_MEDIA = {  # the names of its fields, and the suffixes of its files
    Task.IMAGES: ("image|img|picture|photo|screenshot", "png|jpe?g|gif|webp|bmp|tiff?"),
    Task.AUDIO: ("audio|speech_file|wav", "wav|mp3|flac|ogg|m4a"),
    Task.VIDEO: ("video", "mp4|avi|mov|mkv|webm"),
}
_MEDIA_NAME = (
    r"((input|decoded)_)?({})s?(_?(url|uri|path|file|filename|name|bytes|base64|data|\d+)s?)?"
)
_MEDIA_FILES = {
    task: re.compile(rf"\S{{1,300}}\.({suffixes})", re.IGNORECASE)
    for task, (_, suffixes) in _MEDIA.items()
}
_PLACEHOLDER = re.compile(
    r"\A<(image|audio|video)>(?! [a-z])|\n<(image|audio|video)>\s*\Z|\APicture 1: <img>"
)
_TAGGED_FILE = re.compile(r"<(img|audio|video)>[^<>\s]{0,2000}[./][^<>\s./]{1,200}</\1>")  # Qwen's

_GOOD = {"good", "up", "thumbs_up", "like", "liked", "desirable", "accepted", "chosen", "👍"}
_BAD = {"bad", "down", "thumbs_down", "dislike", "disliked", "undesirable", "rejected", "👎", "_1"}
_VERDICT = re.compile(
    r"label|kto_(tag|label)|thumbs(_up)?|(is_)?(good|desirable|correct|preferred|chosen|accepted"
    r"|approved|helpful|liked)"
)
_REVERSE_VERDICT = re.compile(r"thumbs_down|(is_)?(bad|undesirable|incorrect|rejected|disliked)")
_RATING = re.compile(r"(user_|human_)?(rating|feedback|vote|thumb|score|reward)")


class Decision(NamedTuple):
    task: Task
    key: str = ""  # the field that decided it

    def refusal(self) -> BrokenRowError:
        return BrokenRowError(f"{NOT_FOR_SFT[self.task].row} (`{self.key}`)", task=self.task)


def decide(fields: Fields, unread: Fields, usual: Task | None) -> Iterator[Decision]:
    """The tasks that a row's fields point to besides `usual`, the task of its format.

    `unread` holds the fields that the format leaves out. `usual` is None if no format matches.
    """
    yield from media_in(unread)
    if key := rejected_key(fields):
        yield Decision(Task.PREFERENCE, key)
    if usual is Task.SFT:
        yield from (Decision(Task.LABELLED, k) for k, v in unread.items() if verdict(k, v) is False)


def media_in(fields: Fields) -> Iterator[Decision]:
    """The media that a row's fields hold or refer to."""
    return (Decision(task, key) for key, value in fields.items() if (task := _media_in(key, value)))


def rejected_key(fields: Fields) -> str:
    """The field that holds the worse answer of a preference pair, or "" for any other row."""
    for key in REJECTED_KEYS:
        if key in fields:
            chosen = [fields[name] for name in CHOSEN_KEYS if not is_blank(fields.get(name))]
            if any(not isinstance(answer, bool) for answer in chosen):
                return key
            if not is_blank(fields[key]) and flag_of(fields[key]) is None:
                return key
    return ""


def verdict(key: str, value: object) -> bool | None:
    """Whether a field says that its row's answer is good or bad. Most fields say neither."""
    kind = _verdict_kind(key)
    if kind is None or not isinstance(value, str | int | float):
        return None
    if kind is _REVERSE_VERDICT:
        return None if (flag := flag_of(value)) is None else not flag
    if (word := key_of(str(value)[:20])) in _GOOD or word in _BAD:
        return word in _GOOD
    # A rating of 0 or 1 may be on any scale.
    return flag_of(value) if kind is _VERDICT or word.isalpha() else None


def is_prompt_only(fields: Fields) -> bool:
    """Whether a row of no known format is a prompt to sample answers for."""
    if not _REWARD_KEYS.isdisjoint(fields) or isinstance(unpacked(fields.get("prompt")), list):
        return True
    named = [key for key, value in fields.items() if not metadata.is_metadata(key, value)]
    return named == ["prompt"]


def media_of(kind: str) -> Task | None:
    """The medium that a part's type or a MIME type names, as `image_url` or `audio/wav` does."""
    return next((task for task in _MEDIA if task.value.removesuffix("s") in kind), None)


def placeholder_in(prompt: str) -> Decision | None:
    """The medium that a prompt marks a place for, as LLaVA's `<image>` does."""
    if "<" not in prompt:
        return None
    if (found := _TAGGED_FILE.search(prompt)) and (task := _media_named(found[1])):
        return Decision(task, f"<{found[1]}>")
    if not (found := _PLACEHOLDER.search(prompt)):
        return None
    name = found[1] or found[2] or "image"
    task = media_of(name)
    return Decision(task, f"<{name}>") if task and f"</{name}>" not in prompt else None


@lru_cache(maxsize=4096)
def _verdict_kind(key: str) -> re.Pattern[str] | None:
    return next(
        (kind for kind in (_VERDICT, _REVERSE_VERDICT, _RATING) if kind.fullmatch(key)), None
    )


@lru_cache(maxsize=4096)
def _media_named(key: str) -> Task | None:
    names = {task: _MEDIA_NAME.format(words) for task, (words, _) in _MEDIA.items()}
    return next((task for task, name in names.items() if re.fullmatch(name, key)), None)


def _media_in(key: str, value: object) -> Task | None:
    """The medium that a field holds or refers to, by the field's name or by a file's suffix."""
    named = _media_named(key)
    value = unpacked(value) if named else value
    first = next((item for item in value if item), None) if isinstance(value, list) else value
    are_samples = isinstance(value, list) and isinstance(first, list | float)  # or pixels
    if are_samples or isinstance(first, Mapping | bytes | Unreadable):
        return named
    if not isinstance(first, str) or flag_of(first) is not None or first in ("None", "null", "nan"):
        return None
    if named or (metadata.has_metadata_name(key) and key != "file_name"):  # as `datasets` names it
        return named
    return next((task for task, file in _MEDIA_FILES.items() if file.fullmatch(first)), None)
