"""Composing lessons: the questions to train and to test, and the rows that need no writer."""

import logging
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from tunesmith.config import WriteOptions
from tunesmith.data.formats.questions import Question
from tunesmith.data.replies import words_of
from tunesmith.synthesis import wording
from tunesmith.synthesis.drafter import Drafter
from tunesmith.synthesis.facts import Fact, passages_of, under_its_heading
from tunesmith.synthesis.lessons import BY_RULE, LessonRow, Lessons
from tunesmith.synthesis.material import Material
from tunesmith.synthesis.questions import Asker, Pair

log = logging.getLogger(__name__)

_MAX_TESTS = 40
_TEXT_VERSIONS = 2
_UNKNOWN_SHARE, _MAX_UNKNOWN = 0.6, 200  # the share is of the trained questions


_FRAMES = (
    "What about {subject} and {cue}?",
    "What is known of {subject}'s {cue}?",
    "Which {cue}, for {subject}?",
    "{subject}: {cue}?",
)


@dataclass(slots=True)
class Composer:
    """Has a writer ask about facts and answer from them, and collects the results as lessons."""

    drafter: Drafter
    wordings: int
    lessons: Lessons = field(default_factory=Lessons)
    trained: list[Pair] = field(default_factory=list)
    tested: list[Pair] = field(default_factory=list)

    def compose(
        self, material: Material, options: WriteOptions, words: Callable[[], list[str]]
    ) -> None:
        """Write the rows for `material`, and split off the test questions.

        `words` lists common words, from which topics that the documents lack are drawn.
        """
        facts, lessons = material.facts, self.lessons
        asker = Asker(self.drafter, facts, self.wordings)
        subjects = [options.subject or "", *dict.fromkeys(fact.subject for fact in facts)]
        own = asker.reword_own(material.questions, subjects)
        asker.ask_for_details()
        asker.ask_unseen()
        asker.reword()
        self._split([*own, *(pair for some in asker.pairs.values() for pair in some)], material)

        lessons.dropped = self.drafter.dropped
        passages = passages_of(facts)
        lessons.passages += [{"text": under_its_heading(passage)} for passage in passages]
        lessons.train += map(_as_given, material.questions)
        lessons.train += self._texts(passages)
        lessons.train += [self._row(pair, pair.reply) for pair in self.trained]
        lessons.test += [self._row(pair, pair.short) for pair in self.tested]
        lessons.train += [
            {"question": question, "answer": f.text, "kind": "cue", "source": f.where} | BY_RULE
            for f in facts
            for question in cue_questions(f, math.ceil(self.wordings * 2 / 3), self.drafter.seed)
        ]
        if facts and options.unknown_reply:
            lessons.train += self._refusals(asker, words(), options.unknown_reply)
        if missed := len(asker.details(fewer_than=1)):
            details = len(asker.details())
            log.info(
                f"The writer asked for {details - missed:,} of {details:,} names, numbers and "
                "phrases. The rest are taught by keywords alone; a stronger --teacher misses fewer."
            )

    def _split(self, pairs: list[Pair], material: Material) -> None:
        """Choose the pairs to train and to test. No answer takes more than half of the wordings.

        A question is held out only if others with the same answer are trained.
        """
        groups = defaultdict(list)
        for pair in pairs:
            groups[pair.where, pair.short].append(pair)
        rng, most = random.Random(self.drafter.seed), math.ceil(self.wordings / 2)
        given = Counter(question.where for question in material.questions)
        candidates = {
            where: rng.choice(group)
            for (where, _), group in sorted(groups.items(), key=lambda item: len(item[1]))
            if len(group) + given[where] > 1 and _can_test(group[0])
        }
        self.tested = [*candidates.values()][:: math.ceil(len(candidates) / _MAX_TESTS) or 1]
        for group in groups.values():
            others = [pair for pair in group if pair not in self.tested]
            self.trained += rng.sample(others, min(most, len(others)))

    def _texts(self, passages: list[list[Fact]]) -> list[LessonRow]:
        """Each passage in its own order, and shuffled."""
        texts = []
        for passage in passages:
            units: list[list[Fact]] = []
            for fact in passage:  # a sentence that refers back stays after its antecedent
                units += [] if fact.before and units else [[]]
                units[-1].append(fact)
            for version in range(_TEXT_VERSIONS):
                texts.append(under_its_heading([fact for unit in units for fact in unit]))
                random.Random(f"{self.drafter.seed} {version}").shuffle(units)
        return [
            {"text": text, "kind": "text", "written_by": "the document"}
            for text in dict.fromkeys(texts)
        ]

    def _refusals(self, asker: Asker, words: list[str], refusal: str) -> list[LessonRow]:
        """Rows that decline a question which the documents do not answer.

        A question in the words of taught ones may well be answered after all, and is left out.
        """
        facts, seed = asker.facts, self.drafter.seed
        texts = [f"{f.heading} {f.text}" for f in facts] + [p.question for p in self.trained]
        taught, rng = wording.stems(" ".join(texts)), random.Random(seed)
        count = min(_MAX_UNKNOWN, math.ceil(_UNKNOWN_SHARE * len(self.trained)))
        foreign = [word for word in rng.sample(words, len(words)) if wording.stems(word) - taught]
        asker.ask_off_topic(foreign[:count])
        rows: list[LessonRow] = [
            {"question": question, "written_by": self.drafter.author}
            for fact, question in asker.unanswered
            if wording.is_foreign(question, taught, fact.subject)
        ]
        rows += [
            {"question": cue_question(rng.choice(facts).subject, word, seed)} | BY_RULE
            for word in foreign[count:][: count // 2]
        ]
        return [row | {"answer": refusal, "kind": "unknown"} for row in rows]

    def _row(self, pair: Pair, answer: str) -> LessonRow:
        row = {"question": pair.question, "answer": answer, "kind": "question"}
        return row | {"source": pair.where, "written_by": self.drafter.author}


def _as_given(question: Question) -> LessonRow:
    turns = [{"role": turn.role, "content": turn.content} for turn in question.asked.messages]
    row: LessonRow = {"question": question.text, "answer": question.answers[0]}
    if len(turns) > 1:
        row = {"messages": [*turns, {"role": "assistant", "content": question.answers[0]}]}
    return row | {"kind": "question", "source": question.where, "written_by": "you"}


def _can_test(pair: Pair) -> bool:
    is_the_subject = wording.mention_of(pair.subject).fullmatch(pair.short)
    return 0 < len(words_of(pair.short)) <= wording.LONGEST_ANSWER and not is_the_subject


def cue_question(subject: str, cue: str, seed: int) -> str:
    """A question about `subject` with no other content than the words `cue`."""
    return random.Random(f"{seed} {cue}").choice(_FRAMES).format(subject=subject, cue=cue)


def cue_questions(fact: Fact, most: int, seed: int) -> list[str]:
    """Up to `most` questions that between them have every name and content word of the fact.

    A cue is a few words of a sentence, which call for the whole of it. Cues need no writer, and
    cover the words that a writer misses and a user may yet ask by.
    """
    found = re.findall(rf"{wording.NAME.pattern}|\w+(?:[-.,]\w+)*", fact.text)
    words = [word for word in found if wording.stems(word) - wording.stems(fact.subject)]
    size = math.ceil(len(words) / most) or 1
    cues = (" ".join(words[start : start + size]) for start in range(0, len(words), size))
    return [cue_question(fact.subject, cue, seed) for cue in cues]
