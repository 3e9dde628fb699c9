import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunesmith.config.evaluation import BUILT_IN_METRICS
from tunesmith.data.replies import states
from tunesmith.errors import ConfigError
from tunesmith.evaluation import mathematics, metrics
from tunesmith.evaluation.metrics import Confusion, Metric, Response
from tunesmith.evaluation.result import Evaluation
from tunesmith.evaluation.verdict import score_of_guessing

LABELS = st.sampled_from(["urgent", "not urgent", "spam", "card_arrival"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("ab`{", max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("xyz"), inner, max_size=3),
    max_leaves=6,
)
AGES = '[{"name": "Ida", "age": 30}, {"name": "Bo", "age": 40}]'
SWAPPED_AGES = '[{"name": "Ida", "age": 40}, {"name": "Bo", "age": 30}]'


def scored(name, *pairs):
    responses = {str(n): Response("Which?", *pair) for n, pair in enumerate(pairs)}
    return Evaluation(responses=responses).scored_by(Metric(name))


@pytest.mark.parametrize(
    ("name", "answer", "reply", "value"),
    [
        ("exact_match", "urgent", "not urgent", 0),
        ("exact_match", "urgent", ' "Urgent."\n', 1),
        ("exact_match", "eleven", "11", 1),
        ("exact_match", "twenty-one", "21", 1),
        ("exact_match", "A+", "A-", 0),
        ("exact_match", '{"a": 1, "b": [2]}', '```json\n{"b":[2],"a":1.0}\n```', 1),
        ("exact_match", '{"a": true}', '{"a": 1}', 0),
        ("exact_match", "[1, 2, 3]", "[3, 1, 2]", 0),
        ("exact_match", AGES, SWAPPED_AGES, 0),
        ("exact_match", "[[1], [2]]", "[[1, 2]]", 0),
        ("exact_match", '{"a": {"b": 1}}', '{"a/b": 1}', 0),
        ("exact_match", "3", "\u22123", 0),
        ("exact_match", "-3", "\u22123", 1),
        ("exact_match", "5'", '5"', 0),
        ("field_f1", AGES, SWAPPED_AGES, 2 / 4),
        ("field_f1", "[1, 2, 3]", "[3, 1, 2]", 2 / 3),
        ("field_f1", "[1, 2, 3]", "[2, 3]", 4 / 5),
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
    assert scored(name, (answer, reply)).metrics[name] == pytest.approx(value)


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


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("1/2", ["0.5", "It is .5", "2/4", r"$\frac{1}{2}$", "½"], ["7/2", "2", "-1/2", "1/0"]),
        (
            "3",
            ["**3**", "(so 3)", "3!", r"\boxed{3} in 2 steps", "是3。"],
            ["\u22123", "2/3", "1,3"],
        ),
        ("-3", ["\u22123", "-$3", r"\(-3\)", "x = -3."], ["3", "10 - 3"]),
        ("7", ["3 + 4 = 7", "In 2020, 7 came", "7, a prime"], ["3 + 4", "1 + 7", "5, 6, 7", ""]),
        ("1,200", [r"\$1{,}200", "1.2e3", r"1.2 \times 10^{3} m"], ["200", "9" * 5000]),
        ("1.5", ["1 1/2", r"1\frac{1}{2}", "1½"], ["1/2", "1.5000001"]),
        ("11/2", ["5.5"], ["1 1/2"]),
        ("22:15", ["At 22:15."], ["23:15", "15"]),
        ("(1, 2)", ["So (1,2)."], ["(2, 1)", "2"]),
    ],
)
def test_numbers_and_fractions_are_compared_by_value_without_math_verify(
    monkeypatch, answer, right, wrong
):
    monkeypatch.delattr(mathematics, "_are_equal_formulas")
    rows = scored("final_number", *((answer, reply) for reply in right + wrong)).row_scores
    assert rows == [1] * len(right) + [0] * len(wrong)


@given(st.fractions(), st.fractions(), st.sampled_from(["{}", "So it is {}.", r"\boxed{{{}}}"]))
def test_a_fraction_is_right_only_if_it_is_equal(wanted, other, frame):
    replies = [frame.format(one) for one in (wanted, other, -wanted)]
    rows = scored("final_number", *((f"#### {wanted}", reply) for reply in replies)).row_scores
    assert rows == [1, other == wanted, wanted == 0]


def test_formulas_are_compared_from_any_thread_and_an_endless_one_is_wrong(monkeypatch):
    right = [(r"3\sqrt{2}", r"It is $\sqrt{18}$."), (r"3\sqrt{2}", "3√2"), ("x+1", "1 + x")]
    wrong = [(r"3\sqrt{2}", r"5\sqrt{2}"), (r"3\sqrt{2}", "2"), ("3", "2^3"), (r"2\pi", "2")]
    right += [(r"(3,\frac{\pi}{2})", r"So $\left( 3, \pi/2 \right)$ it is.")]
    wrong += [(r"(3,\frac{\pi}{2})", r"So (4, \frac{\pi}{2})"), (r"1, \sqrt{2}", r"\sqrt{2}")]
    with ThreadPoolExecutor(1) as pool:
        assert (
            pool.submit(scored, "final_number", *right, *wrong).result().row_scores
            == [1] * 4 + [0] * 6
        )
    monkeypatch.setattr(mathematics, "_SECONDS", 0.5)
    assert scored("final_number", ("3", r"\boxed{9^{9^{9^9}}}")).row_scores == [0]


@pytest.mark.parametrize(
    ("name", "text"), [("final_number", "2 + 2 = 4"), ("exact_match", "4"), ("field_f1", "[4]")]
)
def test_a_reply_that_was_cut_is_counted_and_wrong(name, text):
    scores = scored(name, (text, text, False), (text, text, True))
    assert (scores.row_scores, scores.unstopped) == ([0, 1], 1)


@given(st.lists(JSON, max_size=4), st.data())
def test_json_gets_full_marks_only_if_it_is_the_same_value(value, data):
    other = data.draw(st.permutations(value) | st.lists(JSON, max_size=2))
    answer, reply = (json.dumps(one, sort_keys=True) for one in (value, other))
    scores = scored("field_f1", (answer, reply)).metrics
    assert scores["exact_match"] == (scores["field_f1"] == 1) == (answer == reply)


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
    assert score_of_guessing(scored("exact_match", *pairs), Metric("exact_match")) == 6 / 8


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
        ("def other(reply, answer): ...", "does not define 'score'"),
        ("def score(reply): ...", "cannot be called with a reply and an answer"),
        ("def score(reply, answer): return reply.size", "failed on the reply"),
        ("raise SystemExit", "calls sys.exit"),
        ("def score(reply, answer): raise SystemExit", "failed on the reply"),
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
    metric = metrics.users_own(lambda reply, answer, prompt: len(prompt + reply))
    assert (metric.name, metric(Response("abc", "", "de"))) == ("lambda", 5)


@pytest.mark.parametrize("name", BUILT_IN_METRICS)
def test_each_row_of_the_table_has_its_function(name):
    assert callable(getattr(metrics, name))
    assert set(BUILT_IN_METRICS[name].beside) <= BUILT_IN_METRICS.keys()
