"""Distillation as text: a teacher writes the answers to the data's prompts."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from tunesmith import storage
from tunesmith.config import Settings
from tunesmith.data import validation
from tunesmith.data.formats import layouts, prompts
from tunesmith.data.formats.content import Conversation, Message
from tunesmith.data.sources.find import Source, find_eval_sources, find_training_sources
from tunesmith.data.store import TokenStore
from tunesmith.errors import DataError, TeacherError
from tunesmith.setup import defaults, run_spec
from tunesmith.setup.run_data import tokens_to_train
from tunesmith.teach import writers
from tunesmith.teach.endpoint import Endpoint, is_a_url
from tunesmith.training.teacher import open_teacher, placement_of

log = logging.getLogger(__name__)

_READING = ("prompt_column", "answer_column", "text_column", "subset", "split", "eval_split")


def is_needed(asked: Settings, sources: list[Source]) -> bool:
    """Whether the teacher has to write: it is asked to, it is a server, or no row has an answer."""
    if not asked.teacher or asked.teacher_writes or is_a_url(asked.teacher):
        return bool(asked.teacher)
    with suppress(DataError):
        return not len(_read(asked, sources, "distill")) and len(_read(asked, sources, "grpo")) > 0
    with suppress(DataError):  # reading gave up, after thousands of rows with no answer
        return len(_read(asked, sources, "grpo")) > 0
    return False


def with_answers(
    asked: Settings, sources: list[Source], eval_sources: list[Source], folder: Path
) -> tuple[Settings, list[Source], list[Source]]:
    """Have each prompt answered into files in `folder`. Returns the run that trains on those."""
    assert asked.teacher
    stores = [
        validation.checked(_read(asked, s, "grpo"), asked) for s in (sources, eval_sources) if s
    ]
    writer: Endpoint | writers.LocalWriter
    if is_a_url(asked.teacher):
        writer = Endpoint(asked)
    else:
        writer = writers.LocalWriter(open_teacher(asked.teacher), placement_of(asked))
    log.info(f"{writer.name} writes the answers, which are then trained as text.")
    folder.mkdir(parents=True, exist_ok=True)
    limit = asked.max_new_tokens or defaults.TEACHER_TOKENS
    train, *held_out = (
        _write(writer, store, limit, folder / name)
        for store, name in zip(stores, ("answers", "eval-answers"), strict=False)
    )
    if isinstance(writer, writers.LocalWriter):
        writer.unload()
    asked = asked.model_copy(update=dict.fromkeys(_READING) | {"teacher_writes": True})
    eval_data = held_out[0] if held_out else None
    return (
        asked,
        find_training_sources(train, asked, None),
        find_eval_sources(train, eval_data, asked, None),
    )


def _read(asked: Settings, sources: list[Source], objective: str) -> TokenStore:
    reading = asked.model_copy(update={"objective": objective})
    return tokens_to_train(run_spec.open_start(asked, sources), sources, reading)[0]


def _write(writer: writers.Writer, store: TokenStore, limit: int, stem: Path) -> list[str]:
    """Write one file of chats for each DATA, and return their names as DATA."""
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
        chat = Conversation(
            tuple(Message(turn["role"], turn["content"]) for turn in row["messages"])
        )
        orders.append(
            writers.Order(
                (prompts.with_context(chat, context) if context else chat).messages, limit
            )
        )
    replies = writers.written(writer, orders, "Writing answers")

    files: dict[tuple[int, str], list[str]] = {}
    for row, context, reply, file in zip(
        rows, contexts, replies, store.column("file"), strict=True
    ):
        if reply.stopped and reply.strip():
            history = [
                t | {"weight": 0} if t["role"] == "assistant" else t for t in row["messages"]
            ]
            line = {"messages": [*history, {"role": "assistant", "content": reply.strip()}]}
            own = {prompts.TEACHER_CONTEXT: context} if context else {}
            report = store.files[file]
            files.setdefault((report.part, report.label), []).append(json.dumps(line | own) + "\n")
    left_out = len(rows) - sum(map(len, files.values()))
    problem = f"{left_out:,} of {len(rows):,} answers are empty, or do not stop in {limit:,} tokens"
    if not files:
        raise TeacherError(f"{problem}.", "Raise --max-new-tokens, or use a chat model as teacher.")
    if left_out:
        log.warning(f"{problem} (--max-new-tokens), and are left out.")
    names = []
    for (part, label), lines in files.items():
        storage.write_text(path := Path(f"{stem}-{part + 1}.jsonl"), "".join(lines))
        names.append(f"{label}={path}" if label else str(path))
    return names
