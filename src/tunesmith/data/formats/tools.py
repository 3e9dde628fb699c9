"""Tool definitions, calls and replies: from each vendor's form to OpenAI's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

from tunesmith.data.formats.content import BrokenRowError, Call, Json, Message
from tunesmith.data.formats.fields import (
    as_list,
    fields_of,
    first_of,
    is_blank,
    json_text,
    kind_of,
    structure_of,
    text_of,
)
from tunesmith.data.readers.records import as_json


def read_tools(value: object, where: str) -> tuple[Json, ...]:
    """Tool definitions, in the form that chat templates take."""
    tools = []
    for item, place in _items(value, where):
        fields = fields_of(item, f"`{place}`")
        if grouped := first_of(fields, "functiondeclarations", "function_declarations"):  # Gemini
            tools += [_tool(_lower_case_types(as_json(t)), at) for t, at in _items(grouped, place)]
        elif isinstance(fields.get("toolspec"), Mapping):  # Bedrock
            tool = dict(fields["toolspec"])
            if isinstance(schema := tool.pop("inputSchema", None), Mapping):
                tool["parameters"] = schema.get("json", schema)
            tools.append(_tool(tool, place))
        else:
            tools.append(_tool(item, place))
    return tuple(tools)


def read_template_kwargs(value: object, reasoning_effort: object = None) -> Json:
    """The arguments for a chat's template, of which `reasoning_effort` may be given apart."""
    given = {} if is_blank(value) else _json_object(value, "chat_template_kwargs")
    # Columnar storage adds other rows' keys as nulls.
    arguments = {name: value for name, value in given.items() if value is not None}
    effort = text_of(reasoning_effort, "reasoning_effort")
    return {"reasoning_effort": effort} | arguments if effort else arguments


def read_calls(value: object, where: str) -> tuple[Call, ...]:
    return tuple(_call(item, place) for item, place in _items(value, where))


def properties_of(function: Json) -> Json:
    """The schema of each of a tool's parameters, by name."""
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    return properties if isinstance(properties, dict) else {}


def without_strays(turn: Message, tools: Sequence[Json]) -> Message:
    """A turn whose calls lack other tools' arguments, which columnar storage adds as nulls."""
    known = {tool["function"]["name"]: properties_of(tool["function"]) for tool in reversed(tools)}
    calls = []
    for call in turn.calls:
        own = known.get(call.name, call.arguments)
        kept = {k: v for k, v in call.arguments.items() if v is not None or k in own}
        calls.append(replace(call, arguments=kept))
    return replace(turn, calls=tuple(calls))


def link_replies(turns: list[Message]) -> list[Message]:
    """The turns, with each tool's reply linked to its call, and in the order of the calls.

    Most chat templates write no ids, so only its place says which call a reply answers.
    """
    linked: list[Message] = []
    for are_replies, group in groupby(turns, lambda turn: turn.role == "tool"):
        calls, following = linked[-1].calls if linked else (), list(group)
        linked += _in_order_of(calls, following, len(linked) + 1) if are_replies else following
    return linked


def _in_order_of(calls: tuple[Call, ...], replies: list[Message], number: int) -> list[Message]:
    """Replies that begin at turn `number`, each matched by id, else by name, else by its place."""
    if not calls:
        raise BrokenRowError(f"turn {number} is a tool's reply that does not follow a call")
    places: list[int] = []
    for reply in replies:
        named = reply.replies_to or Call("", {})
        by_id = [n for n, call in enumerate(calls) if named.id and call.id == named.id]
        by_name = [n for n, call in enumerate(calls) if call.name == named.name]
        if named.id and not by_id and len(calls) > 1 and all(call.id for call in calls):
            raise BrokenRowError(f"a reply from turn {number} on has an id that no call has")
        fitting = by_id or by_name or range(len(calls))
        places.append(next((n for n in fitting if n not in places), fitting[-1]))
    if max(places) >= len(set(places)):
        raise BrokenRowError(f"turn {number - 1} has a call with no reply, before one that has")
    ordered = sorted(zip(places, replies, strict=True), key=itemgetter(0))
    return [replace(reply, replies_to=calls[place]) for place, reply in ordered]


def _items(value: object, where: str) -> Iterator[tuple[object, str]]:
    """Each object that a field holds or lists, parsed, and its place for messages."""
    listed = None if is_blank(value) else structure_of(value, where)
    for index, item in enumerate(as_list(listed or [])):
        place = f"{where}[{index}]"
        yield structure_of(item, place), place


def _lower_case_types(schema: object) -> object:
    """Gemini's schema as JSON Schema, which writes `object` where Gemini writes `OBJECT`."""
    if isinstance(schema, list):
        return list(map(_lower_case_types, schema))
    if not isinstance(schema, dict):
        return schema
    lowered = {"type": schema["type"].lower()} if isinstance(schema.get("type"), str) else {}
    return {key: _lower_case_types(item) for key, item in schema.items()} | lowered


def _tool(item: object, where: str) -> Json:
    tool = _json_object(item, where)
    if not isinstance(tool.get("function"), dict):
        tool = {"function": {key: value for key, value in tool.items() if key != "type"}}
    function = tool["function"]
    if not isinstance(function.get("name"), str):
        raise BrokenRowError(f"`{where}` has no `name`")
    if "input_schema" in function:  # Anthropic's name for the parameters
        function.setdefault("parameters", function.pop("input_schema"))
    if isinstance(function.get("parameters"), str):
        function["parameters"] = as_json(structure_of(function["parameters"], where))
    properties = properties_of(function)
    for name in [name for name, schema in properties.items() if schema is None]:
        del properties[name]  # another tool's, which columnar storage has added
    return {"type": "function"} | tool


def _call(item: object, where: str) -> Call:
    outer = fields_of(item, f"`{where}`")
    fields = fields_of(outer["function"]) if isinstance(outer.get("function"), Mapping) else outer
    if not (name := text_of(fields.get("name"), f"{where}.name")):
        raise BrokenRowError(f"`{where}` has no `name`")
    given = first_of(fields, "arguments", "parameters", "input", "args")
    arguments = {} if given is None else _json_object(given, f"{where}.arguments")
    return Call(name, arguments, text_of(first_of(outer, "id", "tooluseid"), "id") or None)


def _json_object(value: object, where: str) -> Json:
    parsed = as_json(structure_of(value, where))
    if not isinstance(parsed, dict):
        raise BrokenRowError(f"`{where}` is {kind_of(parsed)}, not an object")
    text_of(json_text(parsed), where)  # which refuses half of a surrogate pair
    return parsed
