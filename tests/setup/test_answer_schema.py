import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.inference.test_grammar import is_whole
from tunesmith.setup.answer_schema import of_values

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | st.just("private"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def chat(llama):
    return tiny.chat_of(llama, tiny.VOCABULARY)


@given(values=st.lists(VALUES, min_size=1, max_size=4), copies=st.integers(1, 2))
def test_every_answer_fits_and_no_value_is_quoted(values, copies):
    schema = of_values(values * copies)
    for value in values:
        jsonschema.validate(value, schema)
    assert "private" not in json.dumps(schema)


@given(st.lists(st.lists(st.sampled_from("abcd"), unique=True), min_size=1, max_size=4))
def test_optional_keys_can_be_written_in_the_order_of_the_answers(chat, layouts):
    answers = [dict.fromkeys(keys, 1) for keys in [*layouts, ["e"]]] * 2
    schema = of_values(answers)
    assert all(is_whole(json.dumps(answer), schema, chat) for answer in answers)


def test_a_record_has_its_keys_and_their_types():
    answers = [{"n": 1, "tags": []}, {"n": 2.5, "note": None, "tags": ["a"]}]
    answers += [{"n": 3, "note": "x", "tags": []}]
    assert of_values(answers) == {
        "type": "object",
        "properties": {
            "n": {"type": "number"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "tags": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["n", "tags"],
    }


def test_keys_that_are_data_are_neither_quoted_nor_fixed():
    answers = [{"Ada": 1, f"Person {n}": n} for n in range(30)]
    assert of_values(answers) == {"type": "object", "additionalProperties": {"type": "integer"}}


def test_a_very_deep_answer_gives_a_schema_that_can_be_enforced(chat):
    text = '{"a": ' * 400 + "1" + "}" * 400
    assert is_whole(text, of_values([json.loads(text)] * 2), chat)
