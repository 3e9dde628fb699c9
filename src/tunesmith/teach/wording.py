"""Lexical checks that generated questions and paraphrases are faithful to their source.

Numbers and capitalised names are checked in any language. The stop words are English.
"""

import re

from tunesmith.data.formats.questions import holds, words_of

_CAPITALISED = r"[A-ZÀ-ÞĀ-ŽА-Я][\w-]*"
NAME = re.compile(rf"\b{_CAPITALISED}(?: {_CAPITALISED})*")

_STOP_WORD_LIST = """
a about after again all also although among an and any are as at be because been before being
between both but by called can could did do does during each every for from had has have he her
here herself him himself his how however i if in into is it its itself just known later made
many may more most much my named no nor not now of off on once only onto or other our out over
own s she should since so some still such than that the their them then there these they this
those though through to today under until up upon us very was we were what when where which
while who whom whose why will with within without would you your
"""
_STOP_WORDS = frozenset(_STOP_WORD_LIST.split())
_LEADS = {"a", "an", "the", "of", "by", "in", "on", "at", "for", "with", "and", "is", "her", "his"}
_NEGATION = re.compile(r"\b(not|no|never|none|nor|neither|without|cannot)\b|n['\u2019]t\b", re.I)
_PRONOUN = re.compile(r"\b(?:(he|she|it)|his|her|its)\b(?!\W*$)", re.I)
_NEEDS_THE_TEXT = re.compile(r"\b(the|this) (sentence|passage|text|fact|subject|document)\b", re.I)
_MAX_NEW, _MIN_KEPT = 0.2, 0.6  # of a rewording's content words, and of its source's
_MAX_NEW_IN_QUESTION = 3  # content words
LONGEST_ANSWER = 8  # words; a longer one is seldom found whole in a reply


def is_content(word: str) -> bool:
    """Whether a lower-case word is a content word rather than a stop word."""
    return word not in _STOP_WORDS


def points_of(sentence: str, subject: str) -> list[str]:
    """The spans of a sentence worth asking about: names and numbers, then phrases, then nouns."""
    runs: list[tuple[str, list[str]]] = []  # each after the token that leads to it
    last, is_open = "", False
    for token in re.findall(r"St\. \w[\w']*|\w+(?:[-.,:]\d+|[-'\u2019]\w+)*|[^\w\s]", sentence):
        is_word = token[0].isalnum() and is_content(token.lower())
        is_word = is_word and not (re.fullmatch("[a-z]{3,}ed", token) and last not in _LEADS)
        if is_word and not (is_open and token[0].isupper() == last[0].isupper()):
            runs.append((last.lower(), []))
        if is_word:
            runs[-1][1].append(token)
        last, is_open = token, is_word
    ranks = {
        text: 0 if not text.islower() else 1 if len(run) > 1 else 2 if lead in _LEADS else 3
        for lead, run in runs
        if not _stems(text := " ".join(run)) <= _stems(subject)
    }
    good = [text for text, rank in ranks.items() if rank < 3] or list(ranks)
    return sorted(good, key=ranks.__getitem__)


def mention_of(subject: str) -> re.Pattern[str]:
    """A pattern that matches the subject in full, by its last word or, for a name, its first."""
    if not (words := re.sub(r"(?i)^the ", "", subject).split()):
        return re.compile("(?!)")
    is_a_name = all(word[0].isupper() for word in words)
    short = [words[-1], words[0]] if is_a_name else [words[-1]]
    whole = r"\s+".join(map(re.escape, words))
    return re.compile(
        rf"(?<!\w)(?:[Tt]he )?(?:(?i:{whole})|{'|'.join(map(re.escape, short))})s?(?!\w)"
    )


def subject_of(question: str, known: list[str]) -> str:
    """A question's subject: the first of `known` that it mentions, or else its longest name."""
    names = NAME.findall(question.partition(" ")[2])
    mentioned = (subject for subject in known if mention_of(subject).search(question))
    return next(mentioned, None) or str(max(names, key=len, default=""))


