"""Telling plain metadata, which is safe to leave out, from fields that could carry meaning."""

import re
from functools import lru_cache

_IDS = r"\w?id|ids|u?uid|guid|(doc|row|user|item|task)id|idx|index|no|nr|number|#|hash|sha\d*|md5"
_ID = re.compile(rf"(.*[_.])?({_IDS})\.?|unnamed:_\d+|column_1|__index_level_\d+__|")
_ORIGIN = "source|src|origin|dataset|subset|split|dump|url|uri|link|file|filename|path|repo|license"
_TIME = "date|time|timestamp|datetime|year|created|updated?|modified|at|(schema)?version"
_AUTHOR = "author|by|name|title|model|generator|annotator|lang|language|locale|country|region|city"
_GROUP = (
    "category|categories|topic|subject|domain|tags?|type|kind|task|difficulty|level|section|group"
    "|ability"
)
_SIZE = "count|length|len|size|tokens|words|page|line|row|turns?|start|end|offset"
_OTHER = "meta|metadata|is_classification|parallel_tool_calls|cache_control|signature|eot|ipython"
_METADATA = re.compile(
    rf"(.*[_.])?({_ORIGIN}|{_TIME}|{_AUTHOR}|{_GROUP}|{_SIZE}|{_OTHER})s?"
    r"|(n|num|source|language|meta|metadata)[_.].*|(created|updated)(at|on)|thoughtsignature"
)
_PLACES = {"paragraph", "chapter", "sentence", "step", "seed"}  # metadata only as numbers
# A URL, a date, or a run of letters and digits such as a hash.
_REFERENCE = re.compile(
    r"\w+://\S+|\d{4}-\d\d-\d\d[\dT :.+Z-]*|(?=\S*\d)(?=\S*[A-Za-z])[\w-]{16,}", re.ASCII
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


def is_metadata(key: str, value: object) -> bool:
    """Whether leaving a field out cannot change what its row means."""
    if has_metadata_name(key):
        is_prose = isinstance(value, str) and len(value) > _LONGEST and value[0] not in "{["
        return not is_prose or "://" in str(value)[:10]
    return is_reference(value) or (key in _PLACES and str(value).isdecimal())
