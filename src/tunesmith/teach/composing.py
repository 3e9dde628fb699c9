"""Lessons from facts: each in several wordings, as text and as the answer to questions.

A written question is answered with its source sentence, so a weak writer can ask badly but cannot
put a false answer in the model's mouth.
"""

import math
import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import cycle, groupby, islice

from tunesmith.data.formats.questions import Question, holds, words_of
from tunesmith.teach import prompts, wording
from tunesmith.teach.facts import Fact
from tunesmith.teach.lessons import Lessons, Row
from tunesmith.teach.material import Material
from tunesmith.teach.writers import Order, Writer, written

_MOST_TESTS = 40
_TEMPERATURE = 0.9
_QUESTION = re.compile(
    r"(?is)\W*Q(?:uestion)?\W*?:\**\s*(.+?)\s*\n\W*A(?:nswer)?\W*?:\**\s*([^\n]*)"
)


@dataclass(frozen=True, slots=True)
class Asked:
    """A question that passed its checks."""

    question: str
    reply: str  # what is trained
    short: str  # what a reply must hold, if that can be told
    subject: str
    where: str


@dataclass(slots=True)
class Composer:
    writer: Writer
    wordings: int
    seed: int
    lessons: Lessons = field(default_factory=Lessons)
    trained: list[Asked] = field(default_factory=list)
    tested: list[Asked] = field(default_factory=list)

    def compose(self, material: Material, subject: str | None) -> None:
        rewordings = self._reword(material.facts)
        self.lessons.train += self._texts(material.facts, rewordings)
        subjects = [subject] if subject else [*dict.fromkeys(f.subject for f in material.facts)]
        own = self._reask(material.questions, subjects)
        self._divide([*own, *self._ask(material.facts)], material.questions)

    def _reword(self, facts: list[Fact]) -> dict[Fact, list[str]]:
        """Each fact's own sentence comes first. Out of its place, an "It" would be guessed at."""
        jobs = [(f, n) for f in facts if not f.before for n in range(self._versions - 1)]
        orders = [self._order(prompts.for_rewording(f), _room(f.text), n) for f, n in jobs]
        found = {fact: [fact.text] for fact in facts}
        for (fact, _), reply in zip(jobs, written(self.writer, orders, "Rewording"), strict=True):
            fault = wording.fault_in_rewording(text := reply.strip(), fact.text, _context(fact))
            if self._passes(text, fault if reply.stopped else "it was cut short", fact.where):
                found[fact] += [] if text in found[fact] else [text]
        return found

    def _texts(self, facts: list[Fact], rewordings: dict[Fact, list[str]]) -> list[Row]:
        """Each section as it stands, and then reworded and shuffled."""
        rows: list[Row] = []
        for heading, section in groupby(facts, lambda fact: fact.heading):
            units: list[list[Fact]] = []
            for fact in section:  # one that leans on the one before it stays behind it
                units += [] if fact.before and units else [[]]
                units[-1].append(fact)
            for version in range(self._versions):
                chosen = (rewordings[f][version % len(rewordings[f])] for u in units for f in u)
                row = {"text": f"{heading}\n\n{' '.join(chosen)}", "kind": "text"}
                rows.append(row | {"written_by": self._by if version else "the document"})
                random.Random(f"{self.seed} {version}").shuffle(units)
        return rows

    def _ask(self, facts: list[Fact]) -> list[list[Asked]]:
        """In two rounds. The second starts with the points that the first has missed."""
        found: dict[Fact, list[Asked]] = {fact: [] for fact in facts}
        for round_, task in enumerate(["Asking", "Asking again"][: self.wordings]):
            jobs = [
                (fact, point, 1000 * round_ + n)
                for fact in facts
                for n, point in enumerate(self._points(fact, found[fact]))
            ]
            orders = [self._order(prompts.for_question(f, p), 32 + _room(p), n) for f, p, n in jobs]
            for (fact, *_), reply in zip(jobs, written(self.writer, orders, task), strict=True):
                parts = _QUESTION.match(reply)
                question, short = (parts[1], parts[2].strip().rstrip(".")) if parts else ("", "")
                fault = wording.fault_in_question(question, short, fact.text, _context(fact))
                if self._passes(reply.strip(), fault, fact.where):
                    question = wording.standing_alone(question, fact.subject)
                    answer = wording.with_its_subject(fact.text, question, fact.subject)
                    found[fact].append(Asked(question, answer, short, fact.subject, fact.where))
        return list(found.values())

    def _points(self, fact: Fact, so_far: list[Asked]) -> list[str]:
        """Those for one round. A sentence with more in it gets more questions."""
        points = wording.points_of(fact.text, fact.subject) or [fact.text]
        points.sort(key=lambda point: sum(holds(point, asked.short) for asked in so_far))
        wanted = math.ceil(self.wordings / 2 * min(1.5, (len(points) + 3) / 6))
        return list(islice(cycle(points), wanted))

    def _reask(self, questions: list[Question], subjects: list[str]) -> list[list[Asked]]:
        """The user's rows are trained as they are. Those that stand alone are also reworded."""
        self.lessons.train += [_as_given(question) for question in questions]
        alone = [q for q in questions if len(q.asked.messages) == 1 and len(q.text) < 400]
        jobs = [(question, n) for question in alone for n in range(math.ceil(self.wordings / 2))]
        orders = [self._order(prompts.for_reasking(q.text), _room(q.text), n) for q, n in jobs]
        found: dict[str, list[Asked]] = defaultdict(list)
        replies = written(self.writer, orders, "Rewording your questions")
        for (own, _), reply in zip(jobs, replies, strict=True):
            subject = wording.subject_of(own.text, subjects)
            fault = wording.fault_in_reasking(reply.strip(), own.text, own.answers[0], subject)
            if self._passes(
                reply.strip(), fault if reply.stopped else "it was cut short", own.where
            ):
                short = wording.gist_of(own.answers[0], own.text)
                found[own.where].append(
                    Asked(reply.strip(), own.answers[0], short, subject, own.where)
                )
        return list(found.values())

    def _divide(self, groups: list[list[Asked]], own: list[Question]) -> None:
        """A wording is held out only if another with its answer is trained, and no copy is."""
        seen = {_key(question.text) for question in own}
        distinct: list[list[Asked]] = []
        for group in groups:
            distinct.append([])
            for asked in group:
                if _key(asked.question) not in seen:
                    seen.add(_key(asked.question))
                    distinct[-1].append(asked)
        originals = {question.where for question in own}
        candidates = []
        for group in distinct:
            shorts = Counter(_key(asked.short) for asked in group)
            fit = [a for a in group if shorts[_key(a.short)] + (a.where in originals) > 1]
            if fit := list(filter(_can_test, reversed(fit))):
                candidates.append(min(fit, key=lambda a: a.short.islower()))  # names tell most
        self.tested = candidates[:: math.ceil(len(candidates) / _MOST_TESTS) or 1]
        self.trained = [a for group in distinct for a in group if a not in self.tested]
        self.lessons.train += [self._row(asked, asked.reply) for asked in self.trained]
        self.lessons.test += [self._row(asked, asked.short) for asked in self.tested]

    def _passes(self, text: str, fault: str | None, where: str) -> bool:
        if fault:
            row = {"written": text, "reason": fault, "source": where, "written_by": self._by}
            self.lessons.dropped.append(row)
        return not fault

    def _order(self, prompt: prompts.Prompt, tokens: int, number: int) -> Order:
        return Order(prompt, tokens, _TEMPERATURE).seeded(self.seed, number)

    def _row(self, asked: Asked, answer: str) -> Row:
        row = {"question": asked.question, "answer": answer, "kind": "question"}
        return row | {"source": asked.where, "written_by": self._by}

    @property
    def _versions(self) -> int:
        return 1 + self.wordings // 4

    @property
    def _by(self) -> str:
        return f"model: {self.writer.name}"


def _as_given(question: Question) -> Row:
    turns = [{"role": turn.role, "content": turn.content} for turn in question.asked.messages]
    row: Row = {"question": question.text, "answer": question.answers[0]}
    if len(turns) > 1:
        row = {"messages": [*turns, {"role": "assistant", "content": question.answers[0]}]}
    return row | {"kind": "question", "source": question.where, "written_by": "you"}


def _can_test(asked: Asked) -> bool:
    is_the_subject = wording.mention_of(asked.subject).fullmatch(asked.short)
    return 0 < len(words_of(asked.short)) <= wording.LONGEST_ANSWER and not is_the_subject


def _context(fact: Fact) -> str:
    return f"{fact.heading} {fact.before} {fact.text}"


def _room(text: str) -> int:
    """Tokens for a rewording, in any script."""
    return 16 + len(text.encode()) // 3


def _key(question: str) -> str:
    return " ".join(words_of(question))
