"""Generating questions: for each detail of a fact, in other words, and without the document.

The writer answers each question from the text, which decides whether the question is taught. The
reply that is trained is the sentence that holds the answer, in the document's own words. So nothing
that the writer invents is taught, and a question that is misunderstood gets a true reply.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import cycle

from tunesmith.data.formats.questions import Question
from tunesmith.data.replies import holds, words_of
from tunesmith.evaluation.retrieval import Index
from tunesmith.inference.prompts import Reply
from tunesmith.synthesis import prompts, wording
from tunesmith.synthesis.drafter import Drafter, items_of, room_for
from tunesmith.synthesis.facts import Fact, passages_of, text_of, under_its_heading

_ROUNDS = 2
_TOPIC_LISTS, _LIST_TOKENS = 4, 48
_QUESTION_TOKENS, _ANSWER_TOKENS = 24, 16
_LONGEST_OWN = 400  # characters of a user's question that is still reworded


@dataclass(frozen=True, slots=True)
class Pair:
    """A question that passed its checks, with its answer and source."""

    question: str
    reply: str  # what is trained
    short: str  # the part of it that recall looks for
    subject: str
    where: str


def _open_book_answers(drafter: Drafter, jobs: list[tuple[str, str, str]]) -> list[Reply]:
    """The writer's answer to each (subject, text, question), from that text."""
    orders = ((prompts.for_answer(*job), _ANSWER_TOKENS) for job in jobs)
    return drafter.greedy("Answering from the document", orders)


def _answered(drafter: Drafter, asked: list[tuple[Fact, str]]) -> list[Pair | None]:
    """Each question with its answer from its own fact, or None if the fact has none."""
    answers = _open_book_answers(
        drafter, [(fact.subject, fact.in_context, question) for fact, question in asked]
    )
    return [_supported(drafter, *one, answer) for one, answer in zip(asked, answers, strict=True)]


def _supported(drafter: Drafter, fact: Fact, question: str, answer: Reply) -> Pair | None:
    """The question and the writer's answer as a pair, or None if the fact does not support it."""
    text = answer.strip().partition("\n")[0]
    short = wording.answer_in(text, question, fact.text, fact.subject)
    fault = wording.fault_in_answer(text, question, f"{fact.heading} {fact.in_context}")
    fault = fault or (None if short else "its answer is not in the source, or it gives it away")
    is_kept = drafter.passes(f"{question} -> {text}", fault, fact.where)
    return Pair(question, fact.text, short, fact.subject, fact.where) if is_kept else None


def _key_of(question: str) -> str:
    """What two wordings of a question share if they differ only in case and punctuation."""
    return " ".join(words_of(question))


