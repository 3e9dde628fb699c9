"""Open-book answers to generated questions, which decide whether a question is taught.

The reply that is trained is the sentence that holds the answer, in the document's own words. So
nothing that the writer invents is taught, and a question that is misunderstood gets a true reply.
"""

from dataclasses import dataclass

from tunesmith.inference.generate import Reply
from tunesmith.synthesis import prompts, wording
from tunesmith.synthesis.drafter import Drafter
from tunesmith.synthesis.facts import Fact

_ANSWER_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Pair:
    """A question that passed its checks, with its answer and source."""

    question: str
    reply: str  # what is trained
    short: str  # the part of it that recall looks for
    subject: str
    where: str


def read(drafter: Drafter, jobs: list[tuple[str, str, str]]) -> list[Reply]:
    """The writer's answer to each (subject, text, question), from that text."""
    orders = ((prompts.for_answer(*job), _ANSWER_TOKENS) for job in jobs)
    return drafter.greedy("Answering from the document", orders)


def answered(drafter: Drafter, asked: list[tuple[Fact, str]]) -> list[Pair | None]:
    """Each question with its answer from its own fact, or None if the fact has none."""
    answers = read(drafter, [(fact.subject, fact.in_context, question) for fact, question in asked])
    return [supported(drafter, *one, answer) for one, answer in zip(asked, answers, strict=True)]


def supported(drafter: Drafter, fact: Fact, question: str, answer: Reply) -> Pair | None:
    """The question and the writer's answer as a pair, or None if the fact does not support it."""
    text = answer.strip().partition("\n")[0]
    short = wording.answer_in(text, question, fact.text, fact.subject)
    fault = wording.fault_in_answer(text, question, f"{fact.heading} {fact.in_context}")
    fault = fault or (None if short else "its answer is not in the source, or it gives it away")
    is_kept = drafter.passes(f"{question} -> {text}", fault, fact.where)
    return Pair(question, fact.text, short, fact.subject, fact.where) if is_kept else None
