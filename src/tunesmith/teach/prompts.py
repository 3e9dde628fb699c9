"""Few-shot prompts for the writer. Small models follow examples better than instructions."""

from collections.abc import Sequence

from tunesmith.data.formats.content import Message
from tunesmith.teach.facts import Fact

Prompt = tuple[Message, ...]

_CURIE = "She moved to Paris in 1891 and studied physics at the Sorbonne."
_TOWER = "It is painted every seven years with sixty tonnes of brown paint."
_QUESTIONS = [
    ("Marie Curie", _CURIE, "1891", "In which year did Marie Curie move to Paris?"),
    ("Eiffel Tower", _TOWER, "seven years", "How often is the Eiffel Tower painted?"),
    ("Marie Curie", _CURIE, "physics", "What did Marie Curie study?"),
    (
        "Nokia",
        "The firm was founded by the engineer Fredrik Idestam.",
        "Fredrik Idestam",
        "Who started Nokia?",
    ),
    (
        "Sea otter",
        "It sleeps in kelp forests and eats urchins.",
        "kelp forests",
        "Where does the sea otter sleep?",
    ),
]
_REWORDINGS = [
    (
        "Marie Curie",
        _CURIE,
        "In 1891, Marie Curie went to Paris, where she studied physics at the Sorbonne.",
    ),
    (
        "Eiffel Tower",
        _TOWER,
        "Every seven years, sixty tonnes of brown paint are used to paint the Eiffel Tower.",
    ),
    (
        "Nokia",
        "The firm was founded by the engineer Fredrik Idestam.",
        "Fredrik Idestam, an engineer, founded Nokia.",
    ),
]
_REASKINGS = [
    ("Where was Marie Curie born?", "What is the birthplace of Marie Curie?"),
    ("Who founded Nokia?", "Which person started the company Nokia?"),
    ("What is the height of the Eiffel Tower?", "How tall is the Eiffel Tower?"),
    ("In what year did Chopin leave Warsaw?", "When did Chopin move away from Warsaw?"),
]
_SIMILAR_SUBJECTS = [
    (
        "Ana Brook",
        "Ana Brook was a painter.",
        "Claude Monet, Frida Kahlo, Rembrandt, Pablo Picasso, Edvard Munch, Titian",
    ),
    (
        "Lake Orm",
        "Lake Orm is a deep lake.",
        "Lake Baikal, Loch Ness, Lake Victoria, Lake Geneva, Lake Erie, Lake Como",
    ),
    ("Zelto", "Zelto is a maker of phones.", "Nokia, Samsung, Apple, Motorola, Sony, Huawei"),
]


def for_question(fact: Fact, point: str) -> Prompt:
    """The prompt for a question about `fact` whose answer is `point`."""
    examples = [
        (_asking(s, text, answer), f"Q: {q}\nA: {answer}") for s, text, answer, q in _QUESTIONS
    ]
    task = (
        "Write one question about the subject that the fact answers, and its short answer, copied "
        "from the fact. The question names the subject. Use the fact's language."
    )
    return _prompt(
        task, examples, _asking(fact.subject, f"{fact.before} {fact.text}".strip(), point)
    )


def for_rewording(fact: Fact) -> Prompt:
    """The prompt for a paraphrase of `fact`."""
    examples = [(_about(subject, text), reworded) for subject, text, reworded in _REWORDINGS]
    task = "Say the fact in other words and in another order. Name the subject, and add nothing."
    return _prompt(task, examples, _about(fact.subject, fact.text))


def for_reasking(question: str) -> Prompt:
    """The prompt for a paraphrase of `question`."""
    examples = [(f"Reword: {asked}", reworded) for asked, reworded in _REASKINGS]
    return _prompt("Ask the same question in other words.", examples, f"Reword: {question}")


def for_similar_subjects(subject: str, description: str) -> Prompt:
    """The prompt for a list of real subjects of the same kind as `subject`."""
    examples = [(_about(name, text), names) for name, text, names in _SIMILAR_SUBJECTS]
    task = "List six famous, real things or people of the same kind as the subject."
    return _prompt(task, examples, _about(subject, description))


def _about(subject: str, text: str) -> str:
    return f"Subject: {subject}\nFact: {text}"


def _asking(subject: str, text: str, point: str) -> str:
    return f"{_about(subject, text)}\nAsk for: {point}"


def _prompt(task: str, examples: Sequence[tuple[str, str]], last: str) -> Prompt:
    """A few-shot chat. The task is in the first turn, as not every template has a system role."""
    texts = [text for pair in examples for text in pair] + [last]
    texts[0] = f"{task}\n\n{texts[0]}"
    return tuple(Message("assistant" if i % 2 else "user", text) for i, text in enumerate(texts))