@dataclass(slots=True)
class Asker:
    """Collects distinct, supported pairs about `facts`, about `wordings` for each."""

    drafter: Drafter
    facts: list[Fact]
    wordings: int
    pairs: dict[Fact, list[Pair]] = field(init=False)
    unanswered: list[tuple[Fact, str]] = field(default_factory=list)
    _seen: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.pairs = {fact: [] for fact in self.facts}

    def details(self, fewer_than: float = math.inf) -> list[tuple[Fact, str]]:
        """The facts' names, numbers and phrases that fewer than `fewer_than` questions ask for."""
        return [
            (fact, detail)
            for fact, pairs in self.pairs.items()
            for detail in wording.points_of(fact.text, fact.subject) or [fact.text]
            if sum(_agree(pair.short, detail) for pair in pairs) < fewer_than
        ]

    def ask_for_details(self) -> None:
        """Ask for each detail, and again for those that are still missed.

        A sentence's details are each other's cues, so its fact is asked from every direction.
        """
        tries = math.ceil(self.wordings / 6)
        for _ in range(_ROUNDS):
            jobs = [job for job in self.details(fewer_than=tries) for _ in range(tries)]
            orders = ((prompts.for_question(f, d), room_for(f.text[:60])) for f, d in jobs)
            drafts = zip(jobs, self.drafter.sample("Asking", orders), strict=True)
            asked = [(f, q) for (f, _), draft in drafts if (q := self._usable(draft.strip(), f))]
            for (fact, _), pair in zip(asked, _answered(self.drafter, asked), strict=True):
                self.pairs[fact] += [pair] if pair else []

    def reword(self) -> None:
        """Ask again in other words, until each answer has its share of the wordings."""
        jobs = []
        for fact, pairs in self.pairs.items():
            answers = Counter(pair.short for pair in pairs)
            for pair in pairs:
                jobs += [(fact, pair)] * math.ceil(self.wordings / 3 / answers[pair.short] - 0.5)
        orders = ((prompts.for_reasking(p.question), room_for(p.question)) for _, p in jobs)
        drafts = zip(jobs, self.drafter.sample("Rewording", orders), strict=True)
        asked = [(f, q, p) for (f, p), draft in drafts if (q := self._usable(draft.strip(), f))]
        found = _answered(self.drafter, [one[:2] for one in asked])
        for (fact, question, first), new in zip(asked, found, strict=True):
            fault = None if new and _agree(new.short, first.short) else "it asks something else"
            if new and self.drafter.passes(question, fault, fact.where):
                self.pairs[fact].append(replace(first, question=question))

    def ask_unseen(self) -> None:
        """Ask what someone who has not read the document would, and look each answer up."""
        passages = passages_of(self.facts)
        texts = list(map(text_of, passages))
        index = Index(list(map(under_its_heading, passages)))
        asked = [(question, index.best(question)) for _, _, question in self._on(self._topics())]
        jobs = [(passages[n][0].subject, texts[n], question) for question, n in asked]
        sentences = [Index([fact.text for fact in passage]) for passage in passages]
        answers = _open_book_answers(self.drafter, jobs)
        for (question, n), answer in zip(asked, answers, strict=True):
            fact = passages[n][sentences[n].best(answer)]
            if wording.is_foreign(answer, wording.stems(texts[n]), fact.subject):
                self.unanswered.append((fact, question))
            elif pair := _supported(self.drafter, fact, question, answer):
                self.pairs[fact].append(pair)

    def ask_off_topic(self, words: list[str]) -> None:
        """Ask about each subject together with `words`, which the documents do not have."""
        asked = self._on(list(zip(cycle(self._firsts()), words, strict=False)))
        self.unanswered += [
            (fact, question)
            for fact, word, question in asked
            if wording.stems(word) <= wording.stems(question)
        ]

    def reword_own(self, questions: list[Question], subjects: list[str]) -> list[Pair]:
        """Paraphrases of the user's single-turn questions, each with the user's answer."""
        self._seen |= {_key_of(question.text) for question in questions}
        short = [q for q in questions if len(q.asked.messages) == 1 and len(q.text) < _LONGEST_OWN]
        jobs = [question for question in short for _ in range(math.ceil(self.wordings / 2))]
        orders = ((prompts.for_reasking(own.text), room_for(own.text)) for own in jobs)
        drafts, found = self.drafter.sample("Rewording your questions", orders), []
        for own, draft in zip(jobs, drafts, strict=True):
            text, answer = draft.strip(), own.answers[0]
            subject = wording.subject_of(own.text, subjects)
            fault = wording.fault_in_reasking(text, own.text, answer, subject)
            fault = fault if draft.stopped else "it was cut short"
            if self.drafter.passes(text, fault, own.where) and self._is_new(text):
                gist = wording.gist_of(answer, own.text)
                found.append(Pair(text, answer, gist, subject, own.where))
        return found

    def _firsts(self) -> list[Fact]:
        """Each subject's first sentence, which usually says what kind of thing it is."""
        return list({fact.subject: fact for fact in reversed(self.facts)}.values())

    def _topics(self) -> list[tuple[Fact, str]]:
        lists = [fact for fact in self._firsts() for _ in range(_TOPIC_LISTS)]
        orders = ((prompts.for_topics(f.subject, f.text), _LIST_TOKENS) for f in lists)
        replies = zip(lists, self.drafter.sample("Listing topics", orders), strict=True)
        topics = [(fact, item.lower()) for fact, reply in replies for item in items_of(reply)]
        return [*dict.fromkeys(topics)] * math.ceil(self.wordings / 6)

    def _on(self, topics: list[tuple[Fact, str]]) -> list[tuple[Fact, str, str]]:
        """Each (first sentence, topic) that gets a usable question, with that question."""
        orders = (
            (prompts.for_topic_question(f.subject, f.text, topic), _QUESTION_TOKENS)
            for f, topic in topics
        )
        drafts = zip(topics, self.drafter.sample("Asking by topic", orders), strict=True)
        return [(f, t, q) for (f, t), draft in drafts if (q := self._usable(draft.strip(), f))]

    def _usable(self, draft: str, fact: Fact) -> str | None:
        """The draft as a question that stands alone, or None if it is faulty or a repeat."""
        fault = wording.fault_in_question(draft, f"{fact.heading} {fact.in_context}")
        if not self.drafter.passes(draft, fault, fact.where):
            return None
        question = wording.standing_alone(draft, fact.subject)
        return question if self._is_new(question) else None

    def _is_new(self, question: str) -> bool:
        is_new = _key_of(question) not in self._seen
        self._seen.add(_key_of(question))
        return is_new


def _agree(one: str, other: str) -> bool:
    return holds(one, other) or holds(other, one)