def gist_of(answer: str, question: str) -> str:
    """The part of an answer for recall to look for: all of a short one, or one key span.

    The span is the first name or number that is not in the question, or else the first phrase.
    """
    if len(words_of(answer)) <= LONGEST_ANSWER // 2:
        return answer
    points = points_of(answer[0].lower() + answer[1:200], question)
    return next((point for point in points if not point.islower()), (*points, "")[0])


def has_a_name(text: str) -> bool:
    """Whether `text` contains a capitalised name."""
    return bool(_names_and_numbers(text, numbers=False))


def with_its_subject(sentence: str, question: str, subject: str) -> str:
    """The sentence with a leading "He", "She", "His" or "Her" replaced by the subject's name.

    This is done only if the question names the subject. Such an answer leaks less to other
    subjects.
    """
    if not mention_of(subject).search(question):
        return sentence
    return re.sub(r"^(?:(He|She)|His|Her)\b", lambda m: subject + ("" if m[1] else "'s"), sentence)


def standing_alone(question: str, subject: str) -> str:
    """The question with its subject named, so that it makes sense without the document."""
    if mention_of(subject).search(question) or has_a_name(question):
        return question
    named, count = _PRONOUN.subn(lambda m: subject if m[1] else f"{subject}'s", question, count=1)
    return named if count else f"{subject}: {question}"


def fault_in_question(question: str, answer: str, sentence: str, context: str) -> str | None:
    """Why a generated question must be dropped, or None. `context` is what the writer saw."""
    if not question.endswith(("?", "\uff1f", "\u061f")) or not answer:
        return "it is not a question with an answer"
    if not holds(sentence, answer) or not any(map(is_content, words_of(answer))):
        return "the source does not hold its answer"
    if holds(question, answer):
        return "it gives its own answer away"
    if _NEEDS_THE_TEXT.search(question):
        return "it cannot be asked without the document"
    if len(_stems(question) - _stems(context)) > _MAX_NEW_IN_QUESTION:
        return "it asks about what the source does not say"
    return _hallucination(question, context)


def fault_in_rewording(rewording: str, source: str, context: str) -> str | None:
    """Why a paraphrase of `source` must be dropped, or None. `context` is what the writer saw."""
    reworded_stems, source_stems = _stems(rewording), _stems(source)
    if lost := _names_and_numbers(source) - _stems(context.replace(source, "")) - reworded_stems:
        return f"it leaves out {min(lost)!r}"
    if bool(_NEGATION.search(rewording)) != bool(_NEGATION.search(source)):
        return "only one of it and its source is a denial"
    if len(reworded_stems - _stems(context)) > max(1, _MAX_NEW * len(reworded_stems)):
        return "it says too much that the source does not"
    if len(reworded_stems & source_stems) < _MIN_KEPT * len(source_stems):
        return "it leaves out too much of the source"
    return _hallucination(rewording, context)


def fault_in_reasking(reworded: str, question: str, answer: str, subject: str) -> str | None:
    """Why a paraphrase of a question must be dropped, or None.

    A question has few words, so its paraphrase may replace most of them.
    """
    if holds(reworded, answer) and not holds(question, answer):
        return "it gives its own answer away"
    if lost := _names_and_numbers(question) - _stems(reworded) - _stems(subject):
        return f"it leaves out {min(lost)!r}"
    if not _stems(reworded) & _stems(question):
        return "it asks something else"
    return _hallucination(reworded, f"{question} {subject}")


def _hallucination(text: str, context: str) -> str | None:
    new = _names_and_numbers(text) - _stems(context)
    return f"the source does not have {min(new)!r}" if new else None


def _names_and_numbers(text: str, numbers: bool = True) -> set[str]:
    """The stems of the names and numbers in `text`.

    A sentence's first word is capitalised anyway, so it counts only if another such word follows.
    """
    inner = re.sub(rf"(^|[.?!:]\s+)\W*[^\W\d]++(?! {_CAPITALISED})", " ", text)
    figures = re.findall(r"\d[\d.,]*", text) if numbers else []
    return _stems(" ".join([*NAME.findall(inner), *figures]))


def _stems(text: str) -> set[str]:
    words = filter(is_content, words_of(text))
    return {re.sub(r"(?<=\D{3})(ing|ed|es|e|s)$", "", word) for word in words}
