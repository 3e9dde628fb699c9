"""Lexical checks that generated questions and answers are faithful to their source.

Numbers and capitalised names are checked in any language. The stop words are English.
"""

import re

from tunesmith.data.replies import holds, words_of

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
_COUNTS = {"two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "twelve"}
_NEGATION = re.compile(r"\b(not|no|never|none|nor|neither|without|cannot)\b|n['\u2019]t\b", re.I)
_PRONOUN = re.compile(r"\b(?:(he|she|it)|his|her|its)\b(?!\W*$)", re.I)
_NEEDS_THE_TEXT = re.compile(r"\b(the|this) (sentence|passage|text|fact|subject|document)\b", re.I)
_WORDS_TO_A_PRONOUN = 60  # at most, in a text about a person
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
        goes_on = is_open and token[0].isupper() == last[0].isupper() and token not in _COUNTS
        if is_word and not goes_on:
            runs.append((last.lower(), []))
        if is_word:
            runs[-1][1].append(token)
        last, is_open = token, is_word
    ranks = {
        text: 0 if not text.islower() else 1 if len(run) > 1 else 2 if lead in _LEADS else 3
        for lead, run in runs
        if not stems(text := " ".join(run)) <= stems(subject)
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


def pronouns_of(subject: str, text: str) -> tuple[str, ...]:
    """("he", "his") or ("she", "her") if the text is about such a person, or else nothing.

    It is if that pronoun is frequent, and far more so than the other one.
    """
    words = words_of(text)
    pairs = sorted([("he", "his"), ("she", "her")], key=lambda pair: sum(map(words.count, pair)))
    fewer, more = (sum(map(words.count, pair)) for pair in pairs)
    is_a_person = NAME.match(subject) and more > max(4 * fewer, len(words) / _WORDS_TO_A_PRONOUN)
    return pairs[1] if is_a_person else ()


def with_its_subject(sentence: str, subject: str, pronouns: tuple[str, ...]) -> str:
    """The sentence with a person's full name for a leading surname, or for the first pronoun.

    A pronoun stays if a name comes before it, since it may stand for that one.
    """
    first = NAME.match(sentence)
    if pronouns and first and first[0] == subject.split()[-1]:
        return subject + sentence[first.end() :]
    found = pronouns and re.search(rf"(?i)\b(?:({pronouns[0]})|{pronouns[1]})(?= \w)", sentence)
    if not found or mention_of(subject).search(sentence) or has_a_name(sentence[: found.start()]):
        return sentence
    name = subject if found[1] else f"{subject}'s"
    return sentence[: found.start()] + name + sentence[found.end() :]


def standing_alone(question: str, subject: str) -> str:
    """The question with its subject named, so that it makes sense without the document."""
    if mention_of(subject).search(question) or has_a_name(question):
        return question
    named, count = _PRONOUN.subn(lambda m: subject if m[1] else f"{subject}'s", question, count=1)
    return named if count else f"{subject}: {question}"


def fault_in_question(question: str, context: str) -> str | None:
    """Why a generated question must be dropped, or None. `context` is what the writer saw."""
    if not question.endswith(("?", "\uff1f", "\u061f")) or "\n" in question:
        return "it is not a question"
    if _NEEDS_THE_TEXT.search(question):
        return "it cannot be asked without the document"
    return _hallucination(question, context)


def answer_in(answer: str, question: str, source: str, subject: str) -> str:
    """The words of `source` that an answer gives and its question does not, or "" if none.

    An answer within one detail becomes all of it, so that its wordings are trained alike.
    """
    told = stems(answer) - stems(f"{question} {subject}")
    if not told or 2 * len(told & stems(source)) < len(told):
        return ""
    details = [point for point in points_of(source, subject) if stems(point) & told]
    quoted = re.search(rf"(?i)(?<!\w){re.escape(answer.strip('. '))}(?!\w)", source)
    is_one_detail = any(stems(answer) <= stems(point) for point in details)
    if quoted and not is_one_detail and len(words_of(quoted[0])) <= LONGEST_ANSWER:
        return quoted[0]
    return max(details, key=lambda point: len(stems(point) & told), default="")


def fault_in_answer(answer: str, question: str, context: str) -> str | None:
    """Why a question must be dropped with the writer's answer to it, or None."""
    if _NEGATION.search(answer) and not _NEGATION.search(context):
        return "it is a denial, and its source is not"
    if len(stems(question) - stems(context)) > _MAX_NEW_IN_QUESTION + len(stems(question)) // 4:
        return "it asks about what the source does not say"
    return _hallucination(f"It is {answer}", context)


def is_foreign(text: str, known: set[str], subject: str) -> bool:
    """Whether at least half of the content words of `text`, beside the subject, are not `known`."""
    words = stems(text) - stems(subject)
    return 0 < len(words) <= 2 * len(words - known)


def fault_in_reasking(reworded: str, question: str, answer: str, subject: str) -> str | None:
    """Why a paraphrase of a question must be dropped, or None.

    A question has few words, so its paraphrase may replace most of them.
    """
    if holds(reworded, answer) and not holds(question, answer):
        return "it gives its own answer away"
    if lost := _names_and_numbers(question) - stems(reworded) - stems(subject):
        return f"it leaves out {min(lost)!r}"
    if not stems(reworded) & stems(question):
        return "it asks something else"
    return _hallucination(reworded, f"{question} {subject}")


def _hallucination(text: str, context: str) -> str | None:
    new = _names_and_numbers(text) - stems(context)
    return f"the source does not have {min(new)!r}" if new else None


def _names_and_numbers(text: str, numbers: bool = True) -> set[str]:
    """The stems of the names and numbers in `text`.

    A sentence's first word is capitalised anyway, so it counts only if another such word follows.
    """
    inner = re.sub(rf"(^|[.?!:]\s+)\W*[^\W\d]++(?! {_CAPITALISED})", " ", text)
    figures = re.findall(r"\d[\d.,]*", text) if numbers else []
    return stems(" ".join([*NAME.findall(inner), *figures]))


def stems(text: str) -> set[str]:
    """The content words of `text`, without their English endings."""
    words = filter(is_content, words_of(text))
    return {re.sub(r"(?<=\D{3})(ing|ed|es|e|s)$", "", word) for word in words}
