"""Which task a dataset is, judged by its answers, and so which metric suits it."""

from collections.abc import Callable

from tunesmith.data import replies
from tunesmith.data.batching.ordering import Subset, class_sizes
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats import media
from tunesmith.data.references import Reference, References
from tunesmith.data.store import TokenStore

_EXAMINED = 200
_NEARLY_ALL, _MOST = 0.9, 0.8
_CALLS_SHARE = 0.3  # the other rows teach when not to call
_FEWEST_IN_A_CLASS = 3
_IMAGES_TO_A_REQUEST = 3  # at least, in transcription
_SHORT_ANSWER_WORDS, _SHORT_QUESTION_WORDS = 5, 30
_LABEL_TOKENS = 20  # on average, at most. Longer answers that repeat are a chatbot's.
_ROWS_OF_A_LABEL = 8  # on average, at least. Fewer are wordings of a fact.


def has_labels(tokens: TokenStore) -> bool:
    """Whether the answers are classes: a few, each of which many different prompts have."""
    sizes = class_sizes(tokens) if tokens.has_chats else []
    repeated = sum(size for size in sizes if size >= _FEWEST_IN_A_CLASS)
    return len(sizes) > 1 and repeated >= _NEARLY_ALL * sum(sizes)


def default_metric(tokens: TokenStore, chat: ChatFormat) -> str:
    """The name of the built-in metric for this data."""
    if not tokens.has_chats:
        return "loss"
    reader = References(chat)
    rows, syntax = reader.sample(Subset.whole(tokens), _EXAMINED), reader.syntax
    if len(rows) < min(len(tokens), _EXAMINED) / 2:  # mostly documents, or answers that were cut
        return "loss"

    def share(test: Callable[[Reference], object]) -> float:
        return sum(bool(test(row)) for row in rows) / len(rows)

    if syntax and share(lambda row: syntax.calls_in(row.answer)) >= _CALLS_SHARE:
        return "tool_call"
    if share(lambda row: replies.as_structure(row.answer) is not None) >= _NEARLY_ALL:
        return "field_f1"
    is_short = share(lambda row: _is_short(row.answer)) >= _NEARLY_ALL
    has_results = share(lambda row: replies.ends_in_a_result(row.answer)) >= _NEARLY_ALL
    # A fact that is stated in a sentence is right in other words too, however often it repeats.
    has_facts = not is_short and share(lambda row: asks_a_fact(row.prompt, row.answer)) >= _MOST
    if has_labels(tokens):
        return "fact_recall" if has_facts else "exact_match"
    if has_results:
        return "final_number"
    if is_short:
        return "exact_match"
    # One request about many images is transcription, where the loss can fall as replies get worse.
    has_images = share(lambda row: media.MARK in row.prompt) >= _NEARLY_ALL
    if has_images and len({row.prompt for row in rows}) * _IMAGES_TO_A_REQUEST <= len(rows):
        return "edit_similarity"
    return "fact_recall" if has_facts else "loss"


def is_narrow(metric: str, tokens: TokenStore) -> bool:
    """Whether the result is a classifier, an extractor or a transcriber, which need not chat."""
    if metric in ("exact_match", "macro_f1") and has_labels(tokens):
        is_short = sum(file.trained_tokens for file in tokens.files) <= _LABEL_TOKENS * len(tokens)
        return is_short and len(tokens) >= _ROWS_OF_A_LABEL * len(class_sizes(tokens))
    return metric in ("field_f1", "json_valid", "edit_similarity")


def asks_a_fact(prompt: str, answer: str) -> bool:
    """Whether a row is a short question whose answer cannot be read from it."""
    is_a_question = prompt.rstrip().endswith(("?", "\uff1f", "\u061f"))
    is_short = len(prompt.split()) <= _SHORT_QUESTION_WORDS and media.MARK not in prompt
    return is_a_question and is_short and bool(replies.new_terms(prompt, answer))


def _is_short(answer: str) -> bool:
    answer = replies.final_part(answer)
    return len(answer.split()) <= _SHORT_ANSWER_WORDS and len(answer) <= 8 * _SHORT_ANSWER_WORDS
