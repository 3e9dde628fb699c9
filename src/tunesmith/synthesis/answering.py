"""Distillation as text: a teacher writes the answers to the data's prompts."""

import json
import logging
import re
import shlex
from contextlib import suppress
from pathlib import Path

from tunesmith import storage
from tunesmith.config import Settings
from tunesmith.config.objective import is_a_url
from tunesmith.data import validation
from tunesmith.data.chat.parsing import without_reasoning
from tunesmith.data.formats import layouts, metadata, prompts
from tunesmith.data.formats.content import Conversation, Message
from tunesmith.data.sources.find import find_eval_sources, find_training_sources
from tunesmith.data.sources.source import Source
from tunesmith.data.store import TokenStore
from tunesmith.errors import DataError, TeacherError
from tunesmith.inference.prompts import Reply
from tunesmith.objectives.traits import DISTILL, GRPO, Traits
from tunesmith.setup import defaults
from tunesmith.setup.resolve import open_start
from tunesmith.setup.run_data import tokens_to_train
from tunesmith.synthesis import writers
from tunesmith.training.teacher import open_teacher, placement_of

log = logging.getLogger(__name__)

_READING = ["prompt_column", "answer_column", "text_column", "subset", "split", "eval_split"]
_READING += ["encoding"]
_MOST_LEFT_OUT = 0.5  # of the answers, unless --max-broken is higher
_SHOWN = 5  # reasons, and rows for each
_FENCED_JSON = re.compile(r"```(?:json)?\s*([{\[].*[}\]])\s*```", re.DOTALL | re.IGNORECASE)
_LONGEST_REFUSAL = 400  # characters
_REFUSAL = re.compile(
    r"(?:I(?:'m| am) (?:\w+ )?sorry|Sorry|I apologi[sz]e|Unfortunately|As an AI[^,.]*)?\W*(?:but )?"
    r"I(?: can't| cannot| can not| won't| will not|(?:'m| am) (?:unable|not able) to) "
    r"(?:help(?! but| \w+ing)|assist|comply|provide|fulfill?|answer|do that|continue|engage)\b"
)
_ASKS_TO_DECLINE = re.compile(r"refus|declin|off.topic|can(?:'t|not) (?:help|assist)", re.I)


def is_needed(asked: Settings, sources: list[Source]) -> bool:
    """Whether the teacher has to write: it is asked to, it is a server, or no row has an answer."""
    teacher = asked.objective.teacher
    if not teacher or asked.objective.teacher_writes or is_a_url(teacher):
        return bool(teacher)
    with suppress(DataError):
        answered = _read(asked, sources, DISTILL).files
        has_answers = any(report.used or report.misread or report.too_long for report in answered)
        return not has_answers and len(_read(asked, sources, GRPO)) > 0
    with suppress(DataError):  # reading gave up, after thousands of rows with no answer
        return len(_read(asked, sources, GRPO)) > 0
    return False


def with_answers(
    asked: Settings, sources: list[Source], eval_sources: list[Source], folder: Path
) -> tuple[Settings, list[Source], list[Source]]:
    """Have each prompt answered into files in `folder`. Returns the run that trains on those."""
    assert asked.objective.teacher
    sets = [sources, eval_sources] if eval_sources else [sources]
    stores = [validation.checked(_read(asked, one, GRPO), asked.reading) for one in sets]
    if not (asked.data.prompt_column or asked.data.answer_column):
        for store in stores:
            _require_whole_prompts(store)
    writer: writers.Writer
    if is_a_url(asked.objective.teacher):
        from tunesmith.synthesis.endpoint import Endpoint  # its client takes a while to import

        writer = Endpoint(asked.objective)
    else:
        writer = writers.LocalWriter(open_teacher(asked.objective.teacher), placement_of(asked))
    log.info(f"{writer.name} writes the answers, which are then trained as text.")
    folder.mkdir(parents=True, exist_ok=True)
    train, *held_out = (
        _write(writer, store, asked, folder / name)
        for store, name in zip(stores, ("answers", "eval-answers"), strict=False)
    )
    if isinstance(writer, writers.LocalWriter):
        writer.unload()
    asked = asked.replace(**dict.fromkeys(_READING) | {"teacher_writes": True})
    eval_data = held_out[0] if held_out else None
    sources = find_training_sources(train, asked, None)
    return asked, sources, find_eval_sources(train, eval_data, asked, None)


def _read(asked: Settings, sources: list[Source], objective: Traits) -> TokenStore:
    reading = asked.replace(objective=objective.name)
    return tokens_to_train(open_start(asked, sources)[1], sources, reading)[0]


