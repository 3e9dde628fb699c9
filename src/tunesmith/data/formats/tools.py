"""Converting tool definitions and tool calls from each vendor's form to OpenAI's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tunesmith.data.formats.content import BrokenRowError, Call, Json
from tunesmith.data.formats.fields import (
    fields_of,
    first_of,
    is_blank,
    kind_of,
    structure_of,
    text_of,
)
from tunesmith.data.readers.records import as_json


def read_tools(value: object, where: str) -> tuple[Json, ...]:
    """Tool definitions, in the form that chat templates take."""
    return tuple(
        _tool(tool, place)
        for item, place in _items(value, where)
        for tool in _unwrapped(item, place)
    )


def read_calls(value: object, where: str) -> tuple[Call, ...]:
    return tuple(_call(item, place) for item, place in _items(value, where))


def without_strays(call: Call, tools: Sequence[Json]) -> Call:
    """A call without other tools' arguments, which columnar storage adds to it as nulls."""
    for tool in tools:
        if tool["function"]["name"] == call.name and None in call.arguments.values():
            known = properties_of(tool["function"])
            kept = {k: v for k, v in call.arguments.items() if v is not None or k in known}
            return replace(call, arguments=kept)
    return call


def _items(value: object, where: str) -> list[tuple[object, str]]:
    value = [] if is_blank(value) else structure_of(value, where) or []
    items = value if isinstance(value, list) else [value]
    places = (f"{where}[{index}]" for index in range(len(items)))
    return [(structure_of(item, at), at) for item, at in zip(items, places, strict=True)]


def _unwrapped(item: object, where: str) -> list[object]:
    """The tools in one entry of a list. Gemini groups several there, and Bedrock wraps each."""
    fields = fields_of(item) if isinstance(item, Mapping) else {}
    if declared := first_of(fields, "functiondeclarations", "function_declarations"):
        return [_with_lower_case_types(as_json(tool)) for tool, _ in _items(declared, where)]
    if isinstance(spec := fields.get("toolspec"), Mapping):
        tool = dict(spec)
        if isinstance(schema := tool.pop("inputSchema", None), Mapping):
            tool["parameters"] = schema.get("json", schema)
        return [tool]
    return [item]


def _with_lower_case_types(schema: object) -> object:
    """Gemini's schema as JSON Schema, which writes `object` where Gemini writes `OBJECT`."""
    if isinstance(schema, list):
        return list(map(_with_lower_case_types, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: item.lower()
        if key == "type" and isinstance(item, str)
        else _with_lower_case_types(item)
        for key, item in schema.items()
    }


def _tool(item: object, where: str) -> Json:
    tool = _checked(as_json(item), where)
    if not isinstance(tool.get("function"), dict):
        tool = {"function": {key: value for key, value in tool.items() if key != "type"}}
    function = tool["function"]
    if not isinstance(function.get("name"), str):
        raise BrokenRowError(f"`{where}` has no `name`")
    if "input_schema" in function:  # Anthropic's name for them
        function.setdefault("parameters", function.pop("input_schema"))
    if isinstance(function.get("parameters"), str):
        function["parameters"] = as_json(structure_of(function["parameters"], where))
    properties = properties_of(function)
    for name in [name for name, schema in properties.items() if schema is None]:
        del properties[name]  # another tool's, for null is no schema
    return {"type": "function"} | tool


def properties_of(function: Json) -> Json:
    """The schema of each of a tool's parameters, by name."""
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    return properties if isinstance(properties, dict) else {}


def _call(item: object, where: str) -> Call:
    outer = fields_of(item, f"`{where}`")
    fields = fields_of(outer["function"]) if isinstance(outer.get("function"), Mapping) else outer
    if not (name := text_of(fields.get("name"), f"{where}.name")):
        raise BrokenRowError(f"`{where}` has no `name`")
    given = first_of(fields, "arguments", "parameters", "input", "args")
    where = f"{where}.arguments"
    arguments = {} if given is None else _checked(as_json(structure_of(given, where)), where)
    return Call(name, arguments, text_of(first_of(outer, "id", "tooluseid"), "id") or None)


def _checked(value: object, where: str) -> Json:
    if not isinstance(value, dict):
        raise BrokenRowError(f"`{where}` is {kind_of(value)}, not an object")
    text_of(json.dumps(value, ensure_ascii=False), where)
    return value
