import pytest

from tunesmith.teach import wording
from tunesmith.teach.facts import facts_in

SENTENCE = "She was born in 1871 in the fishing village of Skarrup."
CONTEXT = f"Ilse Varnholt {SENTENCE}"


def test_markdown_becomes_sentences_under_their_headings():
    text = (
        "---\ntags: a\n---\n# Lake *Orm*\n\nIt is [deep](http://x.example) and\ncold. "
        "Dr. Ek found it. It froze.\n<!-- draft -->\n\n## Fish\n\n- Pike\n\n"
        "| Kind | Kg |\n|--|--|\n| Eel | 3.5 |\n"
    )
    facts = facts_in(text, "lake.md")
    assert [(fact.heading, fact.text, fact.before) for fact in facts] == [
        ("Lake Orm", "It is deep and cold.", ""),
        ("Lake Orm", "Dr. Ek found it.", ""),
        ("Lake Orm", "It froze.", "Dr. Ek found it."),
        ("Lake Orm: Fish", "Pike", ""),
        ("Lake Orm: Fish", "Kind: Eel; Kg: 3.5.", ""),
    ]


def test_a_text_with_no_title_is_about_the_name_that_it_uses_most():
    text = "In Odense lived Ilse Varnholt. The town loved Varnholt. Varnholt left for Leipzig."
    assert facts_in(text, "notes.txt")[0].subject == "Ilse Varnholt"
    assert facts_in(text, "notes.txt", "Odense")[0].subject == "Odense"
    assert facts_in("all is in lower case here.", "notes.txt")[0].subject == "notes"
    assert facts_in(" \n", "notes.txt") == []


@pytest.mark.parametrize(
    ("question", "answer", "fault"),
    [
        ("Where was Ilse Varnholt born?", "the fishing village", None),
        ("Where was Ilse Varnholt born?", "Odense", "does not hold"),
        ("When was Ilse Varnholt born?", "187", "does not hold"),
        ("Was Ilse Varnholt born in Skarrup?", "Skarrup", "gives its own answer"),
        ("When was Ilse Varnholt born in Norway?", "1871", "'norway'"),
        ("Which year does the text name?", "1871", "without the document"),
        ("Tell me more.", "1871", "not a question"),
    ],
)
def test_a_question_needs_the_support_of_its_source(question, answer, fault):
    found = wording.fault_in_question(question, answer, SENTENCE, CONTEXT)
    assert fault in found if fault else found is None


@pytest.mark.parametrize(
    ("rewording", "fault"),
    [
        ("In 1871, Ilse Varnholt was born in Skarrup, a fishing village.", None),
        ("In 1872, Ilse Varnholt was born in Skarrup, a fishing village.", "'1871'"),
        ("Sofie Varnholt was born in 1871 in the fishing village of Skarrup.", "'sofi'"),
        ("She was not born in 1871 in the fishing village of Skarrup.", "denial"),
        ("A poor sailor's child, she was born in 1871 in the village of Skarrup.", "too much"),
    ],
)
def test_a_rewording_may_neither_add_nor_lose_a_fact(rewording, fault):
    found = wording.fault_in_rewording(rewording, SENTENCE, CONTEXT)
    assert fault in found if fault else found is None


@pytest.mark.parametrize(
    ("written", "asked"),
    [
        ("Where was she born?", "Where was Ilse Varnholt born?"),
        ("Who was her father?", "Who was Ilse Varnholt's father?"),
        ("Where are the papers?", "Ilse Varnholt: Where are the papers?"),
        ("Who wrote the Salt Cantata?", "Who wrote the Salt Cantata?"),
    ],
)
def test_a_question_says_whom_it_is_about(written, asked):
    assert wording.standing_alone(written, "Ilse Varnholt") == asked


@pytest.mark.parametrize(
    ("name", "text", "facts"),
    [
        (
            "a.txt",
            "Orm\nIt is 2*3*4 m.\n\nCall __init__ on\nit.",
            ["It is 2*3*4 m.", "Call __init__ on it."],
        ),
        ("a.md", "1871. Born in Tartu\n1949. Died", ["1871: Born in Tartu", "1949: Died"]),
        ("a.md", "- Born in Tartu\n\nShe sang.\n---\n", ["Born in Tartu", "She sang."]),
    ],
)
def test_no_fact_is_lost_or_changed_as_markup(name, text, facts):
    assert [fact.text for fact in facts_in(text, name)] == facts