def _require_whole_prompts(store: TokenStore) -> None:
    """Raise if the rows have a field that could belong to their prompts, and is left out."""
    used = [*store.total.prompt_fields]
    for number in range(len(store)):
        if unread := prompts.unread_fields(store.extras(number)["columns"], used):
            asked = [key for key in used if key not in layouts.BESIDE_PAIR]
            without, with_it = (shlex.quote(",".join(keys)) for keys in (asked, unread + asked))
            raise DataError(
                f"{store.origin(number)}: the teacher would not see `{unread[0]}`, which could "
                "change what the prompt means.",
                f"To leave it out, add --prompt-column {without}. To put it in the prompt, add "
                f"--prompt-column {with_it}.",
            )


def _write(writer: writers.Writer, store: TokenStore, asked: Settings, stem: Path) -> list[str]:
    """Write one file of chats for each DATA, and return their names as DATA."""
    limit = asked.objective.max_new_tokens or defaults.TEACHER_TOKENS
    rows = [store.extras(number) for number in range(len(store))]
    contexts = [
        layouts.context(row["columns"].get(prompts.TEACHER_CONTEXT)).strip() for row in rows
    ]
    orders = []
    for number, (row, context) in enumerate(zip(rows, contexts, strict=True)):
        if row["has_tools"] or store[number][0].ids.min() < 0:
            what = "tools" if row["has_tools"] else "images"
            raise DataError(
                f"{store.origin(number)}: it has {what}, and a teacher that writes is given none.",
                "Give such rows their answers, and use a local teacher with the same vocabulary.",
            )
        turns = [Message(turn["role"], turn["content"]) for turn in row["messages"]]
        chat = Conversation(tuple(turns))
        if context:
            chat = prompts.with_context(chat, context)
        orders.append(writers.Order(chat.messages, limit))
    replies = writers.written(writer, orders, "Writing answers")

    files: dict[tuple[int, str], list[str]] = {}
    left_out: dict[str, list[str]] = {}  # for each reason, the rows
    for number, (row, context, reply) in enumerate(zip(rows, contexts, replies, strict=True)):
        answer = _mended(reply)
        told = [context, *(turn["content"] for turn in row["messages"] if turn["role"] == "system")]
        if fault := _fault(reply, answer, " ".join(told)):
            left_out.setdefault(fault, []).append(store.origin(number))
            continue
        history = [t | {"weight": 0} if t["role"] == "assistant" else t for t in row["messages"]]
        if history[-1]["role"] == "assistant":  # the teacher has continued it
            answer = without_reasoning(history.pop()["content"] + reply).strip()
        line = {"messages": [*history, {"role": "assistant", "content": answer}]}
        own = {prompts.TEACHER_CONTEXT: context} if context else {}
        own |= {"split": "test"} if metadata.is_held_out(row["columns"]) else {}
        report = store.files[store.examples["file"][number]]
        files.setdefault((report.part, report.label), []).append(json.dumps(line | own) + "\n")
    if left_out:
        _report(left_out, len(rows), limit, max(_MOST_LEFT_OUT, asked.data.max_broken))
    names = []
    for (part, label), lines in files.items():
        storage.write_text(path := Path(f"{stem}-{part + 1}.jsonl"), "".join(lines))
        names.append(f"{label}={path}" if label else str(path))
    return names


def _mended(reply: Reply) -> str:
    """A reply as it is trained: without its reasoning, or a code fence around nothing but JSON."""
    text = without_reasoning(reply).strip()
    if fenced := _FENCED_JSON.fullmatch(text):
        with suppress(ValueError, RecursionError):
            json.loads(fenced[1])
            return fenced[1]
    return text


def _fault(reply: Reply, answer: str, instructions: str) -> str | None:
    """Why an answer must not be trained. A refusal may be, if the instructions ask for them."""
    if isinstance(reply, writers.NoReply):
        return reply.reason
    if not reply.stopped:
        return "it does not stop within --max-new-tokens"
    if not answer:
        return "it is empty"
    is_refusal = len(answer) <= _LONGEST_REFUSAL and _REFUSAL.match(answer.replace("\u2019", "'"))
    return writers.DECLINED if is_refusal and not _ASKS_TO_DECLINE.search(instructions) else None


def _report(left_out: dict[str, list[str]], total: int, limit: int, most: float) -> None:
    """Warn of the answers that are left out, or raise if they are over the share `most`."""
    number = sum(map(len, left_out.values()))
    problem = f"{number:,} of {total:,} answers are empty, or do not stop in {limit:,} tokens, or "
    problem += "were refused, and are left out."
    for reason, rows in sorted(left_out.items(), key=lambda item: -len(item[1]))[:_SHOWN]:
        more = f" and {len(rows) - _SHOWN:,} more" if rows[_SHOWN:] else ""
        problem += f"\n  {'; '.join(rows[:_SHOWN])}{more}: {reason}"
    if number == total or number > most * total:
        rest = " To train on the other answers, add --max-broken 1." if number < total else ""
        raise TeacherError(problem, f"Raise --max-new-tokens, or use another chat model.{rest}")
    log.warning(problem)
