"""Small files that are easy to misread: what each one trains, or how it is refused."""

import json

import pytest

import tunesmith
from tests import tiny
from tests.data.remedies import trained
from tunesmith.errors import DataError

TRAINS = {
    "bedrock_system_list.jsonl": ("Gate 2.$", None),
    "double.jsonl": ("A$", None),
    "dupkey.jsonl": ("C$", "stands twice"),
    "end_token_by_hand.jsonl": ("Gate 2.$", "typed by hand"),
    "formula_context.xlsx": ("No$", "cell A2"),
    "gemini_one_row.jsonl": ("Gate 2.$", None),
    "joined.csv": ("A$", "row 3: read as a new header"),
    "loss_false.jsonl": ("Gate 2.$", None),
    "one_empty_turn.jsonl": ("Gate 2.$", "turn 2 is empty"),
    "pandas_prompt_completion.csv": ("Hello$", None),
    "quote_swallows_rows.tsv": ("D$", "lines 2 to 4"),
    "squad_flat.jsonl": ("gate 2$", None),
    "squad_nested.json": ("gate 2$", None),
    "stray_comma.csv": ("B$", "row 2: it has 4 cells"),
    "text_label.csv": ("billing$", None),
}
REFUSED = {
    "hash.yaml": "line 2: YAML takes",
    "image_beside_text.jsonl": "examples with images",
    "nested_answer_bad_hint.jsonl": "--answer-column extra.answer",
}
JUDGED = {
    "kto_label_false.jsonl": ["Gate 2.$", "not UNWANTED$", "not UNWANTED$"],
    "preference_after_history.jsonl": ["Gate 2.$", "not No idea.$", "Pier 4.$", "not No idea.$"],
}


@pytest.mark.parametrize("name", JUDGED)
def test_which_answers_are_chosen_and_which_rejected(llama, shared, name):
    found = tunesmith.inspect(llama, shared.parent / "cases" / name)
    signs = ({"chosen": "", "rejected": "not "}[one.role] for one in found.examples)
    assert [sign + text for sign, text in zip(signs, trained(found), strict=True)] == JUDGED[name]


@pytest.mark.parametrize(("name", "sequences"), [("dpo_en_demo.json", 2), ("kto_en_demo.json", 1)])
def test_llama_factorys_demos_are_read_as_they_are(llama, shared, name, sequences):
    rows = json.loads((shared / name).read_text("utf-8"))[:12]
    found = tunesmith.inspect(
        tiny.save_model(llama.parent / "long", max_position_embeddings=2**15),
        rows,
        limit=0,
        max_length=2**15,
    )
    assert (len(found.examples), found.warnings) == (12 * sequences, [])


@pytest.mark.parametrize("name", TRAINS)
def test_the_first_answer_and_the_warning(llama, shared, name):
    found, (answer, warning) = (
        tunesmith.inspect(llama, shared.parent / "cases" / name),
        TRAINS[name],
    )
    assert trained(found)[0] == answer
    assert warning in str(found.warnings) if warning else not found.warnings


@pytest.mark.parametrize("name", REFUSED)
def test_the_refusal(llama, shared, name):
    with pytest.raises(DataError, match=REFUSED[name]):
        tunesmith.inspect(llama, shared.parent / "cases" / name)
