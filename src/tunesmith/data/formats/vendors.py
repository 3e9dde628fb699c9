"""Renaming the fields of vendors' and other trainers' rows to the ones that the formats read."""

from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

from tunesmith.data.formats import messages, tasks
from tunesmith.data.formats.fields import Fields, fields_of, first_of, is_blank, key_of, unpacked

_ALIASES = {"systeminstruction": "system", "system_instruction": "system"}
# ms-swift has no field for the better answer of a pair: the row's ordinary answer is that one.
_CHOSEN = (*tasks.CHOSEN_KEYS, "response", "output", "answer", "completion", "messages")
_WRAPPERS = ("conversation", "input")  # Azure's and OpenAI's, around the messages and the tools
_ORIGINS = {
    "system": (*_ALIASES, *_WRAPPERS, *_CHOSEN),
    "tools": ("toolconfig", *_WRAPPERS, *_CHOSEN),
    **dict.fromkeys(("messages", "functions"), _WRAPPERS),
    **dict.fromkeys(("chosen", "prompt"), _CHOSEN),
}


def standardised(fields: Fields) -> Fields:
    """A row's fields, with its system prompt, tools and preference pair under their usual names."""
    for alias, name in _ALIASES.items():
        if alias in fields and is_blank(fields.get(name)):
            fields[name] = fields.pop(alias)
    if isinstance(config := unpacked(fields.get("toolconfig")), Mapping) and "tools" in config:
        fields["tools"] = config["tools"]  # Bedrock's
        del fields["toolconfig"]
    is_openai = "preferred_output" in fields or fields.keys() == {"input"}
    given = unpacked(fields.get("input")) if is_openai else None
    if isinstance(given, Mapping) and "messages" in given:
        del fields["input"]  # OpenAI's holds the messages and the tools
        fields |= fields_of(given)
    if "contents" in fields and len(rivals := _objects(fields.get("completions"))) == 2:
        worse, better = sorted(rivals, key=lambda rival: str(rival.get("score")))
        del fields["completions"]  # Gemini's, with scores of 0 and 1
        fields |= {"chosen": better.get("completion"), "rejected": worse.get("completion")}
    if _ends_with_candidates(fields.get("messages")) and (turns := _objects(fields["messages"])):
        fields |= _nova_pair(turns)
    if isinstance(chat := unpacked(fields.get("conversation")), Mapping) and "messages" in chat:
        del fields["conversation"]  # Azure's
        fields = fields_of(chat) | fields
    if (text := _pretraining_text(fields.get("messages"))) is not None:
        del fields["messages"]
        fields["text"] = text
    if str(fields.get("mask")).lower() == "user":  # NeMo's way to say what is done anyway
        del fields["mask"]
    return fields


def own_names(keys: Iterable[str], record: Mapping[str, object]) -> list[str]:
    """The fields of a record that these came from, before they were given their usual names."""
    own, names = dict.fromkeys(map(key_of, record)), []
    for key in keys:
        origins = () if key in own else _ORIGINS.get(key, ())
        names.append(next((origin for origin in origins if origin in own), key))
        if key == "prompt" and names[-1] != key:  # it is what a pair's answers have in common
            names += [name for name in tasks.REJECTED_KEYS if name in own]
    return list(dict.fromkeys(names))


def chosen_key(fields: Fields) -> str:
    """The field that holds the better answer of a preference pair."""
    return next((name for name in _CHOSEN if name in fields), "chosen")


def with_chosen(fields: Fields) -> Fields:
    """A preference pair's fields, with the better answer as `chosen`, whatever it was called."""
    rejected: Any = fields.get(tasks.rejected_key(fields))
    chosen = fields.pop(chosen_key(fields), None)
    if isinstance(chosen, str) and chosen.lstrip().startswith("Human:"):  # as in HH-RLHF
        chosen = messages.read_transcript(chosen) or chosen
    if isinstance(side := unpacked(chosen), Mapping) and "messages" in side:  # a whole row
        inner = fields_of(side)
        chosen, fields = inner.pop("messages"), fields | inner
    is_text = isinstance(unpacked(chosen), str) and isinstance(rejected, str)
    if is_text and first_of(fields, *messages.PROMPT_KEYS, *messages.CHAT_KEYS) is None:
        # TRL's implicit prompt: the words with which both texts begin.
        words = zip(chosen.split(" ")[:-1], rejected.split(" "), strict=False)
        shared = takewhile(lambda pair: pair[0] == pair[1], words)
        prompt = " ".join(word for word, _ in shared)
        fields["prompt"], chosen = prompt, chosen[len(prompt) :].lstrip()
    return fields | {"chosen": chosen}


def _ends_with_candidates(turns: object) -> bool:
    last = turns[-1] if turns and isinstance(turns, list) else turns
    return isinstance(last, str | Mapping) and "candidates" in last


def _nova_pair(turns: list[Fields]) -> Fields:
    """The fields of a preference pair, if the last turn holds Amazon Nova's rival `candidates`."""
    rivals = {
        str(rival.get("preferencelabel")): {"role": "assistant", "content": rival.get("content")}
        for rival in _objects(turns[-1].get("candidates"))
    }
    if rivals.keys() != {"preferred", "non-preferred"}:
        return {}
    return {
        "messages": turns[:-1],
        "chosen": rivals["preferred"],
        "rejected": rivals["non-preferred"],
    }


def _pretraining_text(messages: object) -> object:
    """The text of XTuner's document, which is a lone turn with the role `pretrain`, or None."""
    turns = _objects(messages) if isinstance(messages, list) and len(messages) == 1 else []
    return turns[0].get("content") if turns and turns[0].get("role") == "pretrain" else None


def _objects(value: object) -> list[Fields]:
    items = unpacked(value)
    are_objects = isinstance(items, list) and all(isinstance(item, Mapping) for item in items)
    return list(map(fields_of, items)) if are_objects else []
