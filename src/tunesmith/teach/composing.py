"""Writing lessons from facts: paraphrased text, and question-answer pairs.

A generated question is answered with its source sentence, so a weak writer can ask badly but cannot
teach the model a false answer.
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

_MAX_TESTS = 40
_TEMPERATURE = 0.9
_QUESTION = re.compile(
    r"(?is)\W*Q(?:uestion)?\W*?:\**\s*(.+?)\s*\n\W*A(?:nswer)?\W*?:\**\s*([^\n]*)"
)


@dataclass(frozen=True, slots=True)
class CheckedQuestion:
    """A generated question that passed its checks, with its answer and source."""

    question: str
    reply: str  # the answer that is trained
    short: str  # the short answer that recall looks for, or "" if none was found
    subject: str
    where: str


@dataclass(slots=True)
class Composer:
    """Has a writer paraphrase facts and ask about them, and collects the results as lessons."""

    writer: Writer
    wordings: int
    seed: int
    lessons: Lessons = field(default_factory=Lessons)
    trained: list[CheckedQuestion] = field(default_factory=list)
    tested: list[CheckedQuestion] = field(default_factory=list)

    def compose(self, material: Material, subject: str | None) -> None:
        """Write the text and question rows for `material`, and split off the test questions."""
        rewordings = self._reword(material.facts)
        self.lessons.train += self._texts(material.facts, rewordings)
        subjects = [subject] if subject else [*dict.fromkeys(f.subject for f in material.facts)]
        own = self._paraphrase_questions(material.questions, subjects)
        self._split([*own, *self._generate_questions(material.facts)], material.questions)

    def _reword(self, facts: list[Fact]) -> dict[Fact, list[str]]:
        """The wordings of each fact, with the original sentence first.

        A sentence that refers back to another is not reworded, as the writer would have to guess.
        """
        jobs = [(f, n) for f in facts if not f.before for n in range(self._versions - 1)]
        orders = [self._order(prompts.for_rewording(f), _token_limit(f.text), n) for f, n in jobs]
        found = {fact: [fact.text] for fact in facts}
        for (fact, _), reply in zip(jobs, written(self.writer, orders, "Rewording"), strict=True):
            fault = wording.fault_in_rewording(text := reply.strip(), fact.text, _context(fact))
            if self._passes(text, fault if reply.stopped else "it was cut short", fact.where):
                found[fact] += [] if text in found[fact] else [text]
        return found

    def _texts(self, facts: list[Fact], rewordings: dict[Fact, list[str]]) -> list[Row]:
        """Text rows for each section: first as written, and then reworded and shuffled."""
        rows: list[Row] = []
        for heading, section in groupby(facts, lambda fact: fact.heading):
            units: list[list[Fact]] = []
            for fact in section:  # a sentence that refers back stays after its antecedent
                units += [] if fact.before and units else [[]]
                units[-1].append(fact)
            for version in range(self._versions):
                chosen = (rewordings[f][version % len(rewordings[f])] for u in units for f in u)
                row = {"text": f"{heading}\n\n{' '.join(chosen)}", "kind": "text"}
                rows.append(row | {"written_by": self._author if version else "the document"})
                random.Random(f"{self.seed} {version}").shuffle(units)
        return rows

    def _generate_questions(self, facts: list[Fact]) -> list[list[CheckedQuestion]]:
        """Generate questions for each fact in two rounds, the second on what the first missed."""
        found: dict[Fact, list[CheckedQuestion]] = {fact: [] for fact in facts}
        for round_, task in enumerate(["Asking", "Asking again"][: self.wordings]):
            jobs = [
                (fact, point, 1000 * round_ + n)
                for fact in facts
                for n, point in enumerate(self._points(fact, found[fact]))
            ]
            orders = [
                self._order(prompts.for_question(f, p), 32 + _token_limit(p), n) for f, p, n in jobs
            ]
            for (fact, *_), reply in zip(jobs, written(self.writer, orders, task), strict=True):
                parts = _QUESTION.match(reply)
                question, short = (parts[1], parts[2].strip().rstrip(".")) if parts else ("", "")
                fault = wording.fault_in_question(question, short, fact.text, _context(fact))
                if self._passes(reply.strip(), fault, fact.where):
                    question = wording.standing_alone(question, fact.subject)
                    answer = wording.with_its_subject(fact.text, question, fact.subject)
                    found[fact].append(
                        CheckedQuestion(question, answer, short, fact.subject, fact.where)
                    )
        return list(found.values())

    def _points(self, fact: Fact, so_far: list[CheckedQuestion]) -> list[str]:
        """The answers to ask for in one round. A sentence with more details gets more questions."""
        points = wording.points_of(fact.text, fact.subject) or [fact.text]
        points.sort(key=lambda point: sum(holds(point, asked.short) for asked in so_far))
        wanted = math.ceil(self.wordings / 2 * min(1.5, (len(points) + 3) / 6))
        return list(islice(cycle(points), wanted))

    def _paraphrase_questions(
        self, questions: list[Question], subjects: list[str]
    ) -> list[list[CheckedQuestion]]:
        """Add the user's question rows unchanged, and return paraphrases of single-turn ones."""
        self.lessons.train += [_as_given(question) for question in questions]
        single_turn = [q for q in questions if len(q.asked.messages) == 1 and len(q.text) < 400]
        jobs = [
            (question, n) for question in single_turn for n in range(math.ceil(self.wordings / 2))
        ]
        orders = [
            self._order(prompts.for_reasking(q.text), _token_limit(q.text), n) for q, n in jobs
        ]
        found: dict[str, list[CheckedQuestion]] = defaultdict(list)
        replies = written(self.writer, orders, "Rewording your questions")
        for (own, _), reply in zip(jobs, replies, strict=True):
            subject = wording.subject_of(own.text, subjects)
            fault = wording.fault_in_reasking(reply.strip(), own.text, own.answers[0], subject)
            if self._passes(
                reply.strip(), fault if reply.stopped else "it was cut short", own.where
            ):
                short = wording.gist_of(own.answers[0], own.text)
                found[own.where].append(
                    CheckedQuestion(reply.strip(), own.answers[0], short, subject, own.where)
                )
        return list(found.values())

    def _split(self, groups: list[list[CheckedQuestion]], own: list[Question]) -> None:
        """Deduplicate the questions, and split them into train and test.

        A question is held out only if another with the same answer is trained.
        """
        seen = {_key(question.text) for question in own}
        distinct: list[list[CheckedQuestion]] = []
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
            eligible = [a for a in group if shorts[_key(a.short)] + (a.where in originals) > 1]
            if eligible := list(filter(_can_test, reversed(eligible))):
                candidates.append(min(eligible, key=lambda a: a.short.islower()))  # prefer names
        self.tested = candidates[:: math.ceil(len(candidates) / _MAX_TESTS) or 1]
        self.trained = [a for group in distinct for a in group if a not in self.tested]
        self.lessons.train += [self._row(asked, asked.reply) for asked in self.trained]
        self.lessons.test += [self._row(asked, asked.short) for asked in self.tested]

    def _passes(self, text: str, fault: str | None, where: str) -> bool:
        """Whether a generated text has no fault. One that has is recorded among the dropped."""
        if fault:
            row = {"written": text, "reason": fault, "source": where, "written_by": self._author}
            self.lessons.dropped.append(row)
        return not fault

    def _order(self, prompt: prompts.Prompt, tokens: int, number: int) -> Order:
        return Order(prompt, tokens, _TEMPERATURE).seeded(self.seed, number)

    def _row(self, asked: CheckedQuestion, answer: str) -> Row:
        row = {"question": asked.question, "answer": answer, "kind": "question"}
        return row | {"source": asked.where, "written_by": self._author}

    @property
    def _versions(self) -> int:
        return 1 + self.wordings // 4

    @property
    def _author(self) -> str:
        return f"model: {self.writer.name}"


def _as_given(question: Question) -> Row:
    turns = [{"role": turn.role, "content": turn.content} for turn in question.asked.messages]
    row: Row = {"question": question.text, "answer": question.answers[0]}
    if len(turns) > 1:
        row = {"messages": [*turns, {"role": "assistant", "content": question.answers[0]}]}
    return row | {"kind": "question", "source": question.where, "written_by": "you"}


def _can_test(asked: CheckedQuestion) -> bool:
    is_the_subject = wording.mention_of(asked.subject).fullmatch(asked.short)
    return 0 < len(words_of(asked.short)) <= wording.LONGEST_ANSWER and not is_the_subject


def _context(fact: Fact) -> str:
    return f"{fact.heading} {fact.before} {fact.text}"


def _token_limit(text: str) -> int:
    """The token limit for a paraphrase of `text`, by bytes so that it suits any script."""
    return 16 + len(text.encode()) // 3


def _key(question: str) -> str:
    return " ".join(words_of(question))
