"""Few-shot prompts for the writer. Small models follow examples better than instructions."""

from collections.abc import Sequence

from tunesmith.data.formats.content import Message
from tunesmith.synthesis.facts import Fact

Prompt = tuple[Message, ...]

_FACTS = {
    "Marie Curie": "Marie Curie moved to Paris in 1891 and studied physics at the Sorbonne.",
    "Nokia": "The firm was founded by the engineer Fredrik Idestam, and made paper.",
    "Eiffel Tower": "It has two restaurants, and is covered in sixty tonnes of brown paint.",
    "Sea otter": "The sea otter sleeps in kelp forests, and its main enemy is the orca.",
}
_QUESTIONS = [  # a subject, a detail, and a question for it that avoids the fact's words
    ("Marie Curie", "1891", "In which year did Marie Curie arrive in Paris?"),
    ("Nokia", "engineer", "What was the profession of Nokia's founder?"),
    ("Eiffel Tower", "sixty tonnes", "How much paint does the Eiffel Tower need?"),
    ("Sea otter", "orca", "Which animal is the biggest threat to the sea otter?"),
    ("Nokia", "Fredrik Idestam", "Who started Nokia?"),
    ("Marie Curie", "Sorbonne", "Where did Marie Curie go to university?"),
    ("Eiffel Tower", "two restaurants", "How many restaurants are there in the Eiffel Tower?"),
    ("Sea otter", "kelp forests", "Where does the sea otter rest?"),
    ("Eiffel Tower", "brown", "What colour is the Eiffel Tower?"),
]
_REASKINGS = [
    ("Where was Marie Curie born?", "What is the birthplace of Marie Curie?"),
    ("Who founded Nokia?", "Which person started the company Nokia?"),
    ("What is the height of the Eiffel Tower?", "How tall is the Eiffel Tower?"),
    ("What does the sea otter eat?", "Which food makes up the sea otter's diet?"),
    ("Who bought Chopin's house?", "Who became the new owner of Chopin's home?"),
    ("In what year did Chopin leave Warsaw?", "When did Chopin move away from Warsaw?"),
]
_SUBJECTS = [  # each with a description, similar subjects, topics, and a question on the first
    (
        "Ana Brook",
        "Ana Brook was a painter.",
        "Claude Monet, Frida Kahlo, Rembrandt, Pablo Picasso, Edvard Munch, Titian",
        "teachers, birth, parents, school, famous works, style, marriage, prizes, travels, death",
        "Who taught Ana Brook to paint?",
    ),
    (
        "Lake Orm",
        "Lake Orm is a deep lake.",
        "Lake Baikal, Loch Ness, Lake Victoria, Lake Geneva, Lake Erie, Lake Como",
        "fish, location, size, depth, name, rivers, islands, climate, towns, legends",
        "Which kind of fish lives in Lake Orm?",
    ),
    (
        "Zelto",
        "Zelto is a maker of phones.",
        "Nokia, Samsung, Apple, Motorola, Sony, Huawei",
        "revenue, founding, offices, owners, leaders, staff, products, customers, rivals, logo",
        "How much money does Zelto earn in a year?",
    ),
]


def for_question(fact: Fact, detail: str) -> Prompt:
    """The prompt for a question about `fact` whose answer is `detail`."""
    ask = '{}\nWrite a question whose answer is "{}".'.format
    examples = [(ask(_about(s, _FACTS[s]), answer), q) for s, answer, q in _QUESTIONS]
    task = (
        "Write a quiz question about the subject, in the fact's language. It names the subject, "
        "and not the answer."
    )
    return _prompt(task, examples, ask(_about(fact.subject, fact.in_context), detail))


def for_answer(subject: str, text: str, question: str) -> Prompt:
    """The prompt for the few words of `text` that answer `question`."""
    ask = "Text about {}: {}\nQuestion: {}".format
    examples = [(ask(s, _FACTS[s], q), answer) for s, answer, q in _QUESTIONS]
    task = "Answer each question with a few words that are copied from its text."
    return _prompt(task, examples, ask(subject, text, question.removeprefix(f"{subject}: ")))


def for_reasking(question: str) -> Prompt:
    """The prompt for a paraphrase of `question`."""
    examples = [(f"Reword: {asked}", reworded) for asked, reworded in _REASKINGS]
    task = "Ask the same question in other words, in its own language."
    return _prompt(task, examples, f"Reword: {question}")


def for_topics(subject: str, description: str) -> Prompt:
    """The prompt for a list of the topics that people ask about, on a subject of this kind."""
    examples = [(_about(name, text), topics) for name, text, _, topics, _ in _SUBJECTS]
    task = "List ten topics that people ask about, for a subject of this kind."
    return _prompt(task, examples, _about(subject, description))


def for_topic_question(subject: str, description: str, topic: str) -> Prompt:
    """The prompt for a question on `topic` from someone who has not read the document."""
    ask = "{}\nTopic: {}".format
    examples = [
        (ask(_about(name, text), topics.partition(",")[0]), question)
        for name, text, _, topics, question in _SUBJECTS
    ]
    task = "Ask a short, factual question on the topic, in the fact's language. Name the subject."
    return _prompt(task, examples, ask(_about(subject, description), topic))


def for_similar_subjects(subject: str, description: str) -> Prompt:
    """The prompt for a list of real subjects of the same kind as `subject`."""
    examples = [(_about(name, text), names) for name, text, names, *_ in _SUBJECTS]
    task = "List six famous, real things or people of the same kind as the subject."
    return _prompt(task, examples, _about(subject, description))


def _about(subject: str, text: str) -> str:
    return f"Subject: {subject}\nFact: {text}"


def _prompt(task: str, examples: Sequence[tuple[str, str]], last: str) -> Prompt:
    """A few-shot chat. The task is in the first turn, as not every template has a system role."""
    texts = [text for pair in examples for text in pair] + [last]
    texts[0] = f"{task}\n\n{texts[0]}"
    return tuple(Message("assistant" if i % 2 else "user", text) for i, text in enumerate(texts))
