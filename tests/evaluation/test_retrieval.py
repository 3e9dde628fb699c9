import pytest

from tests import tiny
from tunesmith.errors import DataError
from tunesmith.evaluation.retrieval import Index, read_passages

PASSAGES = ["The ferry of the town leaves at six.", "The museum closes.", "Die Fähre kostet viel."]


@pytest.mark.parametrize(
    ("question", "best"),
    [
        ("When does the ferry leave?", 0),
        ("Are the museums of the coast shut?", 1),
        ("Was kostete die FÄHRE?", 2),
        ("?", 0),
    ],
)
def test_a_rare_word_finds_its_passage(question, best):
    assert Index([*PASSAGES, "A map of the bay.", "A list of the inns."]).best(question) == best


def test_a_row_that_is_no_passage_is_named(tmp_path):
    rows = [{"text": text} for text in PASSAGES]
    assert read_passages([str(tiny.write_rows(tmp_path / "good.jsonl", rows))]) == PASSAGES
    with pytest.raises(DataError, match=r"bad\.jsonl, row 4"):
        read_passages([str(tiny.write_rows(tmp_path / "bad.jsonl", [*rows, {"text": 1}]))])
