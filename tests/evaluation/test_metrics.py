import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunesmith.data.replies import states
from tunesmith.errors import ConfigError
from tunesmith.evaluation import metrics, user_metric
from tunesmith.evaluation.metrics import Confusion, Metric, Row

LABELS = st.sampled_from(["urgent", "not urgent", "spam", "card_arrival"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("ab`{", max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("xyz"), inner, max_size=3),
    max_leaves=6,
)


def scored(name, *pairs):
    return metrics.score(Metric(name), [Row("Which?", *pair) for pair in pairs])


@pytest.mark.parametrize(
    ("name", "answer", "reply", "value"),
    [
        ("exact_match", "urgent", "not urgent", 0),
        ("exact_match", "urgent", ' "Urgent."\n', 1),
        ("exact_match", "eleven", "11", 1),
        ("exact_match", "twenty-one", "21", 1),
        ("exact_match", "A+", "A-", 0),
        ("exact_match", "spam", "<think>urgent?</think>\nspam", 1),
        ("exact_match", '{"a": 1, "b": [2]}', '```json\n{"b":[2],"a":1.0}\n```', 1),
        ("exact_match", '{"a": true}', '{"a": 1}', 0),
        ("json_valid", "{}", 'Here it is: {"a": 1}', 0),
        ("json_valid", "{}", "[" * 100_000, 0),
        ("field_f1", '{"a": 1, "b": {"c": 2, "d": 3}}', '{"a": 1, "b": {"c": 5}}', 2 / 5),
        ("field_f1", '{"a": 1}', '{"a": 1', 0),
        ("final_number", "So 3 + 4.\n#### 1,200", "It is 7, and so $1200.00.", 1),
        ("final_number", "#### -3", "10-3", 0),
        ("final_number", "#### -3", "x = -3", 1),
        ("final_number", "#### 11", "Eleven", 1),
        ("final_number", "#### 11", "11, for each one", 1),
        ("fact_recall", "Which is Orrin Island, at 22:15", "Orrin at 22:40", 2 / 4),
        ("edit_similarity", "sitting", "kitten", 4 / 7),
        ("edit_similarity", "x  + y", "x +\ny ", 1),
        ("edit_similarity", "ab", "abababab", 1 / 4),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_reply_gets_the_score_worked_out_on_paper(name, answer, reply, value):
    assert scored(name, (answer, reply)).value == pytest.approx(value)


@pytest.mark.parametrize(
    ("reply", "answer", "is_stated"),
    [
        ("It is not urgent.", "urgent", False),
        ("non-urgent", "urgent", False),
        ("It isn't urgent", "urgent", False),
        ("not urgent", "not urgent", True),
        ("No, Paris.", "Paris", True),
        ("He was 11.", "eleven", True),
        ("vitamin C", "vitamin A", False),
    ],
)
def test_a_denied_answer_is_not_recalled_and_a_spelled_number_is(reply, answer, is_stated):
    assert states(reply, answer) is is_stated


def test_a_reply_that_was_cut_is_counted_and_has_no_final_number():
    scores = scored("final_number", ("#### 4", "2 + 2 = 4", False), ("#### 4", "2 + 2 = 4", True))
    assert (scores.rows, scores.unstopped) == ([0, 1], 1)


@given(st.lists(st.tuples(LABELS, LABELS | st.just("Well,")), min_size=8, max_size=40))
def test_accuracy_and_macro_f1_are_scikit_learns(pairs):
    theirs = pytest.importorskip("sklearn.metrics")
    answers, replies = zip(*pairs, strict=True)
    ours = scored("exact_match", *pairs).metrics
    assert ours["exact_match"] == pytest.approx(theirs.accuracy_score(answers, replies))
    f1 = theirs.f1_score(answers, replies, labels=sorted({*answers}), average="macro")
    assert ours["macro_f1"] == pytest.approx(f1)


def test_confusions_and_the_score_of_guessing():
    pairs = [("a", "a")] * 5 + [("a", "b")] + [("b", "a")] * 2
    assert scored("exact_match", *pairs).confusions == [
        Confusion("b", "a", 2),
        Confusion("a", "b", 1),
    ]
    assert metrics.of_guessing(Metric("exact_match"), [Row("", *pair) for pair in pairs]) == 6 / 8


@given(st.dictionaries(st.text("xyz"), JSON, max_size=3))
def test_json_is_right_however_it_is_laid_out(value):
    scores = scored("field_f1", (json.dumps(value), json.dumps(value, indent=2, sort_keys=True)))
    assert set(scores.metrics.values()) == {1}
    assert {f"field/{name}" for name in value} < scores.metrics.keys()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no such file"),
        ("def score(:", "cannot be run"),
        ("def other(reply, answer): ...", "has no function 'score'"),
        ("def score(reply): ...", "cannot be called with a reply and an answer"),
        ("def score(reply, answer): return reply.size", "failed on the reply"),
        ("def score(reply, answer): return float('nan')", "gave nan"),
    ],
)
def test_a_broken_metric_is_refused_before_the_run_begins(train, tmp_path, source, message):
    if source:
        Path(tmp_path, "own.py").write_text(source)
    with pytest.raises(ConfigError, match=message):
        train(metric=f"{tmp_path / 'own.py'}:score", samples=2)
    assert not (tmp_path / "run").exists()


def test_a_function_that_names_the_prompt_gets_it():
    metric = user_metric.open_function(lambda reply, answer, prompt: len(prompt + reply))
    assert metrics.score(metric, [Row("abc", "", "de")]).metrics == {"lambda": 5}
