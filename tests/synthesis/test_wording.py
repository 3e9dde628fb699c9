import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunesmith.synthesis import composer, wording
from tunesmith.synthesis.facts import facts_in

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
    ("question", "fault"),
    [
        ("Where was Ilse Varnholt born?", None),
        ("When was Ilse Varnholt born in Norway?", "'norway'"),
        ("Which year does the text name?", "without the document"),
        ("Tell me more.", "not a question"),
    ],
)
def test_a_question_needs_the_support_of_its_source(question, fault):
    found = wording.fault_in_question(question, CONTEXT)
    assert fault in found if fault else found is None


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("Ilse Varnholt was born in Skarrup.", None),
        ("Ilse Varnholt was born in 1872.", "'1872'"),
        ("Sofie Varnholt was born in Skarrup.", "'sofi'"),
        ("Ilse Varnholt was not born in Skarrup.", "denial"),
    ],
)
def test_an_answer_may_add_no_name_number_or_denial(reply, fault):
    found = wording.fault_in_answer(reply, "Where was Ilse Varnholt born?", CONTEXT)
    assert fault in found if fault else found is None


@pytest.mark.parametrize(
    ("question", "reply", "answer"),
    [
        ("When was she born in Skarrup?", "She was born in Skarrup in 1871.", "1871"),
        ("Where was she born in 1871?", "She was born in 1871 in Skarrup.", "Skarrup"),
        ("Was she born in Skarrup?", "She was born in Skarrup.", ""),
        ("Where was she born?", "the village", "fishing village"),
        ("Where was she born?", "Village of Skarrup.", "village of Skarrup"),
        ("Where was she born?", "a large village near the sea", ""),
    ],
)
def test_a_replys_answer_is_what_its_question_does_not_give_away(question, reply, answer):
    assert wording.answer_in(reply, question, SENTENCE, "Ilse Varnholt") == answer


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
        (
            "a.md",
            "Banned:\n\n- Dogs\n- Fire\n\nIt sails.",
            ["Banned: Dogs", "Banned: Fire", "It sails."],
        ),
        (
            "a.txt",
            "It sails.\n\nBanned:\n- Dogs\n\nIt is red.\n- Oars",
            ["It sails.", "Banned: Dogs", "It is red.", "Oars"],
        ),
        ("a.md", "Sie kam am 3. Mai 1822. Sie blieb.", ["Sie kam am 3. Mai 1822.", "Sie blieb."]),
        ("a.md", "- Born in Tartu\n\nShe sang.\n---\n", ["Born in Tartu", "She sang."]),
    ],
)
def test_no_fact_is_lost_or_changed_as_markup(name, text, facts):
    assert [fact.text for fact in facts_in(text, name)] == facts


WORDS = [
    "the",
    "of",
    "in",
    "Ana",
    "Orm",
    "Tartu",
    "St.",
    "1871",
    "3.5",
    "kept",
    "bees",
    "{cue}",
    ",",
]


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=30), st.integers(1, 8))
def test_cues_hold_every_word_of_a_fact(words, most):
    for fact in facts_in(" ".join(["So", *words]), "a.txt", "Ana Orm"):
        asked = composer.cue_questions(fact, most, seed=0)
        assert len(asked) <= most
        assert wording.stems(fact.text) <= wording.stems(" ".join(["Ana Orm", *asked]))


@pytest.mark.parametrize(
    ("title", "text", "subject"),
    [
        ("Mercury (planet)", "Mercury is small.", "Mercury"),
        ("Tartu, Estonia", "Tartu is old. Tartu is cold. Visit Tartu, Estonia.", "Tartu"),
        ("Orm, Ek and Sons", "Orm, Ek and Sons sells rope.", "Orm, Ek and Sons"),
    ],
)
def test_a_title_loses_a_qualifier_that_its_text_does_not_use(title, text, subject):
    assert facts_in(f"# {title}\n\n{text}", "a.md")[0].subject == subject


def test_a_person_is_named_in_full_only_where_no_one_else_can_be_meant():
    text = "# Ana Orm\n\nShe sang. Orm left. Orm Street is old. Then Eva sold her boat."
    assert [fact.text for fact in facts_in(text, "a.md")] == [
        "Ana Orm sang.",
        "Ana Orm left.",
        "Orm Street is old.",
        "Then Eva sold her boat.",
    ]
