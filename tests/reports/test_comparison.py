import json

import pytest
from playwright.sync_api import expect

import tunesmith
from tests import tiny
from tunesmith.cli import main
from tunesmith.errors import ConfigError

SCRIPT = "</td><script>document.title='ran'</script> [red] of the song"
OPTIONS = {"method": "full", "learning_rate": 0.003, "batch_size": 16, "samples": 0}


@pytest.fixture(scope="module")
def runs(llama, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("runs"), tiny.tickets(120)
    return [
        tunesmith.train(llama, rows, output=folder / name, **OPTIONS, **options).output
        for name, options in {"brief": {"max_steps": 2, "seed": 1}, "long": {}}.items()
    ]


def test_runs_and_their_base_are_scored_as_each_is_alone(runs, llama, tmp_path, capsys, page):
    rows = [*tiny.tickets(132)[120:], {"text": SCRIPT, "label": "sea"}]
    data, html = tiny.write_rows(tmp_path / "test.jsonl", rows), tmp_path / "compare.html"
    assert main(["compare", *runs, "--data", str(data), "--html", str(html), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    names = [str(llama), *runs]
    assert [(one["name"], one["is_base"]) for one in result["models"]] == [
        (n, n == names[0]) for n in names
    ]
    for one in result["models"]:
        alone = tunesmith.evaluate(one["name"], data)
        assert (one["loss"], one["metrics"]) == (pytest.approx(alone.loss), alone.metrics)
    assert [test["better"] for test in result["tests"]] == [None, runs[1], runs[1]]
    right = round(13 * result["models"][2]["metrics"]["exact_match"])
    assert result["tests"][2]["p"] == 2 / 2**right
    assert len(result["differences"]) == right

    page.goto(html.as_uri())
    expect(page.locator("#tests")).to_contain_text(f"{runs[1]} is better than {runs[0]}")
    expect(page.locator("#rows td.good")).to_have_count(right)
    page.locator("#find").fill("is 121 of")
    cells = page.locator("#rows tbody tr:visible td").all_text_contents()
    assert (cells[0], cells[1], cells[4]) == (rows[1]["text"], "moon", "moon")
    assert page.title().endswith("comparison")


def test_with_no_data_they_meet_on_rows_that_none_was_trained_on(runs, capsys):
    alone, both = tunesmith.compare(runs[1]), tunesmith.compare(runs[::-1])
    assert 0 < both.rows < alone.rows == 15
    assert main(["compare", runs[1], "--metric", "loss", "--samples", "2"]) == 0
    assert f"{runs[1]} is better than" in " ".join(capsys.readouterr().out.split()).replace(
        "/ ", "/"
    )


def test_rows_that_a_run_was_trained_on_are_left_out(runs, told):
    assert tunesmith.compare(runs[1], tiny.tickets(120), samples=0).rows == 15
    assert "trained on: 105 examples" in told.text


def test_rows_that_all_change_alike_get_no_interval(runs):
    (finding,) = tunesmith.compare(runs[0], samples=3).findings()
    assert finding.endswith("+0.0 points (alike on every row; p = 1).")


def test_only_trained_rows_are_refused_unless_they_are_asked_for(train, data):
    run = train(eval_fraction=0)
    with pytest.raises(ConfigError, match="--trained-rows"):
        tunesmith.compare(run, data)
    assert tunesmith.compare(run, data, trained_rows=True, samples=0).rows == 22


def test_the_better_of_two_wrong_answers_gets_no_tick(runs):
    rows = [row | {"label": f"{row['label']}s"} for row in tiny.tickets(126)[120:]]
    differing = tunesmith.compare(runs[1], rows, metric="edit_similarity").differences
    assert all(max(row.scores) > 0.5 and row.right == [False, False] for row in differing)
    assert len(differing) == 6


def test_a_run_is_scored_again_in_its_own_precision(train, cpu_kernels, told):
    run = train(precision="int16", samples=None, rows=tiny.tickets(90), max_steps=12)
    (_, again), summary = tunesmith.compare(run.path).models, run.summary
    assert again.loss == pytest.approx(summary.eval_loss_after, rel=1e-6)
    assert again.metrics["exact_match"] == summary.metrics["exact_match"]
    tunesmith.evaluate(run.path, tiny.tickets(3))
    assert "Evaluating on cpu, int16" in told.text


def test_one_model_or_no_rows_are_refused(llama, runs):
    with pytest.raises(ConfigError, match="nothing to compare with"):
        tunesmith.compare(llama, tiny.tickets(3))
    with pytest.raises(ConfigError, match="--data"):
        tunesmith.compare([llama, runs[0]])


def test_a_file_that_was_trained_on_in_other_pieces_is_not_taken_for_unseen(llama, tmp_path):
    (repo := tmp_path / "repo").mkdir()
    for n in range(10):
        (repo / f"m{n}.py").write_text("".join(f"x{n}_{k} = {k * n}\n" for k in range(40)))
    usual = {"code": True, "max_steps": 1, "samples": 0, "device": "cpu"}
    first, same, all_seen = (
        tunesmith.train(llama, repo, output=tmp_path / name, **usual, **options)
        for name, options in {
            "first": {"max_length": 96},
            "same": {"max_length": 96, "learning_rate": 0.01},
            "all_seen": {"max_length": 48, "eval_fraction": 0},
        }.items()
    )
    assert len(tunesmith.compare([first, same], device="cpu").tests) == 3
    with pytest.raises(ConfigError, match="held out no row that all of them have not seen"):
        tunesmith.compare([first, all_seen], device="cpu")
