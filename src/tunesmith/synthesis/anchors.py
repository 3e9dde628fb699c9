"""Anchors: lessons that limit forgetting by holding the model to its original predictions.

They are trained with a KL loss against the base model, not with cross-entropy. Some are the model's
own answers to ordinary prompts, and to the taught questions asked about other subjects. The rest
are contrasts: a taught answer after a question about another subject, which must stay unlikely.
Without those, the model learns that every composer was born where the taught one was.
"""

import random
from collections import Counter
from collections.abc import Iterator
from itertools import cycle

from sentencex import segment

from tunesmith.data.formats.content import Message
from tunesmith.data.replies import holds
from tunesmith.evaluation.loss import ordinary_chats
from tunesmith.inference.prompts import Reply
from tunesmith.objectives.preserve import anchor_chats
from tunesmith.synthesis import prompts, wording
from tunesmith.synthesis.composer import Composer
from tunesmith.synthesis.drafter import items_of
from tunesmith.synthesis.facts import Fact, text_of
from tunesmith.synthesis.lessons import BY_RULE, LessonRow
from tunesmith.synthesis.questions import Pair
from tunesmith.synthesis.writers import Order, Writer, written

SimilarSubjects = dict[str, list[str]]

_OTHERS_SHARE, _MIN_OTHERS, _MAX_OTHERS = 0.1, 60, 1000  # shares are of the trained questions
_CONTRASTS_SHARE, _MAX_CONTRASTS = 0.5, 200
_ORDINARY_SHARE, _MIN_ORDINARY, _MAX_ORDINARY = 0.2, 20, 48
_MAX_LEAK_TESTS = 20
_OTHER_TOKENS, _ORDINARY_TOKENS = 20, 40
_FALLBACK_SUBJECTS = [
    "Albert Einstein",
    "Tokyo",
    "Toyota",
    "the Amazon River",
    "Cleopatra",
    "Linux",
]


def find_similar_subjects(composer: Composer, facts: list[Fact]) -> SimilarSubjects:
    """For each subject, ask the writer for real, well-known subjects of the same kind.

    A name that the documents have is left out: it may be the subject's own, or have taught facts.
    """
    known = wording.stems(text_of(facts))
    about = {a.subject: f"{a.question} {a.reply}" for a in composer.tested + composer.trained}
    about |= {fact.subject: fact.text for fact in reversed(facts)}
    about.pop("", None)
    jobs = [subject for subject in about for _ in range(6)]
    orders = ((prompts.for_similar_subjects(subject, about[subject]), 48) for subject in jobs)
    similar: SimilarSubjects = {subject: [] for subject in about}
    replies = composer.drafter.sample("Naming other subjects", orders)
    for subject, reply in zip(jobs, replies, strict=True):
        similar[subject] += [
            name
            for name in items_of(reply)
            if not wording.mention_of(subject).search(name) and wording.stems(name) - known
        ]
    for subject, names in similar.items():
        distinct = list(dict.fromkeys(names))
        similar[subject] = distinct + _FALLBACK_SUBJECTS[len(distinct) :]
    return similar


def anchor(
    composer: Composer, similar: SimilarSubjects, student: Writer, system: str | None
) -> None:
    """Add the anchors, contrasts and leak tests to the composer's lessons.

    `student` is the model to be taught. Every fourth similar subject is held out, to measure leaks.
    """
    lessons, rng = composer.lessons, random.Random(composer.drafter.seed)
    held_out = {subject: names[1::4] for subject, names in similar.items()}
    usable = {
        s: [name for name in names if name not in held_out[s]] for s, names in similar.items()
    }
    leak_tests = [
        {"question": question, "answer": asked.short, "written_by": composer.drafter.author}
        for asked, question, _ in _about_others(composer.tested, held_out)
        if not holds(question, asked.short)
    ]
    lessons.others += leak_tests[:_MAX_LEAK_TESTS]
    lessons.ordinary += ordinary_chats()

    shuffled = rng.sample(composer.trained, len(composer.trained))
    others = list(dict.fromkeys(question for _, question, _ in _about_others(shuffled, usable)))
    count = min(_MAX_OTHERS, max(_MIN_OTHERS, round(_OTHERS_SHARE * len(shuffled))))
    others = others[::-1][:count]
    lessons.contrasts += _contrasts(shuffled, usable)
    count = max(_MIN_ORDINARY, round(_ORDINARY_SHARE * len(shuffled)))
    ordinary = [row["question"] for row in anchor_chats()[: min(count, _MAX_ORDINARY)]]
    first = (Message("system", system),) if system else ()
    kinds = [("other subject", others, _OTHER_TOKENS), ("ordinary", ordinary, _ORDINARY_TOKENS)]
    for kind, questions, tokens in kinds:
        orders = [Order((*first, Message("user", question)), tokens) for question in questions]
        replies = written(student, orders, f"Recording the model's own answers ({kind})")
        marks = {"anchor": True, "kind": kind, "written_by": f"model: {student.name}"}
        for question, reply in zip(questions, replies, strict=True):
            if answer := _whole_sentences(reply):
                lessons.train.append({"question": question, "answer": answer, **marks})


def _contrasts(questions: list[Pair], similar: SimilarSubjects) -> list[LessonRow]:
    """Rows that pair a taught answer with a question about another subject, even across facts."""
    counts, ranked = Counter[str](), []
    for asked, question, other in _about_others(questions, similar):
        counts[asked.where] += 1
        answer = other.join(wording.mention_of(asked.subject).split(asked.reply))
        row = {"question": question, "answer": answer, "anchor": True, "kind": "false on purpose"}
        ranked.append((counts[asked.where], row | BY_RULE))
    ranked.sort(key=lambda pair: pair[0])
    count = min(_MAX_CONTRASTS, round(_CONTRASTS_SHARE * len(questions)))
    return [row for _, row in ranked[:count]]


def _about_others(
    questions: list[Pair], similar: SimilarSubjects
) -> Iterator[tuple[Pair, str, str]]:
    """Yield each question, its version about a similar subject, and that subject.

    Questions that contain a second name are skipped, since the model would invent an answer.
    """
    rotation = {subject: cycle(names) for subject, names in similar.items()}
    for asked in questions:
        parts = wording.mention_of(asked.subject).split(asked.question)
        if len(parts) > 1 and not wording.has_a_name("it".join(parts)):
            other = next(rotation[asked.subject])
            yield asked, other.join(parts), other


def _whole_sentences(reply: Reply) -> str:
    """The reply without its unfinished last sentence, unless that is all there is.

    This matters only to full fine-tuning, which trains on these rows and learns where they stop.
    """
    sentences = [reply.text] if reply.stopped else list(segment("en", reply.text))[:-1]
    return "".join(sentences).strip() or reply.strip()
