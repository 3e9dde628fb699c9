"""Telling plain metadata, which is safe to leave out, from fields that could carry meaning."""

import re
from collections.abc import Mapping
from functools import lru_cache

from tunesmith.data.formats.fields import key_of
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
_HELD_OUT = (
    "test",
    "testing",
    "validation",
    "valid",
    "val",
    "dev",
    "eval",
    "evaluation",
    "holdout",
)
_LONGEST = 200  # characters: a longer `source` or `subject` is text, whatever its name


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
    return any(
        key_of(k) in _SPLITS and str(split).strip().lower() in _HELD_OUT for k, split in fields
    )


def is_metadata(key: str, value: object) -> bool:
    """Whether leaving a field out cannot change what its row means."""
    if key in _SPLITS and isinstance(value, Unreadable):
        return False  # it may say that the row is held out
    if has_metadata_name(key):
        is_prose = isinstance(value, str) and len(value) > _LONGEST and value[0] not in "{["
        return not is_prose or "://" in str(value)[:10]
    return is_reference(value) or (key in _PLACES and str(value).isdecimal())
