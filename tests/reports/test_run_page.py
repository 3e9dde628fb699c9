import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

import tunesmith
from tests import tiny
from tunesmith.cli import main
from tunesmith.reports import charts

SCRIPT = "</td><script>document.title='ran'</script><img src=x onerror=alert(1)>"


def test_the_report_shows_what_the_run_did(page, train, llama, tmp_path):
    rows = [{"question": "Who?", "answer": "sea"}, {"question": SCRIPT, "answer": "moon"}]
    questions = tiny.write_rows(tmp_path / "q.jsonl", rows)
    data = tiny.write_rows(tmp_path / "d.jsonl", [*rows[:1] * 8, {"question": "Q", "answer": ""}])
    run = train("a run", rows=data, questions=questions, samples=2, max_steps=30, method="full")
    page.goto((run.path / "report.html").as_uri())

    expect(page.locator("#changes")).to_contain_text("0% → 50%")
    cells = page.locator("#question tbody tr").first.locator("td").all_text_contents()
    assert cells[:2] == ["Who?", "sea"]
    assert cells[3] == run.generate("Who?") == "sea"
    assert cells[2] == tunesmith.generate(llama, "Who?", max_new_tokens=48)
    expect(page.locator("#trained tbody td").first).to_have_text("Who?")
    page.locator("input[data-table=question]").check()
    expect(page.locator("#question tbody tr:visible td").first).to_have_text(SCRIPT)
    assert page.title() == "a run: training report"

    drawn = page.locator("svg polyline").first.get_attribute("points").split()
    heights = [float(point.split(",")[1]) for point in drawn]
    losses = [row["loss"] for row in tiny.metrics_of(run.path)]
    assert len(heights) == 30
    assert heights.index(min(heights)) == losses.index(max(losses))
    expect(page.locator("#health")).to_contain_text("row 9")
    expect(page.locator("#memory")).to_contain_text("Measured peak")

    assert main(shlex.split(page.locator("#command").text_content())[1:]) == 0
    tiny.assert_same_run(run.path, tmp_path / "a run-again")


def test_resume_writes_a_report_that_a_kill_prevented(train):
    run = train()
    report = run.path / "report.html"
    before = report.read_text()
    report.unlink()
    tunesmith.resume(run.path)
    assert report.read_text() == before


@given(st.lists(st.floats(0, 1e9, allow_subnormal=False, width=32), min_size=1, max_size=600))
def test_any_curve_stays_inside_its_chart(values):
    chart = charts.chart("", {"": list(enumerate(values, 1))}, len(values))
    assert all(0 <= x <= charts.WIDTH and 0 <= y <= charts.HEIGHT for x, y in chart.lines[""])
    assert 2 <= len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) <= 8
    assert chart.y_ticks[0][0] == pytest.approx(charts.HEIGHT)
