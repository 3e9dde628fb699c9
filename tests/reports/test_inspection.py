import pytest
from playwright.sync_api import expect

import tunesmith
from tests import tiny
from tunesmith.errors import StorageError
from tunesmith.reports import inspection

SCRIPT = "</script><script>document.title='ran'</script><img src=x onerror=alert(1)><!--"
SYSTEM = "The river runs to the sea. " * 3
PIXEL = "(c, [x, y]) => [...c.getContext('2d').getImageData(x * c.width, y * c.width, 1, 1).data]"


@pytest.fixture
def opened(page, llama, tmp_path):
    path = tmp_path / "page.html"

    def open_(data, **options):
        found = tunesmith.inspect(llama, data, html=path, limit=0, **options)
        page.goto(path.as_uri())
        return page, found

    return open_


def test_each_token_is_marked_and_tells_its_id_label_and_position(opened):
    page, found = opened(tiny.questions(3))
    example, tokens = found.examples[1], page.locator("article").nth(1).locator(".token")
    marked = tokens.evaluate_all("all => all.map(one => +one.classList.contains('trained'))")
    assert marked == example.trained
    first = example.trained.index(1)
    for position, label in [(first - 1, "-100"), (first, example.ids[first])]:
        tokens.nth(position).hover(position={"x": 2, "y": 4})
        text = f"id {example.ids[position]} label {label}"
        expect(page.get_by_role("tooltip")).to_contain_text([text])
        expect(page.get_by_role("tooltip")).to_contain_text(f"position {position}")


def test_markup_in_rows_fields_and_names_is_shown_as_text(opened, tmp_path):
    rows = [{"question": SCRIPT, "answer": "x", SCRIPT: 1}, {SCRIPT: 1}]
    page, _ = opened(tiny.write_rows(tmp_path / "<img src=y>.jsonl", rows), answer_column="answer")
    expect(page.locator("article")).to_contain_text(SCRIPT)
    expect(page.locator("#skipped-rows")).to_contain_text(SCRIPT)
    assert (page.title(), page.locator("img").count()) == ("What the model will learn", 0)


def test_search_finds_text_across_tokens(opened):
    page, _ = opened(tiny.questions(20))
    page.get_by_role("searchbox").fill("IS 12 of the river?")
    expect(page.locator("article")).to_have_count(1)
    assert "".join(page.locator(".match").all_text_contents()).strip() == "is 12 of the river?"


def test_the_mask_shows_a_shared_prefix_and_keeps_sequences_apart(opened):
    rows = [{"question": letter * 40, "answer": letter} for letter in "XY"]
    page, found = opened(rows, system=SYSTEM)
    first, second = (example.ids for example in found.examples)
    shared = tiny.sequence(first).shared_with(tiny.sequence(second))
    size = len(first) + len(second) - shared
    expect(page.locator("#pack")).to_contain_text(f"{len(first + second)} tokens, {size} are")

    def colour(row, column):
        red, _, blue, alpha = page.locator("#mask").evaluate(PIXEL, [column / size, row / size])
        return None if not alpha else "shared" if red > blue else "own"

    columns = (shared - 1.5, shared + 1.5, len(first) + 1.5)
    assert [colour(size - 2, column) for column in columns] == ["shared", None, "own"]
    assert [colour(len(first) - 2, column) for column in columns] == ["own", "own", None]


def test_a_large_dataset_is_sampled_but_counted_whole(opened, monkeypatch):
    monkeypatch.setattr(inspection, "MOST_EXAMPLES", 20)
    page, _ = opened(tiny.questions(300))
    expect(page.locator("main")).to_contain_text("a sample, 20 of 300 examples")
    expect(page.locator("article")).to_have_count(20)
    tips = page.locator("#lengths > div").evaluate_all("all => all.map(one => one.dataset.tip)")
    assert sum(int(tip.rpartition(" ")[2]) for tip in tips) == 300


def test_only_a_page_of_ours_is_replaced(llama, data, tmp_path):
    for _ in range(2):
        tunesmith.inspect(llama, data, html=tmp_path / "new" / "page.html")
    with pytest.raises(StorageError, match="not a page that tunesmith wrote"):
        tunesmith.inspect(llama, data, html=data)
