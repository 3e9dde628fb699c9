"""One JSON value."""

from tunesmith.data.readers.json_files import JsonNumber, JsonText, parse, parsed

__all__ = ["JsonNumber", "JsonText", "parse", "parsed"]
