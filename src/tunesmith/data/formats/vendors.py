"""Vendors' and other trainers' rows and preference pairs, renamed to the usual fields."""

from collections.abc import Iterable, Mapping
from itertools import takewhile

from tunesmith.data.formats import messages
from tunesmith.data.formats.fields import (
    Fields,
    fields_of,
    first_of,
    flag_of,
    is_blank,
    key_of,
    unpacked,
)

_WORDS = ("response", "messages", "answer", "output", "completion", "text", "conversation")
_PAIRS = {  # the better answer's field, and the worse one's
    "chosen": "rejected",
    **{f"chosen_{word}": f"rejected_{word}" for word in _WORDS},
    **{f"{word}_chosen": f"{word}_rejected" for word in _WORDS},
    "preferred_output": "non_preferred_output",
    "response_j": "response_k",
}
CHOSEN_KEYS, REJECTED_KEYS = tuple(_PAIRS), tuple(_PAIRS.values())

_SYSTEM = ("systeminstruction", "system_instruction")  # Gemini's
# ms-swift has no field for the better answer of a pair: the row's ordinary answer is that one.
_CHOSEN = (*CHOSEN_KEYS, "response", "output", "answer", "completion", "messages")
_WRAPPERS = ("conversation", "input")  # Azure's and OpenAI's, around the messages and the tools
_ORIGINS = {  # the fields of a record that each usual field may have come from
    "system": (*_SYSTEM, *_WRAPPERS, *_CHOSEN),
    "tools": ("toolconfig", *_WRAPPERS, *_CHOSEN),
    **dict.fromkeys(("messages", "functions"), _WRAPPERS),
    **dict.fromkeys(("chosen", "prompt"), _CHOSEN),
}


def standardised(fields: Fields) -> Fields:
    """A row's fields, with its system prompt, tools and preference pair under their usual names."""
    for alias in _SYSTEM:
        if alias in fields and is_blank(fields.get("system")):
            fields["system"] = fields.pop(alias)
    if config := _wrapper(fields.get("toolconfig"), "tools"):  # Bedrock
        del fields["toolconfig"]
        fields["tools"] = config["tools"]
    is_openai = "preferred_output" in fields or fields.keys() == {"input"}
    if is_openai and (request := _wrapper(fields.get("input"), "messages")):
        del fields["input"]
        fields |= request
    if "contents" in fields and len(rivals := _objects(fields.get("completions"))) == 2:  # Gemini
        del fields["completions"]
        worse, better = sorted(rivals, key=lambda rival: str(rival.get("score")))  # 0 and 1
        fields |= {"chosen": better.get("completion"), "rejected": worse.get("completion")}
    fields |= _nova_pair(fields.get("messages"))
    if chat := _wrapper(fields.get("conversation"), "messages"):  # Azure
        del fields["conversation"]
        fields = chat | fields
    turns = fields.get("messages")
    lone = _objects(turns) if isinstance(turns, list) and len(turns) == 1 else []
    if lone and lone[0].get("role") == "pretrain" and lone[0].get("content") is not None:  # XTuner
        del fields["messages"]
        fields["text"] = lone[0]["content"]
    if str(fields.get("mask")).lower() == "user":  # NeMo's way to say what is done anyway
        del fields["mask"]
    return fields


def own_names(keys: Iterable[str], record: Mapping[str, object]) -> list[str]:
    """The record's own names for fields that `standardised` or `with_chosen` may have renamed."""
    own, names = dict.fromkeys(map(key_of, record)), []
    for key in keys:
        origins = () if key in own else _ORIGINS.get(key, ())
        names.append(next((origin for origin in origins if origin in own), key))
        if key == "prompt" and names[-1] != key:  # it is what a pair's answers have in common
            names += [name for name in REJECTED_KEYS if name in own]
    return list(dict.fromkeys(names))


def rejected_key(fields: Fields) -> str:
    """The field that holds the worse answer of a preference pair, or "" for any other row."""
    for key in REJECTED_KEYS:
        if key in fields:  # it may also be a flag that says whether a row was rejected
            chosen = (fields[name] for name in CHOSEN_KEYS if not is_blank(fields.get(name)))
            has_chosen = any(not isinstance(answer, bool) for answer in chosen)
            if has_chosen or (not is_blank(fields[key]) and flag_of(fields[key]) is None):
                return key
    return ""


def chosen_key(fields: Fields) -> str:
    """The field that holds the better answer of a preference pair."""
    return next((name for name in _CHOSEN if name in fields), "chosen")


def with_chosen(fields: Fields) -> Fields:
    """A preference pair's fields, with the better answer as `chosen`, whatever it was called."""
    rejected = fields.get(rejected_key(fields))
    chosen = fields.pop(chosen_key(fields), None)
    if isinstance(chosen, str) and chosen.lstrip().startswith("Human:"):  # as in HH-RLHF
        chosen = messages.read_transcript(chosen) or chosen
    if whole_row := _wrapper(chosen, "messages"):
        chosen = whole_row.pop("messages")
        fields = fields | whole_row
    has_prompt = first_of(fields, *messages.PROMPT_KEYS, *messages.CHAT_KEYS) is not None
    if not has_prompt and isinstance(unpacked(chosen), str) and isinstance(rejected, str):
        # TRL's implicit prompt: the words with which both texts begin.
        words = zip(chosen.split(" ")[:-1], rejected.split(" "), strict=False)
        shared = takewhile(lambda pair: pair[0] == pair[1], words)
        prompt = " ".join(word for word, _ in shared)
        fields["prompt"], chosen = prompt, chosen[len(prompt) :].lstrip()
    return fields | {"chosen": chosen}


def _nova_pair(listed: object) -> Fields:
    """The fields of a preference pair, if the last turn holds Amazon Nova's rival `candidates`."""
    last = listed[-1] if listed and isinstance(listed, list) else listed
    turns = _objects(listed) if isinstance(last, str | Mapping) and "candidates" in last else []
    rivals = {
        str(rival.get("preferencelabel")): {"role": "assistant", "content": rival.get("content")}
        for rival in _objects(turns and turns[-1].get("candidates"))
    }
    if rivals.keys() != {"preferred", "non-preferred"}:
        return {}
    chosen, rejected = rivals["preferred"], rivals["non-preferred"]
    return {"messages": turns[:-1], "chosen": chosen, "rejected": rejected}


def _wrapper(value: object, key: str) -> Fields:
    """The fields of an object that has `key`. Any other value gives none."""
    inner = unpacked(value)
    return fields_of(inner) if isinstance(inner, Mapping) and key in inner else {}


def _objects(value: object) -> list[Fields]:
    items = unpacked(value)
    are_objects = isinstance(items, list) and all(isinstance(item, Mapping) for item in items)
    return list(map(fields_of, items)) if are_objects else []
