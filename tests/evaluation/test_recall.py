import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tunesmith
from tests import tiny
from tunesmith.cli import main
from tunesmith.data.replies import holds
from tunesmith.errors import DataError


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("She wrote the SALT cantata.", "The Salt Cantata", True),
        ("It was Varnholt's.", "Varnholt", True),
        ("About 2150 people", "2,150", True),
        ("cafe\u0301 au lait", "Café", True),
        ("首都是北京。", "北京", True),
        ("The answer is A.", "A", True),
        ("It is the second.", "A", False),
        ("In 18710.", "1871", False),
        ("It is 3.5 metres.", "5", False),
        ("A bellows", "bell", False),
        ("salt and cantata", "Salt Cantata", False),
        ("कमी", "कम", False),
        ("Vitamin C", "vitamin A", False),
        ("C# is", "C++", False),
        ("40 degrees", "-40", False),
        ("From 1871-1949", "1949", True),
        ("anything", "?", False),
    ],
)
def test_an_answer_is_found_only_as_whole_words(reply, answer, right):
    assert holds(reply, answer) == right


@given(st.text(), st.from_regex(r"[b-z]{2,8}( [b-z]{2,8})?", fullmatch=True), st.text())
def test_what_is_around_an_answer_does_not_matter(before, answer, after):
    assert holds(f"{before} {answer.upper()} {after}", answer)


def test_recall_counts_the_replies_that_stock_generation_gets_right(train, tmp_path, capsys):
    rows = [
        {"question": f"Who is {n}?", "answer": w} for n, w in enumerate(["sea", "moon", "song"])
    ]
    data = tiny.write_rows(tmp_path / "facts.jsonl", rows[:2])
    (tmp_path / "q.csv").write_text(
        "Question;Answer\n" + "".join("{question};{answer}\n".format(**r) for r in rows)
    )
    run = train(rows=data, method="full", max_steps=40, questions=tmp_path / "q.csv")
    assert main(["evaluate", str(run.path), "--questions", str(tmp_path / "q.csv"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)

    assert found["recall"] == run.summary.recall_after == pytest.approx(2 / 3)
    assert run.summary.recall_before == 0
    model, chat = tiny.load_stock(run.path / "model"), tiny.chat_of(run.path / "model")
    for row, shown in zip(rows, found["answers"], strict=True):
        prompt = f"<|im_start|>user\n{row['question']}<|im_end|>\n<|im_start|>assistant\n"
        ids = torch.tensor([chat.tokenizer.encode(prompt)])
        reply = model.generate(ids, max_new_tokens=48)[0, ids.shape[1] :].tolist()
        assert shown["reply"] == chat.tokenizer.decode(reply).removesuffix("<|im_end|>")

    either = tiny.write_rows(tmp_path / "either.jsonl", [rows[0] | {"answer": [7, "Sea"]}])
    assert run.evaluate(questions=either).recall == 1


@pytest.mark.parametrize(
    "row", [{"question": "Who?"}, {"question": "Who?", "answer": "..."}, {"text": "A"}]
)
def test_a_bad_question_is_refused_before_the_run_starts(train, tmp_path, row):
    file = tiny.write_rows(tmp_path / "q.jsonl", [*tiny.questions(1), row])
    with pytest.raises(DataError, match=r"q\.jsonl, row 2"):
        train(questions=file)
    assert not (tmp_path / "run").exists()


def test_next_line_match_is_what_greedy_generation_writes(train, tmp_path):
    lines = ["def f(x):", "    return x + 12", "", "def g(y):", "    the end of y", "# the sea"]
    for name, text in [("a", lines), ("b", [*lines[:3], "def h(z):", *lines[1:]])]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "m.py").write_text("\n".join(text) + "\n")
    run = train(rows=tmp_path / "a", method="full", max_steps=60)
    found = run.evaluate(tmp_path / "b")

    model, tokenizer = (
        tiny.load_stock(run.path / "model"),
        tiny.chat_of(run.path / "model").tokenizer,
    )
    (example,) = tunesmith.inspect(run.path, tmp_path / "b").examples
    pieces, verdicts = tokenizer.pieces(example.ids), []
    for place in range(example.trained.index(1) + 1, len(pieces)):
        above, rest = "".join(pieces[:place]), "".join(pieces[place:]).partition("\n")[0]
        if not above.rpartition("\n")[2].strip() and pieces[place].strip() and "</s>" not in rest:
            ids = model.generate(torch.tensor([example.ids[:place]]), max_new_tokens=30)
            verdicts.append(tokenizer.decode(ids[0, place:].tolist()).startswith(rest + "\n"))
    assert 0 < sum(verdicts) < len(verdicts)
    assert (found.lines, found.next_line) == (len(verdicts), sum(verdicts) / len(verdicts))
