"""Fields about a row or a turn: plain metadata, its split, training marks and judgements."""

import re
from collections.abc import Mapping
from functools import lru_cache

from tunesmith.data.formats.content import BrokenRowError, Task
from tunesmith.data.formats.fields import Fields, flag_of, key_of
from tunesmith.data.readers.records import Unreadable

_OWNERS = (
    "doc|row|user|item|task|session|conversation|chat|message|thread|ticket|customer|order|question"
    "|request|parent|example|sample|record|product"
)
_IDS = rf"\w?id|ids|u?uid|guid|({_OWNERS})id|idx|index|no|nr|number|#|hash|sha\d*|md5|slug|sku"
_ID = re.compile(rf"(.*[_.])?({_IDS})\.?|unnamed:_\d+|column_1|__index_level_\d+__|")
_ORIGIN = "source|src|origin|dataset|subset|split|dump|url|uri|link|file|filename|path|repo|license"
_TIME = "date|time|timestamp|datetime|year|created|updated?|modified|at|(schema)?version"
_AUTHOR = "author|by|name|title|model|generator|annotator|lang|language|locale|country|region|city"
_GROUP = (
    "category|categories|topic|subject|domain|tags?|type|kind|task|difficulty|level|section|group"
    "|ability"
)
_SIZE = "count|length|len|size|tokens|words|page|line|row|turns?|start|end|offset"
_FILING = (
    "reviewer|editor|owner|team|department|channel|platform|site|website|publisher|provider|project"
    "|keyword|subcategory|collection|batch|partition|fold|set|session|filepath|licence|copyright|ts"
    "|published|reviewed|added|view"
)
_REQUEST = "temperature|top_[pk]|usage|latency(_ms)?|duration(_ms)?|cost|stream|tool_choice"
_OTHER = "meta|metadata|is_classification|parallel_tool_calls|cache_control|signature|eot|ipython"
_METADATA = re.compile(
    rf"(.*[_.])?({_ORIGIN}|{_TIME}|{_AUTHOR}|{_GROUP}|{_SIZE}|{_FILING}|{_REQUEST}|{_OTHER})s?"
    r"|(n|num|source|language|meta|metadata)[_.].*|(created|updated)(at|on)|thoughtsignature"
)
_PLACES = {"paragraph", "chapter", "sentence", "step", "seed"}  # metadata only as numbers
# A URL, a date, a file's name, an email address, or a run of letters and digits such as a hash.
_REFERENCE = re.compile(
    r"\w+://\S+|\d{4}-\d\d-\d\d[\dT :.+Z-]*|\d\d?[/.]\d\d?[/.]\d{4}"
    r"|[\w./-]+\.(pdf|md|txt|html?|docx)"
    r"|[\w.+-]+@[\w-]+\.[\w.]+|(?=\S*\d)(?=\S*[A-Za-z])[\w-]{16,}",
    re.ASCII,
)
_SPLITS = frozenset(("split", "data_split", "dataset_split", "set", "partition"))
_HELD_OUT = re.compile("test(ing)?|val(id(ation)?)?|dev|eval(uation)?|holdout")
_LONGEST = 200  # characters: a longer `source` or `subject` is text, whatever its name

# The flags with which other trainers say whether a turn is trained.
_TRAIN_MARK = re.compile(
    "weight|loss|train|training|trainable|learn|label|(compute|has|use)_loss|(step_)?loss_mask"
    "|loss_weight|loss_scale|train_weight|train_on|(should|do)_train|is_trainable"
)
_IGNORE_MARK = re.compile("mask|(is_)?masked|ignore|skip|no_loss|(no|do_not)_train")

# The fields in which someone has judged an answer, and the words that they may hold.
_IS_GOOD = re.compile(
    r"label|kto_(tag|label)|thumbs(_up)?|(is_)?(good|desirable|correct|preferred|chosen|accepted"
    r"|approved|helpful|liked)"
)
_IS_BAD = re.compile(r"thumbs_down|(is_)?(bad|undesirable|incorrect|rejected|disliked)")
_RATING = re.compile(r"(user_|human_)?(rating|feedback|vote|thumb|score|reward)")
_GOOD = {"good", "up", "thumbs_up", "like", "liked", "desirable", "accepted", "chosen", "👍"}
_BAD = {"bad", "down", "thumbs_down", "dislike", "disliked", "undesirable", "rejected", "👎", "_1"}


@lru_cache(maxsize=4096)
def is_id(key: str) -> bool:
    """Whether a field is named as an identifier or a row number is."""
    return bool(_ID.fullmatch(key))


@lru_cache(maxsize=4096)
def has_metadata_name(key: str) -> bool:
    """Whether a field is named for where a row came from, when, or how it is filed."""
    return is_id(key) or bool(_METADATA.fullmatch(key))


def is_reference(value: object) -> bool:
    """Whether a value is a URL, a timestamp or an identifier."""
    return isinstance(value, str) and len(value) <= _LONGEST and bool(_REFERENCE.fullmatch(value))


def is_held_out(row: object) -> bool:
    """Whether a row says that it belongs to the test or the validation split."""
    fields = row.items() if isinstance(row, Mapping) else ()
    splits = (str(value).strip().lower() for name, value in fields if key_of(name) in _SPLITS)
    return any(map(_HELD_OUT.fullmatch, splits))


def is_metadata(key: str, value: object) -> bool:
    """Whether leaving a field out cannot change what its row means."""
    if key in _SPLITS and isinstance(value, Unreadable):
        return False  # it may say that the row is held out
    if has_metadata_name(key):
        is_prose = isinstance(value, str) and len(value) > _LONGEST and value[0] not in "{["
        return not is_prose or "://" in str(value)[:10]
    return is_reference(value) or (key in _PLACES and str(value).isdecimal())


def training_mark(key: str, value: object) -> bool | None:
    """Whether a field says to train on its turn. None if it is no mark, as a weight of 0.5 is."""
    if _TRAIN_MARK.fullmatch(key):
        return flag_of(value)
    flag = flag_of(value) if _IGNORE_MARK.fullmatch(key) else None
    return None if flag is None else not flag


def is_trained(fields: Fields) -> bool:
    """Whether no mark among these fields says to leave their text out of the loss."""
    return all(training_mark(key, value) is not False for key, value in fields.items())


def judgement(key: str, value: object) -> bool | None:
    """True if a field says that its row's answer is good, False if bad, and else None."""
    if _IS_BAD.fullmatch(key):
        flag = flag_of(value)
        return None if flag is None else not flag
    is_a_flag = _IS_GOOD.fullmatch(key)
    if not (is_a_flag or _RATING.fullmatch(key)) or not isinstance(value, str | int | float):
        return None
    word = key_of(str(value)[:20])
    if word in _GOOD or word in _BAD:
        return word in _GOOD
    return flag_of(value) if is_a_flag or word.isalpha() else None  # a rating of 1 has no scale


def refuse_bad_answer(fields: Fields, prefix: str = "") -> None:
    """Raise if a field labels the answer as bad. `prefix` goes before its name in the message."""
    for key, value in fields.items():
        if judgement(key, value) is False:
            reason = f"its answer is labelled as bad (`{prefix}{key}`)"
            raise BrokenRowError(reason, task=Task.LABELLED)
