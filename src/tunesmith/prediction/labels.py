"""The labels that a classifier's replies are kept to."""

from collections import Counter

from tunesmith.config import RowOptions
from tunesmith.data.batching.ordering import Subset, one_of_each_class
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import QUESTION
from tunesmith.data.formats.content import Conversation, Message
from tunesmith.data.references import References
from tunesmith.data.store import TokenStore
from tunesmith.errors import ConfigError
from tunesmith.inference.grammar import Choices
from tunesmith.inference.request import is_greedy
from tunesmith.runs.folder import RunFolder, run_around
from tunesmith.setup import task


def choices_for(
    options: RowOptions, chat: ChatFormat, run: RunFolder | None, reasons: bool
) -> Choices | None:
    """The labels that the options ask for, each with the tokens that training gives it."""
    if not (options.labels or options.known_labels):
        return None
    if not is_greedy(options) or options.raw or (options.labels and options.known_labels):
        raise ConfigError(
            "A label is chosen greedily, from one list, through the chat template.",
            "Give either --labels or --known-labels, and leave --temperature and --raw out.",
        )
    if options.json_schema or options.known_schema:
        raise ConfigError("A reply is kept to labels or to a schema.", "Leave one of them out.")
    if options.labels:
        return Choices({label: _tokens_of(label, chat) for label in options.labels})
    if not (known := _known_labels(run, chat, reasons)):
        problem = "This run's answers are not labels" if run else "The model is not a run"
        raise ConfigError(f"{problem}, so no labels are known.", "Name them with --labels A B C.")
    return Choices(known)


def _known_labels(run: RunFolder | None, chat: ChatFormat, reasons: bool) -> dict[str, list[int]]:
    """A run's labels, with those of the runs that it continues if they share any label."""
    known: dict[str, list[int]] = {}
    seen = set()
    while run and run.path not in seen:
        seen.add(run.path)
        labels = _labels_in(run, chat, reasons)
        if not known or known.keys() & labels.keys():
            known = labels | known
        start = run.read_settings().model.initial_adapter
        run = run_around(start) if start else None
    return known


def _labels_in(run: RunFolder, chat: ChatFormat, reasons: bool) -> dict[str, list[int]]:
    tokens = TokenStore(run.train_tokens) if run.train_tokens.exists() else None
    if tokens is None or not ((has_labels := task.has_labels(tokens)) or reasons):
        return {}
    # Where each answer has a reasoning of its own, only their contents repeat.
    examples = one_of_each_class(tokens) if has_labels else Subset.whole(tokens)
    labels, sizes = {}, Counter[str]()
    for one in References(chat).sample(examples, len(examples)):
        label = one.parsed.content.strip() or one.answer.strip()
        sizes[label] += 1
        if label not in labels:
            after_prompt = tokens[one.number][0].ids[len(one.ids) :]
            labels[label] = _content(after_prompt[: one.answer_tokens].tolist(), label, chat)
    return labels if has_labels or task.are_classes(list(sizes.values())) else {}


def _tokens_of(label: str, chat: ChatFormat) -> list[int]:
    answer = Message("assistant", label, is_answer=True)
    _, ids = chat.encode_answer(chat.history(Conversation((QUESTION, answer))))
    return _content(ids, label, chat)


def _content(ids: list[int], label: str, chat: ChatFormat) -> list[int]:
    """An answer's ids from its label on, without any reasoning or markers before that."""
    tokenizer = chat.tokenizer
    before, _, after = tokenizer.decode(ids[:-1]).rpartition(label.strip() + chat.parser.ending)
    if not before.strip():
        return ids
    text = tokenizer.escape(label) + chat.parser.ending + after
    return [*tokenizer.encode(text, continuing=True), ids[-1]]
