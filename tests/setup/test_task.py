"""Telling the task from the data, and holding out rows of every class."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tunesmith
from tests import tiny
from tunesmith.config import DataOptions
from tunesmith.data.batching.ordering import Subset, split
from tunesmith.data.references import References
from tunesmith.data.sources.find import require_sources
from tunesmith.setup import defaults, task
from tunesmith.setup.saved_model import SavedModel

TOOLS = [{"type": "function", "function": {"name": "fly", "parameters": {"type": "object"}}}]


def read(model, rows, **options):
    options = DataOptions.parse(options)
    saved = SavedModel.open(model, options)
    return saved.tokenise(require_sources(rows, options), options, saved.prompting)


def calling(n):
    call = {"type": "function", "function": {"name": "fly", "arguments": {"to": n}}}
    turns = [{"role": "user", "content": "Up"}, {"role": "assistant", "tool_calls": [call]}]
    turns += [{"role": "tool", "content": "Fine"}, {"role": "assistant", "content": "Done"}]
    return {"messages": turns, "tools": TOOLS}


ROWS = {
    "exact_match": lambda n: {"text": f"Ticket {n}", "label": ["1", "2", "3"][n % 3]},
    "field_f1": lambda n: {"prompt": f"Order {n}", "completion": json.dumps({"count": n})},
    "final_number": lambda n: {"question": f"Twice {n}?", "answer": f"Add them.\n#### {2 * n}"},
    "fact_recall": lambda n: {
        "question": f"Who built ship {n}?",
        "answer": f"It was made by yard {n + 99} long ago.",
    },
    "loss": lambda n: {
        "prompt": f"Write song {n}.",
        "completion": f"The river runs {n} times to the sea.",
    },
    "tool_call": calling,
}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048)


@pytest.mark.parametrize("metric", ROWS)
def test_the_metric_follows_from_the_answers(roomy, metric):
    rows = [ROWS[metric](n) for n in range(20)]
    assert task.default_metric(*read(roomy, rows, chat_template="builtin")) == metric


@pytest.mark.parametrize(
    ("file", "metric"),
    [
        ("banking77_test.csv", "exact_match"),
        ("gsm8k_test.jsonl", "final_number"),
        ("drone_training.jsonl", "tool_call"),
        ("covid_faq.csv", "fact_recall"),
        ("self_instruct_seed_tasks.jsonl", "loss"),
        ("squad/sky.md", "loss"),
    ],
)
def test_real_datasets_get_their_own_metric(shared, tmp_path, file, metric):
    model = tiny.save_model(tmp_path, max_position_embeddings=16384)
    assert (
        task.default_metric(*read(model, shared / file, chat_template="builtin", max_length=16384))
        == metric
    )


def test_a_reference_is_the_users_words_and_the_answer_and_the_prompt_of_generation(llama):
    rows = [{"question": "Who wrote\nthis?", "answer": "The river"}]
    store, chat = read(llama, rows, system="Be brief")
    (found,) = References(chat).sample(Subset.whole(store), 1)
    assert (found.prompt, found.answer) == ("Who wrote\nthis?", "The river")
    turns = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": found.prompt}]
    stock = tiny.transformers.AutoTokenizer.from_pretrained(llama)
    assert found.ids == stock.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


@settings(max_examples=15)
@given(st.lists(st.integers(3, 60), min_size=2, max_size=6), st.integers(0, 9))
def test_every_class_is_held_out_and_still_trained(llama, sizes, seed):
    labels = [label for label, size in enumerate(sizes) for _ in range(size)]
    store, _ = read(llama, [{"text": f"Row {n}", "label": f"c{c}"} for n, c in enumerate(labels)])
    assert task.has_labels(store)
    parts = split(store, defaults.eval_fraction(None, store, True), seed, stratify=True)
    trained, held = (Counter(labels[n] for n in part.numbers) for part in parts)
    assert [trained[c] + held[c] for c in range(len(sizes))] == sizes
    least = [min(5, size // 4) for size in sizes]
    if sum(least) < 8 and sum(sizes) < 40:  # too few to judge by
        assert not held
    else:
        assert all(least[c] <= held[c] <= size / 3 for c, size in enumerate(sizes))


def test_a_long_right_answer_has_room_and_a_run_remembers_its_columns(train, llama, tmp_path):
    answer = json.dumps({"river": "runs to the sea " * 3, "song": list(range(9))})
    data = tiny.write_rows(tmp_path / "t.jsonl", [{"text": "x y z", "in": "Who?", "out": answer}])
    named = {"prompt_column": "in", "answer_column": "out"}
    run = train(rows=data, method="full", max_steps=60, **named)
    result = tunesmith.evaluate(run, data)
    assert result.tokens > 48
    assert (result.metrics["exact_match"], result.unstopped) == (1, 0)
    assert result == tunesmith.evaluate(run, data, **named)
    assert tunesmith.evaluate(run, tiny.questions(3), samples=0).examples == 3


def test_a_sentence_that_states_a_fact_is_no_label_however_many_questions_it_answers(roomy):
    rows = [ROWS["fact_recall"](n % 5) | {"question": f"Who built ship {n}?"} for n in range(20)]
    tokens, chat = read(roomy, rows)
    assert (task.has_labels(tokens), task.default_metric(tokens, chat)) == (True, "fact_recall")
