"""A folder's litter is not data, and whatever is left out is named."""

import pytest

import tunesmith
from tests import tiny
from tests.data.remedies import trained


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (folder / "ferry.txt").write_text("It leaves at six.")
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "train.log",
        "nohup.out",
        "ferry.txt~",
        "ferry.txt.bak",
        "ferry - Copy.txt",
        "~$ferry.docx",
        "desktop.ini",
        "old/ferry.txt",
        "wandb/output.txt",
        ".hidden.txt",
    ],
)
def test_litter_is_left_out_and_named(llama, folder, told, name):
    clean = trained(tunesmith.inspect(llama, folder))
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("It leaves at five.")
    assert trained(tunesmith.inspect(llama, folder)) == clean
    assert name.partition("/")[0] in told.text


def test_our_own_page_and_run_are_not_data(llama, train, folder, told):
    clean = trained(tunesmith.inspect(llama, folder, html=folder / "page.html"))
    train("notes/run", max_steps=1)
    assert trained(tunesmith.inspect(llama, folder)) == clean
    assert "tunesmith's own: page.html, run/" in told.text


def test_a_folder_of_nothing_but_logs_means_them(llama, tmp_path):
    (tmp_path / "server.log").write_text("It started.")
    assert tunesmith.inspect(llama, tmp_path).used == 1


def test_a_linked_folder_gets_a_warning_whose_remedy_works(llama, folder, tmp_path):
    (other := tmp_path / "other").mkdir()
    tiny.write_rows(other / "rows.jsonl", tiny.questions(2))
    tiny.link(folder / "more", other)
    found = tunesmith.inspect(llama, folder)
    assert found.used == 1
    assert "a linked folder: more/. To read it, name it as DATA too" in str(found.warnings)
    assert tunesmith.inspect(llama, [folder, folder / "more"]).used == 3
