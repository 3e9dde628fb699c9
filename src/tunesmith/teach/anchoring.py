"""Lessons that keep the rest of the model as it was. All are anchors, not learned by heart.

They are its own answers to ordinary prompts and to the taught questions about other subjects, and
contrasts: a taught answer after a question about another subject, which it is to go on finding
unlikely. Without those, it learns that every composer was born where this one was.
"""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from importlib import resources
from itertools import cycle

from sentencex import segment

from tunesmith.data.formats.content import Message
from tunesmith.data.formats.questions import holds
from tunesmith.inference.generate import Reply
from tunesmith.teach import prompts, wording
from tunesmith.teach.composing import Asked, Composer
from tunesmith.teach.facts import Fact
from tunesmith.teach.lessons import Row
from tunesmith.teach.writers import Order, Writer, written

Kin = dict[str, list[str]]

_OTHERS_SHARE, _MOST_OTHERS = 0.1, 1000  # for each taught question
_CONTRASTS_SHARE = 0.6
_ORDINARY_SHARE, _FEWEST_ORDINARY = 0.2, 20
_MOST_PROBES = 20
_OTHER_TOKENS, _ORDINARY_TOKENS = 20, 40
_ANY_KIN = ["Albert Einstein", "Tokyo", "Toyota", "the Amazon River", "Cleopatra", "Linux"]


def find_kin(composer: Composer, facts: list[Fact]) -> Kin:
    """For each subject, real ones of its kind."""
    about = {a.subject: f"{a.question} {a.reply}" for a in composer.tested + composer.trained}
    about |= {fact.subject: fact.text for fact in reversed(facts)}
    about.pop("", None)
    jobs = [(subject, n) for subject in about for n in range(6)]
    orders = [
        Order(prompts.for_kin(s, about[s]), 48, 0.7).seeded(composer.seed, n) for s, n in jobs
    ]
    kin: Kin = {subject: [] for subject in about}
    replies = written(composer.writer, orders, "Naming other subjects")
    for (subject, _), reply in zip(jobs, replies, strict=True):
        names = re.split(r"\s*(?:,(?: and)?|\n)[\s\d.*-]*", reply.strip().rstrip("."))
        kin[subject] += [
            name
            for name in names[: None if reply.stopped else -1]
            if 0 < len(name.split()) <= 4 and not wording.mention_of(subject).search(name)
        ]
    distinct = {subject: list(dict.fromkeys(names)) for subject, names in kin.items()}
    return {subject: names + _ANY_KIN[len(names) :] for subject, names in distinct.items()}


def anchor(composer: Composer, kin: Kin, student: Writer, system: str | None) -> None:
    """Every fourth other subject is kept out of training, to count leaks on."""
    lessons, chance = composer.lessons, random.Random(composer.seed)
    kept_out = {subject: names[1::4] for subject, names in kin.items()}
    usable = {s: [name for name in names if name not in kept_out[s]] for s, names in kin.items()}
    lessons.others += [
        {
            "question": question,
            "answer": asked.short,
            "written_by": f"model: {composer.writer.name}",
        }
        for asked, question, _ in _about_others(composer.tested, kept_out)
        if not holds(question, asked.short)
    ][:_MOST_PROBES]
    lessons.ordinary += _packaged("ordinary_chats.jsonl")

    shuffled = chance.sample(composer.trained, len(composer.trained))
    others = list(dict.fromkeys(question for _, question, _ in _about_others(shuffled, usable)))
    others = others[::-1][: min(_MOST_OTHERS, round(_OTHERS_SHARE * len(shuffled)))]
    lessons.contrasts += _contrasts(shuffled, usable)
    ordinary = [row["question"] for row in _packaged("ordinary_prompts.jsonl")]
    ordinary = ordinary[: max(_FEWEST_ORDINARY, round(_ORDINARY_SHARE * len(shuffled)))]
    first = (Message("system", system),) if system else ()
    kinds = [("other subject", others, _OTHER_TOKENS), ("ordinary", ordinary, _ORDINARY_TOKENS)]
    for kind, questions, tokens in kinds:
        orders = [Order((*first, Message("user", question)), tokens) for question in questions]
        replies = written(student, orders, f"Recording its own answers ({kind})")
        lessons.train += [
            {
                "question": q,
                "answer": answer,
                "anchor": True,
                "kind": kind,
                "written_by": f"model: {student.name}",
            }
            for q, reply in zip(questions, replies, strict=True)
            if (answer := _whole_sentences(reply))
        ]


def _contrasts(questions: list[Asked], kin: Kin) -> list[Row]:
    """Spread evenly over the facts."""
    counts, ranked = Counter[str](), []
    for asked, question, other in _about_others(questions, kin):
        counts[asked.where] += 1
        answer = other.join(wording.mention_of(asked.subject).split(asked.reply))
        row = {"question": question, "answer": answer, "anchor": True, "kind": "false on purpose"}
        ranked.append((counts[asked.where], row))
    ranked.sort(key=lambda pair: pair[0])
    return [row for _, row in ranked[: round(_CONTRASTS_SHARE * len(questions))]]


def _about_others(questions: list[Asked], kin: Kin) -> Iterator[tuple[Asked, str, str]]:
    """Not those with a second name in them, about which the model would invent something."""
    turns = {subject: cycle(names) for subject, names in kin.items()}
    for asked in questions:
        parts = wording.mention_of(asked.subject).split(asked.question)
        if len(parts) > 1 and not wording.has_a_name("it".join(parts)):
            other = next(turns[asked.subject])
            yield asked, other.join(parts), other


def _whole_sentences(reply: Reply) -> str:
    """If it has any. Only full training, which cannot anchor, learns to stop where this does."""
    sentences = [reply.text] if reply.stopped else list(segment("en", reply.text))[:-1]
    return "".join(sentences).strip() or reply.strip()


def _packaged(name: str) -> list[Row]:
    lines = resources.files(__package__).joinpath(name).read_text("utf-8").splitlines()
    return [json.loads(line) for line in lines]
